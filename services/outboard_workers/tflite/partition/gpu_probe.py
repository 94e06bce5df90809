"""Asks the runtime's GPU accelerator, which answers only in its log.

Run as a module, this compiles a model. That happens in a process of its own, so that its log can be
read and a graphics driver's crash costs nothing.
"""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from outboard.errors import DeviceNotFoundError, ExecutionError

_COMPILE_SECONDS = 300  # Limit: Seconds for the GPU accelerator to compile (EXECUTION_FAILED)
_REPORT = re.compile(
    r"not supported by GPU delegate:\n(?P<lines>.*?)\n"
    r"(?P<gpu>\d+|No) operations will run on the GPU"
    r"[^\n\d]*(?P<cpu>\d+) operations will run on the CPU",
    re.S,
)
_ADAPTER = re.compile(r"Selected adapter: (.*?), arch=")


@dataclass(frozen=True)
class Report:
    """What the accelerator said about one subgraph, which it does not name."""

    #: Each op that it refused, and why.
    refusals: list[tuple[str, str]]
    gpu_nodes: int
    cpu_nodes: int


@dataclass(frozen=True)
class Compilation:
    adapter: str
    fully_accelerated: bool
    reports: list[Report]


def compile_model(path: Path) -> Compilation:
    command = [sys.executable, "-P", "-m", __name__, str(path)]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_COMPILE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ExecutionError(
            f"the GPU accelerator took over {_COMPILE_SECONDS} s to compile"
        ) from None
    log, adapter = done.stderr, _ADAPTER.search(done.stderr)
    outcome = done.stdout.strip().rpartition("\n")[2]
    if not adapter and not outcome.startswith("unloadable"):
        raise DeviceNotFoundError(
            "the GPU accelerator found no Vulkan driver on the worker; install one, or Mesa's "
            "lavapipe, which needs no GPU"
        )
    if not adapter or outcome not in ("True", "False"):
        causes = [
            line for line in log.splitlines() if line.startswith(("ERROR", "RuntimeError", "└"))
        ]
        raise ExecutionError(
            f"the GPU accelerator cannot compile this model: {' '.join(causes[-4:])}"
        )
    return Compilation(adapter[1], outcome == "True", list(map(_report, _REPORT.finditer(log))))


def _report(match: re.Match[str]) -> Report:
    lines = (
        re.fullmatch(r"([A-Z][A-Z0-9_]+)(?: ([^:]+))?:(.*)", line)
        for line in match["lines"].splitlines()
    )
    refusals = [(f"{m[1]}:{m[2]}" if m[2] else m[1], m[3].strip()) for m in lines if m]
    return Report(refusals, int(match["gpu"].replace("No", "0")), int(match["cpu"]))


def _main(path: str) -> None:
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator

    try:
        model = CompiledModel.from_file(path, HardwareAccelerator.GPU | HardwareAccelerator.CPU)
    except RuntimeError as error:
        # A model that it cannot even read fails before any driver is looked for.
        print("failed" if "compiled_model" in str(error) else "unloadable")
        raise
    print(model.is_fully_accelerated(), flush=True)


if __name__ == "__main__":
    _main(sys.argv[1])
