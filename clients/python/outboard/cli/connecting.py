"""Gives a command its workers."""

from outboard import Client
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


def running_client(worker: str) -> Client:
    """It starts no worker, since what a command stores would end with that one."""
    if not (found := discovery.locate(worker)):
        raise WorkerUnavailableError(
            f"no {worker} worker is running; start 'outboard up' in another terminal, or name one "
            f"with OUTBOARD_{worker.upper()}=HOST:PORT and OUTBOARD_TOKEN"
        )
    return Client({worker: found}, None, asynchronous=False)
