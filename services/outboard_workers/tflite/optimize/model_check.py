"""Runs the whole source beside the whole result, through each of its signatures."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from outboard.errors import (
    ConversionDivergedError,
    ExecutionError,
    InvalidModelError,
    OutboardError,
)
from outboard.tflite.v1.tflite_pb2 import TensorInfo
from outboard.v1.tensor_pb2 import DATA_TYPE_FLOAT32, Tensor, TensorSpec
from outboard.v1.verification_pb2 import Verification, VerifyOptions
from outboard.wire.tensors import Array, dtype_name, numpy_dtype
from outboard_workers.core.common.inputs import match_inputs
from outboard_workers.core.runtime import agreement
from outboard_workers.core.runtime.agreement import Values
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.sample_inputs import candidate_inputs
from outboard_workers.core.runtime.trials import Run, Traits
from outboard_workers.core.runtime.verification import Verifier
from outboard_workers.litert.base.quantization import is_quantized
from outboard_workers.litert.formats.model_file import Flatbuffer
from outboard_workers.litert.runner import Runner

#: A model with state is called this many times for a sample, so that the state is compared too.
_STATEFUL_CALLS = 8
_QUANTIZED_TOLERANCE = 0.05
#: In a deep quantized model, one step of rounding grows. The runtime's own two sets of kernels
#: round differently as well, so a result may be this many times as far off as they are apart.
_KERNEL_GAPS = 3


class Entry:
    """The main subgraph, or a signature of another."""

    def __init__(
        self, file: Flatbuffer, signature: str, options: VerifyOptions, context: Context
    ) -> None:
        self.signature, self._options, self._context = signature, options, context
        self._ports: Sequence[TensorInfo] = file.subgraphs[0].input_ports
        self._aliases = file.aliases(0)
        for each in file.signatures:
            if signature and each.name == signature:
                self._ports = each.ports(each.inputs)
        self._is_stateful = any(
            "resource" in each.types or any(info.variable for info in each.tensors)
            for each in file.subgraphs
        )
        self._is_rounded = _rounds_activations(file)
        # Random integers are 0 or 1, which suits ids but not pixels, so those are made from floats.
        self._specs = [
            _as_floats(info) if _is_pixels(info) and not options.samples else info.spec
            for info in self._ports
        ]
        self._verifier = Verifier(options, self._specs, context, bind=self._bind)

    def verify(self, source: bytes, result: bytes) -> Verification:
        """Raises ConversionDivergedError."""
        truth, rewritten = self._run(source), self._run(result, ConversionDivergedError)

        def check(other: Run, tolerance: float) -> Verification:
            return self._verifier.check(truth, other, lambda _: (), Traits(tolerance))

        try:
            return check(
                rewritten, _QUANTIZED_TOLERANCE if self._is_rounded else agreement.TOLERANCE
            )
        except ConversionDivergedError:
            if not self._is_rounded or self._options.HasField("tolerance"):
                raise
        gap = check(self._run(source, xnnpack=False), sys.float_info.max).difference
        report = check(rewritten, max(_QUANTIZED_TOLERANCE, _KERNEL_GAPS * gap))
        report.warnings.append(
            "this model magnifies rounding: the result differs from the source by "
            f"{report.difference:.2g} of an output's largest value, and the source differs from "
            f"itself by {gap:.2g} when XNNPACK is turned off"
        )
        return report

    def ready(self, content: bytes, delegate: Callable[[], Any]) -> Runner:
        """A runner that has run once, on the same inputs for any form of the model."""
        failure: Exception = ExecutionError("no inputs could be made for it")
        for sample in self._verifier.samples[:1] or candidate_inputs(self._specs, batch=1):
            runner = Runner(content, self.signature, delegate=delegate())
            try:
                runner.run_real(self._stored(sample))
            except ExecutionError as error:
                failure = error
            else:
                return runner
        raise failure

    def _run(
        self, content: bytes, failure: type[OutboardError] = ExecutionError, xnnpack: bool = True
    ) -> Run:
        runners: list[Runner] = []
        prefix = f"{self.signature}/" if self.signature else ""

        def run(sample: Values) -> Values:
            inputs = self._stored(sample)
            try:
                if self._is_stateful or not runners:
                    runners[:] = [Runner(content, self.signature, xnnpack=xnnpack)]
                for shift in range(1, _STATEFUL_CALLS if self._is_stateful else 0):
                    runners[0].run_real({name: np.roll(x, shift) for name, x in inputs.items()})
                return {prefix + name: x for name, x in runners[0].run_real(inputs).items()}
            except (ExecutionError, InvalidModelError) as error:
                raise failure(error.message) from error

        return run

    def _stored(self, sample: Values) -> dict[str, Array]:
        """Random floats, from -1 to 1, are spread over the whole range of an integer input."""
        inputs = dict(sample)
        for info in () if self._options.samples else filter(_is_pixels, self._ports):
            limits = np.iinfo(dtype := numpy_dtype(info.spec.dtype))
            spread = np.interp(inputs[info.spec.name], (-1, 1), (limits.min, limits.max))
            inputs[info.spec.name] = np.asarray(np.rint(spread), dtype)
        return inputs

    def _bind(self, given: Sequence[Tensor]) -> Values:
        """A quantized input takes real values, or stored ones of its own type."""
        matched = match_inputs(self._specs, given, self._aliases)
        specs = [
            _as_floats(info) if is_quantized(info) and each.dtype != info.spec.dtype else info.spec
            for info, each in zip(self._ports, matched, strict=True)
        ]
        arrays = self._context.bind_inputs(specs, given, self._aliases)
        return {spec.name: array for spec, array in zip(specs, arrays, strict=True)}


def entries(file: Flatbuffer, options: VerifyOptions, context: Context) -> list[Entry]:
    """The caller's samples are for the main subgraph."""
    random = VerifyOptions()
    random.CopyFrom(options)
    random.ClearField("samples")
    others = {each.subgraph.index: each.name for each in file.signatures if each.subgraph.index}
    main = Entry(file, "", options, context)
    return [main, *(Entry(file, name, random, context) for name in others.values())]


def verify(checked: Sequence[Entry], source: bytes, result: bytes) -> Verification:
    whole, *others = (each.verify(source, result) for each in checked)
    for other in others:
        whole.outputs.extend(other.outputs)
        whole.warnings.extend(each for each in other.warnings if each not in whole.warnings)
        whole.difference = max(whole.difference, other.difference)
        whole.tolerance = max(whole.tolerance, other.tolerance)
    return whole


def _is_pixels(info: TensorInfo) -> bool:
    return is_quantized(info) or dtype_name(info.spec.dtype) in ("int8", "uint8")


def _as_floats(info: TensorInfo) -> TensorSpec:
    spec = info.spec
    return TensorSpec(
        name=spec.name, dtype=DATA_TYPE_FLOAT32, shape=spec.shape, unknown_rank=spec.unknown_rank
    )


def _rounds_activations(file: Flatbuffer) -> bool:
    """A kernel that reads integer weights and floats rounds those floats too."""
    return any(
        number >= 0 and is_quantized(graph.tensors[number])
        for graph in file.subgraphs
        for index, node in enumerate(graph.graph.nodes)
        for number in node.inputs
        if not (node.outputs and graph.unpackers.get(node.outputs[0]) == index)
    )
