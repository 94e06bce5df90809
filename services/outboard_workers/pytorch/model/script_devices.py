"""Moves the devices that a TorchScript module's code names. A trace has one for each x.device."""

from collections.abc import Iterator
from typing import Any

import torch

from outboard_workers.pytorch.base import private_api


def move(module: torch.nn.Module, device: torch.device) -> None:
    """Before its first call. Code that names a GPU and the CPU means the CPU where it says so."""
    uses = [
        (method.graph, node, position, named)
        for part in module.modules()
        for method in private_api.script_methods(part).values()
        for node in _nodes(method.graph)
        for position, named in _device_arguments(node)
    ]
    on_gpu = [each for each in uses if each[-1].type != "cpu"]
    for graph, node, position, named in on_gpu or uses:
        if named != device:
            constant = graph.insertConstant(device)
            constant.node().moveBefore(node)
            node.replaceInput(position, constant)


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _device_arguments(node: Any) -> Iterator[tuple[int, torch.device]]:
    """Those that say where a result goes, and not those that are compared."""
    if not (node.kind().startswith("aten::") and node.outputsSize()):
        return
    if node.outputsAt(0).type().kind() != "TensorType":
        return
    for position, value in enumerate(node.inputs()):
        if value.type().kind() == "DeviceObjType":
            source = value.node()
            named = (source.inputsAt(0) if source.kind() == "aten::device" else value).toIValue()
            if named is not None:
                yield position, torch.device(named)
