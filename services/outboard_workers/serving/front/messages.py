"""A request to a published model and its response, whichever protocol carries them."""

from collections.abc import Sequence
from typing import NamedTuple

from outboard.wire.tensors import Bytes, DataTypeCode
from outboard_workers.serving.shared_memory import Slice


class Input(NamedTuple):
    name: str
    dtype: DataTypeCode
    shape: tuple[int, ...]
    #: None if the elements are in the request.
    shared: Slice | None
    #: It may be converted to the model's type.
    convert: bool = False
    #: It is passed over if no input takes it.
    optional: bool = False


class Header(NamedTuple):
    model: str
    version: str
    inputs: tuple[Input, ...]
    outputs: tuple[tuple[str, Slice | None], ...]
    #: All the shared memory that they name.
    slices: tuple[Slice, ...]
    #: An input is optional, or may be converted.
    needs_fitting: bool = False


class Step(NamedTuple):
    """A request's part in a sequence, whose requests share the state of a model that has any."""

    sequence: str
    start: bool
    end: bool
    #: For a request that names no version: when the one that gets it last became live.
    live_since: float = 0.0


class Request(NamedTuple):
    header: Header
    #: The elements of each input. None for one in shared memory.
    elements: Sequence[Bytes | None]
    step: Step | None = None


class Output(NamedTuple):
    name: str
    dtype: DataTypeCode
    shape: tuple[int, ...]
    #: Its elements' range of the response's memory. Empty if they went to shared memory.
    start: int
    end: int


class Response(NamedTuple):
    model: str
    version: int
    outputs: tuple[Output, ...]
    #: The instance's workspace, which its next batch overwrites.
    memory: memoryview
