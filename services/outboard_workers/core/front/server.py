"""Puts the front together, and starts and stops it."""

import gc
import logging
import os
import resource
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Self

import grpc
import psutil
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from outboard import __version__, wire
from outboard.errors import LeaseClosedError
from outboard.v1 import lease_pb2, worker_pb2
from outboard_workers.core import allocator
from outboard_workers.core.front.access import Access
from outboard_workers.core.front.leases import Leases, default_quota
from outboard_workers.core.front.pool import Pool
from outboard_workers.core.front.process import Host
from outboard_workers.core.front.router import MAX_RELAYED_CALLS, Router
from outboard_workers.core.front.spawner import Spawner
from outboard_workers.core.settings import Settings
from outboard_workers.core.spec import WorkerSpec

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.2
_TRIM_AFTER_IDLE_SWEEPS = 10
# Heartbeats, health checks and refusals find a thread however many calls are stuck.
_THREADS = MAX_RELAYED_CALLS + 64
_SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
    # Otherwise a second worker binds the same port in silence.
    ("grpc.so_reuseport", 0),
    # A lease cannot expire during a call, so a peer that vanished in one must be noticed.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
)


class Front:
    """Serves for the length of a ``with`` block, which is entered when the runtime is ready."""

    def __init__(self, spec: WorkerSpec, settings: Settings) -> None:
        self.address = ""
        self._spec = spec
        self._settings = settings
        self._access = Access(spec.name, settings)
        self._health = health.HealthServicer()
        self._started_at = time.monotonic()
        self._crashes = 0
        self._stopping = threading.Event()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        log.info("listening on %s", self.address)
        return self

    def __exit__(self, *_: object) -> None:
        for second_request in (signal.SIGINT, signal.SIGTERM):
            signal.signal(second_request, signal.SIG_IGN)
        self._stopping.set()
        self._health.enter_graceful_shutdown()
        self._cleanup.close()

    def _start(self) -> None:
        _prepare_process()
        scratch = Path(tempfile.mkdtemp(prefix=f"outboard-{self._spec.name}-"))
        self._cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        self._spawner = Spawner(self._spec, self._settings.delegates, scratch, self._report_health)
        self._cleanup.callback(self._spawner.stop)
        host = Host(self._spawner, scratch, self._settings.call_grace, self._count_crash)
        self._leases = Leases(host, self._settings)
        self._pool = Pool(host, default_quota(self._settings), self._settings.pool_size)
        self._router = Router(
            self._spec,
            self._access,
            self._leases,
            self._pool,
            {
                lease_pb2.OpenLeaseRequest: lambda request, _: self._leases.open(request),
                lease_pb2.HeartbeatRequest: self._heartbeat,
                lease_pb2.CloseLeaseRequest: self._close_lease,
                worker_pb2.GetStatusRequest: self._status,
            },
        )

        server = grpc.server(ThreadPoolExecutor(_THREADS, "call"), options=_SERVER_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)  # First: no token.
        server.add_generic_rpc_handlers([self._router])
        self._report_health(False)
        self.address = self._access.bind(server)
        server.start()
        self._cleanup.callback(lambda: server.stop(grace=1).wait())
        shut_down = LeaseClosedError("the worker shut down; open a new lease when it is back")
        self._cleanup.callback(self._leases.close_all, shut_down)
        self._cleanup.callback(self._pool.close_all, shut_down)
        threading.Thread(target=self._sweep, name="sweeper", daemon=True).start()
        self._spawner.start()

    def _sweep(self) -> None:
        activity = idle_sweeps = 0
        while not self._stopping.wait(_SWEEP_SECONDS):
            try:
                self._leases.sweep()
                self._pool.sweep()
            except Exception:  # If this thread ended, no lease would ever expire again.
                log.exception("a sweep failed")
            idle_sweeps = idle_sweeps + 1 if activity == self._router.activity else 0
            activity = self._router.activity
            if idle_sweeps == _TRIM_AFTER_IDLE_SWEEPS:
                gc.collect()  # Failed calls leave their messages in cycles, through tracebacks.
                allocator.trim()

    def _report_health(self, ready: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ("", *self._router.services):
            self._health.set(service, states.SERVING if ready else states.NOT_SERVING)

    def _count_crash(self) -> None:
        self._crashes += 1

    def _heartbeat(self, _: object, lease_id: str) -> lease_pb2.HeartbeatResponse:
        lease = self._leases.find(lease_id)
        lease.renew()
        lease.process.check()
        self._leases.find(lease_id)  # Raises what the check found.
        return lease_pb2.HeartbeatResponse()

    def _close_lease(self, _: object, lease_id: str) -> lease_pb2.CloseLeaseResponse:
        self._leases.close(lease_id)
        return lease_pb2.CloseLeaseResponse()

    def _status(self, *_: object) -> worker_pb2.GetStatusResponse:
        status = worker_pb2.GetStatusResponse(
            worker=self._spec.name,
            version=__version__,
            instance=self._leases.instance,
            ready=self._spawner.ready,
            leases=len(self._leases),
            max_leases=self._settings.max_leases,
            crashes=self._crashes,
            front_pid=os.getpid(),
            front_physical_bytes=psutil.Process().memory_info().rss,
        )
        status.uptime.FromTimedelta(timedelta(seconds=time.monotonic() - self._started_at))
        return status


def _prepare_process() -> None:
    os.umask(0o077)  # For the socket, and for what leases store.
    allocator.reuse_large_blocks()
    allocator.share_one_arena()
    with suppress(ValueError, OSError):  # Each lease takes three descriptors.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
