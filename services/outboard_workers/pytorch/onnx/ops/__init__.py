"""ONNX's ops in PyTorch, from opset 17 on. Importing this fills the table."""

from outboard_workers.pytorch.onnx.ops import (  # noqa: F401
    arithmetic,
    control,
    detection,
    indexing,
    integers,
    layers,
    quantized,
    recurrent,
    resizing,
    sequences,
    shapes,
    signals,
    windows,
)
from outboard_workers.pytorch.onnx.ops.registry import OPS

__all__ = ["OPS"]
