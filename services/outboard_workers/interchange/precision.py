"""What ONNX asks of narrow floating-point types, and a framework's own ops do not give."""

import ml_dtypes

#: Ops whose squares, exponentials or sums overflow 16 bits though their results fit. For narrower
#: inputs these are computed in float32.
COMPUTED_IN_FLOAT32 = frozenset(
    {"GlobalAveragePool", "GlobalLpPool", "AveragePool", "LpPool", "Mean", "Softplus", "Mish"}
    | {"ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceSum"}
    | {"LRN", "LpNormalization", "MeanVarianceNormalization", "InstanceNormalization"}
    | {"GroupNormalization", "LayerNormalization", "RMSNormalization"}
)


def saturation_limit(name: str) -> float | None:
    """For a float8 type, the largest magnitude, at which Cast stops by default."""
    if not name.startswith("float8"):
        return None
    return float(ml_dtypes.finfo(getattr(ml_dtypes, name)).max)  # type: ignore[no-untyped-call]
