"""What an operation is given beside its request: the lease's handles, and tensors in and out."""

import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from outboard import wire
from outboard.errors import CancelledError, InvalidArgumentError
from outboard.v1.device_pb2 import Device, ListDevicesResponse
from outboard.v1.tensor_pb2 import DATA_TYPE_UNSPECIFIED, Tensor, TensorSpec
from outboard.v1.transfer_pb2 import File
from outboard.wire import tensors
from outboard.wire.tensors import Array, DataTypeCode
from outboard.wire.wrong_files import HEAD_BYTES, refuse_wrong_file
from outboard_workers.core.common.casting import convert, type_name
from outboard_workers.core.common.inputs import check_shape, match_inputs
from outboard_workers.core.common.link import Link, Start
from outboard_workers.core.common.pretrained import HUB_FOLDER_PREFIX
from outboard_workers.core.runtime.gpus import Gpus
from outboard_workers.core.runtime.handles import HandleTable
from outboard_workers.core.runtime.objects import ResidentTensor, StoredFile, footprint
from outboard_workers.core.spec import WorkerSpec


def _host_only(host: Device) -> ListDevicesResponse:
    return ListDevicesResponse(devices=[host], why_no_gpu=["this worker runs models on the CPU"])


@dataclass(frozen=True)
class Runtime:
    """Each worker's ``service`` module has one, called ``RUNTIME``."""

    name: str
    version: str
    #: Runs in each new process, before its first call.
    start: Callable[[], object] = lambda: None
    #: Makes a resident tensor that takes over an array's memory.
    hold: Callable[[Array], ResidentTensor] = ResidentTensor
    #: Lists the lease's devices, given the host's CPU with the process's memory figures.
    devices: Callable[[Device], ListDevicesResponse] = _host_only
    gpus: Gpus = field(default_factory=Gpus)


