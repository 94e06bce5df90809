"""Finds the nodes that a delegate takes, and why it leaves the others."""

from collections.abc import Sequence
from dataclasses import replace

from outboard.errors import InvalidArgumentError
from outboard.tflite.v1 import partition_pb2 as pb
from outboard_workers.core.runtime.context import Context
from outboard_workers.litert.formats.model_file import Flatbuffer
from outboard_workers.tflite.model.model import Model
from outboard_workers.tflite.partition import rules, targets
from outboard_workers.tflite.partition.targets import Target, Verdict


def find(
    support: pb.Support, ops: Sequence[str], model: Model | None, subgraph: int, context: Context
) -> tuple[Verdict, Target | None]:
    """And the target that was asked, if one was."""
    target: Target | None = None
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
        (verdict,) = (target := targets.Described(given)).judge(model.file, subgraph)
    else:
        verdict = _ask(target := targets.named(support.delegate), model, subgraph)
    return _without(verdict, set(map(rules.op_named, support.exclude_ops)), ops), target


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


def _ask(target: Target, model: Model, subgraph: int) -> Verdict:
    known = model.verdicts.get((target.name, subgraph))
    if isinstance(known, Verdict):
        return known
    (verdict,) = target.judge(Flatbuffer(model.path), subgraph)
    model.verdicts[target.name, subgraph] = verdict
    return verdict
