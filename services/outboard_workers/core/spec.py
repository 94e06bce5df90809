"""What a worker declares about itself, without importing its framework."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.message import Message

from outboard.errors import WorkerNotInstalledError
from outboard.v1 import (
    batch_pb2,
    device_pb2,
    handle_pb2,
    lease_pb2,
    tensor_pb2,
    transfer_pb2,
    worker_pb2,
)
from outboard.wire.methods import Method, methods_in
from outboard_workers.core.common import internal_pb2

_CORE_PROTOS = (batch_pb2, device_pb2, handle_pb2, lease_pb2, tensor_pb2, transfer_pb2, worker_pb2)
_CORE_REQUIRES = (
    "google.rpc",
    "grpc_health",
    "grpc_reflection",
    "ml_dtypes",
    "obstore",
    "prometheus_client",
    "psutil",
    "setproctitle",
)

#: Served by the front itself. Every other method runs in a runtime process.
FRONT_REQUESTS = frozenset(
    {
        lease_pb2.OpenLeaseRequest,
        lease_pb2.HeartbeatRequest,
        lease_pb2.CloseLeaseRequest,
        lease_pb2.ListLeasesRequest,
        lease_pb2.EndLeaseRequest,
        worker_pb2.GetStatusRequest,
    }
)
#: The front's own calls. They are numbered down from -1, where no client's method can lead.
INTERNAL_CALLS = {~at: call for at, call in enumerate(methods_in(internal_pb2.DESCRIPTOR))}


def internal_number(request: type[Message]) -> int:
    return next(number for number, call in INTERNAL_CALLS.items() if call.request is request)


@dataclass(frozen=True)
class WorkerSpec:
    """Each ``outboard_workers.NAME`` package has one, called ``SPEC``."""

    name: str
    #: The files that hold the worker's own services.
    protos: tuple[FileDescriptor, ...]
    #: Modules that the worker's extra installs. "a or b" is met by either.
    requires: tuple[str, ...] = ()
    #: How the names of its models' files end, in a folder of models to publish.
    model_suffixes: tuple[str, ...] = ()
    #: And those of the files that go with a model of the same name.
    weight_suffixes: tuple[str, ...] = ()
    #: The request that loads a model from its ``file``, if that may be a Hugging Face model.
    loads_pretrained: type[Message] | None = None
    #: Whether it keeps data sets, and runs jobs on them.
    trains: bool = False
    #: Variables that the framework reads as it is imported. The operator's values win.
    environment: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def named(name: str) -> "WorkerSpec":
        spec: WorkerSpec = importlib.import_module(f"outboard_workers.{name}").SPEC
        return spec

    @property
    def methods(self) -> list[Method]:
        """All that the worker serves. The front names a method to a runtime by its place here."""
        files = [*(module.DESCRIPTOR for module in _CORE_PROTOS), *self.protos]
        return [method for file in files for method in methods_in(file)]

    def check_installed(self, *more: str) -> None:
        for module in (*self.requires, *_CORE_REQUIRES, *more):
            if not any(map(_is_installed, module.split(" or "))):
                raise WorkerNotInstalledError(
                    f"the {self.name} worker needs {module}, which is not installed; "
                    f"pip install 'outboard[{self.name}]'"
                )


def _is_installed(module: str) -> bool:
    try:
        return bool(find_spec(module))
    except ModuleNotFoundError:  # Its parent package is missing.
        return False
