"""What a network's last values mean: the answers that they give, and the targets that they take."""

from collections.abc import Sequence
from itertools import islice
from typing import Literal, TypeAlias

import numpy as np
import torch

from outboard.errors import InvalidArgumentError
from outboard.v1.tensor_pb2 import DATA_TYPE_FLOAT32, DATA_TYPE_STRING, TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import listing

Activation: TypeAlias = Literal["softmax", "sigmoid", "none"]


class Head:
    """This one answers with the network's values as they are."""

    #: The names of the classes, in the order of the logits.
    labels: Sequence[str] = ()
    #: The loss of a training call that has a target and names none.
    loss = "mse"

    def __init__(self, name: str, shape: Sequence[int] = ()) -> None:
        """``shape`` is that of one row."""
        #: What a loss calls the network's values.
        self.raw = name
        self.outputs = [TensorSpec(name=name, dtype=DATA_TYPE_FLOAT32, shape=[-1, *shape])]

    def answers(self, values: Array) -> list[Array]:
        """From the network's float32 values, in the order of ``outputs``."""
        return [values]

    def targets(self, given: Array) -> Array:
        """From labels as a user has them, to what ``loss`` takes."""
        if given.dtype.hasobject:
            raise InvalidArgumentError("the model has no classes, so its targets must be numbers")
        return given


class Score(Head):
    """One number for each row, from a logit of shape [rows]."""

    def __init__(self, activation: Activation) -> None:
        super().__init__("score")
        self.raw, self.activation = "logits", activation
        self.loss = "binary_cross_entropy_with_logits"

    def answers(self, values: Array) -> list[Array]:
        return [_activated(values, self.activation)]


class Classes(Head):
    """From logits of shape [rows, labels]. With "sigmoid", a row may be of several classes."""

    def __init__(self, labels: Sequence[str], activation: Activation = "softmax") -> None:
        self.raw, self.labels, self.activation = "logits", list(labels), activation
        self.loss = _LOSSES[activation]
        self.outputs = [
            TensorSpec(name="label", dtype=DATA_TYPE_STRING, shape=[-1]),
            TensorSpec(name="score", dtype=DATA_TYPE_FLOAT32, shape=[-1]),
            TensorSpec(name="scores", dtype=DATA_TYPE_FLOAT32, shape=[-1, len(labels)]),
        ]
        self._names = np.array([label.encode() for label in labels], object)
        self._indices = {name: index for index, name in enumerate(self._names)}

    def answers(self, values: Array) -> list[Array]:
        scores = _activated(values, self.activation)
        return [self._names[values.argmax(1)], scores.max(1), scores]

    def targets(self, given: Array) -> Array:
        """Names become indices, and for a loss on each class, indices become one-hot rows."""
        if given.dtype.hasobject:
            given = np.array(list(map(self._index, given.flat)), np.int64).reshape(given.shape)
        if self.activation == "softmax" or given.ndim != 1:
            return given
        if len(self.labels) == 1:
            return given[:, None]
        if not np.isin(given, classes := np.arange(len(self.labels))).all():
            raise InvalidArgumentError(
                f"the labels must be names, indices from 0 to {classes[-1]}, or rows of "
                f"{len(classes)} numbers"
            )
        rows: Array = given[:, None] == classes
        return rows.astype(np.float32)

    def _index(self, name: bytes | str) -> int:
        encoded = name.encode() if isinstance(name, str) else name
        if encoded not in self._indices:
            more = " and more" if len(self.labels) > _LABELS_SHOWN else ""
            raise InvalidArgumentError(
                f"the model has no label {encoded[:200].decode(errors='replace')!r}; its labels "
                f"are {listing(islice(self.labels, _LABELS_SHOWN))}{more}"
            )
        return self._indices[encoded]


_LOSSES = {"softmax": "cross_entropy", "sigmoid": "binary_cross_entropy_with_logits", "none": "mse"}
_LABELS_SHOWN = 20


def _activated(logits: Array, activation: Activation) -> Array:
    if activation == "none":
        return logits
    tensor = torch.from_numpy(logits)
    return (tensor.softmax(-1) if activation == "softmax" else tensor.sigmoid()).numpy()
