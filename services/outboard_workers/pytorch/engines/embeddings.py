"""Makes an exported embedding refuse a negative index, as PyTorch's does.

ONNX's Gather counts one from the end, so a padding of -1 would silently get the last row.
"""

from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from outboard_workers.pytorch.onnx.script_exporter import all_nodes

_PAST_ANY_TABLE = np.iinfo(np.int64).max


def refuse_negative_indices(path: Path, module: torch.nn.Module) -> None:
    model = onnx.ModelProto.FromString(path.read_bytes())
    # TorchScript's exporter does not record which op a node came from.
    tables = {
        f"{name}.weight".lstrip(".")
        for name, part in module.named_modules()
        if getattr(part, "original_name", "") == "Embedding"
    }
    bodies = [each.g for node in all_nodes(model.graph) for each in node.attribute if each.g.node]
    changed = False
    for graph in (model.graph, *bodies):
        for at, node in reversed(list(enumerate(graph.node))):
            if node.op_type == "Gather" and (node.input[0] in tables or _was_embedding(node)):
                for check in reversed(_checked(node.input[1], name := f"{node.output[0]}/index")):
                    graph.node.insert(at, check)
                node.input[1], changed = name, True
    if changed:
        path.write_bytes(model.SerializeToString())


def _was_embedding(node: onnx.NodeProto) -> bool:
    notes = {entry.key: entry.value for entry in node.metadata_props}
    return "aten.embedding.default" in notes.get("pkg.torch.onnx.fx_node", "")


def _checked(indices: str, name: str) -> list[onnx.NodeProto]:
    def constant(output: str, value: int) -> onnx.NodeProto:
        tensor = numpy_helper.from_array(np.array(value, np.int64))
        return helper.make_node("Constant", [], [output], value=tensor)

    wide, zero, past, negative = (f"{name}/{part}" for part in ("wide", "0", "past", "negative"))
    return [
        constant(zero, 0),
        constant(past, _PAST_ANY_TABLE),
        helper.make_node("Cast", [indices], [wide], to=onnx.TensorProto.INT64),
        helper.make_node("Less", [wide, zero], [negative]),
        helper.make_node("Where", [negative, past, wide], [name]),
    ]
