"""Pairs the tensors of a converted model with those of its SavedModel.

The converter names a tensor after all the nodes that it fused to make it. So the tensor has the
value of the last of them, and its layer is the first.
"""

import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from outboard.wire.tensors import Array
from outboard_workers.core.runtime.agreement import Values
from outboard_workers.tensorflow.base import private_api
from outboard_workers.tensorflow.formats import loader
from outboard_workers.tensorflow.graphdef import rewrites
from outboard_workers.tensorflow.model import signature_export
from outboard_workers.tensorflow.to_tflite import flatbuffer

# What inlining puts before the name that a node had in its function.
_CALLERS = re.compile(r"^((Stateful)?PartitionedCall(_\d+)?/)+")


def side_by_side(
    saved_model: Path, signature: str, converted: bytes, scopes: Mapping[str, str], sample: Values
) -> Iterator[tuple[str, Array, Array]]:
    """Each layer's name, and its values in TensorFlow and in TFLite, in TFLite's order."""
    lite = flatbuffer.interpreter(converted, delegate=False, keep=True)
    runner = lite.get_signature_runner(signature)
    runner(**flatbuffer.feeds(sample))
    outputs = {each["index"]: name for name, each in runner.get_output_details().items()}
    details = {each["index"]: each for each in lite.get_tensor_details()}
    operators = private_api.unpack_tflite(converted).subgraphs[0].operators or ()
    made = [details[each.outputs[0]] for each in operators if len(each.outputs) == 1]
    with tempfile.TemporaryDirectory(prefix="inlined-") as folder:
        _write_inlined(saved_model, signature, Path(folder))
        # Optimized, a graph fuses a convolution with its SiLU, and loses the tensors between them.
        with signature_export.opened(Path(folder), signature, optimize=False) as session:
            nodes = _computed(session)
            fused = {
                each["index"]: [_maker(session, outputs[each["index"]])]
                if each["index"] in outputs
                else _named_in(each["name"], nodes)
                for each in made
            }
            values = session.fetch(
                {n.name: n.outputs[0] for p in fused.values() for n in p}, sample
            )
    layers: dict[str, tuple[str, Array]] = {}
    for each in made:
        got, parts = np.asarray(lite.get_tensor(each["index"])), fused[each["index"]]
        if alike := [node for node in parts if np.shape(values[node.name]) == got.shape]:
            # Of the tensors that one node was split into, the last has its value.
            layers.pop(alike[-1].name, None)
            layers[alike[-1].name] = _layer_of(alike[0].name, scopes), got
    return ((layer, np.asarray(values[name]), got) for name, (layer, got) in layers.items())


def _write_inlined(saved_model: Path, signature: str, folder: Path) -> None:
    """A session can fetch no tensor from inside a function."""
    meta_graph = loader.read_graph(saved_model, ())
    ports, saver = meta_graph.signature_def[signature], meta_graph.saver_def
    kept = [info.name for info in (*ports.inputs.values(), *ports.outputs.values())]
    kept += [saver.filename_tensor_name, saver.save_tensor_name, saver.restore_op_name]
    if initializers := meta_graph.collection_def.get("saved_model_main_op"):
        kept += initializers.node_list.value
    inlined = private_api.inlined(meta_graph, [rewrites.node_of(name) for name in kept if name])
    meta_graph.graph_def.CopyFrom(inlined)
    loader.write_graph(folder, meta_graph)
    for name in ("variables", "assets"):
        (folder / name).symlink_to(saved_model / name)


def _computed(session: signature_export.Session) -> dict[str, tuple[int, Any]]:
    """The nodes that follow from the inputs, with their places in order, by their own names."""
    reached = {rewrites.node_of(info.name) for info in session.signature.inputs.values()}
    nodes = {}
    for place, node in enumerate(session.session.graph.get_operations()):
        if any(each.op.name in reached for each in node.inputs):
            reached.add(node.name)
            if len(node.outputs) == 1 and node.outputs[0].dtype.is_numpy_compatible:
                nodes[_CALLERS.sub("", node.name)] = place, node
    return nodes


def _named_in(tensor: str, nodes: Mapping[str, tuple[int, Any]]) -> list[Any]:
    """The converter puts a number after a name that it has used before."""
    names = (n if n in nodes else n.rstrip("0123456789") for n in tensor.split(";"))
    return [node for _, node in sorted({nodes[name] for name in names if name in nodes})]


def _layer_of(node: str, scopes: Mapping[str, str]) -> str:
    scope = max(filter(node.startswith, scopes), key=len, default="")
    return scopes[scope] if scope else _CALLERS.sub("", node)


def _maker(session: signature_export.Session, output: str) -> Any:
    node = session.session.graph.get_tensor_by_name(session.signature.outputs[output].name).op
    while node.type == "Identity" and len(node.inputs[0].op.outputs) == 1:
        node = node.inputs[0].op
    return node
