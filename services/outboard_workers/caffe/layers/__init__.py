"""What each layer type does to shapes. Adding a type takes one function in one of these modules."""

from outboard_workers.caffe.layers import (  # noqa: F401 - imported for their registrations
    detection,
    elementwise,
    learned,
    losses,
    reshaping,
    sources,
    windows,
)
from outboard_workers.caffe.layers.registry import LayerError, NotInferableError, Shape, infer

__all__ = ["LayerError", "NotInferableError", "Shape", "infer"]
