"""The table of operations. One is written once, and served as a plain RPC and inside batches."""

import errno
import importlib
import logging
import os
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message

from outboard.errors import (
    InvalidArgumentError,
    OutboardError,
    OutOfSpaceError,
    WorkerNotInstalledError,
)
from outboard.wire.methods import Method
from outboard.wire.tensors import Bytes
from outboard_workers.core.runtime.context import Context, Runtime
from outboard_workers.core.spec import FRONT_REQUESTS, INTERNAL_CALLS, WorkerSpec

log = logging.getLogger(__name__)

#: From a serialized request to a serialized response, or for a stream, iterators of them.
Serialized: TypeAlias = Callable[[Any, Context], Any]
UnaryT = TypeVar("UnaryT", bound=Callable[[Any, Context], Message])

_CORE_MODULES = ("batch", "devices", "memory", "shared_memory", "tensors", "transfer")
_DISK_FULL = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))
# As PyTorch's allocator, CUDA and cuBLAS word it.
_NO_GPU_MEMORY = ("CUDA out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
# As PyTorch words it for the host, and as C++ does.
_NO_MEMORY = ("can't allocate memory", "std::bad_alloc", *_NO_GPU_MEMORY)
_functions: dict[type[Message], Serialized] = {}


def operation(function: UnaryT) -> UnaryT:
    """Serve the method whose request type annotates the function's ``request`` parameter."""
    kind = typing.get_type_hints(function)["request"]

    @serialized_operation(kind)
    def serialized(request: Bytes, context: Context) -> bytes:
        return function(parse(kind, request), context).SerializeToString()

    return function


def progress_operation(function: Callable[[Any, Context], Iterator[Message]]) -> Serialized:
    """Like ``operation``, for a generator of responses."""
    kind = typing.get_type_hints(function)["request"]

    @serialized_operation(kind)
    def serialized(requests: Iterator[Bytes], context: Context) -> Iterator[bytes]:
        for response in function(parse(kind, next(requests)), context):
            yield response.SerializeToString()

    return serialized


def serialized_operation(request: type[Message]) -> Callable[[Serialized], Serialized]:
    """For an operation that cannot afford protobuf's copies of every message."""

    def register(function: Serialized) -> Serialized:
        if _functions.setdefault(request, function) is not function:
            raise LookupError(f"two operations serve {request.DESCRIPTOR.full_name}")
        return function

    return register


def invoke(method: Method, request: Any, context: Context) -> Any:
    return _functions[method.request](request, context)


def parse(kind: type[Message], payload: Bytes) -> Any:
    try:
        return kind.FromString(payload)  # type: ignore[arg-type]  # It takes a memoryview too.
    except DecodeError:
        raise InvalidArgumentError(f"the request does not parse as {kind.__name__}") from None


class OperationTable:
    """Imports a worker's operations, and with them its framework."""

    def __init__(self, spec: WorkerSpec) -> None:
        importlib.import_module("ml_dtypes")  # Slow in some versions, so not left to each lease.
        for name in _CORE_MODULES:
            importlib.import_module(f"outboard_workers.core.runtime.rpc.{name}")
        importlib.import_module("outboard_workers.serving.runtime.rpc")
        importlib.import_module("outboard_workers.datasets.runtime.rpc")
        importlib.import_module("outboard_workers.jobs.runtime.rpc")
        module = importlib.import_module(f"outboard_workers.{spec.name}.service")
        self.runtime: Runtime = module.RUNTIME
        self.spec = spec
        self.methods = dict(enumerate(spec.methods)) | INTERNAL_CALLS
        served = {*_functions, *FRONT_REQUESTS}
        if missing := [each.path for each in self.methods.values() if each.request not in served]:
            raise LookupError(f"no operation serves {', '.join(missing)}")


@contextmanager
def failing_as(kind: type[OutboardError], what: str) -> Iterator[None]:
    """Around a call into a framework, whose exceptions are about the caller's model or input."""
    try:
        yield
    except (OutboardError, MemoryError):
        raise
    except Exception as error:
        if _quotes(error, _DISK_FULL + _NO_MEMORY):
            raise
        raise kind(f"{what}: {getattr(error, 'message', None) or error or repr(error)}") from error


def as_outboard_error(error: Exception) -> OutboardError:
    if isinstance(error, OutboardError):
        return error
    if isinstance(error, ModuleNotFoundError):
        return WorkerNotInstalledError(
            f"this needs {error.name}, which the worker lacks; pip install its extra, such as "
            "'outboard[pytorch]'"
        )
    if _quotes(error, _NO_GPU_MEMORY):
        return OutOfSpaceError(
            "the GPU is out of memory, or this process has all that --max-gpu-bytes allows; "
            "release some handles, or use smaller batches"
        )
    if isinstance(error, MemoryError) or _quotes(error, _NO_MEMORY):
        return OutOfSpaceError(
            "the worker is out of memory; release some handles, or use smaller batches"
        )
    if _quotes(error, _DISK_FULL):
        return OutOfSpaceError("the worker's temporary folder is full; release some files")
    log.error("an operation failed", exc_info=error)
    return OutboardError(f"the worker failed with {error!r}; its log has the traceback")


def _quotes(error: BaseException | None, texts: tuple[str, ...]) -> bool:
    """A framework's error has no errno, but quotes its text or was raised while handling it."""
    while error:
        if any(text in str(error) for text in texts):
            return True
        error = error.__context__
    return False
