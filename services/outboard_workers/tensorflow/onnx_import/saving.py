"""Writes a translated graph as a SavedModel, with its weights as variables."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array, numpy_dtype
from outboard_workers.interchange.graph import Graph
from outboard_workers.tensorflow import formats, frozen, graphs
from outboard_workers.tensorflow.arrays import to_shape, to_tensor
from outboard_workers.tensorflow.onnx_import.sizes import Tensor
from outboard_workers.tensorflow.onnx_import.translating import Translator, op_name
from outboard_workers.tensorflow.onnx_import.values import Computed, Order
from outboard_workers.tensorflow.program import CHECKPOINT


def save(
    graph: Graph,
    inputs: Sequence[TensorSpec],
    order_of: Callable[[int], Order],
    folder: Path,
    check_cancelled: Callable[[], None],
) -> formats.Source:
    """``order_of`` gives, for its rank, the order of an input's or an output's axes."""
    weights: list[tuple[Any, Array]] = []

    def store(name: str, array: Array) -> Tensor:
        with built.name_scope(None):
            variable = tf.compat.v1.Variable(
                lambda: tf.zeros(array.shape, array.dtype), name=op_name(name), use_resource=True
            )
        weights.append((variable, array))
        return variable.value()

    with tf.Graph().as_default() as built:
        fed = {
            spec.name: tf.compat.v1.placeholder(
                numpy_dtype(spec.dtype), to_shape(spec), op_name(spec.name)
            )
            for spec in inputs
        }
        values = [Computed(tensor, order_of(tensor.shape.rank)) for tensor in fed.values()]
        results = Translator(store, check_cancelled).translate(graph, values)
        fetched = {
            output.name: tf.identity(result.held(order_of(result.rank)), op_name(output.name))
            for output, result in zip(graph.outputs, results, strict=True)
        }
        variables = [variable for variable, _ in weights]
        saver = tf.compat.v1.train.Saver(variables) if variables else None
        meta_graph = tf.compat.v1.train.export_meta_graph(saver_def=saver and saver.saver_def)
        _prune(
            meta_graph, [tensor.name for tensor in (*fed.values(), *fetched.values())], variables
        )
    order = frozen.sign(meta_graph, fed, fetched)
    formats.write_graph(folder, meta_graph)
    if weights:
        tf.raw_ops.SaveV2(
            prefix=str(folder / CHECKPOINT),
            tensor_names=[variable.op.name for variable in variables],
            shape_and_slices=[""] * len(weights),
            tensors=[to_tensor(array) for _, array in weights],
        )
    return formats.Source("ONNX", folder, order)


def _prune(meta_graph: Any, ports: Sequence[str], variables: Sequence[Any]) -> None:
    """Translations make ops that turn out not to be needed, such as those that measure sizes."""
    saver, graph = meta_graph.saver_def, meta_graph.graph_def
    roots = [*ports, *filter(None, (saver.save_tensor_name, saver.restore_op_name))]
    for described in (variable.to_proto() for variable in variables):
        roots += [described.initializer_name, described.snapshot_name]
    graph.CopyFrom(graphs.subgraph(graph, graphs.needed(graphs.by_name(graph.node), roots)))
    for node in graph.node:
        node.attr.pop("_output_shapes", None)
