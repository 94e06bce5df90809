"""Runs one node beside its replacement, apart from the rest of the model.

A whole model's outputs can hide a wrong node, as a detector that finds nothing in noise does, and
this also reaches branches that no sample takes, and models that cannot run here.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from outboard.errors import OutboardError
from outboard.wire.tensors import Array
from outboard_workers.core.runtime import agreement
from outboard_workers.litert.formats import packing
from outboard_workers.litert.formats.editable import EditableModel, Node, Tensor
from outboard_workers.litert.runner import Runner, latencies

#: How far a quantized result may be from the stock kernel's, in steps of its scale.
ALLOWED_STEPS = 1
_TIMED_SECONDS = 0.01


class NodeCheck:
    def __init__(
        self, model: EditableModel, earlier: Sequence[Node], old: Node, new: Sequence[Node]
    ) -> None:
        """``earlier`` are the nodes that the rewrite looked through, in the order that they run."""
        self._results = old.outputs
        self._inputs = model.extract([*earlier, old, *new]).subgraphs[0].inputs
        self._parts = [
            model.extract([*earlier, *nodes], self._inputs, old.outputs) for nodes in ([old], new)
        ]

    def error(self) -> float | None:
        """As a share of what is allowed. None if the old node cannot run alone."""
        if not (found := self._stock()):
            return None
        old, inputs = found
        try:
            got = Runner(packing.pack(self._parts[1])).run(inputs)
        except OutboardError:
            return math.inf
        return max(map(_error, self._results, old.run(inputs).values(), got.values()))

    def added_seconds(self) -> float:
        if not (found := self._stock()):
            return 0
        runners = [found[0], Runner(packing.pack(self._parts[1]))]
        for each in runners:
            each.run(found[1])
        before, after = latencies(runners, _TIMED_SECONDS)
        return after - before

    def _stock(self) -> tuple[Runner, dict[str, Array]] | None:
        """The stock kernels, and inputs that they give numbers for."""
        for positive in (False, True):
            with suppress(
                OutboardError, TypeError, ValueError
            ):  # NumPy lacks some of TFLite's types.
                old = Runner(packing.pack(self._parts[0]), xnnpack=False)
                random = np.random.default_rng(0)
                values = (_random(each, random, positive) for each in self._inputs)
                inputs = dict(zip((info.spec.name for info in old.inputs), values, strict=True))
                if not any(np.any(each != each) for each in old.run(inputs).values()):
                    return old, inputs
        return None


def _random(tensor: Tensor, random: np.random.Generator, positive: bool) -> Array:
    values: Array
    if "float" in tensor.dtype:
        values = random.uniform(0.1 if positive else -8, 8, tensor.shape)
    elif tensor.quantization:
        limits = np.iinfo(tensor.dtype)
        low = min(tensor.quantization.zero_point + 1, limits.max) if positive else limits.min
        values = random.integers(low, limits.max, tensor.shape, endpoint=True)
    else:
        values = random.integers(positive, 2, tensor.shape)
    return np.asarray(values).astype(tensor.dtype)


def _error(tensor: Tensor, wanted: Array, got: Array) -> float:
    found = agreement.compare(tensor.name, [wanted], [got])
    if tensor.quantization and not agreement.is_float(wanted.dtype):
        return found.max_absolute / ALLOWED_STEPS
    return found.difference / agreement.TOLERANCE
