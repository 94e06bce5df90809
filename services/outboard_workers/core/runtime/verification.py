"""Checks a converted model against its source, by running both on the same inputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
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
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime import quantized_quality
from outboard_workers.core.runtime.agreement import (
    Values,
    class_scores,
    compare,
    compare_outputs,
    is_float,
    rounding_noise,
)
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.core.runtime.stacked_samples import calls_in
from outboard_workers.core.runtime.trials import Run, Traits, Trial, Trials

#: For one sample, each layer's name, its value in the source, and its converted value, in order.
Layers: TypeAlias = Callable[[Values], Iterable[tuple[str, Array, Array]]]

#: A difference up to this many times the source's own rounding noise is put down to that. The
#: default tolerance grows to allow it, also by up to this many times.
_NOISE_MARGIN = 10
_PLAIN = Traits()


@dataclass(frozen=True)
class _Result:
    trial: Trial
    #: The converted model's.
    outputs: Values


class Verifier:
    """Made before a conversion starts, so that a wrong sample costs no work."""

    def __init__(
        self,
        options: VerifyOptions,
        inputs: Sequence[TensorSpec],
        context: Context | None,
        *,
        tolerance: float = 0,
        bind: Callable[[Sequence[Tensor]], Values] | None = None,
    ) -> None:
        """``bind`` is for inputs that have aliases or defaults.

        ``tolerance`` is the least that the conversion itself needs by default. For quantization
        it is infinite, and then only a result that is plainly broken is refused.
        """
        self._given = options.tolerance if options.HasField("tolerance") else None
        if self._given is not None and not self._given >= 0:
            raise InvalidArgumentError(f"the tolerance must be 0 or more, not {self._given}")
        self._inputs, self._least_tolerance, self.skip = inputs, tolerance, options.skip
        self._check_cancelled = context.check_cancelled if context else lambda: None
        self._calibrated, self._warnings = 0, list[str]()
        #: The caller's, which ``check`` runs.
        self.samples: list[Values] = []
        for sample in options.samples:
            assert context, "only a lease's request has samples"
            calls = calls_in(sample, inputs, context)
            self.samples += map(bind or partial(_bind, inputs, context), calls)

    def tolerance(self, traits: Traits = _PLAIN) -> float:
        return max(self._least_tolerance, traits.tolerance) if self._given is None else self._given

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
        self,
        source: Run,
        converted: Run,
        layers: Layers,
        traits: Traits = _PLAIN,
        inputs: Sequence[TensorSpec] | None = None,
    ) -> Verification:
        """Compares the outputs that ``source`` gives. ``layers`` runs only if they diverge.

        ``inputs`` are the converted model's, where it declares more than the source does.
        """
        if self.skip:
            return skipped()
        source = partial(self._run, source, "the source model failed")
        converted = partial(self._run, converted, "the converted model failed")
        trials = Trials(inputs or self._inputs, traits, source)
        try:
            first = [Trial(each, source(each)) for each in self.samples] or [trials.first()]
        except (ExecutionError, UnsupportedError) as error:
            if self.samples:
                raise
            return unverified(f"on random inputs, {error.message}; give samples")
        groups = [[_Result(trial, converted(trial.inputs)) for trial in first]]
        report = Verification(
            tolerance=self.tolerance(traits),
            samples=len(self.samples),
            calibration_samples=self._calibrated,
            warnings=self._warnings,
        )
        # Each on its own, so that the large outputs of one hide no error in another.
        measured = [self._hold(groups[0], report, source, layers, traits)]
        for trial in self._more(trials, first):
            groups.append([_Result(trial, _on_more(converted, trial))])
            measured.append(self._hold(groups[-1], report, source, layers, traits))
        results = groups[0] if self.samples else [*chain(*groups)]
        if report.tolerance == math.inf:
            report.outputs.extend(_compared(results))
            report.warnings.extend(self._judge(report.outputs, results))
        elif self.samples:
            report.outputs.extend(measured[0])
        else:
            report.outputs.extend(map(_worst, zip(*measured, strict=False)))
        report.difference = _worst(report.outputs).difference
        return self._with_gaps(report, results, trials.one_sided())

    def _more(self, trials: Trials, first: Sequence[Trial]) -> Iterator[Trial]:
        """The caller's samples stand for the values that matter, but rarely for all sizes."""
        if not self.samples:
            yield from trials.other_values(first[0])
        for sample in self.samples:
            trials.note_branches(sample)
        if self._least_tolerance < math.inf:  # Quantization changes no shapes.
            yield from trials.other_sizes([trial.inputs for trial in first])

    def _hold(
        self,
        results: Sequence[_Result],
        report: Verification,
        source: Run,
        layers: Layers,
        traits: Traits,
    ) -> list[OutputDifference]:
        """The differences, if they are within the tolerance or the source's own noise."""
        outputs, tolerance = _compared(results), self.tolerance(traits)
        rounding = traits.tolerance if traits.tolerance < math.inf else _PLAIN.tolerance
        for output in sorted(outputs, key=lambda each: -each.difference):
            if output.difference <= tolerance and not output.mismatch:
                continue
            name, finite = output.name, math.isfinite(output.difference)
            trial = max(results, key=lambda each: _compared([each], name)[0].max_absolute).trial
            noise = rounding_noise(source, trial.inputs, name, rounding) if finite else 0
            allowed = _NOISE_MARGIN * min(noise, tolerance) if self._given is None else 0
            if output.difference > allowed:
                if finite and self._given is None:
                    share = _near_ties(results, name, source, trial.inputs, rounding)
                    if share <= _NOISE_MARGIN * tolerance:
                        output.difference = share
                        report.tolerance = max(report.tolerance, _NOISE_MARGIN * tolerance)
                        report.warnings.append(
                            f"a few integers of output {name!r} differ from the source's, as its "
                            "own do when rounding tips a near tie"
                        )
                        continue
                advice = self._advice(output, rounding, noise, trial.inputs)
                raise _divergence(output, tolerance, layers, trial.inputs, advice)
            report.tolerance = max(report.tolerance, allowed)
        return outputs

    def _judge(
        self, outputs: Sequence[OutputDifference], results: Sequence[_Result]
    ) -> Iterator[str]:
        """With no tolerance to hold it to, a quantized model must still give sensible answers."""
        # On noise a classifier has no clear favourite, so its top class refuses nothing.
        examples = sum(_examples(each.outputs) for each in results) if self.samples else 0
        for output in outputs:
            if self._given is None and (fault := quantized_quality.breakage(output, examples)):
                raise ConversionDivergedError(
                    f"the quantized model is broken: its output {output.name!r} {fault}. Give "
                    "more real samples, quantize less, or give a tolerance to accept it",
                    {"output": output.name, "difference": repr(output.difference)},
                )
            doubt = quantized_quality.doubt(output)
            if self.samples and not doubt:
                doubt = quantized_quality.lost_labels(
                    [each.trial.outputs[output.name] for each in results],
                    [each.outputs[output.name] for each in results],
                )
            if doubt:
                yield f"output {output.name!r} {doubt}, so the model may give wrong answers"

    def _with_gaps(
        self, report: Verification, results: Sequence[_Result], one_sided: Sequence[str]
    ) -> Verification:
        """Says what the inputs left unchecked."""
        which = "the samples" if self.samples else "random inputs"
        names = [output.name for output in report.outputs]
        empty = [name for name in names if not any(r.outputs[name].size for r in results)]
        if empty == names:
            return unverified(f"every output is empty on {which}; give samples that fill them")
        if empty:
            report.warnings.append(
                f"output {listing(empty)} is empty on {which}, so its values are not verified"
            )
        if one_sided:
            report.warnings.append(
                f"{which} took only one branch of {listing(one_sided)}, so the other is not "
                "verified; give samples that take it"
            )
        report.warnings[:] = list(dict.fromkeys(report.warnings))
        return report

    def _advice(
        self, output: OutputDifference, rounding: float, noise: float, inputs: Values
    ) -> str:
        """A larger tolerance is no cure for a wrong translation."""
        accept = "Give real samples, or a larger tolerance to accept it"
        if output.difference <= _NOISE_MARGIN * noise:
            return f"Rounding alone moves the source's own output by {noise:.2g} here. {accept}"
        quantizing = self._least_tolerance == math.inf and not output.mismatch
        if quantizing or output.difference <= _NOISE_MARGIN * rounding:
            return accept
        unsuited = "" if self.samples else "; if random inputs do not suit the model, give samples"
        if math.isfinite(output.difference) and not any(is_float(a.dtype) for a in inputs.values()):
            return f"With no float input, the share of rounding in that is not known{unsuited}"
        return f"That is more than rounding explains{unsuited}"

    def _run(self, model: Run, what: str, sample: Values) -> Values:
        self._check_cancelled()
        with failing_as(ExecutionError, what):  # Copied, as a runtime may reuse its buffers.
            return {  # A scalar string comes as bytes, whose trailing NULs only an object keeps.
                name: np.array(value, object if isinstance(value, bytes) else None)
                for name, value in model(sample).items()
            }


