"""The client: one lease on each of the workers that it knows."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

from outboard import wire
from outboard._client import forks
from outboard._client.files import FilePath
from outboard._client.launch import discovery
from outboard._client.launch.containers import ContainedWorkers, Docker
from outboard._client.launch.launcher import LocalWorkers, OwnedWorkers, check_names
from outboard._client.operation import Driver, M, require_form
from outboard._client.resource import Scope
from outboard._client.transport.connection import Endpoint, Tls
from outboard._client.transport.lease import Lease, Options
from outboard._client.worker import Worker
from outboard.caffe import Caffe
from outboard.errors import LeaseClosedError, WorkerUnavailableError
from outboard.pytorch import PyTorch
from outboard.tensorflow import TensorFlow
from outboard.tflite import TfLite

WorkerT = TypeVar("WorkerT", bound=Worker[Any])


class Client(Generic[M]):
    """Made by ``connect`` or ``local``. Closing it frees all that it made. It is thread-safe.

    In a forked child it opens leases of its own, and leaves its parent's alone.
    """

    def __init__(
        self,
        endpoints: Mapping[str, Endpoint],
        options: Options | None,
        asynchronous: bool,
        owned: OwnedWorkers | None = None,
    ) -> None:
        self._endpoints = dict(endpoints)
        self._options = options or Options()
        self._asynchronous = asynchronous
        self._owned = owned
        self._workers: dict[str, Any] = {}
        self._lock = forks.lock()
        self._closed = False

    @property
    def pytorch(self) -> PyTorch[M]:
        return self._worker("pytorch", PyTorch)

    @property
    def tensorflow(self) -> TensorFlow[M]:
        return self._worker("tensorflow", TensorFlow)

    @property
    def tflite(self) -> TfLite[M]:
        return self._worker("tflite", TfLite)

    @property
    def caffe(self) -> Caffe[M]:
        return self._worker("caffe", Caffe)

    def worker(self, name: str) -> Worker[M]:
        """A worker by its name. One with no class of its own has what all have, and ``call``."""
        check_names([name])
        found: Worker[M] = getattr(self, name, None) or self._worker(name, Worker)
        return found

    @property
    def addresses(self) -> dict[str, str]:
        """Where each worker listens, as ``connect`` takes them."""
        return {name: endpoint.address for name, endpoint in self._endpoints.items()}

    def new_client(self, options: Options | None = None) -> "Client[M]":
        """A client of the same workers with leases of its own: for isolation, or after a crash."""
        return Client(self._endpoints, options or self._options, self._asynchronous)

    def scope(self) -> Scope:
        """A block that releases the objects made in it, on every worker."""
        return Scope(self._asynchronous)

    def close(self) -> None:
        """Close the leases, and stop the workers if ``local`` started them."""
        forks.check()
        with self._lock:
            self._closed = True
        for worker in self._workers.values():
            worker._driver.lease.close()
        if self._owned:
            self._owned.stop()

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        require_form(self._asynchronous, used_async=False)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        require_form(self._asynchronous, used_async=True)
        if self._owned:
            try:
                await asyncio.to_thread(self._owned.await_ready)
            except asyncio.CancelledError:
                await self.aclose()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _worker(self, name: str, kind: type[WorkerT]) -> WorkerT:
        forks.check()
        with self._lock:
            if name not in self._workers:
                if self._closed:
                    raise LeaseClosedError("the client is closed; connect again")
                if name not in self._endpoints:
                    raise WorkerUnavailableError(
                        f"this client has no {name} worker; name it in local(), give its address "
                        f"to connect(), or run 'outboard up {name}'"
                    )
                lease = Lease(name, self._endpoints[name], self._options)
                self._workers[name] = kind(Driver(lease, self._asynchronous))
            worker: WorkerT = self._workers[name]
            return worker


def find_workers(
    addresses: Mapping[str, str], token: str | None, tls: Tls | None
) -> dict[str, Endpoint]:
    check_names(addresses)
    found = {
        n: discovery.locate(n, addresses.get(n), token, tls) for n in addresses or wire.WORKERS
    }
    return {name: endpoint for name, endpoint in found.items() if endpoint}


def start_workers(
    workers: Sequence[str], flags: Sequence[str], docker: bool | Docker, store: FilePath | None
) -> OwnedWorkers:
    workers = workers or tuple(wire.WORKERS)
    if store is not None:
        flags = ["--store", os.fspath(store), *flags]
    if not docker:
        return LocalWorkers(workers, flags)
    return ContainedWorkers(workers, flags, docker if isinstance(docker, Docker) else Docker())


def connect(
    *,
    token: str | None = None,
    tls: Tls | None = None,
    options: Options | None = None,
    **addresses: str,
) -> Client:
    """A client of running workers, such as ``connect(tflite="host:7703")``.

    With no addresses it uses ``OUTBOARD_PYTORCH`` and its like, and then the workers of this
    user's ``outboard up``, whose token it finds by itself. Nothing is sent before the first call.
    """
    return Client(find_workers(addresses, token, tls), options, asynchronous=False)


def local(
    *workers: str,
    options: Options | None = None,
    flags: Sequence[str] = (),
    docker: bool | Docker = False,
    store: FilePath | None = None,
) -> Client:
    """Start the named workers, or all, on this machine. They stop when the client is closed.

    ``flags`` are those of ``outboard serve``, such as ``["--max-leases", "4"]``. With ``docker``,
    they run in containers, so that no framework need be installed here. What they publish ends
    with them, unless ``store`` names a folder or a bucket to keep it in.
    """
    owned = start_workers(workers, flags, docker, store)
    owned.await_ready()
    return Client(owned.endpoints, options, asynchronous=False, owned=owned)
