"""Which of TensorFlow's paddings gives the same windows as ONNX's pads."""

from collections.abc import Sequence

from outboard_workers.interchange.windows import Window
from outboard_workers.tensorflow.onnx.sizes import Size, divided_up, is_known, same


def padding_of(windows: Sequence[Window]) -> str | None:
    """None if the input has to be padded first."""
    if all(map(_is_valid, windows)):
        return "VALID"
    return "SAME" if all(map(_is_same, windows)) else None


def image_pads(windows: Sequence[Window]) -> list[tuple[Size, Size]]:
    """For a tensor that is channels-last."""
    return [(0, 0), *(window.pads for window in windows), (0, 0)]


def _is_valid(w: Window) -> bool:
    return (
        same(w.before, 0)
        and is_known(w.after)
        and all(w.places(n) == (n - w.extent) // w.stride + 1 for n in _sizes(w))
    )


def _is_same(w: Window) -> bool:
    return w.declared_same or (
        is_known(*w.pads)
        and all(w.places(n) == divided_up(n, w.stride) for n in _sizes(w))
        and all(w.before == w.same_pad(n) // 2 for n in _sizes(w))
    )


def _sizes(w: Window) -> Sequence[int]:
    """What holds for each remainder of the stride holds for every size."""
    return range(w.extent, w.extent + w.stride) if w.size is None else [w.size]
