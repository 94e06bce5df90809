"""Gives a command its workers."""

from outboard import Client
from outboard._client.launch import discovery
from outboard._client.launch.launcher import LocalWorkers
from outboard.cli.display import working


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
