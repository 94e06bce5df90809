"""How a conversion is asked to be checked, and what the check found."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from outboard._client.operands import Operands
from outboard._client.tensor import checked_arguments
from outboard.v1 import verification_pb2 as pb


@dataclass(frozen=True)
class Verification:
    """How far a converted model's outputs are from its source's."""

    #: The largest difference in an output, as a share of that output's largest value.
    difference: float
    tolerance: float
    #: By name. Each has ``difference``, ``max_absolute``, ``mean_absolute`` and ``relative``,
    #: and where they apply ``cosine``, ``min_cosine`` and ``top_class``.
    outputs: Mapping[str, pb.OutputDifference]
    #: How many of your samples were compared. 0: random inputs were.
    samples: int
    #: Why nothing was compared. Empty if the rest holds.
    not_verified: str
    #: How many other samples calibrated the quantization.
    calibration_samples: int = 0


class ConversionWarning(UserWarning):
    """A converted model was not verified, or may not behave as its source does."""


class StackedSamples:
    """Many samples along a first axis, which the worker cuts into the shapes that a model takes.

    Each argument is an array, or a dict of arrays by input name. With ``channels_first`` the
    images are NCHW, though the model takes NHWC.
    """

    def __init__(self, *inputs: Any, channels_first: bool = False) -> None:
        self._inputs, self._channels_first = inputs, channels_first

    def _message(self, operands: Operands) -> pb.Sample:
        tensors = [tensor for each in self._inputs for tensor in operands.inputs(each)]
        return pb.Sample(inputs=tensors, stacked=True, channels_first=self._channels_first)


def verification(report: pb.Verification) -> Verification:
    for text in report.warnings:
        warnings.warn(text, ConversionWarning, stacklevel=2)
    outputs = {output.name: output for output in report.outputs}
    return Verification(
        report.difference,
        report.tolerance,
        outputs,
        report.samples,
        report.not_verified,
        report.calibration_samples,
    )


def verify_options(
    operands: Operands, samples: Iterable[Any], tolerance: float | None, verify: bool
) -> pb.VerifyOptions:
    """Each sample is one call's inputs, or ``StackedSamples``. A lone one needs no list."""
    if isinstance(samples, Mapping | StackedSamples) or hasattr(samples, "shape"):
        samples = [samples]
    with checked_arguments():
        given = [
            each._message(operands)
            if isinstance(each, StackedSamples)
            else pb.Sample(inputs=operands.inputs(each))
            for each in samples
        ]
        return pb.VerifyOptions(samples=given, tolerance=tolerance, skip=not verify)
