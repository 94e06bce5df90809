"""The geometry that convolution and pooling share."""

from dataclasses import dataclass
from typing import Any

from outboard_workers.caffe.layers.base import LayerError, require


@dataclass(frozen=True)
class Window:
    """The window along one axis."""

    kernel: int
    stride: int
    pad: int
    dilation: int = 1

    def __post_init__(self) -> None:
        require(self.kernel, "it needs a kernel size above 0")
        require(self.stride and self.dilation, "stride and dilation must be above 0")

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def places(self, size: int, extra: int = 0) -> int:
        """How many times it fits, with ``extra`` more padding at the end."""
        count = (size + 2 * self.pad + extra - self.extent) // self.stride + 1
        if count <= 0:
            raise LayerError(f"its kernel of {self.extent} does not fit in an input of {size}")
        return count


def per_axis(settings: Any, axes: int, **defaults: int) -> list[list[int]]:
    """Settings that are given once, for each axis, or as NAME_h and NAME_w."""
    given = {descriptor.name: value for descriptor, value in settings.ListFields()}
    columns = []
    for name, default in defaults.items():
        stem = name.removesuffix("_size")
        if f"{stem}_h" in given or f"{stem}_w" in given:
            require(name not in given, f"it has both {name} and {stem}_h or {stem}_w")
            require(axes == 2, f"{stem}_h and {stem}_w need two spatial axes")
            values = [given.get(f"{stem}_h", 0), given.get(f"{stem}_w", 0)]
        else:
            value = given.get(name, default)
            values = [value] if isinstance(value, int) else list(value)
        if len(values) not in (1, axes):
            raise LayerError(f"it has {len(values)} of {name} for {axes} spatial axes")
        columns.append(values * axes if len(values) == 1 else values)
    return columns
