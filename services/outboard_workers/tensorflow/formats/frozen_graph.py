"""Gives a frozen GraphDef the signature that it lacks."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.tensorflow.formats import signature_order
from outboard_workers.tensorflow.graphdef import rewrites, safety_checks
from outboard_workers.tensorflow.graphdef.rewrites import GraphDef

_NOT_OUTPUTS = frozenset({"Const", "Placeholder", "PlaceholderWithDefault", "NoOp", "Assert"})
# What freezing leaves of tf.tables_initializer(), if the author listed it as an output.
_TABLE_INITIALIZER = "init_all_tables"


def wrap(graph: GraphDef, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    """A MetaGraphDef."""
    safety_checks.screen_ops(graph)
    nodes = rewrites.by_name(graph.node)
    # Importing runs nothing, and infers the types and shapes.
    with (
        failing_as(InvalidModelError, "this is not a valid GraphDef"),
        tf.Graph().as_default() as g,
    ):
        tf.graph_util.import_graph_def(graph, name="")
    fetched = [_tensor(g, name) for name in outputs] or _unconsumed(g)
    if not fetched:
        raise InvalidModelError("the graph has no output that can be told; name its outputs")
    fed = [_tensor(g, name) for name in inputs]
    for node in rewrites.needed(nodes, [t.name for t in fetched], [t.name for t in fed]):
        if node.op in ("Placeholder", "PlaceholderV2"):
            fed.append(_tensor(g, node.name))
        elif node.op in ("Variable", "VariableV2", "VarHandleOp"):
            raise InvalidModelError(
                f"the graph is not frozen: it has the variable {node.name!r}, and no value for it; "
                "freeze it, or send a SavedModel"
            )

    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=graph)
    sides = [{t.name.removesuffix(":0"): t for t in tensors} for tensors in (fed, fetched)]
    sign(meta_graph, *sides)
    if _TABLE_INITIALIZER in nodes:
        meta_graph.collection_def["saved_model_main_op"].node_list.value.append(_TABLE_INITIALIZER)
    return meta_graph


def sign(meta_graph: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
    """Makes these tensors its default signature."""
    meta_graph.meta_info_def.tags.append(tf.saved_model.SERVING)
    signature = meta_graph.signature_def[tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY]
    signature.method_name = tf.saved_model.PREDICT_METHOD_NAME
    for side, tensors in ((signature.inputs, inputs), (signature.outputs, outputs)):
        for name, tensor in tensors.items():
            side[name].name, side[name].dtype = tensor.name, tensor.dtype.as_datatype_enum
            side[name].tensor_shape.CopyFrom(tensor.shape.as_proto())
    signature_order.record(meta_graph, inputs, outputs)


def _tensor(graph: Any, name: str) -> Any:
    try:
        return graph.get_tensor_by_name(rewrites.full_name(name))
    except (KeyError, ValueError):
        raise InvalidArgumentError(f"the graph has no tensor {name!r}") from None


def _unconsumed(graph: Any) -> list[Any]:
    """The outputs of each op that nothing reads.

    An op that another only waits for is left out, as an assertion's guard is. TensorFlow 2 also
    hangs a NoOp on its functions' outputs, and that does not count.
    """
    awaited = {
        each for op in graph.get_operations() if op.type != "NoOp" for each in op.control_inputs
    }
    return [
        tensor
        for op in graph.get_operations()
        if op.type not in _NOT_OUTPUTS
        if op not in awaited and not any(output.consumers() for output in op.outputs)
        if not (op.type in ("Identity", "Switch") and _is_leftover(op))
        for tensor in op.outputs
        if tensor.dtype not in (tf.resource, tf.variant)
    ]


def _is_leftover(op: Any) -> bool:
    """The unused side of a tf.cond's pivot, or a frozen variable's unused read."""
    return bool(op.type == "Switch" or op.name.endswith(("/switch_t", "/switch_f", "/read")))
