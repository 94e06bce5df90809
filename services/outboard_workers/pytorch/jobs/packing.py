"""Tensors laid out in one block of memory, so that a step takes few messages."""

import math
from collections.abc import Sequence

import torch

#: As PyTorch aligns its own tensors. A kernel's rounding may depend on it.
_ALIGNMENT = 64


class Packed:
    """Some numbers, then a region for each type, which divides evenly among the members."""

    def __init__(
        self, numbers: int, templates: Sequence[torch.Tensor], members: int, device: torch.device
    ) -> None:
        starts: dict[int, int] = {}
        spans: dict[torch.dtype, slice] = {}
        end = _rounded_up(8 * numbers, _ALIGNMENT)
        for dtype in dict.fromkeys(each.dtype for each in templates):
            first = end
            for number, each in enumerate(templates):
                if each.dtype == dtype:
                    starts[number], end = end, end + _rounded_up(each.nbytes, _ALIGNMENT)
            end = first + _rounded_up(end - first, _ALIGNMENT * members)
            spans[dtype] = slice(first, end)
        self.memory = torch.zeros(end, dtype=torch.uint8, device=device)
        self.numbers = self.memory[: 8 * numbers].view(torch.float64)
        self.regions = [
            self.memory[s].view(dtype) for dtype, s in spans.items() if s.stop > s.start
        ]
        self.slots = [
            self.memory[starts[number] : starts[number] + each.nbytes]
            .view(each.dtype)
            .as_strided(each.shape, each.stride())
            for number, each in enumerate(templates)
        ]
        self._is_blank = [False] * len(templates)

    def fill(self, tensors: Sequence[torch.Tensor | None]) -> None:
        """A missing one becomes -0, since adding that, unlike 0, changes no number's bits."""
        for number, (slot, tensor) in enumerate(zip(self.slots, tensors, strict=True)):
            if tensor is not None:
                slot.copy_(tensor)
            elif not self._is_blank[number]:
                slot.fill_(complex(-0.0, -0.0) if slot.is_complex() else -0.0)
            self._is_blank[number] = tensor is None


def _rounded_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit
