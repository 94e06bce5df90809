"""Holds a converted model to its source, by running both on the same inputs."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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
from outboard_workers.core.runtime import quantized_quality
from outboard_workers.core.runtime.agreement import (
    TOLERANCE,
    Values,
    class_scores,
    compare,
    compare_outputs,
)
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.core.runtime.sample_inputs import candidate_inputs
from outboard_workers.core.runtime.stacked_samples import calls_in

Run: TypeAlias = Callable[[Values], Values]
#: For one sample, each layer's name, its value in the source, and its converted value, in order.
Layers: TypeAlias = Callable[[Values], Iterable[tuple[str, Array, Array]]]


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
        """``bind`` is for inputs that have aliases or defaults.

        ``tolerance`` is the default: see ``agreement.tolerance_for``. For quantization it is
        infinite, and then only a result that is plainly broken is refused.
        """
        self._by_default = not options.HasField("tolerance")
        self.tolerance = tolerance if self._by_default else options.tolerance
        if not self.tolerance >= 0:
            raise InvalidArgumentError(f"the tolerance must be 0 or more, not {self.tolerance}")
        self._inputs, self._skip = inputs, options.skip
        self._check_cancelled = context.check_cancelled if context else lambda: None
        self._calibrated, self._warnings = 0, list[str]()
        #: The caller's, which ``check`` runs.
        self.samples: list[Values] = []
        for sample in options.samples:
            assert context, "only a lease's request has samples"
            calls = calls_in(sample, inputs, context)
            self.samples += map(bind or partial(_bind, inputs, context), calls)

    def take_calibration_samples(self) -> list[Values]:
        """Most of the caller's samples. The rest stay in ``samples``, to measure the result on."""
        calibration, held = quantized_quality.hold_out(self.samples, self._inputs)
        if held:
            self.samples, self._calibrated = held, len(calibration)
        elif calibration:
            self._warnings.append(
                "the quantized model was measured on the one sample that calibrated it, so it may "
                "do worse on others; give more samples"
            )
        return calibration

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
        outputs = compare_outputs([truth for _, truth in truths], results)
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
        examples = sum(_examples(truth) for _, truth in truths)
        return Verification(
            difference=worst.difference,
            tolerance=self.tolerance,
            outputs=outputs,
            samples=len(self.samples),
            calibration_samples=self._calibrated,
            warnings=[*self._warnings, *self._judge(outputs, examples)],
        )

    def _judge(self, outputs: Sequence[OutputDifference], examples: int) -> Iterator[str]:
        """With no tolerance to hold it to, a quantized model must still give sensible answers."""
        if self.tolerance < math.inf:
            return
        for output in outputs:
            if self._by_default and (fault := quantized_quality.breakage(output, examples)):
                raise ConversionDivergedError(
                    f"the quantized model is broken: its output {output.name!r} {fault}. Give "
                    "more real samples, quantize less, or give a tolerance to accept it",
                    {"output": output.name, "difference": repr(output.difference)},
                )
            if doubt := quantized_quality.doubt(output):
                yield f"output {output.name!r} {doubt}, so the model may give wrong answers"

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


def _bind(specs: Sequence[TensorSpec], context: Context, given: Sequence[Tensor]) -> Values:
    arrays = context.bind_inputs(specs, given)
    return {spec.name: array for spec, array in zip(specs, arrays, strict=True)}


def _run(model: Run, sample: Values, what: str) -> Values:
    with failing_as(ExecutionError, what):  # Copied, as a runtime may reuse its buffers.
        return {  # A scalar string comes as bytes, whose trailing NULs only an object keeps.
            name: np.array(value, object if isinstance(value, bytes) else None)
            for name, value in model(sample).items()
        }


def _examples(outputs: Values) -> int:
    """A call may hold a batch of them."""
    scores = [each for each in map(class_scores, outputs.values()) if each is not None]
    return min(map(len, scores), default=1)


def _has_nan(array: Array) -> bool:
    return array.dtype.kind in "fc" and bool(np.isnan(array).any())
