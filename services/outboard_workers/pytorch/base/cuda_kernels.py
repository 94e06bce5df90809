"""Wraps the CUDA kernels that refuse what the CPU's accept, or whose errors end the process.

This is done in PyTorch's dispatcher, so it holds for models of every format and for ops by name.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

_MASKS = (torch.bool, torch.uint8)
#: The position of ``dropout`` in each, which ``train`` follows.
_RECURRENT = {
    f"{cell}.{form}": position
    for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for form, position in (("input", 5), ("data", 6))
}
_skipping = False
_installed: list[torch.library.Library] = []


def install(backend: str = "CUDA") -> torch.library.Library:
    """Once in a process. Tests name another backend."""
    library = torch.library.Library("aten", "IMPL")
    _installed.append(library)  # Its kernels last as long as it does.

    def wrap(name: str, key: str, wrapper: Callable[..., Any]) -> None:
        original = torch.library.get_kernel(f"aten::{name}", key)

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            return wrapper(partial(original.call_boxed, keys, **kwargs), *args)

        library.impl(name, kernel, key, with_keyset=True, allow_override=True)

    with warnings.catch_warnings(action="ignore"):  # That a kernel is replaced.
        for name, check in _RANGE_CHECKS.items():
            wrap(name, backend, partial(_checked, check))
        for name, position in _RECURRENT.items():
            wrap(name, f"Autograd{backend}", partial(_differentiable, position))
        wrap("binary_cross_entropy", f"Autocast{backend}", _cross_entropy_in_float32)
    return library


@contextmanager
def without_range_checks() -> Iterator[None]:
    """For indices that have been checked, since each check waits for the GPU."""
    global _skipping
    before, _skipping = _skipping, True
    try:
        yield
    finally:
        _skipping = before


def check_labels(labels: Tensor, classes: int, ignored: int | None) -> None:
    if _outside(labels, 0, classes - 1) is None:  # As in most steps, which this spares a copy.
        return
    if ignored is not None:
        labels = labels.masked_fill(labels == ignored, 0)
    if (bad := _outside(labels, 0, classes - 1)) is not None:
        raise IndexError(
            f"the label {bad} is out of bounds for {classes} classes, which count from 0"
        )


def _cross_entropy_in_float32(_: object, *args: Any) -> Any:
    """As the CPU's autocast computes it. CUDA's refuses to."""
    wide = [a.float() if isinstance(a, Tensor) and a.itemsize < 4 else a for a in args]
    with torch.autocast(args[0].device.type, enabled=False):
        return torch.ops.aten.binary_cross_entropy(*wide)


def _differentiable(position: int, run: Callable[..., Any], *args: Any) -> Any:
    """cuDNN differentiates an RNN only in train mode, which with no dropout is the same sum."""
    if torch.is_grad_enabled() and not args[position + 1]:
        args = (*args[:position], 0.0, True, *args[position + 2 :])
    return run(*args)


def _checked(check: Callable[..., None], run: Callable[..., Any], *args: Any) -> Any:
    """A kernel's own check is a device-side assert, after which the process has no GPU."""
    if not _skipping:
        check(*args)
    return run(*args)


def _outside(values: Tensor, low: int, high: int) -> float | None:
    """A value that is not between the two, if there is one."""
    extremes = [each.item() for each in values.aminmax()] if values.numel() else ()
    return next((each for each in extremes if not low <= each <= high), None)


def _along(x: Tensor, axis: int, indices: Tensor, *_: Any, from_end: bool = False) -> None:
    size = x.size(axis) if x.ndim else 1
    if (bad := _outside(indices, -size * from_end, size - 1)) is not None:
        raise IndexError(f"index out of range: {bad} is out of bounds for a size of {size}")


def _rows(table: Tensor, indices: Tensor, *_: Any) -> None:
    _along(table, 0, indices)


def _subscripts(x: Tensor, subscripts: Sequence[Tensor | None], *_: Any) -> None:
    axis = 0
    for each in subscripts:
        is_mask = each is not None and each.dtype in _MASKS
        if each is not None and not is_mask:
            _along(x, axis, each, from_end=True)
        axis += each.ndim if each is not None and is_mask else 1


def _labels(scores: Tensor, labels: Tensor, weight: Any, reduction: int, ignored: int) -> None:
    check_labels(labels, scores.size(min(scores.ndim - 1, 1)), ignored)


def _probabilities(predicted: Tensor, target: Tensor, *_: Any) -> None:
    for what, values in (("input", predicted), ("target", target)):
        if (bad := _outside(values, 0, 1)) is not None:
            raise ValueError(f"all elements of {what} should be between 0 and 1, and one is {bad}")


#: The ops that a request's numbers commonly reach. An embedding is an index_select.
_RANGE_CHECKS: dict[str, Callable[..., None]] = {
    "index_select": _along,
    "gather": _along,
    "scatter.src": _along,
    "scatter.value": _along,
    "scatter_.value": _along,  # For one_hot.
    "index.Tensor": _subscripts,
    "embedding_renorm_": _rows,
    "_embedding_bag": _rows,
    "_embedding_bag_forward_only": _rows,
    "nll_loss_forward": _labels,
    "nll_loss2d_forward": _labels,
    "binary_cross_entropy": _probabilities,
}
