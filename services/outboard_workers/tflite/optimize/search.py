"""Asks the target, rewrites all that it refuses, and asks again."""

from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import islice

from outboard.errors import ExecutionError
from outboard_workers.litert.formats.editable import EditableModel, Node
from outboard_workers.tflite.optimize.repair import Repair, Replacement, fitting
from outboard_workers.tflite.optimize.trial import Trial
from outboard_workers.tflite.partition.targets import Target
from outboard_workers.tflite.rewrites.builder import Surroundings
from outboard_workers.tflite.rewrites.catalog import REWRITES

#: Each costs one question to the target, however many nodes it changes.
_MAX_ROUNDS = 24


class Search:
    def __init__(
        self,
        base: EditableModel,
        target: Target,
        banned: Collection[str],
        between: Callable[[], None],
    ) -> None:
        self._base, self._target, self._between = base, target, between
        self._rewrites = [each for each in REWRITES if each.name not in banned]
        self._graphs = [
            (Surroundings(base, graph), {node: place for place, node in enumerate(graph.nodes)})
            for graph in base.subgraphs
        ]
        self.repairs: dict[Node, Repair] = {}

    def run(self) -> Trial:
        trial, taken = self._ask([]), list[Replacement]()
        with suppress(ExecutionError):  # It cannot compile a new form, so those that it took stand.
            for _ in range(_MAX_ROUNDS):
                revised = {each: each.revise(trial.refused) for each in self.repairs.values()}
                taken = [r.replacement for r in revised if r.replacement and not revised[r]]
                if not (self._start_repairs(trial.refused) or any(revised.values())):
                    return self._pruned(trial)
                trial = self._ask([r.replacement for r in self.repairs.values() if r.replacement])
        return self._pruned(self._ask(taken))

    def _start_repairs(self, refused: Collection[Node]) -> bool:
        started = False
        for surroundings, places in self._graphs:
            for node in (each for each in places if each not in self.repairs):
                sources = filter(None, map(surroundings.producers.get, node.operands))
                after = {each.op for each in sources if each in refused}
                first = fitting(self._rewrites, node, after) if after else []
                first += fitting(self._rewrites, node) if node in refused else []
                if first:
                    self._between()
                    repair = self.repairs[node] = Repair(node, surroundings, places)
                    repair.start(first, self._rewrites)
                    started |= bool(repair.replacement)
        return started

    def _pruned(self, trial: Trial) -> Trial:
        for group in list(islice(trial.doubtful(), _MAX_ROUNDS)):
            without = self._ask([each for each in trial.replacements if each not in group])
            if without.cost <= trial.cost:
                trial = without
                for each in group:
                    self.repairs[each.old].obstacle = f"{each.rewrites[0]} gains nothing here"
        return trial

    def _ask(self, replacements: list[Replacement]) -> Trial:
        self._between()
        return Trial(self._base, replacements, self._target)
