"""What jobs use of the rest of the worker."""

import ipaddress
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from outboard.pytorch.v1.jobs_pb2 import JobSpec
from outboard_workers.core.front.leases import default_quota
from outboard_workers.core.front.process import RuntimeProcess
from outboard_workers.core.front.server import Front
from outboard_workers.core.settings import Settings
from outboard_workers.datasets.front.extension import DataSetService
from outboard_workers.jobs.front.keys import Keys
from outboard_workers.jobs.member_pb2 import Assignment
from outboard_workers.serving.front.extension import Serving

#: The name of a base model's file or folder.
MODEL = "model"


class Facilities:
    def __init__(self, front: Front) -> None:
        serving = front.extension(Serving)
        self.settings = front.settings
        self.host = front.host
        self.hub = serving.hub
        self.publishing = serving.publishing
        self.data_sets = front.extension(DataSetService).stored
        self.identify = front.access.identify
        self.keys = Keys(front.access)

    def new_process(self, job: str) -> RuntimeProcess:
        return RuntimeProcess(self.host, default_quota(self.settings, self.host.budget), "job", job)

    def assign(self, spec: JobSpec, model: Path | None, cleanup: ExitStack) -> Assignment:
        """The data sets stay on this replica's disk until the cleanup."""
        data, validation = (
            str(cleanup.enter_context(self.data_sets.local(each))) if each else ""
            for each in (spec.data, spec.validation_data)
        )
        return Assignment(spec=spec, model=str(model or ""), data=data, validation=validation)

    def member_host(self) -> str:
        """As an address, since a network policy may keep other members from DNS."""
        host = self.settings.job_host or _own_host(self.settings)
        with suppress(OSError, UnicodeError):
            return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
        return host


def data_sets_of(spec: JobSpec) -> set[str]:
    return {spec.data, spec.validation_data} - {""}


def _own_host(settings: Settings) -> str:
    """The advertised host, or the one address that the worker listens on, or else loopback."""
    if settings.advertise and not settings.advertise.startswith("unix:"):
        return settings.advertise.rpartition(":")[0].strip("[]") or settings.advertise
    with suppress(ValueError):
        address = ipaddress.ip_address(settings.listen.rpartition(":")[0].strip("[]"))
        if not address.is_unspecified:
            return str(address)
    return "127.0.0.1"
