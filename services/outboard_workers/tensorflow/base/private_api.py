"""Every use of TensorFlow's private Python interfaces."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.lite.python import schema_py_generated
from tensorflow.lite.python.lite import TFLiteSavedModelConverterV2
from tensorflow.lite.tools import flatbuffer_utils
from tensorflow.python.eager import context
from tensorflow.python.eager.execute import quick_execute
from tensorflow.python.framework import op_def_registry, ops
from tensorflow.python.grappler import tf_optimizer

#: The classes of a TFLite model's parts.
tflite_schema = schema_py_generated


def devices_are_in_use() -> bool:
    """Whether the first op has fixed the configuration. Every public way to ask would fix it."""
    return bool(context.context()._initialized)


def session_config() -> Any:
    """The ConfigProto that gives a session the same devices as eager ops have."""
    return context.context().config


def eagerly() -> Any:
    """A context in which ops run at once. ``tf.init_scope`` does not leave a tf.Graph."""
    return context.eager_mode()


def inlined(meta_graph: Any, kept: Sequence[str]) -> Any:
    """The GraphDef with its function calls replaced by their nodes. Loops stay whole."""
    config = tf.compat.v1.ConfigProto()
    rewriting = config.graph_options.rewrite_options
    rewriting.optimizers.append("function")
    rewriting.min_graph_nodes = -1
    meta_graph.collection_def["train_op"].node_list.value.extend(kept)
    return tf_optimizer.OptimizeGraph(config, meta_graph)


def op_definition(name: str) -> Any:
    """The OpDef, or None."""
    return op_def_registry.get(name)


def execute(
    op: str, device: str, inputs: Sequence[Any], attributes: Mapping[str, Any], count: int
) -> list[Any]:
    """Runs an op under its definition's own names, some of which tf.raw_ops changes."""
    pairs = tuple(item for pair in attributes.items() for item in pair)
    with tf.device(device):
        return list(quick_execute(op, count, list(inputs), pairs or None, context.context()))


def flat_call(function: Any) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Calls a concrete function on a list of tensors, without binding or checking them."""
    name, captured, count = function.name, function.captured_inputs, len(function.outputs)

    def call(inputs: Sequence[Any]) -> Sequence[Any]:
        outputs: Sequence[Any] = context.context().call_function(name, [*inputs, *captured], count)
        return outputs

    call.function = function  # type: ignore[attr-defined]  # It is registered while it lives.
    return call


def host_tensor(array: Any, dtype: Any) -> Any:
    """What tf.convert_to_tensor makes of an array, in a tenth of the time."""
    context.ensure_initialized()
    return ops.EagerTensor(array, "/device:CPU:0", dtype.as_datatype_enum)


def inline_callable(
    session: Any, feeds: Sequence[str], fetches: Sequence[str]
) -> Callable[..., Sequence[Any]]:
    """Runs part of a session's graph on the caller's thread, from arrays to arrays."""
    options = CallableOptions(feed=feeds, fetch=fetches)
    options.run_options.inter_op_thread_pool = -1
    call: Callable[..., Sequence[Any]] = session._make_callable_from_options(options)
    return call


def tflite_converter(saved_model: Path, signature: str) -> Any:
    """``from_saved_model`` would also load the model eagerly, and never free its variables."""
    return TFLiteSavedModelConverterV2(str(saved_model), {tf.saved_model.SERVING}, [signature])


def unpack_tflite(content: bytes) -> Any:
    return flatbuffer_utils.convert_bytearray_to_object(content)


def pack_tflite(model: Any) -> bytes:
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))