def skipped() -> Verification:
    return Verification(not_verified="verification was skipped")


def unverified(why: str) -> Verification:
    return Verification(not_verified=why, warnings=[f"the conversion is not verified: {why}"])


def _divergence(
    output: OutputDifference, tolerance: float, layers: Layers, sample: Values, advice: str
) -> ConversionDivergedError:
    how = output.mismatch or (
        f"differs from the source's by {output.difference:.3g} of its largest value, past the "
        f"tolerance {tolerance:g}"
    )
    message = f"the converted model's output {output.name!r} {how}, on {_listed(sample)}"
    metadata = {"output": output.name, "difference": repr(output.difference)}
    try:
        with failing_as(ExecutionError, "its layers could not be compared"):
            gaps = (compare(name, [a], [b]) for name, a, b in layers(sample))
            first = next((g for g in gaps if g.difference > tolerance or g.mismatch), output)
    except (ExecutionError, UnsupportedError) as error:
        return ConversionDivergedError(f"{message}; {error.message}. {advice}", metadata)
    return ConversionDivergedError(
        f"{message}; the first layer to diverge is {first.name!r}, by {first.difference:.3g}. "
        f"{advice}",
        {**metadata, "layer": first.name},
    )


def _near_ties(
    results: Sequence[_Result], name: str, source: Run, inputs: Values, rounding: float
) -> float:
    """The share of an output's integers that differ, if the source's own are as easily moved.

    Among the many pixels of a map of labels, some are all but a tie.
    """
    pairs = [(each.trial.outputs[name], each.outputs[name]) for each in results]
    if pairs[0][0].dtype.kind not in "biu" or rounding > _PLAIN.tolerance:
        return math.inf
    share = sum(np.count_nonzero(a != b) for a, b in pairs) / sum(a.size for a, _ in pairs)
    is_sensitive = rounding_noise(source, inputs, name, _NOISE_MARGIN * rounding)
    return float(share) if is_sensitive else math.inf


