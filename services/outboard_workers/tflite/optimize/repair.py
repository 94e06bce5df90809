"""Tries rewrites for one refused node, and for their refused nodes in turn, depth first."""

import enum
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from outboard_workers.litert.formats.editable import Node
from outboard_workers.tflite.optimize.node_check import NodeCheck
from outboard_workers.tflite.rewrites.builder import (
    PORTABLE_RANK,
    Builder,
    Inapplicable,
    Surroundings,
)
from outboard_workers.tflite.rewrites.registry import Rewrite

#: What a rewrite raises for a node that lacks what its op requires. The runtime checks late.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class _Outcome(enum.Enum):
    TAKEN = enum.auto()
    CHANGED = enum.auto()
    FAILED = enum.auto()


@dataclass(eq=False)
class _Attempt:
    node: Node
    untried: list[Rewrite]
    #: What its own nodes may use: none that led here, which could go round for ever.
    allowed: Sequence[Rewrite]
    rewrite: Rewrite | None = None
    consulted: Sequence[Node] = ()
    parts: Sequence["_Attempt"] = ()
    #: Whether the target may refuse it, and the whole model still gain.
    optional: bool = False

    def walk(self) -> Iterator["_Attempt"]:
        yield self
        for part in self.parts:
            yield from part.walk()


@dataclass(frozen=True, eq=False)
class Replacement:
    old: Node
    new: Sequence[Node]
    #: The rewrite of the old node itself, and then any of its new nodes.
    rewrites: Sequence[str]
    check: NodeCheck
    #: What ``check`` found.
    error: float | None


@dataclass(eq=False)
class Repair:
    node: Node
    surroundings: Surroundings
    #: The position of each node of the subgraph.
    places: Mapping[Node, int]
    #: Its present form, which the target may not have seen yet.
    replacement: Replacement | None = None
    #: Why the last rewrite that fitted, or nearly did, was given up.
    obstacle: str = ""
    _root: _Attempt = field(init=False)

    def start(self, first: list[Rewrite], allowed: Sequence[Rewrite]) -> None:
        self._root = _Attempt(self.node, first, allowed)
        self._try_next(self._root)

    def revise(self, refused: Collection[Node]) -> bool:
        """Moves on from what the target refused. Returns whether anything changed."""
        return bool(self.replacement) and self._revise(self._root, refused) is not _Outcome.TAKEN

    def _revise(self, attempt: _Attempt, refused: Collection[Node]) -> _Outcome:
        if attempt.rewrite:
            outcomes = [self._revise(part, refused) for part in attempt.parts]
            if _Outcome.FAILED not in outcomes:
                return _Outcome.CHANGED if _Outcome.CHANGED in outcomes else _Outcome.TAKEN
            ops = (
                p.node.op
                for p, o in zip(attempt.parts, outcomes, strict=True)
                if o is _Outcome.FAILED
            )
            self.obstacle = f"{attempt.rewrite.name} needs a {next(ops)} that is refused too"
        elif attempt.optional or attempt.node not in refused:
            return _Outcome.TAKEN
        return _Outcome.CHANGED if self._try_next(attempt) else _Outcome.FAILED

    def _try_next(self, attempt: _Attempt) -> bool:
        while attempt.untried:
            rewrite, builder = attempt.untried.pop(0), Builder(attempt.node, self.surroundings)
            try:
                rewrite.apply(builder)
            except Inapplicable as cause:
                self.obstacle = str(cause) or self.obstacle
                continue
            except _MALFORMED:
                self.obstacle = f"{rewrite.name} cannot read its operands or options"
                continue
            allowed = [each for each in attempt.allowed if each is not rewrite]
            attempt.rewrite, attempt.consulted = rewrite, builder.consulted
            attempt.parts = [
                _Attempt(
                    node, fitting(allowed, node), allowed, optional=_is_optional(node, builder)
                )
                for node in builder.nodes
            ]
            self.replacement = self._checked()
            if (self.replacement.error or 0) <= 1:
                return True
            self.obstacle = f"{rewrite.name} does not give its results closely enough"
        attempt.rewrite, attempt.consulted, attempt.parts = None, (), ()
        self.replacement = None  # Unless a rewrite further up has another form.
        return False

    def _checked(self) -> Replacement:
        attempts = list(self._root.walk())
        new = [each.node for each in attempts if not each.rewrite]
        earlier = sorted(
            {n for each in attempts for n in each.consulted}, key=self.places.__getitem__
        )
        check = NodeCheck(self.surroundings.model, earlier, self.node, new)
        names = dict.fromkeys(each.rewrite.name for each in attempts if each.rewrite)
        return Replacement(self.node, new, list(names), check, check.error())


def fitting(rewrites: Sequence[Rewrite], node: Node, after: Collection[str] = ()) -> list[Rewrite]:
    """Those for a refused node or, with ``after``, for one that reads from these refused ops."""
    return [
        each
        for each in rewrites
        if node.op in each.ops
        and (any(op in after for op in each.after) if after else not each.after)
    ]


def _is_optional(node: Node, builder: Builder) -> bool:
    """A RESHAPE to or from many dimensions goes once the node beside it is rewritten too."""
    rank = max(len(each.shape) for each in (*node.operands, *node.outputs))
    return node in builder.for_cpu or (node.op == "RESHAPE" and rank > PORTABLE_RANK)
