"""Gives a command its workers."""

from collections.abc import Iterator
from contextlib import contextmanager

from outboard import Client, Options, connect
from outboard._client.launch import discovery
from outboard._client.launch.launcher import LocalWorkers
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
    with connect(options=options) as client:
        if not (workers := [each for each in client.addresses if worker in (None, each)]):
            variable = f"OUTBOARD_{(worker or 'pytorch').upper()}"
            raise WorkerUnavailableError(
                f"no {worker or ''} worker is running; start 'outboard up' in another terminal, "
                f"or name one with {variable}=HOST:PORT and OUTBOARD_TOKEN"
            )
        yield client, workers
