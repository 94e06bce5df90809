"""What a worker's ``published`` module gives to the code that serves published models.

The module has two functions. ``open_model(folder, settings) -> Servable`` takes a version's folder,
and honours or refuses the device, threads and signature. ``save_model(held, folder)`` fills an
empty folder with what ``open_model`` reads back, and returns the model's device if that is a GPU.

A worker with several engines also has ``choose_engine(folder, settings, refine)``, which adds its
choice to the folder. A Servable may have ``properties``, which are text for the model's metadata,
and a ``float_type`` other than float32, for untyped floats that go to an input of no declared type.

A task model has a ``batch_size``, so its requests are joined by default, and a ``warm_up()``, since
zeros are not valid inputs for it. An ``optional`` output is sent only to a request that names it.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.v1.publish_pb2 import ModelSettings
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array
from outboard.wire.wrong_files import HEAD_BYTES, refuse_wrong_file

#: What a model keeps between the requests of one sequence, in a form of its own. It starts empty.
State: TypeAlias = dict[str, Any]
#: Adds to a model's inputs what its settings say of them.
Refine: TypeAlias = Callable[[Sequence[TensorSpec]], Sequence[TensorSpec]]


class Servable(Protocol):
    @property
    def inputs(self) -> Sequence[TensorSpec]:
        """A size of -1 is free. Requests can be batched if every first axis is."""

    @property
    def outputs(self) -> Sequence[TensorSpec]: ...

    @property
    def stateful(self) -> bool:
        """Whether a run may change what the next one gives."""

    def infer(self, inputs: Sequence[Array], state: State | None = None) -> Sequence[Array]:
        """Both are in the order of their specs.

        The inputs fit their specs, may be read-only, and last only for this call. The outputs need
        last only until the next one.

        The model runs from ``state``, and updates it. With none, it runs as its file left it.

        A model with optional inputs takes a third argument: the names of those that it is given,
        which are a request's. Without that, it is given the required ones.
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


def refuse_signature(settings: ModelSettings, model: str) -> None:
    if settings.signature:
        raise InvalidArgumentError(f"{model} has no signatures; leave out the setting")
