"""What a worker's ``published`` module gives to the code that serves published models.

The module has two functions. ``open_model(path: Path, device: str) -> Servable`` takes a model file
or a version's folder, and an empty device for the worker's default. ``save_model(held: Held,
folder: Path) -> None`` fills an empty folder with what ``open_model`` reads back.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array


class Servable(Protocol):
    @property
    def inputs(self) -> Sequence[TensorSpec]:
        """A size of -1 is free. Requests can be batched if every first axis is."""

    @property
    def outputs(self) -> Sequence[TensorSpec]: ...

    def infer(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Both are in the order of their specs.

        The inputs fit their specs, may be read-only, and last only for this call. The outputs need
        last only until the next one.
        """
