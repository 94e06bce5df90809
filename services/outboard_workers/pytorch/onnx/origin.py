"""Checks an imported model against the ONNX file that it came from, as its owner has it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from outboard.v1.verification_pb2 import Verification
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.agreement import Values
from outboard_workers.core.runtime.trials import Run
from outboard_workers.core.runtime.verification import Verifier, skipped
from outboard_workers.interchange.graph import Graph
from outboard_workers.interchange.reference import Reference, as_given
from outboard_workers.interchange.traits import traits_of
from outboard_workers.pytorch.onnx.rewrites import in_eval_form


@dataclass(frozen=True)
class Origin:
    """It holds the weights a second time, so drop it after the check."""

    given: Graph
    upgraded: Graph
    #: The graph just before its last layers were changed, if the caller asked for that.
    with_old_head: Graph | None

    def check(
        self,
        verifier: Verifier,
        imported: Graph,
        model: Run,
        layers: Callable[[Values, Graph], Iterable[tuple[str, Array, Array]]],
    ) -> Verification:
        """``model`` runs ``imported``, and ``layers`` pairs its values with those of a graph."""
        if verifier.skip:
            return skipped()
        reference, warnings = as_given(in_eval_form(self.given), self.upgraded)
        was_freed = self.given.input_specs != imported.input_specs
        batch = self.given.input_specs[0].shape[0] if was_freed else 0
        source, traits = partial(_in_batches, reference.run, batch), traits_of(self.upgraded)
        if self.with_old_head:  # The file has no such outputs, so it takes two steps.
            before = partial(_in_batches, Reference(self.with_old_head).run, batch)
            verifier.check(source, before, lambda _: (), traits)
            report = verifier.check(
                Reference(imported).run, model, lambda sample: layers(sample, imported), traits
            )
        else:
            report = verifier.check(
                source, model, lambda each: layers(_rows(each, 0, batch), reference.graph), traits
            )
        report.warnings.extend(warnings)
        return report


def _in_batches(run: Run, batch: int, sample: Values) -> Values:
    """The file may take only one batch size, where the model takes any. 0: it takes the same."""
    if not batch:
        return run(sample)
    count = len(next(iter(sample.values())))
    parts = [run(_rows(sample, start, batch)) for start in range(0, count, batch)]
    return {name: np.concatenate([each[name] for each in parts])[:count] for name in parts[0]}


def _rows(sample: Values, start: int, count: int) -> Values:
    """Past the end, the first ones are repeated."""
    rows = range(start, start + count)
    return {name: a.take(rows, 0, mode="wrap") for name, a in sample.items()} if count else sample
