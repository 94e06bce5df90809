"""Moves a torch.export program from the device that it was exported on to any other."""

import io
import re
import shutil
import zipfile
from pathlib import Path

import torch
from torch.export.passes import move_to_device_pass

from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.pytorch.base import private_api

_NAMES_DEVICES = re.compile(r"/models/[^/]*\.json$|_config\.json$")
_ACCELERATOR = re.compile(rb'\{"type": "(?!cpu"|meta")(\w+)", "index": (?:null|[0-9]+)\}')
_CPU = b'{"type": "cpu", "index": null}'


def recorded_on(path: Path) -> str:
    """The type of the device, such as "cuda"."""
    with zipfile.ZipFile(path) as archive:
        for name in filter(_NAMES_DEVICES.search, archive.namelist()):
            if found := _ACCELERATOR.search(archive.read(name)):
                return found[1].decode()
    return "cpu"


def for_cpu(path: Path) -> StoredFile:
    """A copy of a screened file. PyTorch's loader would put each tensor where it once was."""
    copy = StoredFile()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy.path, "w") as new:
        for name in archive.namelist():
            with archive.open(name) as source, new.open(name, "w", force_zip64=True) as destination:
                if _NAMES_DEVICES.search(name):
                    destination.write(_ACCELERATOR.sub(_CPU, source.read()))
                elif "/data/sample_inputs/" in name and (content := source.read()):
                    samples = torch.load(io.BytesIO(content), "cpu", weights_only=True)
                    torch.save(samples, saved := io.BytesIO())
                    destination.write(saved.getbuffer())
                else:
                    shutil.copyfileobj(source, destination)
    return copy


def moved(
    program: torch.export.ExportedProgram, recorded: str, device: torch.device
) -> torch.export.ExportedProgram:
    """PyTorch's pass leaves autocast regions, which then no longer apply to the model's ops."""
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                if private_api.is_autocast_region(node.target):
                    kind, _, enabled, *_ = node.args
                    if kind == recorded or not enabled:
                        node.update_arg(0, device.type)
    program = move_to_device_pass(program, device)
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            part.recompile()
    return program
