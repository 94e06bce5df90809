"""Finds the nodes that a delegate takes, and why it leaves the others."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import parse_qsl

from outboard.errors import ExecutionError, InvalidArgumentError
from outboard.tflite.v1 import partition_pb2 as pb
from outboard.tflite.v1.tflite_pb2 import InterpreterOptions
from outboard_workers.core.common.inputs import choose
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.litert.base import interpreter
from outboard_workers.litert.formats.model_file import Subgraph
from outboard_workers.tflite.model.model import Model
from outboard_workers.tflite.partition import delegate_probe, gpu_probe, rules


@dataclass(frozen=True)
class Verdict:
    supported: frozenset[int]
    evidence: pb.Evidence.ValueType
    #: For unsupported nodes, where one is known.
    reasons: dict[int, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    #: The delegate's own limit, if the supported set does not already reflect it.
    max_partitions: int = 0


def find(
    support: pb.Support, ops: Sequence[str], model: Model | None, subgraph: int, context: Context
) -> Verdict:
    listed = bool(support.nodes or support.ops)
    ruled = [name for name in ("rules", "rules_file") if support.HasField(name)]
    if (ways := listed + len(ruled) + bool(support.delegate)) > 1:
        raise InvalidArgumentError("give only one of: nodes and ops, rules, or a delegate")
    if not (ruled or support.delegate):
        included = set(map(rules.op_named, support.ops))
        everything = not ways and bool(support.exclude_ops)
        by_op = (node for node, op in enumerate(ops) if everything or op in included)
        verdict = Verdict(frozenset((*support.nodes, *by_op)), pb.EVIDENCE_GIVEN)
    elif not model:
        raise InvalidArgumentError("rules and delegates need a model, not a bare graph")
    elif ruled:
        given = support.rules
        if support.HasField("rules_file"):
            given = rules.read(context.file(support.rules_file, "the rules file"))
        reasons = rules.judge(model.file.subgraphs[subgraph], given)
        verdict = Verdict(
            frozenset(range(len(ops))).difference(reasons), pb.EVIDENCE_RULES, reasons
        )
    else:
        verdict = _ask(support.delegate, model, subgraph)
    return _without(verdict, set(map(rules.op_named, support.exclude_ops)), ops)


def _without(verdict: Verdict, excluded: set[str], ops: Sequence[str]) -> Verdict:
    reasons = {node: f"{op} is excluded" for node, op in enumerate(ops) if op in excluded}
    if verdict.supported.isdisjoint(reasons):
        return verdict
    # What is left is no longer what the real delegate did.
    asked = verdict.evidence == pb.EVIDENCE_MEASURED
    return replace(
        verdict,
        supported=verdict.supported.difference(reasons),
        reasons=reasons | verdict.reasons,
        evidence=pb.EVIDENCE_GIVEN if asked else verdict.evidence,
    )


def _ask(name: str, model: Model, subgraph: int) -> Verdict:
    known = model.verdicts.get((name, subgraph))
    if isinstance(known, Verdict):
        return known
    library = choose({"xnnpack": "", "gpu": "", **_configured()}, name, "delegate")
    if name == "gpu" and not library:
        interpreter.require_current("ask the GPU accelerator")
        verdict = _from_log(gpu_probe.compile_model(model.path), model.file.subgraphs[subgraph])
    else:
        verdict = _measure(name, library, model, subgraph)
    model.verdicts[name, subgraph] = verdict
    return verdict


def _configured() -> dict[str, str]:
    entries = (
        each.strip().partition("=") for each in os.getenv("OUTBOARD_DELEGATES", "").split(",")
    )
    return {name: library for name, _, library in entries if library}


def _measure(name: str, library: str, model: Model, subgraph: int) -> Verdict:
    path, _, query = library.partition("?")
    notes = [f"asked of {interpreter.NAME} {interpreter.VERSION}, whose delegates give no reasons"]
    with failing_as(ExecutionError, f"the delegate {name!r} cannot be applied"):
        delegate = interpreter.load_delegate(path, dict(parse_qsl(query))) if library else None
        applied = interpreter.make_interpreter(model.path, InterpreterOptions(), delegate)
    try:
        applied.allocate_tensors()  # This is when the runtime applies XNNPACK.
    except (RuntimeError, ValueError) as error:
        notes.append(
            f"the model cannot run here, so this is the plan that stood when it failed: {error}"
        )
    taken = delegate_probe.delegated_nodes(applied, subgraph)
    return Verdict(frozenset(taken), pb.EVIDENCE_MEASURED, notes=notes)


def _from_log(compiled: gpu_probe.Compilation, subgraph: Subgraph) -> Verdict:
    everything = frozenset(range(len(subgraph.ops)))
    notes = [f"asked of {interpreter.NAME} {interpreter.VERSION}, on {compiled.adapter}"]
    if compiled.fully_accelerated and not compiled.reports:
        return Verdict(everything, pb.EVIDENCE_MEASURED, notes=notes)
    for report in compiled.reports:
        fits = report.gpu_nodes + report.cpu_nodes == len(everything)
        if fits and {op for op, _ in report.refusals} <= set(subgraph.ops):
            reasons = _blame(report, subgraph)
            notes.append(
                f"the accelerator runs {report.gpu_nodes} nodes on the GPU and {report.cpu_nodes} "
                "on the CPU. It names ops and not nodes, so this plan can blame too many"
            )
            supported = everything.difference(reasons)
            return Verdict(supported, pb.EVIDENCE_REPORTED, reasons, notes, max_partitions=1)
    notes.append("the accelerator's log refuses nothing in a subgraph of this size")
    return Verdict(everything, pb.EVIDENCE_REPORTED, notes=notes)


def _blame(report: gpu_probe.Report, subgraph: Subgraph) -> dict[int, str]:
    """A refusal that ends with a tensor's name blames its nodes. Any other blames the whole op."""
    reasons: dict[int, str] = {}
    for op, reason in report.refusals:
        nodes = [index for index, each in enumerate(subgraph.ops) if each == op]
        named = [index for index in nodes if reason.endswith(_tensor_names(subgraph, index))]
        for index in named or nodes:
            reasons[index] = reasons.get(index) or reason
    return reasons


def _tensor_names(subgraph: Subgraph, index: int) -> tuple[str, ...]:
    node = subgraph.graph.nodes[index]
    names = (subgraph.tensors[n].spec.name for n in (*node.inputs, *node.outputs) if n >= 0)
    return tuple(f" {name}" for name in names if name)
