"""Asks Arm's vela compiler which nodes an Ethos-U NPU takes.

The nodes that it leaves to the CPU are still in the file that it writes, and its log says why.
"""

import csv
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from outboard.errors import ExecutionError, UnsupportedError
from outboard.wire.durations import format_milliseconds
from outboard_workers.litert.base import interpreter
from outboard_workers.litert.formats.model_file import Flatbuffer

if not interpreter.IS_LEGACY:
    from outboard_workers.litert.formats import packing

_MACS = {"55": (32, 64, 128, 256), "65": (256, 512), "85": (128, 256, 512, 1024, 2048)}
#: vela's name for each of ours.
ACCELERATORS = {"ethos-u": "ethos-u55-256"} | {
    name: name for name in (f"ethos-u{n}-{macs}" for n, sizes in _MACS.items() for macs in sizes)
}
_COMPILE_SECONDS = 600  # Limit: Seconds for vela to compile (EXECUTION_FAILED)
_REFUSAL = re.compile(r"ofm: '(?P<tensor>t\d+_\d+)[^\n]*\nReason: (?P<why>.*?)\n\n", re.S)
_NPU_OP = "CUSTOM:ethos-u"


@dataclass(frozen=True)
class Compilation:
    #: For each subgraph, the nodes that stay on the CPU, and why, if it said.
    refusals: list[dict[int, str]]
    summary: str


def installed_version() -> str:
    interpreter.require_current("ask vela")
    try:
        return metadata.version("ethos-u-vela")
    except metadata.PackageNotFoundError:
        raise UnsupportedError(
            "an Ethos-U needs Arm's vela compiler on the worker; pip install 'outboard[ethos-u]'"
        ) from None


def compile_model(file: Flatbuffer, accelerator: str) -> Compilation:
    version = installed_version()
    if any(_NPU_OP in each.ops for each in file.subgraphs):
        raise UnsupportedError("vela has already compiled this model; give the file from before")
    model = packing.unpack(file)
    for index, graph in enumerate(model.subgraphs):  # It knows a node only by its result's name.
        for number, tensor in enumerate(graph.numbered):
            tensor.name = f"t{index}_{number}"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "model.tflite").write_bytes(packing.pack(model))
        log = _run(folder, ACCELERATORS[accelerator])
        on_cpu = _results_on_cpu(Flatbuffer((folder / "model_vela.tflite").read_bytes()))
        (figures,) = csv.DictReader(next(folder.glob("*.csv")).read_text().splitlines())
    said = {match["tensor"]: _one_line(match["why"]) for match in _REFUSAL.finditer(log)}
    refusals = [
        {
            place: next((said[t.name] for t in node.outputs if t.name in said), "")
            for place, node in enumerate(graph.nodes)
            if any((node.op, t.name) in on_cpu for t in node.outputs)
            or (not node.outputs and (node.op, "") in on_cpu)
        }
        for graph in model.subgraphs
    ]
    summary = (
        f"vela {version} estimates {format_milliseconds(float(figures['inference_time']))} and "
        f"{float(figures['sram_memory_used']):.0f} KiB of SRAM on an {ACCELERATORS[accelerator]}, "
        "apart from the nodes on the CPU"
    )
    return Compilation(refusals, summary)


def _run(folder: Path, accelerator: str) -> str:
    command = [sys.executable, "-P", "-m", "ethosu.vela", "model.tflite", "--output-dir", "."]
    try:
        done = subprocess.run(
            [*command, "--accelerator-config", accelerator],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_COMPILE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ExecutionError(f"vela took over {_COMPILE_SECONDS} s to compile") from None
    if done.returncode or not (folder / "model_vela.tflite").exists():
        cause = done.stdout.strip().rpartition("\n")[2] or f"it ended with {done.returncode}"
        raise ExecutionError(f"vela cannot compile this model: {cause}")
    return done.stdout


def _results_on_cpu(compiled: Flatbuffer) -> set[tuple[str, str]]:
    """Each op that is left, with the name of a tensor that it makes, or "" if it makes none."""
    return {
        (op, name)
        for graph in compiled.subgraphs
        for op, node in zip(graph.ops, graph.graph.nodes, strict=True)
        for name in [graph.tensors[number].spec.name for number in node.outputs] or [""]
    }


def _one_line(reason: str) -> str:
    return re.sub(r" ?\(t\d+_\w+\)", "", "; ".join(line.rstrip(".") for line in reason.split("\n")))
