"""What a worker's ``published`` module gives to the code that serves published models.

The module has two functions. ``open_model(folder, device, threads) -> Servable`` takes a version's
folder; an empty device, or no threads, means the default. ``save_model(held, folder)`` fills an
empty folder with what ``open_model`` reads back.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from outboard.errors import InvalidModelError
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array
from outboard.wire.wrong_files import HEAD_BYTES, refuse_wrong_file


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


def only_file(folder: Path, suffixes: tuple[str, ...]) -> Path:
    """The model in a version's folder."""
    found = sorted(path for path in folder.iterdir() if path.name.lower().endswith(suffixes))
    if len(found) != 1:
        names = ", ".join(path.name for path in found) or "none"
        raise InvalidModelError(
            f"a version must have one {' or '.join(suffixes)} file, and has {names}"
        )
    with found[0].open("rb") as file:
        refuse_wrong_file(file.read(HEAD_BYTES), found[0].name)
    return found[0]
