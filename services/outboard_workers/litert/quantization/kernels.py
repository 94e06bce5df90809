"""What TFLite's integer kernels ask of their tensors. A test runs each row on the real runtime."""

import math
from dataclasses import dataclass
from enum import Enum, auto


class Scale(Enum):
    """How the scale and zero point of an op's result relate to its inputs'."""

    #: It has its own.
    OWN = auto()
    #: It has the first input's.
    INPUT = auto()
    #: Every input has the result's.
    SHARED = auto()


@dataclass(frozen=True)
class Kernel:
    scale: Scale
    #: The op's version in int8, and in int16, where 0 means that there is no such kernel.
    int8: int = 2
    int16: int = 3
    #: Used only for a wholly integer file: in float, the op is faster or much more exact.
    last_resort: bool = False
    #: The range that the kernel demands of its result.
    fixed: tuple[float, float] | None = None


KERNELS = {
    "CONV_2D": Kernel(Scale.OWN, 3, 4),
    "DEPTHWISE_CONV_2D": Kernel(Scale.OWN, 3, 5),
    "FULLY_CONNECTED": Kernel(Scale.OWN, 4, 7),
    "TRANSPOSE_CONV": Kernel(Scale.OWN, 3, 5),
    "BATCH_MATMUL": Kernel(Scale.OWN, last_resort=True),
    "ADD": Kernel(Scale.OWN),
    "SUB": Kernel(Scale.OWN, 2, 5),
    "MUL": Kernel(Scale.OWN, 3, 4),
    "SQUARED_DIFFERENCE": Kernel(Scale.OWN, 2, 0, last_resort=True),
    "MEAN": Kernel(Scale.OWN),
    "SUM": Kernel(Scale.OWN, 2, 2, last_resort=True),
    "RELU": Kernel(Scale.OWN),
    "RELU6": Kernel(Scale.OWN),
    "RELU_N1_TO_1": Kernel(Scale.OWN, 1, 0),
    "RELU_0_TO_1": Kernel(Scale.OWN, 1, 0),
    "LEAKY_RELU": Kernel(Scale.OWN, 1, 2),
    "PRELU": Kernel(Scale.OWN, 1, 0, last_resort=True),
    "ELU": Kernel(Scale.OWN, 1, 0),
    "GELU": Kernel(Scale.OWN, 2, 0, last_resort=True),
    "HARD_SWISH": Kernel(Scale.OWN, 1, 0),
    "ABS": Kernel(Scale.OWN, last_resort=True),
    "EXP": Kernel(Scale.OWN, 2, 2, last_resort=True),
    "RSQRT": Kernel(Scale.OWN, last_resort=True),
    "LOGISTIC": Kernel(Scale.OWN, fixed=(0, 1)),
    "TANH": Kernel(Scale.OWN, fixed=(-1, 1)),
    "SOFTMAX": Kernel(Scale.OWN, last_resort=True, fixed=(0, 1)),
    "LOG_SOFTMAX": Kernel(Scale.OWN, 2, 0, last_resort=True, fixed=(-255 / 16, 1 / 16)),
    "L2_NORMALIZATION": Kernel(Scale.OWN, 2, 0, last_resort=True, fixed=(-1, 1)),
    "ARG_MAX": Kernel(Scale.OWN, 2, 0, last_resort=True),
    "ARG_MIN": Kernel(Scale.OWN, 2, 0, last_resort=True),
    "SHAPE": Kernel(Scale.OWN, 1, 1),
    "AVERAGE_POOL_2D": Kernel(Scale.INPUT),
    "MAX_POOL_2D": Kernel(Scale.INPUT),
    "REDUCE_MAX": Kernel(Scale.INPUT, last_resort=True),
    "REDUCE_MIN": Kernel(Scale.INPUT, last_resort=True),
    "RESIZE_BILINEAR": Kernel(Scale.INPUT, 2, 4),
    "RESIZE_NEAREST_NEIGHBOR": Kernel(Scale.INPUT, 2, 4),
    "RESHAPE": Kernel(Scale.INPUT, 1, 1),
    "SQUEEZE": Kernel(Scale.INPUT, 1, 1),
    "EXPAND_DIMS": Kernel(Scale.INPUT, 1, 1),
    "TRANSPOSE": Kernel(Scale.INPUT, 2, 5),
    "SLICE": Kernel(Scale.INPUT, 2, 4),
    "STRIDED_SLICE": Kernel(Scale.INPUT, 2, 2),
    "SPLIT": Kernel(Scale.INPUT, 2, 4),
    "SPLIT_V": Kernel(Scale.INPUT, 2, 2),
    "UNPACK": Kernel(Scale.INPUT, 2, 4),
    "GATHER": Kernel(Scale.INPUT, 2, 4),
    "TILE": Kernel(Scale.INPUT, 3, 0),
    "BROADCAST_TO": Kernel(Scale.INPUT, 3, 3),
    "PAD": Kernel(Scale.INPUT),
    "MIRROR_PAD": Kernel(Scale.INPUT),
    "DEPTH_TO_SPACE": Kernel(Scale.INPUT, 2, 0),
    "SPACE_TO_DEPTH": Kernel(Scale.INPUT, 2, 0),
    "BATCH_TO_SPACE_ND": Kernel(Scale.INPUT, 2, 4),
    "SPACE_TO_BATCH_ND": Kernel(Scale.INPUT, 2, 4),
    "CONCATENATION": Kernel(Scale.SHARED),
    "PACK": Kernel(Scale.SHARED, 2, 4),
    "PADV2": Kernel(Scale.SHARED),
    "MAXIMUM": Kernel(Scale.SHARED, 2, 4, last_resort=True),
    "MINIMUM": Kernel(Scale.SHARED, 2, 4, last_resort=True),
}

#: Outside this range an op's input no longer changes its result, so it can be clipped there.
SATURATION = {
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
    "RELU_0_TO_1": (0, 1),
    "HARD_SWISH": (-3, math.inf),
    "GELU": (-5, math.inf),
    "LOGISTIC": (-7, 7),
    "TANH": (-5, 5),
}

#: For each op that multiplies by weights: their position, their output axis, and the bias's.
WEIGHTED = {
    "CONV_2D": (1, 0, 2),
    "DEPTHWISE_CONV_2D": (1, 3, 2),
    "FULLY_CONNECTED": (1, 0, 2),
    "TRANSPOSE_CONV": (1, 0, 3),
}
#: The version of each op that takes int8 weights, and quantizes a float input as it runs.
DYNAMIC = {"CONV_2D": 5, "FULLY_CONNECTED": 12}
