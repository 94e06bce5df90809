"""Asks the runtime's GPU accelerator, which answers only in its log.

Run as a module, this compiles a model, and can time it. That happens in a process of its own, so
that its log can be read and a graphics driver's crash costs nothing.
"""

import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outboard.errors import DeviceNotFoundError, ExecutionError
from outboard.v1.tensor_pb2 import TensorSpec
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.litert.formats.model_file import Subgraph

COMPILE_SECONDS = 300  # Limit: Seconds for the GPU accelerator to compile (EXECUTION_FAILED)
_REPORT = re.compile(
    r"not supported by GPU delegate:\n(?P<lines>.*?)\n"
    r"(?P<gpu>\d+|No) operations will run on the GPU"
    r"[^\n\d]*(?P<cpu>\d+) operations will run on the CPU",
    re.S,
)
_ADAPTER = re.compile(r"Selected adapter: (.*?), arch=")
#: Without the prefixes of the runtime's two loggers, or the lines that only name a source file.
_ERROR = re.compile(r"^(?:ERROR:|E\d+ [^]]*]|RuntimeError:|└) (?!ERROR|\[)(.*)", re.M)
_SOFTWARE = re.compile("llvmpipe|lavapipe|swiftshader", re.I)
_SECONDS = re.compile(r"^seconds (\S+)$", re.M)
_TIMED_RUNS = 20
_MAX_RANK = 4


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
    #: The best time of one run, if it was timed.
    seconds: float = 0


def is_software(adapter: str) -> bool:
    """Such a driver answers as a GPU would, but its speed says nothing of one."""
    return bool(_SOFTWARE.search(adapter))


def compile_model(model: Path | bytes, timed: bool = False) -> Compilation:
    if isinstance(model, bytes):
        stored = StoredFile([model])
        return compile_model(stored.path, timed)
    command = [sys.executable, "-P", "-m", __name__, str(model), str(_TIMED_RUNS * timed)]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=COMPILE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ExecutionError(
            f"the GPU accelerator took over {COMPILE_SECONDS} s to compile"
        ) from None
    log, adapter = done.stderr, _ADAPTER.search(done.stderr)
    outcome = done.stdout.strip().rpartition("\n")[2]
    if not adapter and not outcome.startswith("unloadable"):
        raise DeviceNotFoundError(
            "the GPU accelerator found no Vulkan driver on the worker; install one, or Mesa's "
            "lavapipe, which needs no GPU"
        )
    if not adapter or outcome not in ("True", "False"):
        cause = _cause(log[adapter.end() :] if adapter else log)
        raise ExecutionError(f"the GPU accelerator cannot compile this model: {cause}")
    reports, seconds = list(map(_report, _REPORT.finditer(log))), _SECONDS.search(done.stdout)
    return Compilation(adapter[1], outcome == "True", reports, float(seconds[1]) if seconds else 0)


def blame(report: Report, subgraph: Subgraph) -> dict[int, str]:
    """A refusal that ends with a tensor's name blames its nodes. Any other blames its op's nodes
    of too high a rank, or if there are none, all of them."""
    reasons: dict[int, str] = {}
    for op, reason in report.refusals:
        nodes = {n: _tensors(subgraph, n) for n, each in enumerate(subgraph.ops) if each == op}
        named = [n for n in nodes if any(reason.endswith(f" {t.name}") for t in nodes[n] if t.name)]
        deep = [n for n in nodes if any(len(t.shape) > _MAX_RANK for t in nodes[n])]
        for index in named or deep or nodes:
            reasons[index] = reasons.get(index) or reason
    return reasons


def _cause(log: str) -> str:
    if "only supports static-sized tensors" in log:
        return (
            "the size of a tensor is known only as it runs. If that follows from a dynamic input, "
            "fix its size with --input-shape, in 'outboard tflite optimize' or 'outboard convert'"
        )
    return " ".join(_ERROR.findall(log)[:4])


def _tensors(subgraph: Subgraph, index: int) -> list[TensorSpec]:
    node = subgraph.graph.nodes[index]
    return [subgraph.tensors[n].spec for n in (*node.inputs, *node.outputs) if n >= 0]


def _report(match: re.Match[str]) -> Report:
    lines = (
        re.fullmatch(r"([A-Z][A-Z0-9_]+)(?: ([^:]+))?:(.*)", line)
        for line in match["lines"].splitlines()
    )
    refusals = [(f"{m[1]}:{m[2]}" if m[2] else m[1], m[3].strip()) for m in lines if m]
    return Report(refusals, int(match["gpu"].replace("No", "0")), int(match["cpu"]))


def _main(path: str, runs: int) -> None:
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator

    try:
        model = CompiledModel.from_file(path, HardwareAccelerator.GPU | HardwareAccelerator.CPU)
    except RuntimeError as error:
        # A model that it cannot even read fails before any driver is looked for.
        print("failed" if "compiled_model" in str(error) else "unloadable")
        raise
    if runs:
        print("seconds", _best_time(model, runs))
    print(model.is_fully_accelerated(), flush=True)


def _best_time(model: Any, runs: int) -> float:
    inputs, outputs, times = model.create_input_buffers(0), model.create_output_buffers(0), []
    for _ in range(runs):
        start = time.perf_counter()
        model.run_by_index(0, inputs, outputs)
        outputs[0].read(1, outputs[0].get_tensor_details()["dtype"])  # Waits for the GPU.
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))
