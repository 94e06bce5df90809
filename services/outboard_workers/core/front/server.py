"""Puts the front together, and starts, drains and stops it."""

import gc
import logging
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Protocol, Self, TypeVar

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from outboard import wire
from outboard.errors import LeaseClosedError, OutboardError
from outboard_workers.core.common import allocator, scratch
from outboard_workers.core.front import fast_unary, reflection, reloading, tracing
from outboard_workers.core.front.auth import Access
from outboard_workers.core.front.budget import MemoryBudget
from outboard_workers.core.front.calls import MAX_CONCURRENT_CALLS, ConcurrencyLimit, header
from outboard_workers.core.front.leases import Leases, default_quota
from outboard_workers.core.front.listener import Listener, bind, with_offset
from outboard_workers.core.front.metrics import Metrics, Reading
from outboard_workers.core.front.pool import Pool
from outboard_workers.core.front.process import Host
from outboard_workers.core.front.relay import Relay
from outboard_workers.core.front.router import Router
from outboard_workers.core.front.rpc import Control
from outboard_workers.core.front.spawner import Spawner
from outboard_workers.core.front.telemetry import Observer, Observers
from outboard_workers.core.settings import Settings
from outboard_workers.core.spec import WorkerSpec

log = logging.getLogger(__name__)

E = TypeVar("E")

_SWEEP_SECONDS = 0.2
_TRIM_AFTER_IDLE_SWEEPS = 10
# A draining worker that has had no call for this long is no longer being sent any.
_QUIET_SECONDS = 1.0
# Heartbeats, health checks and refusals find a thread however many calls are stuck.
_THREADS = 3 * MAX_CONCURRENT_CALLS + reflection.MAX_STREAMS + 64
_SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
    # Otherwise a second worker binds the same port in silence.
    ("grpc.so_reuseport", 0),
    # A call holds a thread and its lease, so a peer that vanished in one must be noticed.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),  # Or another ping holds a keepalive back for a minute.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Calls that have yet to be picked up. Past its usual bounds gRPC cancels them with no reason,
    # heartbeats too, where our refusal says what to do.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
    ("grpc.server_max_unrequested_time_in_server", 600),
)


class Extension(Protocol):
    """Methods beside the worker's own, which it adds to ``front.router`` as it is made."""

    limit: ConcurrencyLimit
    #: For reflection: its descriptors that are not in the default pool.
    descriptors: DescriptorPool

    @property
    def problem(self) -> str:
        """Why the worker cannot be ready. It calls ``front.report_health`` when this changes."""

    def start(self) -> None:
        """The worker is not ready until this returns."""

    def readings(self) -> Iterable[Reading]: ...
    def close(self) -> None: ...


