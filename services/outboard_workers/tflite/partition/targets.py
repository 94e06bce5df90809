"""What a model is meant to run on. Each target says which of a file's nodes it takes."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl

from outboard.errors import ExecutionError
from outboard.tflite.v1 import partition_pb2 as pb
from outboard.tflite.v1.tflite_pb2 import InterpreterOptions
from outboard_workers.core.common.inputs import choose
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.litert.base import interpreter
from outboard_workers.litert.formats.model_file import Flatbuffer, Subgraph
from outboard_workers.tflite.partition import delegate_probe, gpu_probe, rules, vela_probe

_RUNTIME = f"{interpreter.NAME} {interpreter.VERSION}"


@dataclass(frozen=True)
class Verdict:
    supported: frozenset[int]
    evidence: pb.Evidence.ValueType
    #: What the target itself said of unsupported nodes. ``causes.find`` completes it.
    reasons: dict[int, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    #: The delegate's own limit, if the supported set does not already reflect it.
    max_partitions: int = 0


class Target(ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    def judge(self, file: Flatbuffer, subgraph: int | None = None) -> list[Verdict]:
        """Which nodes it takes, in one subgraph or in each. ``Flatbuffer`` takes bytes too."""
        return self._judge(file, file.subgraphs if subgraph is None else [file.subgraphs[subgraph]])

    @abstractmethod
    def _judge(self, file: Flatbuffer, subgraphs: Sequence[Subgraph]) -> list[Verdict]: ...


def named(name: str) -> Target:
    """The operator's libraries come before our own names."""
    known: dict[str, Target] = {"xnnpack": Delegate("xnnpack"), "gpu": Gpu("gpu")}
    known |= {each: EthosU(each) for each in vela_probe.ACCELERATORS}
    for entry in os.getenv("OUTBOARD_DELEGATES", "").split(","):
        alias, _, library = entry.strip().partition("=")
        if library:
            known[alias] = Delegate(alias, library)
    if isinstance(found := choose(known, name, "delegate"), EthosU):
        vela_probe.installed_version()  # Refuses now, and not after other work.
    return found


class Described(Target):
    """An accelerator as a user's rules describe it."""

    def __init__(self, given: pb.Rules) -> None:
        super().__init__("the rules")
        self._rules = given

    def _judge(self, file: Flatbuffer, subgraphs: Sequence[Subgraph]) -> list[Verdict]:
        found = ((each, rules.judge(each, self._rules)) for each in subgraphs)
        return [Verdict(_all_but(each, said), pb.EVIDENCE_RULES, said) for each, said in found]


class Delegate(Target):
    """XNNPACK, or a library. It is applied, and the runtime's plan is read back."""

    def __init__(self, name: str, library: str = "") -> None:
        super().__init__(name)
        self.library = library

    def load(self) -> Any:
        """For one interpreter. None for XNNPACK, which the runtime applies by itself."""
        path, _, query = self.library.partition("?")
        with failing_as(ExecutionError, f"the delegate {self.name!r} cannot be applied"):
            return interpreter.load_delegate(path, dict(parse_qsl(query))) if path else None

    def _judge(self, file: Flatbuffer, subgraphs: Sequence[Subgraph]) -> list[Verdict]:
        notes = [f"asked of {_RUNTIME}"]
        with failing_as(ExecutionError, f"the delegate {self.name!r} cannot be applied"):
            applied = interpreter.make_interpreter(file.source, InterpreterOptions(), self.load())
        try:
            applied.allocate_tensors()  # This is when the runtime applies XNNPACK.
        except (RuntimeError, ValueError) as error:
            notes.append(
                f"the model cannot run here, so this is the plan that stood when it failed: {error}"
            )
        taken = (delegate_probe.delegated_nodes(applied, each.index) for each in subgraphs)
        return [Verdict(frozenset(each), pb.EVIDENCE_MEASURED, notes=notes) for each in taken]


class Gpu(Target):
    #: The adapter that last answered.
    adapter = ""

    def _judge(self, file: Flatbuffer, subgraphs: Sequence[Subgraph]) -> list[Verdict]:
        interpreter.require_current("ask the GPU accelerator")
        compiled = gpu_probe.compile_model(file.source)
        self.adapter = compiled.adapter
        return [_from_log(compiled, each) for each in subgraphs]


class EthosU(Target):
    """An Arm Ethos-U NPU, for which the vela compiler answers."""

    def _judge(self, file: Flatbuffer, subgraphs: Sequence[Subgraph]) -> list[Verdict]:
        compiled = vela_probe.compile_model(file, self.name)
        return [
            Verdict(_all_but(each, said), pb.EVIDENCE_MEASURED, said, [compiled.summary])
            for each, said in ((each, compiled.refusals[each.index]) for each in subgraphs)
        ]


def _from_log(compiled: gpu_probe.Compilation, subgraph: Subgraph) -> Verdict:
    everything = _all_but(subgraph, {})
    notes = [f"asked of {_RUNTIME}, on {compiled.adapter}"]
    if compiled.fully_accelerated and not compiled.reports:
        return Verdict(everything, pb.EVIDENCE_MEASURED, notes=notes)
    for report in compiled.reports:
        fits = report.gpu_nodes + report.cpu_nodes == len(everything)
        if fits and {op for op, _ in report.refusals} <= set(subgraph.ops):
            reasons = gpu_probe.blame(report, subgraph)
            notes.append(
                f"the accelerator runs {report.gpu_nodes} nodes on the GPU and {report.cpu_nodes} "
                "on the CPU. It names ops and not nodes, so this plan can blame too many"
            )
            supported = _all_but(subgraph, reasons)
            return Verdict(supported, pb.EVIDENCE_REPORTED, reasons, notes, max_partitions=1)
    notes.append("the accelerator's log refuses nothing in a subgraph of this size")
    return Verdict(everything, pb.EVIDENCE_REPORTED, notes=notes)


def _all_but(subgraph: Subgraph, refused: dict[int, str]) -> frozenset[int]:
    return frozenset(range(len(subgraph.ops))).difference(refused)
