"""A table's model: an input for each column, and a class or a number as its answer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from outboard.errors import InvalidArgumentError
from outboard.wire.tensors import Array
from outboard_workers.datasets.runtime.reader import Reader
from outboard_workers.pytorch.tasks.heads import Classes, Head
from outboard_workers.pytorch.tasks.table import fitting, recipe
from outboard_workers.pytorch.tasks.table.features import Encoder, Feature
from outboard_workers.pytorch.tasks.table.network import Network
from outboard_workers.pytorch.tasks.task import Arrays, Task

TASKS = CLASSIFICATION, REGRESSION = "table-classification", "table-regression"
_SETTINGS, _WEIGHTS = "table.json", "model.safetensors"


class Quantity(Head):
    """The network works in deviations from the mean, so one rate suits a target of any size."""

    def __init__(self, center: float, scale: float) -> None:
        super().__init__("value")
        self._center, self._scale = center, scale

    def answers(self, values: Array) -> list[Array]:
        return [(values.astype(np.float64) * self._scale + self._center).astype(np.float32)]

    def targets(self, given: Array) -> Array:
        numbers = super().targets(given).astype(np.float64)
        return ((numbers - self._center) / self._scale).astype(np.float32)


class TableTask(Task):
    batch_size = 1024
    takes_columns = True

    def __init__(
        self,
        name: str,
        features: Sequence[Feature],
        network: Mapping[str, Any],
        target: Mapping[str, Any],
    ) -> None:
        """``network`` and ``target`` have the arguments of the network and of the head."""
        head = Classes(**target) if name == CLASSIFICATION else Quantity(**target)
        self._encoder = Encoder(features)
        module = Network(self._encoder, len(head.labels) or 1, **network)
        super().__init__(name, module, [each.spec() for each in features], head)
        #: What a user should know of how the columns are used.
        self.warnings: list[str] = []
        self._features, self._network, self._target = features, network, target
        if missing := {text for each in features if not each.is_text for text in each.missing}:
            self.properties = {"missing": json.dumps(sorted(missing))}

    def encode(self, inputs: Arrays) -> Arrays:
        return self._encoder.encode(inputs)

    def check(self, inputs: Arrays) -> None:
        for each in self._features:
            if each.name in inputs:
                each.check(inputs[each.name])

    def forward(self, encoded: Mapping[str, torch.Tensor]) -> torch.Tensor:
        values = super().forward(encoded)
        return values if self.head.labels else values.squeeze(1)

    def save(self, folder: Path) -> None:
        features = list(map(asdict, self._features))
        settings = {"features": features, "network": self._network, "target": self._target}
        (folder / _SETTINGS).write_text(json.dumps(settings))
        save_file({name: each.cpu() for name, each in self.weights().items()}, folder / _WEIGHTS)


def new_task(name: str, reader: Reader, rows: Array | None) -> TableTask:
    """With random weights, and all else learnt from ``rows``, which are all if None."""
    rows = np.arange(len(reader)) if rows is None else rows
    target = _classes(reader) if name == CLASSIFICATION else _quantity(reader, rows)
    warnings: list[str] = []
    network = recipe.network(len(rows), name == CLASSIFICATION)
    task = TableTask(name, fitting.fit(reader, rows, warnings), network, target)
    task.warnings = warnings
    task.drawn = {"output.weight": task.weights()["output.weight"].clone()}
    return task


def open_task(folder: Path, name: str) -> TableTask:
    settings = json.loads((folder / _SETTINGS).read_bytes())
    features = [Feature(**each) for each in settings["features"]]
    with torch.device("meta"):  # So that only the weights' file decides what is allocated.
        task = TableTask(name, features, settings["network"], settings["target"])
    weights = load_file(folder / _WEIGHTS)
    task.module.load_state_dict({key: each.clone() for key, each in weights.items()}, assign=True)
    return task


def _classes(reader: Reader) -> dict[str, Any]:
    reader.class_indices(np.arange(1))  # Raises the error that says why there are none.
    if len(reader.classes) < 2:
        raise InvalidArgumentError(
            f"every row has the label {reader.classes[0]!r}, so there is nothing to tell apart"
        )
    return {"labels": reader.classes}


def _quantity(reader: Reader, rows: Array) -> dict[str, Any]:
    targets = reader.targets(fitting.sample(reader, rows))
    if targets.dtype.hasobject:
        raise InvalidArgumentError(
            f"the label is text, such as {reader.classes[0]!r}, so the task is {CLASSIFICATION}"
        )
    return {"center": float(targets.mean()), "scale": float(targets.std()) or 1.0}
