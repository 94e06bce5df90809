"""Writes a translated graph as a SavedModel, with its weights as variables."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef

from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array, numpy_dtype
from outboard_workers.interchange.graph import Graph
from outboard_workers.tensorflow.base.arrays import to_shape, to_tensor
from outboard_workers.tensorflow.formats import frozen_graph, loader
from outboard_workers.tensorflow.graphdef import rewrites
from outboard_workers.tensorflow.model.prepared_graph import CHECKPOINT
from outboard_workers.tensorflow.onnx.sizes import Tensor
from outboard_workers.tensorflow.onnx.translator import Translator, op_name
from outboard_workers.tensorflow.onnx.values import Computed, Order


@dataclass(frozen=True)
class _Weight:
    """A tf.Variable and a Saver would make four times the nodes, and every step reads them all."""

    handle: Tensor
    value: Tensor
    array: Array

    @property
    def name(self) -> str:
        return str(self.handle.op.name)


def save(
    graph: Graph,
    inputs: Sequence[TensorSpec],
    order_of: Callable[[int], Order],
    folder: Path,
    check_cancelled: Callable[[], None],
) -> loader.Source:
    """``order_of`` gives, for its rank, the order of an input's or an output's axes."""
    meta_graph = tf.compat.v1.MetaGraphDef()
    weights: list[_Weight] = []
    forms: dict[str, list[_Weight]] = defaultdict(list)

    def store(name: str, array: Array) -> Tensor:
        """Nodes that share a weight, in the same form, share its variable."""
        for weight in forms[name]:
            if np.array_equal(weight.array, array):
                return weight.value
        dtype = tf.as_dtype(array.dtype)
        with built.as_default(), built.name_scope(None), built.name_scope(op_name(name)) as scope:
            handle = tf.raw_ops.VarHandleOp(
                dtype=dtype, shape=array.shape, shared_name=scope.rstrip("/"), name=scope
            )
            value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        weights.append(_Weight(handle, value, array))
        forms[name].append(weights[-1])
        return value

    with tf.Graph().as_default() as built:
        fed = {
            spec.name: tf.compat.v1.placeholder(
                numpy_dtype(spec.dtype), to_shape(spec), op_name(spec.name)
            )
            for spec in inputs
        }
        values = [Computed(tensor, order_of(tensor.shape.rank)) for tensor in fed.values()]
        translator, fetched = Translator(store, check_cancelled), {}
        for output, result in zip(graph.outputs, translator.translate(graph, values), strict=True):
            with translator.scope(output.name):
                fetched[output.name] = tf.identity(result.held(order_of(result.rank)))
        roots = [tensor.name for tensor in (*fed.values(), *fetched.values())]
        if weights:
            roots += _add_saver(meta_graph, weights)
    # Translations make ops that turn out not to be needed, such as those that measure sizes.
    whole = built.as_graph_def()
    needed = rewrites.needed(rewrites.by_name(whole.node), roots)
    meta_graph.graph_def.CopyFrom(rewrites.subgraph(whole, needed))
    frozen_graph.sign(meta_graph, fed, fetched)
    loader.write_graph(folder, meta_graph)
    if weights:
        tensors = [to_tensor(each.array) for each in weights]
        tf.raw_ops.SaveV2(prefix=str(folder / CHECKPOINT), tensors=tensors, **_entries(weights))
    return loader.Source("ONNX", folder, translator.layers)


def _add_saver(meta_graph: Any, weights: Sequence[_Weight]) -> list[str]:
    """Returns the nodes that save and restore."""
    saver, values = meta_graph.saver_def, [each.value for each in weights]
    with tf.name_scope("save"):
        prefix = tf.compat.v1.placeholder_with_default("model", [], "prefix")
        saving = tf.raw_ops.SaveV2(prefix=prefix, tensors=values, **_entries(weights))
        with tf.control_dependencies([saving]):
            saver.save_tensor_name = tf.identity(prefix).name
        dtypes = [each.dtype for each in values]
        stored = tf.raw_ops.RestoreV2(prefix=prefix, dtypes=dtypes, **_entries(weights))
        assignments = [
            tf.raw_ops.AssignVariableOp(resource=weight.handle, value=value)
            for weight, value in zip(weights, stored, strict=True)
        ]
        saver.restore_op_name = tf.group(assignments).name
    saver.filename_tensor_name, saver.version = prefix.name, saver.V2
    for weight, assignment in zip(weights, assignments, strict=True):
        variable = VariableDef(
            variable_name=weight.handle.name,
            snapshot_name=weight.value.name,
            initializer_name=assignment.name,
            is_resource=True,
            trainable=True,
        )
        for collection in ("variables", "trainable_variables"):
            described = meta_graph.collection_def[collection].bytes_list.value
            described.append(variable.SerializeToString())
    return [saver.save_tensor_name, saver.restore_op_name]


def _entries(weights: Sequence[_Weight]) -> dict[str, list[str]]:
    return {"tensor_names": [w.name for w in weights], "shape_and_slices": [""] * len(weights)}
