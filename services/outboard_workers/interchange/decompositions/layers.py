"""Pools and normalizations that neither framework has in ONNX's form."""

from typing import Literal, Unpack

from outboard_workers.interchange.decompositions.symbols import Symbol, decomposes
from outboard_workers.interchange.windows import PoolGeometry, sliding


@decomposes("GlobalLpPool")
def global_lp_pool(x: Symbol, *, p: int) -> Symbol:
    return (abs(x) ** p).reduced("ReduceSum", list(range(2, x.rank)), True) ** (1 / p)


@decomposes("LpPool")
def lp_pool(x: Symbol, *, p: int, **geometry: Unpack[PoolGeometry]) -> Symbol:
    """Each window's sum is a convolution with ones."""
    automatic = geometry.get("auto_pad", "")
    is_same = automatic.startswith("SAME")
    if is_same:  # Those pads depend on the sizes, and are left to the convolution.
        geometry["auto_pad"], geometry["ceil_mode"] = "VALID", 0
    windows = sliding([None] * x.rank, geometry)
    pads = [w.pads[side] for side in (0, 1) for w in windows]
    sums = (abs(x) ** p).reshaped(x.size(0) * x.size(1), 1, *x.sizes(2))
    sums = sums.apply(
        "Conv",
        x.filled(1, 1, 1, *(w.kernel for w in windows)),
        strides=[w.stride for w in windows],
        dilations=[w.dilation for w in windows],
        **{"auto_pad": automatic} if is_same else {"pads": pads},
    )
    sizes = map(sums.size, range(2, x.rank))
    return sums.reshaped(x.size(0), x.size(1), *sizes) ** (1 / p)


@decomposes("BatchNormalization")
def batch_normalization_in_training(
    x: Symbol,
    scale: Symbol,
    bias: Symbol,
    old_mean: Symbol,
    old_variance: Symbol,
    *,
    epsilon: float,
    momentum: float,
    training_mode: Literal[1],
) -> list[Symbol]:
    """The result, and the running statistics after this batch."""
    axes = [0, *range(2, x.rank)]
    mean = x.reduced("ReduceMean", axes)
    centred = x - mean.along(1, x.rank)
    variance = (centred * centred).reduced("ReduceMean", axes)
    gain = scale.cast(x.dtype) / (variance + epsilon).apply("Sqrt")
    return [
        centred * gain.along(1, x.rank) + bias.cast(x.dtype).along(1, x.rank),
        old_mean * momentum + mean.cast(old_mean.dtype) * (1 - momentum),
        old_variance * momentum + variance.cast(old_variance.dtype) * (1 - momentum),
    ]
