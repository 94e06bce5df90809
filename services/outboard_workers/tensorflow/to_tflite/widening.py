"""Makes a SavedModel of 16-bit floats compute in float32, as TFLite's kernels do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tensorflow as tf

from outboard.errors import UnsupportedError
from outboard_workers.tensorflow.formats import loader
from outboard_workers.tensorflow.graphdef import rewrites
from outboard_workers.tensorflow.model.prepared_graph import CHECKPOINT

_NARROW = (tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum)
_WIDE = tf.float32.as_datatype_enum


@contextmanager
def widened(saved_model: Path) -> Iterator[Path]:
    """Its inputs and outputs keep their types. A model with no such floats is left as it is."""
    meta_graph = loader.read_graph(saved_model, ())
    graph = meta_graph.graph_def
    nodes = list(rewrites.every_node(graph))
    values = [value for node in nodes for value in node.attr.values()]
    types = {each for value in values for each in (value.type, *value.list.type) if each}
    if float8 := sorted(n for n in (tf.as_dtype(each).name for each in types) if "float8" in n):
        raise UnsupportedError(f"it has no kernels for {', '.join(float8)}")
    if types.isdisjoint(_NARROW):
        yield saved_model
        return
    for value in values:
        _widen_types(value)
    for node in nodes:
        node.ClearField("experimental_type")
    for function in graph.library.function:
        _widen_signature(function)
    for signature in meta_graph.signature_def.values():
        _keep_types(graph, signature)
    with TemporaryDirectory(prefix="widened-") as name:
        loader.write_graph(folder := Path(name), meta_graph)
        (folder / "assets").symlink_to(saved_model / "assets")
        if (saved_model / CHECKPOINT).with_suffix(".index").exists():
            _widen_checkpoint(saved_model / CHECKPOINT, folder / CHECKPOINT)
        yield folder


def _widen_types(value: Any) -> None:
    if value.tensor.dtype in _NARROW:
        array = tf.make_ndarray(value.tensor).astype(np.float32)
        value.tensor.CopyFrom(tf.make_tensor_proto(array))
    if value.type in _NARROW:
        value.type = _WIDE
    for at, each in enumerate(value.list.type):
        value.list.type[at] = _WIDE if each in _NARROW else each


def _widen_signature(function: Any) -> None:
    for argument in (*function.signature.input_arg, *function.signature.output_arg):
        if argument.type in _NARROW:
            argument.type = _WIDE
        argument.ClearField("experimental_full_type")
        for held in argument.handle_data:
            held.dtype = _WIDE if held.dtype in _NARROW else held.dtype
    for attributes in function.arg_attr.values():
        for value in attributes.attr.values():
            _widen_types(value)


def _widen_checkpoint(source: Path, target: Path) -> None:
    reader = tf.train.load_checkpoint(str(source))
    types = reader.get_variable_to_dtype_map()
    arrays = {name: np.asarray(reader.get_tensor(name)) for name in types}
    tensors = [
        tf.constant(a.astype(np.float32)) if types[name] in _NARROW else tf.constant(a, types[name])
        for name, a in arrays.items()
    ]
    target.parent.mkdir()
    tf.raw_ops.SaveV2(
        prefix=str(target),
        tensor_names=[*arrays],
        shape_and_slices=[""] * len(arrays),
        tensors=tensors,
    )


def _keep_types(graph: Any, signature: Any) -> None:
    """Casts each input that was narrow up, and each such output down."""
    nodes = rewrites.by_name(graph.node)
    for info in signature.inputs.values():
        if info.dtype in _NARROW:
            node = nodes[rewrites.node_of(info.name)]
            fed = graph.node.add(name=f"{node.name}_narrow", op="Placeholder")
            fed.attr["dtype"].type = info.dtype
            fed.attr["shape"].shape.CopyFrom(info.tensor_shape)
            node.CopyFrom(_cast(node.name, fed.name, info.dtype, _WIDE))
            info.name = f"{fed.name}:0"
    for number, (_, info) in enumerate(sorted(signature.outputs.items())):
        if info.dtype in _NARROW:
            graph.node.append(_cast(f"outboard_narrow_{number}", info.name, _WIDE, info.dtype))
            info.name = f"{graph.node[-1].name}:0"


def _cast(name: str, tensor: str, source: int, target: int) -> Any:
    node = tf.compat.v1.NodeDef(name=name, op="Cast", input=[tensor])
    node.attr["SrcT"].type, node.attr["DstT"].type = source, target
    return node
