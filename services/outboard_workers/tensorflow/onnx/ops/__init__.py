"""A translation for each ONNX op. Importing a module adds its own to the table."""

from outboard_workers.tensorflow.onnx.ops import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    detection,
    indexing,
    integers,
    linear,
    normalization,
    pooling,
    reductions,
    resizing,
    shapes,
    signals,
    slicing,
    trigonometry,
)
from outboard_workers.tensorflow.onnx.ops.registry import TRANSLATIONS

__all__ = ["TRANSLATIONS"]
