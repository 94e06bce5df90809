"""Where the windows of convolutions and pools lie, along each axis of their input."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, TypedDict, cast

from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.translation import Ints, Specs, TranslationError

#: An int, or a framework's integer scalar for a size that is not known until the model runs.
Size: TypeAlias = Any


class Geometry(TypedDict, total=False):
    """The attributes that all such ops have."""

    auto_pad: Literal["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
    dilations: Ints
    kernel_shape: Ints
    pads: Ints
    strides: Ints


class PoolGeometry(Geometry, total=False):
    ceil_mode: Literal[0, 1]


class TransposedGeometry(Geometry, total=False):
    output_padding: Ints
    output_shape: Ints


@dataclass(frozen=True)
class Window:
    """Along one axis."""

    #: Of the input. None: it is dynamic.
    size: int | None = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0
    #: More padding at the end, which stands for ceil_mode.
    overhang: int = 0
    #: Whether the pads are SAME_UPPER's by definition, though they may not be known.
    declared_same: bool = False

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def pads(self) -> tuple[Size, Size]:
        return self.before, self.after + self.overhang

    def places(self, size: Size) -> Size:
        return (size + sum(self.pads) - self.extent) // self.stride + 1

    def same_pad(self, size: Size) -> Size:
        """What leaves a place for each stride, on both sides together."""
        total = self.extent - 1 - (size - 1) % self.stride
        return total if self.extent >= self.stride else (total + abs(total)) // 2

    def rounded_up(self) -> "Window":
        """No window may start in the padding at the end. At a known size, the least that does."""
        most = int(max(min(self.stride - 1, self.extent - 1 - self.after), 0))
        if self.size is None:
            return replace(self, overhang=most)
        reach = (replace(self, overhang=most).places(self.size) - 1) * self.stride + self.extent
        return replace(self, overhang=int(max(reach - self.size - self.before - self.after, 0)))


def sliding(
    shape: Sequence[int | None],
    geometry: Geometry,
    kernel: Sequence[int | None] | None = None,
    size_of: Callable[[int], Size] | None = None,
) -> list[Window]:
    """Over an input of this shape. ``size_of`` measures its dynamic axes, if they matter."""
    windows, automatic = _declared(shape, geometry, kernel), geometry.get("auto_pad", "")
    if not automatic.startswith("SAME"):
        return [w.rounded_up() for w in windows] if geometry.get("ceil_mode") else windows
    for axis, window in enumerate(windows):
        size = 1 if window.stride == 1 else (size_of or shape.__getitem__)(2 + axis)
        before, after = halves(window.same_pad(size), upper := automatic == "SAME_UPPER")
        windows[axis] = replace(window, before=before, after=after, declared_same=upper)
    return windows


def transposed(
    shape: Sequence[int | None],
    geometry: TransposedGeometry,
    kernel: Sequence[int | None],
    size_of: Callable[[int], Size] | None = None,
) -> list[Window]:
    """Their pads are what is cut from the full result. A negative one adds zeros."""
    windows, automatic = _declared(shape, geometry, kernel), geometry.get("auto_pad", "")
    wanted = geometry.get("output_shape", [])[-len(windows) :]
    for axis, more in enumerate(geometry.get("output_padding") or [0] * len(windows)):
        window = windows[axis]
        before, after = window.pads
        if wanted or automatic.startswith("SAME"):
            total = window.extent + more - window.stride
            if wanted:
                size: Size = (size_of or shape.__getitem__)(2 + axis)
                total += size * window.stride - wanted[axis]
            before, after = halves((total + abs(total)) // 2, automatic == "SAME_UPPER")
            if wanted:
                after = total - before
        windows[axis] = replace(window, before=before, after=after - more)
    return windows


def has_one_divisor(node: Node, specs: Specs) -> str | None:
    """In a dilated AveragePool, ONNX's tests count what overhangs the pads; runtimes do not."""
    given, shape = node.attributes, specs[node.inputs[0]].shape
    if given["auto_pad"].startswith("SAME"):
        return None
    if (
        not (given["ceil_mode"] and given["count_include_pad"])
        or max(given.get("dilations") or [1]) < 2
    ):
        return None
    sizes = [size if size >= 0 else None for size in shape] or [None] * (
        2 + len(given["dilations"])
    )
    with suppress(TranslationError):
        if not any(window.overhang for window in sliding(sizes, cast(PoolGeometry, given))):
            return None
    return "with dilations, ceil_mode and count_include_pad together, which runtimes differ on"


def halves(total: Size, upper: bool) -> tuple[Size, Size]:
    """The pads before and after. ``upper`` puts the odd one at the end."""
    less, more = total // 2, total - total // 2
    return (less, more) if upper else (more, less)


def _declared(
    shape: Sequence[int | None], geometry: Geometry, kernel: Sequence[int | None] | None
) -> list[Window]:
    count, declared = len(shape) - 2, geometry.get("kernel_shape")
    if kernel is None or None in kernel:
        kernel = declared
    if not kernel:
        raise TranslationError("the size of its kernel is not known")
    if declared and list(declared) != list(kernel):
        raise TranslationError(
            f"its kernel_shape is {declared}, and its weights' is {list(kernel)}"
        )
    explicit = geometry.get("auto_pad", "") in ("", "NOTSET")
    pads = (explicit and geometry.get("pads")) or [0] * 2 * count
    strides = geometry.get("strides") or [1] * count
    dilations = geometry.get("dilations") or [1] * count
    if {len(kernel), len(strides), len(dilations), len(pads) / 2} != {count}:
        raise TranslationError(
            f"its kernel, strides or pads do not fit an input of rank {len(shape)}"
        )
    lengths = [length or 0 for length in kernel]
    if min(*lengths, *strides, *dilations) < 1:
        raise TranslationError("its kernel, strides and dilations must be positive")
    columns = shape[2:], lengths, strides, dilations, pads[:count], pads[count:]
    return [Window(*each) for each in zip(*columns, strict=True)]