def _on_more(converted: Run, trial: Trial) -> Values:
    """It has run on other inputs, so a failure is a difference from the source."""
    try:
        return converted(trial.inputs)
    except ExecutionError as error:
        raise ConversionDivergedError(
            f"on {_listed(trial.inputs)}, which the source takes, {error.message}; if the model "
            "need not take those, fix its input shapes or give samples"
        ) from None


def _compared(results: Sequence[_Result], only: str | None = None) -> list[OutputDifference]:
    wanted = [each.trial.outputs for each in results]
    wanted = wanted if only is None else [{only: each[only]} for each in wanted]
    return compare_outputs(wanted, [each.outputs for each in results])


def _worst(outputs: Iterable[OutputDifference]) -> OutputDifference:
    return max(outputs, key=lambda output: output.difference, default=OutputDifference())


def _bind(specs: Sequence[TensorSpec], context: Context, given: Sequence[Tensor]) -> Values:
    arrays = context.bind_inputs(specs, given)
    return {spec.name: array for spec, array in zip(specs, arrays, strict=True)}


def _examples(outputs: Values) -> int:
    """A call may hold a batch of them."""
    scores = [each for each in map(class_scores, outputs.values()) if each is not None]
    return min(map(len, scores), default=1)


def _listed(inputs: Values) -> str:
    return f"inputs of {', '.join(str(list(a.shape)) for a in inputs.values()) or 'nothing'}"
