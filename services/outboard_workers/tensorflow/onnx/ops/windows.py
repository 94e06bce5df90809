"""The windows of convolutions and pools, and which of TensorFlow's paddings gives the same."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from outboard_workers.interchange.graph import Node
from outboard_workers.tensorflow.onnx.sizes import Size, divided_up, is_known, larger, same
from outboard_workers.tensorflow.onnx.values import Value


@dataclass(frozen=True)
class Window:
    """Along one axis."""

    #: Of the input. None: it is free.
    size: int | None = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0
    #: More padding at the end, which stands for ceil_mode.
    overhang: int = 0
    #: Whether the pads are TensorFlow's SAME by definition, though they may not be known.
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
        """On both sides together."""
        return larger((divided_up(size, self.stride) - 1) * self.stride + self.extent - size, 0)

    def is_valid(self) -> bool:
        return (
            same(self.before, 0)
            and is_known(self.after)
            and all(self.places(n) == (n - self.extent) // self.stride + 1 for n in self._sizes)
        )

    def is_same(self) -> bool:
        return self.declared_same or (
            is_known(*self.pads)
            and all(self.places(n) == divided_up(n, self.stride) for n in self._sizes)
            and all(self.before == self.same_pad(n) // 2 for n in self._sizes)
        )

    @property
    def _sizes(self) -> Sequence[int]:
        """What holds for each remainder of the stride holds for every size."""
        return range(self.extent, self.extent + self.stride) if self.size is None else [self.size]


def windows_of(node: Node, x: Value, kernel: Sequence[int | None]) -> list[Window]:
    attributes, count = node.attributes, x.rank - 2
    if len(kernel) != count or not count:
        raise ValueError(f"a kernel of rank {len(kernel)} does not fit an input of rank {x.rank}")
    automatic = attributes["auto_pad"]
    pads = (automatic in ("", "NOTSET") and attributes.get("pads")) or [0] * 2 * count
    strides, dilations = (attributes.get(name) or [1] * count for name in ("strides", "dilations"))
    windows = []
    for axis, length in enumerate(kernel):
        if not length:
            raise ValueError("the size of its kernel is not known")
        window = Window(x.shape[2 + axis], length, strides[axis], dilations[axis])
        if min(window.stride, window.dilation) < 1:
            raise ValueError("its strides and dilations must be positive")
        window = replace(window, before=pads[axis], after=pads[count + axis])
        if automatic.startswith("SAME") and node.op != "ConvTranspose":
            total = window.same_pad(1 if window.stride == 1 else x.size(2 + axis))
            before, after = halves(total, upper := automatic == "SAME_UPPER")
            window = replace(window, before=before, after=after, declared_same=upper)
        elif attributes.get("ceil_mode"):
            window = replace(window, overhang=_overhang(window))
        windows.append(window)
    return windows


def halves(total: Size, upper: bool) -> tuple[Size, Size]:
    """The pads before and after. ``upper`` puts the odd one at the end."""
    less, more = total // 2, total - total // 2
    return (less, more) if upper else (more, less)


def padding_of(windows: Sequence[Window]) -> str | None:
    """None if the input has to be padded first."""
    if all(window.is_valid() for window in windows):
        return "VALID"
    return "SAME" if all(window.is_same() for window in windows) else None


def image_pads(windows: Sequence[Window]) -> list[tuple[Size, Size]]:
    """For a tensor that is channels-last."""
    return [(0, 0), *(window.pads for window in windows), (0, 0)]


def _overhang(window: Window) -> int:
    """No window may start in the padding at the end. At a known size, the least that will do."""
    most = int(max(min(window.stride - 1, window.extent - 1 - window.after), 0))
    if window.size is None:
        return most
    reach = (replace(window, overhang=most).places(window.size) - 1) * window.stride + window.extent
    return int(max(reach - window.size - window.before - window.after, 0))
