"""The mean and the correlations of what a node multiplies by its weights."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from outboard.wire.tensors import Array
from outboard_workers.litert.formats.editable import Node

#: Correlations take memory by the square of a filter's length, and time by its cube.
_LONGEST_FILTER = 2048
_ROWS_PER_SAMPLE = 256


class Moments:
    """For a convolution or a FULLY_CONNECTED. A row is the values that one result is made from."""

    def __init__(self, node: Node) -> None:
        self._op, self._shape = node.op, node.operands[1].shape
        self._random = np.random.default_rng(0)
        self._means: list[Array] = []
        self._products: Array | None = None
        self._rows = 0

    def add(self, values: Array) -> None:
        width = self._shape[1] if self._op == "FULLY_CONNECTED" else values.shape[-1]
        rows = values.reshape(-1, width)
        self._means.append(np.full(len(rows), 1 / len(rows), np.float32) @ rows)
        if (windows := self._windows(values)) is not None:
            count = math.prod(places := windows.shape[:3])
            chosen = self._random.choice(count, min(count, _ROWS_PER_SAMPLE), replace=False)
            rows = windows[np.unravel_index(chosen, places)].reshape(len(chosen), -1)
            products = rows.T @ rows
            self._products = products if self._products is None else self._products + products
            self._rows += len(rows)

    def drift(self, errors: Array) -> Array | float:
        """What these errors in the weights add to each channel of the result, on average."""
        if not self._means or not np.isfinite(mean := np.mean(self._means, 0)).all():
            return 0.0
        if self._op == "FULLY_CONNECTED":
            return np.asarray(errors @ mean)
        if self._op == "DEPTHWISE_CONV_2D":
            return np.asarray(errors.sum((0, 1, 2)) * np.repeat(mean, errors.shape[3] // len(mean)))
        groups = mean.reshape(-1, errors.shape[3])
        means = np.repeat(groups, len(errors) // len(groups), 0)
        return np.asarray((errors.sum((1, 2)) * means).sum(1))

    def correlations(self) -> Array | None:
        """Between the places of a row. The fewer the rows, the less they are trusted."""
        if self._products is None or not 0 < np.trace(self._products) < math.inf:
            return None
        powers = np.diag(self._products).astype(np.float64)
        doubt = powers * len(powers) / self._rows + powers.mean() / 1000
        return np.asarray(self._products + np.diag(doubt))

    def _windows(self, values: Array) -> Array | None:
        """Rows, along three leading axes. Padding, strides and dilation change them little."""
        if math.prod(self._shape[1:]) > _LONGEST_FILTER or self._op == "DEPTHWISE_CONV_2D":
            return None
        if self._op == "FULLY_CONNECTED":
            return values.reshape(1, 1, -1, self._shape[1])
        _, height, width, depth = self._shape
        if values.shape[3] != depth or values.shape[1] < height or values.shape[2] < width:
            return None
        return np.moveaxis(sliding_window_view(values, (height, width), (1, 2)), 3, -1)
