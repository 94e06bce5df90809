"""The asyncio form of the client: the same objects, with operations that are awaited::

    async with outboard.aio.local("tflite") as ob:
        model = await ob.tflite.load("model.tflite")
        outputs = await model.run(x)

Cancelling a task cancels its call.
"""

from collections.abc import Sequence

from outboard._client.client import Client, find_workers, start_workers
from outboard._client.files import FilePath
from outboard._client.launch.containers import Docker
from outboard._client.operation import Async
from outboard._client.transport.connection import Tls
from outboard._client.transport.lease import Options

__all__ = ["connect", "local"]


def connect(
    *,
    token: str | None = None,
    tls: Tls | None = None,
    options: Options | None = None,
    **addresses: str,
) -> Client[Async]:
    """Like ``outboard.connect``."""
    return Client(find_workers(addresses, token, tls), options, asynchronous=True)


def local(
    *workers: str,
    options: Options | None = None,
    flags: Sequence[str] = (),
    docker: bool | Docker = False,
    store: FilePath | None = None,
) -> Client[Async]:
    """Like ``outboard.local``. ``async with`` waits for the workers to be ready."""
    owned = start_workers(workers, flags, docker, store)
    return Client(owned.endpoints, options, asynchronous=True, owned=owned)
