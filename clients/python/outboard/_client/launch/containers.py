"""Starts workers in Docker containers that cannot outlive this process."""

import os
import secrets
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

from outboard import wire
from outboard._client import forks
from outboard._client.launch import launcher
from outboard._client.launch.container_settings import ContainerSettings
from outboard._client.transport.connection import Endpoint
from outboard._version import __version__
from outboard.errors import (
    InvalidArgumentError,
    UnsupportedError,
    WorkerNotInstalledError,
    WorkerUnavailableError,
)
from outboard.wire.sizes import parse_size

if TYPE_CHECKING:
    from docker import DockerClient

_STDERR = 2
_CUDA_WORKERS = ("pytorch", "tensorflow")
# "localnpipe" is what the SDK calls a pipe on Windows.
_THIS_MACHINE = ("localhost", "localnpipe", "127.0.0.1", "::1")
_CONFINED: dict[str, Any] = {
    "cap_drop": ["ALL"],
    "read_only": True,
    "security_opt": ["no-new-privileges:true"],
    "shm_size": "256m",
}


@dataclass(frozen=True, kw_only=True)
class Docker:
    """How ``local`` runs its containers.

    Attributes:
        image: A name in which ``{worker}`` stands for the worker. It is pulled if it is missing.
            ``None`` means ``OUTBOARD_IMAGE``, or else what ``docker compose build`` makes.
        memory: Each container's limit, in bytes or as a size such as "4G".
        gpus: Give the PyTorch and TensorFlow workers the NVIDIA GPUs, and their CUDA images.
    """

    image: str | None = None
    memory: int | str | None = None
    gpus: bool = False


class ContainedWorkers(launcher.OwnedWorkers):
    """Containers that listen on loopback, with a token that only this client has."""

    def __init__(self, workers: Sequence[str], flags: Sequence[str], docker: Docker) -> None:
        launcher.check_names(workers)
        super().__init__()
        token = secrets.token_urlsafe(32)
        environment = launcher.private_environment()
        environment["OUTBOARD_TOKEN"] = token
        with self._stopping_on_failure(), launcher.local_log() as log:
            for name in dict.fromkeys(workers):
                container = WorkerContainer(name, flags, environment, docker, log=log)
                self._started.append(container)
                self.endpoints[name] = Endpoint(container.address, token)


class WorkerContainer:
    """A supervised worker whose standard input is a connection to the engine.

    However this process ends, that closes, the worker stops, and the engine removes the container.
    """

    def __init__(
        self,
        worker: str,
        flags: Sequence[str],
        environment: Mapping[str, str],
        docker: Docker,
        port: int = 0,
        log: IO[bytes] | None = None,
        http: tuple[str, int] | None = None,
    ) -> None:
        """``http`` is the host and port on this machine at which to publish HTTP."""
        self.worker, self.url = worker, ""
        self._report = self._last_logged = b""
        self._reported = threading.Event()
        inner_port = f"{wire.WORKERS[worker]}/tcp"
        ports = {inner_port: ("127.0.0.1", port)}
        http_port = wire.WORKERS[worker] + wire.HTTP_PORT_OFFSET
        if http:
            flags = [f"--http-listen=0.0.0.0:{http_port}", *flags]
            ports[f"{http_port}/tcp"] = http
        settings = ContainerSettings(worker, flags, environment)
        resources = _resources(worker, docker)
        self._engine = _connect()
        with _failing_to(f"start the {worker} container"):
            self._container = self._engine.containers.create(
                _image(self._engine, worker, docker),
                settings.command,
                environment=settings.variables,
                mounts=list(settings.mounts.values()),
                user=settings.user and _as_mapped(self._engine, settings.user),
                ports=ports,
                labels={"outboard.worker": worker},
                stdin_open=True,
                auto_remove=True,
                **resources,
                **_CONFINED,
            )
            try:
                self._start(log)
            except BaseException:
                self._remove()
                raise
        self.address = self._published(inner_port)
        self._http_address = self._published(f"{http_port}/tcp") if http else ""

    def await_address(self) -> str:
        self._reported.wait()
        (inside, url), usual_port = launcher.addresses_in(self._report), wire.WORKERS[self.worker]
        if url and self._http_address:
            self.url = f"{urlsplit(url).scheme}://{self._http_address}"
        if inside and not inside.endswith(f":{usual_port}"):
            raise InvalidArgumentError(
                f"the {self.worker} container listens on {inside}, not on port {usual_port}; "
                "use that worker's image, and no --listen"
            )
        if inside and self.address:
            return self.address
        last_line = self._last_logged.decode(errors="replace").strip().rpartition("\n")[2]
        raise WorkerUnavailableError(
            f"the {self.worker} container stopped as it started: {last_line or 'it logged nothing'}"
        )

    def has_ended(self) -> bool:
        return not self._follower.is_alive()

    def request_stop(self) -> None:
        with suppress(OSError):  # The SDK's errors are of this kind. The container may have gone.
            self._container.kill("SIGTERM")

    def await_stop(self) -> None:
        self._follower.join(launcher.STOP_SECONDS)
        self._remove()
        self._lifeline.close()
        self._engine.close()

    def _start(self, log: IO[bytes] | None) -> None:
        self._lifeline = self._container.attach_socket(params={"stdin": 1, "stream": 1})
        forks.keep_from_children(cast("IO[bytes]", self._lifeline))
        output = self._container.attach(stream=True, demux=True)
        self._container.start()
        copy = os.fdopen(os.dup(log.fileno() if log else _STDERR), "wb", buffering=0)
        self._follower = threading.Thread(
            target=self._follow, args=(output, copy), name=f"outboard-{self.worker}", daemon=True
        )
        self._follower.start()

    def _follow(self, output: Iterator[tuple[bytes | None, bytes | None]], log: IO[bytes]) -> None:
        with log, suppress(OSError):
            for report, logged in output:
                self._report += report or b""
                if b"\n" in self._report:
                    self._reported.set()
                if logged:
                    self._last_logged = logged
                    with suppress(OSError):
                        log.write(logged)
        self._reported.set()

    def _published(self, inner_port: str) -> str:
        """Empty if the container has already stopped, for which ``await_address`` has the cause."""
        with suppress(OSError):
            self._container.reload()
            for binding in self._container.ports.get(inner_port) or ():
                return f"{binding['HostIp']}:{binding['HostPort']}"
        return ""

    def _remove(self) -> None:
        with suppress(OSError):  # The engine may have begun to remove it, or finished.
            self._container.remove(force=True, v=True)
        with suppress(OSError):
            self._container.wait(condition="removed", timeout=launcher.STOP_SECONDS)