class Context:
    def __init__(self, spec: WorkerSpec, runtime: Runtime, limits: Start, front: Link) -> None:
        self.spec = spec
        self.runtime = runtime
        self.limits = limits
        self.handles = HandleTable(limits)
        #: Memory shared with the front, in an instance of a published model.
        self.workspace = front.workspace
        self._front = front
        self._inline_bytes_left = 0
        self._inline_files: list[StoredFile] = []
        self._chores: list[Callable[[], None]] = []
        self._chores_lock = threading.Lock()
        self._in_call = False

    def begin_call(self) -> None:
        with self._chores_lock:
            self._in_call = True
        self._inline_bytes_left = wire.INLINE_BYTES
        self.handles.issued_in_call = []

    def end_call(self) -> None:
        self.handles.issued_by_step = None
        while self._inline_files:
            self._inline_files.pop().close()
        with self._chores_lock:
            self._do_chores()
            self._in_call = False

    def defer(self, chore: Callable[[], None]) -> None:
        """How another thread changes the handle table: at once, or when the running call allows."""
        with self._chores_lock:
            self._chores.append(chore)
            if not self._in_call:
                self._do_chores()

    def catch_up(self) -> None:
        """Do what was deferred. An operation calls this while it waits for another thread."""
        with self._chores_lock:
            self._do_chores()

    def _do_chores(self) -> None:
        while self._chores:
            self._chores.pop()()

    @property
    def pause_wanted(self) -> bool:
        """An out-of-band call is waiting, and will run when this one next responds."""
        return self._front.pause_wanted

    def check_cancelled(self) -> None:
        """Long operations call this where they can stop cleanly."""
        if self._front.cancelled:
            raise CancelledError("the call stopped early, because its caller had left")

    def array(
        self, tensor: Tensor, dtype: DataTypeCode = DATA_TYPE_UNSPECIFIED, what: str = "the tensor"
    ) -> Array:
        """A request's tensor: a resident one's own memory, or else a read-only array."""
        untyped = False
        if tensor.HasField("handle"):
            if tensor.data or tensor.numbers:
                raise InvalidArgumentError(f"{what} has both a handle and elements; send one")
            array = self.handles.get(tensor.handle, ResidentTensor).read()
        elif tensor.shape_only:
            raise InvalidArgumentError(f"{what} has only a shape, and this is not a dry run")
        elif tensor.numbers:
            array, untyped = _from_numbers(tensor, what), not tensor.dtype
        elif tensor.dtype:
            array = tensors.decode(tensor.dtype, tuple(tensor.shape), tensor.data)
        else:
            raise InvalidArgumentError(f"{what} is missing, or has no dtype")
        if not dtype or dtype == tensors.dtype_code(array.dtype):
            return array
        if tensor.convert or untyped:
            return convert(array, dtype, what)
        raise InvalidArgumentError(
            f"{what} must be {tensors.dtype_name(dtype)}, not {type_name(array)}; convert it first"
        )

    def bind_inputs(
        self,
        specs: Sequence[TensorSpec],
        given: Sequence[Tensor],
        aliases: Mapping[str, int] | None = None,
    ) -> list[Array]:
        """An array for each spec, of its type and shape. ``aliases`` name positions too."""
        arrays = []
        for spec, tensor in zip(specs, match_inputs(specs, given, aliases), strict=True):
            arrays.append(self.array(tensor, spec.dtype, f"input {spec.name!r}"))
            check_shape(spec, arrays[-1].shape)
        return arrays

    def file(self, file: File, what: str = "the file") -> Path:
        """Where a request's file can be read, until the call ends. A hub model is a folder."""
        if file.HasField("hub"):
            return _hub_folder(file.hub, what)
        if file.HasField("handle"):
            stored = self.handles.get(file.handle, StoredFile)
        elif file.HasField("content"):
            self._inline_files.append(stored := StoredFile([file.content]))
        else:
            raise InvalidArgumentError(f"{what} is missing from the request")
        with stored.open() as content:
            refuse_wrong_file(content.read(HEAD_BYTES), what)
        return stored.path

    def resident(self, tensor: ResidentTensor, name: str = "") -> Tensor:
        handle = self.handles.add(tensor)
        return Tensor(name=name, dtype=tensor.dtype, shape=tensor.shape, handle=handle)

    def file_result(self, stored: StoredFile) -> File:
        """A file for the response: by value if it fits, or else by handle."""
        if (size := stored.nbytes()) > self._inline_bytes_left:
            return File(handle=self.handles.add(stored))
        self._inline_bytes_left -= size
        self._inline_files.append(stored)
        return File(content=stored.path.read_bytes())

    def result(self, array: Array, name: str = "", keep: bool = False) -> Tensor:
        """A copy of an array for the response: by value if it fits, or else by handle."""
        if not keep and (length := tensors.encoded_length(array)) <= self._inline_bytes_left:
            self._inline_bytes_left -= length
            dtype = tensors.dtype_code(array.dtype)
            data = bytes(tensors.encode(array))
            return Tensor(name=name, dtype=dtype, shape=array.shape, data=data)
        self.handles.make_room(footprint(array))
        return self.resident(self.runtime.hold(np.array(array, order="C")), name)

    def results(self, arrays: Iterable[tuple[str, Array]], keep: bool = False) -> list[Tensor]:
        return [self.result(array, name, keep) for name, array in arrays]


def _hub_folder(name: str, what: str) -> Path:
    """Where a request may name a model on the hub, the front has put its folder's name instead."""
    folders = Path(tempfile.gettempdir()).glob(f"{HUB_FOLDER_PREFIX}*")
    if not (folder := next((each for each in folders if each.name == name), None)):
        raise InvalidArgumentError(
            f"{what} cannot come from the hub; only the PyTorch worker's models can"
        )
    return folder


def _from_numbers(tensor: Tensor, what: str) -> Array:
    if tensor.data:
        raise InvalidArgumentError(f"{what} has both data and numbers; send one")
    count = tensors.element_count(tensor.shape)
    if count != len(tensor.numbers):
        raise InvalidArgumentError(
            f"{what} has shape {list(tensor.shape)}, which takes {count} numbers, "
            f"not {len(tensor.numbers)}"
        )
    array = np.array(tensor.numbers, np.float64).reshape(tuple(tensor.shape))
    if not tensor.dtype:
        return array
    tensors.numpy_dtype(tensor.dtype)  # Refuses a number that names no type.
    return convert(array, tensor.dtype, what)
