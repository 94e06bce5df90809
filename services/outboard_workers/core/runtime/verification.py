"""Holds a converted model to its source, by running both on the same inputs."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from outboard.errors import (
    ConversionDivergedError,
    ExecutionError,
    InvalidArgumentError,
    UnsupportedError,
)
from outboard.v1.tensor_pb2 import Tensor, TensorSpec
from outboard.v1.verification_pb2 import OutputDifference, Verification, VerifyOptions
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.core.runtime.sample_inputs import candidate_inputs
from outboard_workers.core.runtime.stacked_samples import calls_in

Values: TypeAlias = Mapping[str, Array]
Run: TypeAlias = Callable[[Values], Values]
#: For one sample, each layer's name, its value in the source, and its converted value, in order.
Layers: TypeAlias = Callable[[Values], Iterable[tuple[str, Array, Array]]]

TOLERANCE = 1e-4
#: With no tolerance, an output whose relative difference is past this gets a warning.
_SUSPECT = 0.25


class Verifier:
    """Made before a conversion starts, so that a wrong sample costs no work."""

    def __init__(
        self,
        options: VerifyOptions,
        inputs: Sequence[TensorSpec],
        context: Context | None,
        *,
        tolerance: float = TOLERANCE,
        bind: Callable[[Sequence[Tensor]], Values] | None = None,
    ) -> None:
        """``tolerance`` is the default. ``bind`` is for inputs that have aliases or defaults."""
        self.tolerance = options.tolerance if options.HasField("tolerance") else tolerance
        if not self.tolerance >= 0:
            raise InvalidArgumentError(f"the tolerance must be 0 or more, not {self.tolerance}")
        self._inputs, self._skip = inputs, options.skip
        self._check_cancelled = context.check_cancelled if context else lambda: None
        #: The caller's.
        self.samples: list[Values] = []
        for sample in options.samples:
            assert context, "only a lease's request has samples"
            calls = calls_in(sample, inputs, context)
            self.samples += map(bind or partial(_bind, inputs, context), calls)

    def check(
        self, source: Run, converted: Run, layers: Layers, scores: Collection[str] = ()
    ) -> Verification:
        """Compares the outputs that ``source`` gives. ``layers`` runs only if they diverge.

        ``scores`` are outputs that range up to 1, and are measured against that.
        """
        if self._skip:
            return Verification(not_verified="verification was skipped")
        try:
            truths = list(self._truths(source))
        except (ExecutionError, UnsupportedError) as error:
            if self.samples:
                raise
            return unverified(f"on random inputs, {error.message}; give samples")
        results = []
        for sample, _ in truths:
            self._check_cancelled()
            results.append(_run(converted, sample, "the converted model failed"))
        outputs = [
            compare(name, [truth[name] for _, truth in truths], [each[name] for each in results])
            for name in truths[0][1]
        ]
        for output in outputs:
            if output.name in scores:
                output.difference = output.max_absolute
        worst = max(outputs, key=lambda output: output.difference, default=OutputDifference())
        if worst.difference > self.tolerance:
            gaps = [
                compare("", [truth[worst.name]], [result[worst.name]]).max_absolute
                for (_, truth), result in zip(truths, results, strict=True)
            ]
            raise self._divergence(worst, layers, truths[int(np.argmax(gaps))][0])
        return Verification(
            difference=worst.difference,
            tolerance=self.tolerance,
            outputs=outputs,
            samples=len(self.samples),
            warnings=(
                f"output {each.name!r} differs from the source's by {each.relative:.0%} of its "
                "norm, so the converted model may give wrong answers"
                for each in outputs
                if self.tolerance == math.inf and each.relative > _SUSPECT
            ),
        )

    def _truths(self, source: Run) -> Iterator[tuple[Values, Values]]:
        for sample in self.samples:
            self._check_cancelled()
            yield sample, _run(source, sample, "the source model failed")
        if not self.samples:
            yield self._random_truth(source)

    def _random_truth(self, source: Run) -> tuple[Values, Values]:
        failure = ExecutionError("none could be made small enough")
        for sample in candidate_inputs(self._inputs):
            self._check_cancelled()
            try:
                truth = _run(source, sample, "the source model failed")
            except ExecutionError as error:
                failure = error
                continue
            if not any(map(_has_nan, truth.values())):  # NaNs would agree, whatever made them.
                return sample, truth
            failure = ExecutionError("the source model gave NaN")
        raise failure

    def _divergence(
        self, output: OutputDifference, layers: Layers, sample: Values
    ) -> ConversionDivergedError:
        message = (
            f"the converted model's output {output.name!r} differs from the source's by "
            f"{output.difference:.3g} of its largest value, past the tolerance {self.tolerance:g}"
        )
        metadata = {"output": output.name, "difference": repr(output.difference)}
        try:
            with failing_as(ExecutionError, "its layers could not be compared"):
                gaps = ((n, compare(n, [a], [b]).difference) for n, a, b in layers(sample))
                first = next((each for each in gaps if each[1] > self.tolerance), None)
        except (ExecutionError, UnsupportedError) as error:
            return ConversionDivergedError(f"{message}; {error.message}", metadata)
        layer, difference = first or (output.name, output.difference)
        return ConversionDivergedError(
            f"{message}; the first layer to diverge is {layer!r}, by {difference:.3g}. "
            "Give real samples, or a larger tolerance to accept it",
            {**metadata, "layer": layer},
        )


def unverified(why: str) -> Verification:
    return Verification(not_verified=why, warnings=[f"the conversion is not verified: {why}"])


def compare(name: str, wanted: Sequence[Array], got: Sequence[Array]) -> OutputDifference:
    """One output, over several samples."""
    if [np.shape(each) for each in wanted] != [np.shape(each) for each in got]:
        far = math.inf
        return OutputDifference(
            name=name, difference=far, max_absolute=far, mean_absolute=far, relative=far
        )
    truth, result = (np.concatenate([np.ravel(each) for each in side]) for side in (wanted, got))
    if truth.dtype.kind in "OSU":
        gaps, truth = (truth != result).astype(np.float64), np.ones(truth.size)
    else:
        wide = np.complex128 if truth.dtype.kind == "c" else np.float64
        truth, result = truth.astype(wide), result.astype(wide)
        agree = (truth == result) | (np.isnan(truth) & np.isnan(result))
        with np.errstate(all="ignore"):
            gaps = np.where(agree, 0, np.abs(truth - result))
        gaps[np.isnan(gaps)] = np.inf
    magnitudes = np.abs(truth[np.isfinite(truth)])
    with np.errstate(over="ignore"):
        return OutputDifference(
            name=name,
            difference=_share(gaps.max(initial=0), magnitudes.max(initial=0)),
            max_absolute=gaps.max(initial=0),
            mean_absolute=gaps.sum() / max(gaps.size, 1),
            relative=_share(float(np.linalg.norm(gaps)), float(np.linalg.norm(magnitudes))),
        )


def _bind(specs: Sequence[TensorSpec], context: Context, given: Sequence[Tensor]) -> Values:
    arrays = context.bind_inputs(specs, given)
    return {spec.name: array for spec, array in zip(specs, arrays, strict=True)}


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.inf if part else 0.0


def _run(model: Run, sample: Values, what: str) -> Values:
    with failing_as(ExecutionError, what):  # Copied, as a runtime may reuse its buffers.
        return {  # A scalar string comes as bytes, whose trailing NULs only an object keeps.
            name: np.array(value, object if isinstance(value, bytes) else None)
            for name, value in model(sample).items()
        }


def _has_nan(array: Array) -> bool:
    return array.dtype.kind in "fc" and bool(np.isnan(array).any())
