"""The schedulers of ``torch.optim.lr_scheduler``, with their arguments' names in lower case.

``InverseLR`` and ``SigmoidLR`` are Caffe's.
"""

from outboard.pytorch._messages import sequential as SequentialLR  # noqa: N812
from outboard.pytorch.v1.schedulers_pb2 import (
    ConstantLR,
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    CyclicLR,
    ExponentialLR,
    InverseLR,
    LinearLR,
    MultiStepLR,
    OneCycleLR,
    PolynomialLR,
    ReduceLROnPlateau,
    SigmoidLR,
    StepLR,
)

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "InverseLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "SigmoidLR",
    "StepLR",
]
