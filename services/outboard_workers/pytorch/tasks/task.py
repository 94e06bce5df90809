"""What each kind of task model implements."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from outboard.errors import InvalidArgumentError, UnsupportedError
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING, TensorSpec
from outboard.wire.tensors import Array, numpy_dtype
from outboard_workers.pytorch.base.arrays import to_numpy, to_value
from outboard_workers.pytorch.base.devices import CPU
from outboard_workers.pytorch.model.modules import Graph
from outboard_workers.pytorch.tasks.heads import Head

#: By name, each with a row for each example. Text and pictures are object arrays of bytes.
Arrays: TypeAlias = Mapping[str, Array]

#: Runs a network on encoded inputs.
Network: TypeAlias = Callable[[Arrays], Array]


class Budget(NamedTuple):
    """For one pass through a network."""

    #: Padding included.
    tokens: int
    #: What one more pass would cost, in tokens. That much padding is worth it, and no more.
    padding: int


#: A CPU gains nothing from more tokens. A pass of MiniLM costs it 9 ms eagerly, and 2 ms exported.
_ON_CPU, _EXPORTED_ON_CPU, _ON_GPU = Budget(1024, 40), Budget(1024, 10), Budget(16384, 2048)


class Pass(NamedTuple):
    """Some rows of a request, ready for the network."""

    rows: Array | slice
    encoded: Arrays
    #: For text: each row's count.
    tokens: Sequence[int] | int = 0


class Inferred(NamedTuple):
    #: What the head reads.
    values: Array
    tokens: Array


class Task(Graph):
    """Raw inputs go through ``encode``, then ``forward``, then the head.

    No row may affect another in eval mode, since different callers' rows run together.
    ``bundles`` lists the module whose ``open_task(folder, name)`` reads what ``save`` wrote.
    """

    format = "bundle"
    #: Where its files first came from, such as "hf:NAME@COMMIT". A bundle keeps this.
    source = ""
    #: When it is published, the rows that requests are joined up to, unless the settings say.
    batch_size = 256
    counts_tokens = False
    #: Whether its inputs are a table's, whose file gave them no types.
    takes_columns = False
    #: Text for a published model's metadata.
    properties: Mapping[str, str] = {}

    def __init__(
        self, name: str, module: torch.nn.Module, inputs: Sequence[TensorSpec], head: Head
    ) -> None:
        """``module`` is on the CPU. Each input's first axis is dynamic."""
        self.name, self.module, self.head = name, module.eval(), head
        self.inputs, self.outputs = list(inputs), head.outputs
        self.device = CPU
        #: The parameters that were drawn at random, as they were then.
        self.drawn: dict[str, torch.Tensor] = {}

    @abstractmethod
    def encode(self, inputs: Arrays) -> Arrays:
        """The network's inputs. A bad value raises InvalidArgumentError, which names its row."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Fill an empty folder with everything that it needs, and no pickle."""

    def check(self, inputs: Arrays) -> None:
        """Before it answers: refuse a value that training would put up with."""

    def forward(self, encoded: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The values that the head reads, with a row for each example."""
        values: torch.Tensor = self.module(**encoded)
        return values

    def passes(self, inputs: Arrays, budget: Budget) -> Iterator[Pass]:
        """For inference: every row once, in pieces. Here a row counts as one token."""
        for start in range(0, row_count(inputs), budget.tokens):
            rows = slice(start, start + budget.tokens)
            yield Pass(rows, self.encode({name: each[rows] for name, each in inputs.items()}))

    def examples(self) -> Sequence[Arrays]:
        """Valid inputs of several sizes, to warm it up and to check an export with."""
        required = [spec for spec in self.inputs if not spec.optional]
        return [{spec.name: _blank(spec, rows) for spec in required} for rows in (2, 1, 5)]

    def weights(self) -> dict[str, torch.Tensor]:
        """As ``save`` writes them, with any adapters merged."""
        return self.module.state_dict()

    def to(self, device: torch.device) -> None:
        self.module.to(device)
        self.device = device

    def is_untrained(self) -> bool:
        """Whether the head still has the weights that it was drawn with."""
        state = self.module.state_dict() if self.drawn else {}
        if any(not state[name].cpu().equal(drawn) for name, drawn in self.drawn.items()):
            return False
        return bool(self.drawn)

    def run(
        self, inputs: Mapping[str, Any], training: bool, located: bool = False
    ) -> dict[str, Any]:
        """The network's values, which a loss reads. The head makes outputs of them."""
        if self.module.training != training:
            self.module.train(training)
        raw = {name: to_numpy(value) for name, value in inputs.items()}
        if training or torch.is_grad_enabled():
            row_count(raw)
            return {self.head.raw: self._forward(self.encode(raw))}
        return {self.head.raw: to_value(self.values(raw).values, self.device)}

    def values(self, inputs: Arrays, tokens: int = 0, network: Network | None = None) -> Inferred:
        """For inference, in passes of about ``tokens``. ``network`` stands in for the module."""
        usual = _ON_GPU if self.device != CPU else _EXPORTED_ON_CPU if network else _ON_CPU
        budget = usual._replace(tokens=tokens or usual.tokens)
        counts, found = np.zeros(row_count(inputs), np.int32), None
        for rows, encoded, lengths in self.passes(inputs, budget):
            part = network(encoded) if network else to_numpy(self._forward(encoded).float())
            if found is None:
                found = np.empty((len(counts), *part.shape[1:]), np.float32)
            found[rows], counts[rows] = part, lengths
        assert found is not None
        return Inferred(found, counts)

    def serialize(self) -> bytes:
        raise UnsupportedError("a task model has several files, so it is saved only as a bundle")

    def _forward(self, encoded: Arrays) -> torch.Tensor:
        # Copies, since a kernel's rounding may depend on alignment, and NumPy's varies.
        return self.forward({n: to_value(x, self.device, copy=True) for n, x in encoded.items()})


def row_count(inputs: Arrays) -> int:
    counts = {name: len(each) for name, each in inputs.items()}
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise InvalidArgumentError(f"the inputs need one number of rows, and {found}")
    if not (count := max(counts.values(), default=0)):
        raise InvalidArgumentError("the inputs have no rows; send at least one")
    return count


def _blank(spec: TensorSpec, rows: int) -> Array:
    value = b"" if spec.dtype == DATA_TYPE_STRING else 0
    return np.full((rows, *spec.shape[1:]), value, numpy_dtype(spec.dtype))
