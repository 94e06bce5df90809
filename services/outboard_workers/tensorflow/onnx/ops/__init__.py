"""A translation for each ONNX op. Importing a module adds its own to the table."""

from outboard_workers.tensorflow.onnx.ops import (  # noqa: F401
    activations,
    arithmetic,
    control,
    convolution,
    detection,
    indexing,
    integers,
    linear,
    normalization,
    pooling,
    quantized,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    signals,
    slicing,
    trigonometry,
)
from outboard_workers.tensorflow.onnx.ops.registry import TRANSLATIONS

__all__ = ["TRANSLATIONS"]
