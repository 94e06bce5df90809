"""Finds the nodes that a delegate takes, and why it leaves the others."""

from collections.abc import Sequence
from dataclasses import replace

from outboard.errors import InvalidArgumentError
from outboard.tflite.v1 import partition_pb2 as pb
from outboard_workers.core.runtime.context import Context
from outboard_workers.litert.formats.model_file import Flatbuffer
from outboard_workers.tflite.model.model import Model
from outboard_workers.tflite.partition import causes, rules, targets
from outboard_workers.tflite.partition.targets import Verdict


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
        (verdict,) = targets.Described(given).judge(model.file, subgraph)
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
    target, file = targets.named(name), Flatbuffer(model.path)
    (verdict,) = target.judge(file, subgraph)
    verdict = replace(verdict, reasons=causes.find(target, file, subgraph, verdict))
    model.verdicts[name, subgraph] = verdict
    return verdict