class Front:
    """Serves for the length of a ``with`` block, which is entered when the worker is ready."""

    def __init__(
        self, spec: WorkerSpec, settings: Settings, *extensions: Callable[["Front"], Extension]
    ) -> None:
        self.address = ""
        self.spec = spec
        self.settings = settings
        self._listener = Listener(spec.name, settings)
        self.tls = self._listener.tls
        self.access = Access(settings)
        #: The operator's files that are read again when they change.
        self.files = [*self.access.files, *([self.tls.files] if self.tls else [])]
        #: Called as draining begins. None may block.
        self.on_drain: list[Callable[[], None]] = []
        #: A drain calls each again and again, and lasts until all say that their work has moved.
        self.hand_overs: list[Callable[[], bool]] = []
        self._extension_factories = extensions
        self._health = health.HealthServicer()
        self._health_lock = threading.Lock()
        self._serving = False
        self._needs_repair = False
        #: What a cleaner deleted, and the worker cannot make again.
        self._damage = ""
        self._last_call_at = 0.0
        self._stopping = threading.Event()
        self._cleanup = ExitStack()

    @property
    def ready(self) -> bool:
        return self._serving and self.host.spawner.ready and not self.problem

    @property
    def problem(self) -> str:
        """What keeps it from being ready, besides its starting and its draining."""
        return self._damage or next(filter(None, (each.problem for each in self._extensions)), "")

    def extension(self, kind: type[E]) -> E:
        """For an extension that builds on one that was made before it."""
        return next(each for each in self._extensions if isinstance(each, kind))

    def drain(self) -> None:
        """Refuse new leases, and return when no one needs the worker or the time is up."""
        for begin in self.on_drain:
            begin()
        self._leases.drain()
        self._serving = False
        self.report_health()
        log.info(
            "draining %d leases for up to %g s", len(self._leases), self.settings.drain_seconds
        )
        while self._leases.seconds_left and (
            sum(not hand_over() for hand_over in self.hand_overs)
            or len(self._leases)
            or time.monotonic() < self._last_call_at + _QUIET_SECONDS
        ):
            time.sleep(_SWEEP_SECONDS / 4)

    def __enter__(self) -> Self:
        try:
            self._assemble()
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

    def _assemble(self) -> None:
        spec, settings = self.spec, self.settings
        _prepare_process()
        self._scratch = self._cleanup.enter_context(closing(scratch.Scratch(spec.name)))
        folder = self._scratch.folder
        spawner = Spawner(spec, settings.runtime_variables(), folder, self.report_health)
        self._cleanup.callback(spawner.stop)
        # Only the worker's own user can reach its socket.
        shares_memory = settings.shared_memory or settings.listen.startswith("unix:")
        budget = self._cleanup.enter_context(closing(MemoryBudget(folder, settings.memory_limit)))
        self.host = Host(spawner, folder, settings.call_grace, shares_memory, budget)
        self._leases = Leases(self.host, settings)
        self._pool = Pool(self.host, default_quota(settings, budget), settings.pool_size)
        self.relay = Relay(self._leases, self._pool, self.access)
        self._control = Control(spec, self._leases, self.access, lambda: (self.ready, self.problem))
        self._metrics = Metrics(spec.name, self._readings) if settings.metrics_listen else None
        self.observers = Observers([*self._observers()], settings.log_calls, self._who)
        self.router = Router(spec.name, self.access, self.observers)
        for index, method in enumerate(spec.methods):
            if respond := self._control.responder(method):
                # A team that is at its limit must still be able to keep and to end its leases.
                self.router.add(method, respond, counted=False)
            else:
                self.router.add(method, self.relay.responder(index, method))
        self._extensions: list[Extension] = []
        for make in self._extension_factories:
            self._extensions.append(self._cleanup.enter_context(closing(make(self))))
        self._limits = [self.relay.limit, *(each.limit for each in self._extensions)]
        services = [*sorted(self.router.services), health.SERVICE_NAME]
        reflection.add_reflection(self.router, services, [e.descriptors for e in self._extensions])

    def _start(self) -> None:
        self.report_health()
        self._health.set(wire.LIVENESS_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        self._servers = self._cleanup.enter_context(ExitStack())
        self._listen()
        settings, offset = self.settings, self.settings.port_offset
        if settings.health_listen:
            self._serve_probes(with_offset(settings.health_listen, "--health-listen", offset))
        if self._metrics:
            address = with_offset(settings.metrics_listen, "--metrics-listen", offset)
            self._cleanup.callback(self._metrics.serve(address))
            log.info("metrics are at http://%s/metrics", self._metrics.address)
        shut_down = LeaseClosedError("the worker shut down; open a new lease when it is back")
        self._cleanup.callback(self._leases.close_all, shut_down)
        self._cleanup.callback(self._pool.close_all, shut_down)
        sweeper = threading.Thread(target=self._sweep, name="sweeper", daemon=True)
        sweeper.start()
        self._cleanup.callback(sweeper.join)  # Or it would put back what is being removed.
        self.host.budget.start()
        watching = (self.files, self._stopping)
        threading.Thread(target=reloading.watch, args=watching, name="reload", daemon=True).start()
        self.host.spawner.start()
        for extension in self._extensions:
            extension.start()
        self._serving = True
        self.report_health()

    def _listen(self) -> None:
        # Clients then dial again, and find new replicas. Safe only if leases name their address.
        aging = [("grpc.max_connection_age_ms", round(self.settings.connection_age * 1000))]
        options = (*_SERVER_OPTIONS, *(aging if self.settings.advertise else ()))
        server = grpc.server(ThreadPoolExecutor(_THREADS, "call"), options=options)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)  # First: no token.
        server.add_generic_rpc_handlers([self.router])
        self.address = self._listener.bind(server)
        if not self.settings.plain_grpc and fast_unary.is_usable():
            unary = fast_unary.UnaryServer(server, self.router, self.router.unary_paths(), _THREADS)
            self._servers.callback(unary.close)
            server.start()
            unary.start()
        else:
            server.start()
        self._servers.callback(lambda: server.stop(grace=1).wait())

    def _serve_probes(self, address: str) -> None:
        """Kubernetes' gRPC probes cannot speak TLS."""
        server = grpc.server(ThreadPoolExecutor(4, "probe"), options=[("grpc.so_reuseport", 0)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        log.info("health checks are at %s", bind(server, address, "--health-listen"))
        server.start()
        self._cleanup.callback(lambda: server.stop(grace=0).wait())

    def _observers(self) -> Iterator[Observer]:
        if traces := tracing.start(self.spec.name):
            self._cleanup.callback(traces.close)
            yield traces.observe
        if self._metrics:
            yield self._metrics.observe

    def _who(self, headers: object) -> dict[str, str]:
        return {
            "caller": self.access.look_up(header(headers, "authorization")).name,
            "lease": self._leases.label_of(header(headers, wire.LEASE_HEADER)),
        }

    def _readings(self) -> Iterator[Reading]:
        running = sum(limit.running for limit in self._limits)
        yield Reading("calls_in_flight", "Calls running in runtimes or waiting for them.", running)
        stale = [({"setting": each.setting}, float(bool(each.problem))) for each in self.files]
        yield Reading("reload_failed", "1 while a file is broken, and an older one applies.", stale)
        yield from self._control.readings()
        for extension in self._extensions:
            yield from extension.readings()

    def _sweep(self) -> None:
        admitted = idle_sweeps = 0
        while not self._stopping.wait(_SWEEP_SECONDS):
            for sweep in (self._end_revoked, self._leases.sweep, self._pool.sweep, self._repair):
                try:
                    sweep()
                except Exception:  # If this thread ended, no lease would ever expire again.
                    log.exception("a sweep failed")
            before, admitted = admitted, sum(limit.admitted for limit in self._limits)
            idle_sweeps = idle_sweeps + 1 if before == admitted else 0
            if before != admitted or any(limit.running for limit in self._limits):
                self._last_call_at = time.monotonic()
            if idle_sweeps == _TRIM_AFTER_IDLE_SWEEPS:
                gc.collect()  # Failed calls leave their messages in cycles, through tracebacks.
                allocator.trim()

    def _end_revoked(self) -> None:
        self._leases.end_revoked(self.access.current)
        self.router.sweep()

    def _repair(self) -> None:
        """Temporary folders get cleaned, and with them perhaps the worker's socket."""
        needs_repair = not self._scratch.is_whole() or self._listener.is_lost()
        needed_repair, self._needs_repair = self._needs_repair, needs_repair
        if not needed_repair:  # A cleaner may still be at work, so wait for the next sweep.
            return
        damage = ""
        try:
            self._scratch.repair()
            if self._listener.is_lost():
                self._listen()  # The earlier server goes on serving its connections.
                log.warning("the socket was deleted; listening on %s again", self.address)
        except (OSError, OutboardError) as error:
            damage = str(error)
        if damage != self._damage:
            self._damage = damage
            self.report_health()
            if damage:
                log.error("the worker is not ready: %s", damage)

    def report_health(self) -> None:
        states = health_pb2.HealthCheckResponse
        with self._health_lock:
            state = states.SERVING if self.ready else states.NOT_SERVING
            for service in ("", *self.router.services):
                self._health.set(service, state)


def _prepare_process() -> None:
    os.umask(0o077)  # For the socket, and for what leases store.
    # Each thread that waits for the GIL wakes this often. At 5 ms, hundreds starve its holder.
    sys.setswitchinterval(0.05)
    allocator.reuse_large_blocks()
    allocator.share_one_arena()
    gc.freeze()  # Or each full collection would stall all calls while it walks the modules.
    with suppress(ValueError, OSError):  # Each lease takes three descriptors.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
