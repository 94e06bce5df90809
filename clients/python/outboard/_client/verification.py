"""How a conversion is asked to be checked, and what the check found."""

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
    #: By name. Each has ``difference``, ``max_absolute``, ``mean_absolute`` and ``relative``.
    outputs: Mapping[str, pb.OutputDifference]
    #: How many of your samples ran. 0: one was made up.
    samples: int
    #: Why nothing was compared. Empty if the rest holds.
    not_verified: str


def verification(report: pb.Verification) -> Verification:
    outputs = {output.name: output for output in report.outputs}
    return Verification(
        report.difference, report.tolerance, outputs, report.samples, report.not_verified
    )


def verify_options(
    operands: Operands, samples: Iterable[Any], tolerance: float | None, verify: bool
) -> pb.VerifyOptions:
    """Each sample is one call's inputs, as ``run`` takes them. A lone one needs no list."""
    if isinstance(samples, Mapping) or hasattr(samples, "shape"):
        samples = [samples]
    with checked_arguments():
        given = [pb.Sample(inputs=operands.inputs(each)) for each in samples]
        return pb.VerifyOptions(samples=given, tolerance=tolerance, skip=not verify)
