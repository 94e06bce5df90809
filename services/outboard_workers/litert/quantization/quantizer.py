"""Quantizes a float .tflite file, as far as its outputs allow."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np

from outboard.errors import (
    ConversionDivergedError,
    ExecutionError,
    InvalidArgumentError,
    InvalidModelError,
)
from outboard.tflite.v1 import quantize_pb2 as pb
from outboard.v1 import quantization_pb2
from outboard.v1.quantization_pb2 import QuantizationReport, QuantizedLayer
from outboard.v1.verification_pb2 import OutputDifference, VerifyOptions
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import choose
from outboard_workers.core.runtime.agreement import Values, compare_outputs
from outboard_workers.core.runtime.verification import Verifier
from outboard_workers.litert.formats import packing
from outboard_workers.litert.formats.editable import EditableModel, Subgraph
from outboard_workers.litert.formats.model_file import Flatbuffer
from outboard_workers.litert.quantization import eligibility, layers
from outboard_workers.litert.quantization.builder import Builder
from outboard_workers.litert.quantization.calibration import Calibration, calibrate
from outboard_workers.litert.quantization.error import default_goal, relative_error
from outboard_workers.litert.quantization.layers import Layer, Plan, Precision
from outboard_workers.litert.quantization.search import Group, Search
from outboard_workers.litert.runner import Runner

#: A little of a tolerance is left for the rounding of other kernels, and of later rewrites.
_MARGIN = 0.9
#: Where even int16 misses the default goal, int8 may add this much to its error.
_OVER_INT16 = 1.25
#: The samples for a trial of the default goal, and the fewest and most for a probe.
_TRIAL_SAMPLES, _FEWEST_PROBED, _MOST_PROBED = 32, 3, 16
#: A probe takes enough samples to give so many values, if they fit in so many multiplications.
_PROBE_VALUES, _PROBE_WORK = 10_000, 2e9
_RANDOM_OPS = ("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "MULTINOMIAL")
_WEIGHT_STEPS = (Precision.FLOAT16_WEIGHTS, Precision.INT8_WEIGHTS, Precision.DYNAMIC)
_STEPS: Mapping[int, Sequence[Precision]] = {
    pb.QUANTIZE_MODE_INT8: (*_WEIGHT_STEPS, Precision.INT8),
    pb.QUANTIZE_MODE_INTEGER: (Precision.INT8,),
    pb.QUANTIZE_MODE_DYNAMIC: _WEIGHT_STEPS,
    pb.QUANTIZE_MODE_FLOAT16: _WEIGHT_STEPS[:1],
}


@dataclass(frozen=True)
class Samples:
    calibration: Sequence[Values]
    #: Those that verification will use. Only a tolerance, which must hold on them, looks at them.
    held_out: Sequence[Values]
    tolerance: float | None

    @classmethod
    def take(cls, verifier: Verifier, options: VerifyOptions, mode: int) -> "Samples":
        """Refuses what cannot work, before any is done."""
        if mode not in _STEPS:
            raise InvalidArgumentError("this release knows no such quantization")
        if Precision.INT8 in _STEPS[mode] and not verifier.samples:
            raise InvalidArgumentError("int8 quantization needs samples to calibrate on")
        calibration = (
            [] if mode == pb.QUANTIZE_MODE_FLOAT16 else verifier.take_calibration_samples()
        )
        for name, array in (item for sample in calibration for item in sample.items()):
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise InvalidArgumentError(f"a sample of {name!r} holds a NaN, which has no range")
        tolerance = options.tolerance if options.HasField("tolerance") else None
        return cls(calibration, verifier.samples, tolerance)


class Quantized(NamedTuple):
    content: bytes
    report: QuantizationReport
    warnings: list[str]


class Quantizer:
    def __init__(
        self,
        content: bytes,
        signature: str,
        mode: int,
        samples: Samples,
        check_cancelled: Callable[[], None],
        scopes: Mapping[str, str] | None = None,
    ) -> None:
        """Calibrates. ``scopes`` has the name to report for the nodes under each prefix."""
        self._source, self._signature, self._samples = content, signature, samples
        self._steps, self._check_cancelled = _STEPS[mode], check_cancelled
        self._is_integer = mode == pb.QUANTIZE_MODE_INTEGER
        model = packing.unpack(Flatbuffer(content))
        layers.widen_constants(model)
        named = {each.name: each.subgraph for each in model.signatures}
        index = choose(named, signature, "signature") if signature else 0
        graph = model.subgraphs[index]
        self._reached = [graph, *(model.subgraphs[each] for each in model.reached(graph.nodes))]
        self._others = sorted(name for name, each in named.items() if each != index)

        calibration = Calibration()
        if samples.calibration:
            calibration = calibrate(model, index, signature, samples.calibration, check_cancelled)
        if self._is_integer:
            eligible = eligibility.all_nodes(self._reached, calibration)
        else:
            eligible = eligibility.inner_nodes(graph, calibration)
        self._builder, self._idle = Builder(model, index, calibration, eligible), calibration.idle

        def found(graphs: Sequence[Subgraph]) -> list[Layer]:
            return [each for g in graphs for each in layers.find(g, eligible, mode, scopes or {})]

        self._layers = found(self._reached)
        self._unmeasured = {
            layer: layer.narrowest([Precision.FLOAT16_WEIGHTS]) or Precision.FLOAT32
            for layer in found([each for each in model.subgraphs if each not in self._reached])
        }
        start = Precision.INT16 if self._is_integer else Precision.FLOAT32
        self._widest = dict.fromkeys(self._layers, start)
        if not self._layers and _is_quantized(self._reached):
            raise InvalidArgumentError("this model is already quantized; give its float file")

    def quantize(self) -> Quantized:
        plan, errors = self._search()
        model = self._builder.build({**plan, **self._unmeasured}, self._is_integer)
        report = QuantizationReport(
            layers=(
                QuantizedLayer(
                    name=layer.name,
                    op=layer.node.op,
                    precision=quantization_pb2.Precision.Value(f"PRECISION_{precision.name}"),
                    sensitive=layer in errors,
                    error=errors.get(layer, 0),
                    weights=layer.weights,
                )
                for layer, precision in {**plan, **self._unmeasured}.items()
                if layer.weights or layer in errors
            ),
            float_ops=_float_ops(model, {layer.node.op for layer in plan}),
        )
        return Quantized(packing.pack(model), report, list(self._warnings(plan, errors)))

    def worst_layer(self, sample: Values) -> Iterator[tuple[str, Array, Array]]:
        """For a Verifier: the layer that alone changes the outputs most, and what it makes them."""
        step, search = self._steps[-1], Search(self._spent, lambda plan: self._try(plan, [sample]))
        movable = [layer for layer in self._layers if step in layer.choices]
        if worst := _worst(search.groups(self._widest, movable, step) if movable else []):
            (truth,) = self._outputs(self._source, [sample])
            for result in self._try({**self._widest, worst.layers[0]: step}, [sample]) or ():
                yield from ((worst.layers[0].name, truth[name], result[name]) for name in truth)

    def _search(self) -> tuple[Plan, Mapping[Layer, float]]:
        narrowest = {each: each.narrowest(self._steps) or p for each, p in self._widest.items()}
        samples = self._samples
        if not samples.calibration or samples.tolerance == math.inf or self._is_random:
            return narrowest, {}
        search = Search(self._spent, self._probe)
        plan = search.run(self._widest, self._steps)
        if samples.tolerance is not None and search.errors:
            is_float = all(precision < Precision.INT8_WEIGHTS for precision in plan.values())
            if is_float or (plan == self._widest and self._spent(plan) > 1 / _MARGIN):
                self._refuse(narrowest, search, samples.tolerance)
        return plan, search.errors

    @cached_property
    def _is_random(self) -> bool:
        return any(node.op in _RANDOM_OPS for graph in self._reached for node in graph.nodes)

    @cached_property
    def _judged(self) -> tuple[Sequence[Values], Sequence[Values]]:
        """The samples that a plan is judged on, and the float model's outputs for them."""
        calibration, held_out = self._samples.calibration, self._samples.held_out
        if self._samples.tolerance is None:
            chosen = _spread(calibration, _TRIAL_SAMPLES)
        else:
            chosen = [*held_out, *calibration]
        return chosen, self._outputs(self._source, chosen)

    @cached_property
    def _goal(self) -> float:
        if self._samples.tolerance is not None:
            return max(self._samples.tolerance * _MARGIN, math.ulp(0))
        floor = self._error(self._widest) if self._is_integer else 0
        return max(default_goal(self._judged[1]), floor * _OVER_INT16 if floor < math.inf else 0)

    def _spent(self, plan: Plan) -> float:
        return self._error(plan) / self._goal

    def _error(self, plan: Plan) -> float:
        if self._samples.tolerance is not None:
            return self._difference(plan).difference
        samples, truths = self._judged
        results = self._try(plan, samples)
        return relative_error(truths, results) if results else math.inf

    def _difference(self, plan: Plan) -> OutputDifference:
        """The worst output's. Each part is measured alone, as verification will measure one."""
        samples, truths = self._judged
        if not (results := self._try(plan, samples)):
            return OutputDifference(difference=math.inf)
        held = len(self._samples.held_out)
        parts = (slice(held), slice(held, None))
        outputs = (each for p in parts for each in compare_outputs(truths[p], results[p]))
        return max(outputs, key=lambda each: each.difference, default=OutputDifference())

    def _probe(self, plan: Plan) -> Sequence[Values] | None:
        values = sum(output.size for output in self._judged[1][0].values())
        work = sum(layer.work for layer in self._layers)
        count = int(min(_PROBE_VALUES / max(values, 1), _PROBE_WORK / max(work, 1)))
        count = min(max(count, _FEWEST_PROBED), _MOST_PROBED)
        return self._try(plan, _spread(self._samples.calibration, count))

    def _try(self, plan: Plan, samples: Sequence[Values]) -> Sequence[Values] | None:
        """The runtime's int16 kernels are very slow, so floats stand in for them."""
        plan = {k: Precision.INT8_WEIGHTS if v == Precision.INT16 else v for k, v in plan.items()}
        content = packing.pack(self._builder.build(plan))
        try:
            return self._outputs(content, samples)
        except (ExecutionError, InvalidModelError):  # A kernel refuses a scale, or a rounded value.
            return None

    def _outputs(self, content: bytes, samples: Sequence[Values]) -> list[Values]:
        runner, outputs = Runner(content, self._signature), list[Values]()
        for sample in samples:
            self._check_cancelled()
            outputs.append(runner.run_real(sample))
        return outputs

    def _refuse(self, narrowest: Plan, search: Search, tolerance: float) -> NoReturn:
        output = self._difference(self._widest if self._is_integer else narrowest)
        if self._is_integer:
            message = "even with int16 activations"
        else:
            message = "no layer can be int8; with all of them so"
        movable = [layer for layer in self._layers if self._steps[-1] in layer.choices]
        worst = _worst(search.groups(self._widest, movable, self._steps[-1]) if movable else [])
        layer = worst.layers[0] if worst else max(search.errors, key=search.errors.__getitem__)
        raise ConversionDivergedError(
            f"the tolerance {tolerance:g} cannot be met: {message}, output {output.name!r} differs "
            f"from the source's by {output.difference:.3g} of its largest value. The most "
            f"sensitive layer is {layer.name!r}. Give a larger tolerance, or quantize less",
            {"output": output.name, "difference": repr(output.difference), "layer": layer.name},
        )

    def _warnings(self, plan: Plan, errors: Mapping[Layer, float]) -> Iterator[str]:
        total = sum(layer.weights for layer in plan)
        large = (each for each in errors if Precision.INT8_WEIGHTS in each.choices)
        wide = sum(each.weights for each in large if plan[each] < Precision.INT8_WEIGHTS)
        if not (total or self._is_integer):
            yield "the model has no float weights, so nothing was quantized"
        if wide > total / 2:
            yield (
                f"{wide / total:.0%} of the weights were too sensitive for int8; a larger "
                "tolerance gives a smaller file"
            )
        for name in self._idle if Precision.INT8 in plan.values() else ():
            yield (
                f"input {name!r} has one value in all the samples, so others may be clipped; give "
                "samples in which it varies"
            )
        if self._is_random and self._samples.calibration:
            yield "the model has random ops, so its sensitive layers could not be found"
        if self._others and self._unmeasured and self._steps[-1] != Precision.FLOAT16_WEIGHTS:
            yield (
                f"the weights of {', '.join(map(repr, self._others))} are only float16; to go "
                "further, quantize the result with that signature and its samples"
            )


def _spread(samples: Sequence[Values], count: int) -> Sequence[Values]:
    """Evenly, since samples often come sorted by class."""
    places = np.linspace(0, len(samples) - 1, min(count, len(samples))).round().astype(int)
    return [samples[place] for place in places]


def _worst(groups: Sequence[Group]) -> Group | None:
    return max(groups, key=lambda group: group.error / len(group.layers), default=None)


def _is_quantized(graphs: Sequence[Subgraph]) -> bool:
    return any(t.quantization and t.is_constant for graph in graphs for t in graph.tensors())


def _float_ops(model: EditableModel, with_weights: set[str]) -> list[str]:
    nodes = (node for graph in model.subgraphs for node in graph.nodes)
    ops = {node.op for node in nodes if any(map(layers.is_activation, node.outputs))}
    return sorted(ops - with_weights - {"DEQUANTIZE"})