@contextmanager
def _failing_to(what: str) -> Iterator[None]:
    from docker.errors import DockerException

    try:
        yield
    except (DockerException, OSError) as error:
        cause = getattr(error, "explanation", None) or error
        raise WorkerUnavailableError(f"cannot {what}: {cause}") from None


def _connect() -> "DockerClient":
    try:
        from docker import DockerClient
    except ImportError:
        raise UnsupportedError(
            "containers need the Docker SDK; pip install 'outboard[docker]'"
        ) from None
    with _failing_to("reach Docker; check that it runs, and that you may use it"):
        engine = DockerClient.from_env()
    if urlsplit(engine.api.base_url).hostname not in _THIS_MACHINE:
        engine.close()
        raise UnsupportedError(
            "the Docker engine is on another machine, whose loopback ports cannot be reached; "
            "run the workers there, and connect to them"
        )
    return engine


def _image(engine: "DockerClient", worker: str, docker: Docker) -> str:
    from docker.errors import ImageNotFound

    chosen = docker.image or os.getenv("OUTBOARD_IMAGE")
    cuda = docker.gpus and worker in _CUDA_WORKERS
    built = f"outboard-{worker}:{__version__}{'-cuda' if cuda else ''}"
    image = chosen.replace("{worker}", worker) if chosen else built
    try:
        engine.images.get(image)
    except ImageNotFound:
        if not chosen:
            files = " -f docker-compose.yml -f docker-compose.gpu.yml" if cuda else ""
            raise WorkerNotInstalledError(
                f"Docker has no image {image}; run 'docker compose{files} build {worker}' in "
                "Outboard's repository, or set OUTBOARD_IMAGE"
            ) from None
        with _failing_to(f"pull {image}"):
            engine.images.pull(image)
    return image


def _as_mapped(engine: "DockerClient", user: str) -> str:
    """To a rootless engine's containers, this user's files appear to be root's."""
    return "0:0" if "name=rootless" in (engine.info().get("SecurityOptions") or ()) else user


def _resources(worker: str, docker: Docker) -> dict[str, Any]:
    resources: dict[str, Any] = {}
    if docker.memory:
        resources["mem_limit"] = resources["memswap_limit"] = parse_size(str(docker.memory))
    if docker.gpus and worker in _CUDA_WORKERS:
        every_gpu = {"Driver": "nvidia", "Count": -1, "Capabilities": [["gpu"]]}
        resources["device_requests"] = [every_gpu]
    return resources
