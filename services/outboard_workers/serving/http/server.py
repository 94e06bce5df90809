"""Runs uvicorn on a thread of the front."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import uvicorn
import uvloop
from google.protobuf.descriptor_pool import DescriptorPool

from outboard.errors import WorkerUnavailableError
from outboard_workers.core.front.listener import split_address, with_offset
from outboard_workers.core.front.metrics import Reading
from outboard_workers.core.front.server import Front
from outboard_workers.serving.front.extension import Serving
from outboard_workers.serving.http.app import App
from outboard_workers.serving.http.connection import HEADER_SECONDS, Connection, Connections
from outboard_workers.serving.http.exchange import Services
from outboard_workers.serving.http.offload import Offload

log = logging.getLogger(__name__)

_FLAG = "--http-listen"
_STOP_SECONDS = 1


class Http:
    """An extension of the front. It serves as soon as it is made, so that it is live at once."""

    problem = ""

    def __init__(self, front: Front) -> None:
        settings, serving = front.settings, front.extension(Serving)
        self.descriptors = DescriptorPool()
        self._offload = Offload(settings.debuggable)
        self._connections = Connections(settings.http_idle_seconds)
        self._app = App(front, Services(serving.inference, serving.control, self._offload))
        self.limit = self._app.limit
        tls = front.tls.http_context if front.tls else None
        host, port = split_address(
            with_offset(settings.http_listen, _FLAG, settings.port_offset), _FLAG
        )
        self._socket = _listen(host, port)
        self.url = f"http{'s' * bool(tls)}://{host}:{self._socket.getsockname()[1]}"
        connection: Any = partial(Connection, self._connections)
        age = max(round(settings.connection_age), 1)
        config = uvicorn.Config(
            self._app,
            interface="asgi3",
            http=connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",  # Or each of the JDK's offers to upgrade would log a warning.
            access_log=False,
            proxy_headers=False,
            server_header=False,
            workers=1,
            ssl_context_factory=(lambda *_: tls) if tls else None,
            timeout_keep_alive=round(settings.http_idle_seconds) + 1,
            timeout_graceful_shutdown=_STOP_SECONDS,
            limit_connection_max_age=age if settings.advertise else None,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._run, name="http", daemon=True)
        self._thread.start()
        log.info("HTTP is at %s", self.url)

    def start(self) -> None:
        pass

    def readings(self) -> Iterator[Reading]:
        yield Reading("http_connections", "Open HTTP connections.", len(self._connections))

    def close(self) -> None:
        self._app.draining = self._server.should_exit = True
        self._thread.join(2 * _STOP_SECONDS)
        self._offload.close()

    def _run(self) -> None:
        async def serve() -> None:
            sweeper = asyncio.create_task(self._connections.sweep())
            await self._server.serve([self._socket])
            sweeper.cancel()

        with asyncio.Runner(loop_factory=_Loop) as runner:
            runner.run(serve())


class _Loop(uvloop.Loop):  # type: ignore[misc]
    async def create_server(self, *arguments: Any, **options: Any) -> Any:
        """uvicorn has no setting for this, and the default is a minute."""
        limit = HEADER_SECONDS if options["ssl"] else None
        return await super().create_server(*arguments, **options, ssl_handshake_timeout=limit)


def _listen(host: str, port: int) -> socket.socket:
    if host == "[::]" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"  # As gRPC does.
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # IPv4 first, which is what most clients take "localhost" to mean.
        family, _, _, _, place = min(found, key=lambda each: each[0] != socket.AF_INET)
        return socket.create_server(place, family=family, dualstack_ipv6=host == "[::]")
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise WorkerUnavailableError(
            f"cannot listen on {host}:{port}: {cause}; choose another {_FLAG}"
        ) from None
