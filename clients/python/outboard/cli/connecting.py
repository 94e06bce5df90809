"""Gives a command its workers."""

from collections.abc import Iterator
from contextlib import contextmanager

from outboard import Client, Options, wire
from outboard._client.launch import discovery
from outboard._client.launch.launcher import LocalWorkers
from outboard._client.transport.connection import Endpoint
from outboard.cli.display import working
from outboard.errors import WorkerUnavailableError


def client_for(*workers: str) -> Client:
    """A client of those workers that are running, and of new local ones for the rest."""
    endpoints = {name: found for name in workers if (found := discovery.locate(name))}
    missing = [name for name in workers if name not in endpoints]
    if not missing:
        return Client(endpoints, None, asynchronous=False)
    with working(f"Starting {', '.join(missing)}"):
        started = LocalWorkers(missing, flags=())
        started.await_ready()
    return Client(endpoints | started.endpoints, None, asynchronous=False, owned=started)


@contextmanager
def running(
    worker: str | None, options: Options | None = None
) -> Iterator[tuple[Client, list[str]]]:
    """A client, and the workers to ask. It starts none, as what they store would end with them."""
    endpoints = running_endpoints(worker)
    with Client(endpoints, options, asynchronous=False) as client:
        yield client, list(endpoints)


def running_endpoints(worker: str | None) -> dict[str, Endpoint]:
    """Of one worker, or of all that are running. There is at least one."""
    located = {name: discovery.locate(name) for name in ([worker] if worker else wire.WORKERS)}
    if endpoints := {name: found for name, found in located.items() if found}:
        return endpoints
    raise WorkerUnavailableError(
        f"no {worker or ''} worker is running; start 'outboard up' in another terminal, or name "
        f"one with OUTBOARD_{(worker or 'pytorch').upper()}=HOST:PORT and OUTBOARD_TOKEN"
    )
