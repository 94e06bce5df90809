"""A worker's settings. Each is a flag, and a variable: ``--max-leases`` or OUTBOARD_MAX_LEASES."""

import dataclasses
import logging
import os
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from outboard.errors import InvalidArgumentError
from outboard.wire.sizes import parse_size

log = logging.getLogger(__name__)

MIN_TTL_SECONDS = 0.1


def _size(text: str) -> int:
    try:
        return parse_size(str(text))
    except InvalidArgumentError as error:
        raise click.BadParameter(error.message) from None


def _setting(default: Any, text: str, **option: Any) -> Any:
    return field(default=default, metadata={"help": text, **option})


_FILE = {"type": click.Path(exists=True, dir_okay=False, path_type=Path)}
_COUNT = {"type": click.IntRange(min=1), "metavar": "N"}
_SECONDS = {"type": click.FloatRange(MIN_TTL_SECONDS, 1e7), "metavar": "SECONDS"}
_SECONDS_OR_ZERO = {"type": click.FloatRange(0, 1e7), "metavar": "SECONDS"}
_SIZE = {"type": _size, "metavar": "SIZE"}
#: A worker is less safe without one of these.
_ACCESS = ("token", "token_file", "tokens", "tls_cert", "tls_key", "tls_client_ca")


@dataclass(frozen=True, repr=False)
class Settings:
    listen: str = _setting(
        "", "HOST:PORT or unix:PATH. The default is the worker's usual port on 127.0.0.1."
    )
    advertise: str = _setting("", "The address that clients should dial for their leases.")
    connection_age: float = _setting(
        60.0, "With --advertise, when clients dial again to find new replicas.", **_SECONDS
    )
    token: str = _setting("", "The token that clients must send. Other users can see a flag.")
    token_file: Path | None = _setting(None, "A file that holds the token.", **_FILE)
    tokens: Path | None = _setting(
        None, "A TOML file of named tokens, each with a role, a prefix and limits.", **_FILE
    )
    no_token: bool = _setting(
        False, "Let anyone who reaches the port run code, unless a token is set.", is_flag=True
    )
    inference_token: str = _setting("", "A second token, which can only call published models.")
    inference_token_file: Path | None = _setting(None, "A file that holds that token.", **_FILE)
    tls_cert: Path | None = _setting(None, "Serve TLS with this PEM certificate chain.", **_FILE)
    tls_key: Path | None = _setting(None, "The certificate's PEM key.", **_FILE)
    tls_client_ca: Path | None = _setting(
        None, "Require client certificates from this CA.", **_FILE
    )
    debuggable: bool = _setting(
        False,
        "Let this user's other processes, models included, read the front's memory and secrets.",
        is_flag=True,
    )
    max_leases: int = _setting(64, "The most leases open at once.", **_COUNT)
    pool_size: int = _setting(2, "The most processes for calls with no lease.", **_COUNT)
    lease_ttl: float = _setting(60.0, "The time to live of a lease that names none.", **_SECONDS)
    max_lease_ttl: float = _setting(3600.0, "The longest time to live.", **_SECONDS)
    call_grace: float = _setting(
        30.0, "How long a call may outlast its caller before its process is killed.", **_SECONDS
    )
    memory_limit: int = _setting(
        0,
        "The memory for the worker and all its processes. 0: its container's limit, or else the "
        "machine's memory.",
        **_SIZE,
    )
    max_bytes: int = _setting(
        0,
        "The most that a lease's handles may hold. 0: the memory budget, or with a GPU, the "
        "machine's memory.",
        **_SIZE,
    )
    max_physical_bytes: int = _setting(
        0, "The resident set past which a runtime process is killed. 0: no limit.", **_SIZE
    )
    max_gpu_bytes: int = _setting(
        0, "The most that a runtime process may allocate on each GPU. 0: 90% of it.", **_SIZE
    )
    max_handles: int = _setting(1_000_000, "The most live handles in a lease.", **_COUNT)
    delegates: str = _setting("", "TFLite delegate libraries that clients may name: NAME=PATH,...")
    models: Path | None = _setting(
        None,
        "Publish the models in this folder.",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
    )
    models_poll: float = _setting(
        5.0, "How often to poll the models folder. 0: never.", **_SECONDS_OR_ZERO
    )
    models_memory: int = _setting(
        0,
        "The memory for published models, past which stored ones load on their next call. 0: half "
        "of the worker's memory limit, or a quarter of the machine's memory.",
        **_SIZE,
    )
    store: str = _setting(
        "",
        "Keep published models, data sets and jobs in this folder, or s3://, gs:// or "
        "az://BUCKET/PREFIX, which replicas share. The default is a temporary folder, which ends "
        "with the worker.",
        metavar="FOLDER|URL",
    )
    store_poll: float = _setting(
        1.0, "How often to look in the store for other replicas' changes.", **_SECONDS
    )
    keep_versions: int = _setting(
        10, "The versions of each model that the store keeps for rollbacks.", **_COUNT
    )
    hub: bool = _setting(
        False, "Let the PyTorch worker download hf:NAME from the Hugging Face Hub.", is_flag=True
    )
    job_slots: int = _setting(
        2,
        "The most jobs that this replica trains at once. 0: it only answers for them.",
        type=click.IntRange(min=0),
        metavar="N",
    )
    job_host: str = _setting(
        "",
        "This machine's address, on which the replicas of a job listen for each other. The default "
        "is the host of --advertise, or of --listen, or else 127.0.0.1.",
        metavar="HOST",
    )
    job_timeout: float = _setting(
        4.0, "How long this replica may be silent before others take over its jobs.", **_SECONDS
    )
    shared_memory: bool = _setting(
        False, "Let clients on this host pass tensors in shared memory.", is_flag=True
    )
    drain_seconds: float = _setting(
        25.0, "How long open leases are served after SIGTERM.", **_SECONDS_OR_ZERO
    )
    http_listen: str = _setting(
        "", "HOST:PORT for published models over HTTP, with the same tokens and TLS."
    )
    http_idle_seconds: float = _setting(
        65.0, "How long an HTTP connection may be idle, or leave a reply unread.", **_SECONDS
    )
    http_hosts: str = _setting(
        "", "With no token, more names by which HTTP may be called.", metavar="NAME,..."
    )
    health_listen: str = _setting("", "HOST:PORT for health checks alone, without TLS.")
    metrics_listen: str = _setting("", "HOST:PORT for Prometheus metrics.")
    log_format: str = _setting(
        "text", "The form of log lines.", type=click.Choice(["text", "json"])
    )
    plain_grpc: bool = _setting(
        False, "Serve through grpcio's public API alone, which is slower.", is_flag=True
    )
    log_calls: str = _setting(
        "failures", "The calls to log.", type=click.Choice(["none", "failures", "all"])
    )
    port_offset: int = _setting(
        0,
        "Added to the HTTP, health and metrics ports of workers that start together.",
        hidden=True,
    )

    def runtime_variables(self) -> dict[str, str]:
        """The settings that runtime processes read from their environment."""
        names = ("delegates", "log_format", "max_gpu_bytes")
        return {_variable(name): str(getattr(self, name)) for name in names}


def resolve(context: click.Context) -> Settings:
    """Those of a command with ``options``. A token's flag beats the variable for its other form."""
    values = {each.name: context.params[each.name] for each in dataclasses.fields(Settings)}
    flags = [n for n in values if context.get_parameter_source(n) is ParameterSource.COMMANDLINE]
    for name in _ACCESS:
        if os.getenv(_variable(name)) == "" and name not in flags:
            log.warning("%s is empty, and counts as unset", _variable(name))
    if "store" in flags and not values["store"].strip():
        raise InvalidArgumentError("--store is empty")
    for token in ("token", "inference_token"):
        # As a script leaves it when its own variable is unset.
        if (token in flags or values[token]) and not values[token].strip():
            raise InvalidArgumentError(
                f"{_flag(token) if token in flags else _variable(token)} is empty"
            )
        for winner, loser in permutations((token, f"{token}_file")):
            if winner in flags and loser not in flags and values.pop(loser):
                log.warning("%s is ignored, since %s is given", _variable(loser), _flag(winner))
    return Settings(**values)


def _flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def _variable(setting: str) -> str:
    return f"OUTBOARD_{setting.upper()}"


def options() -> list[click.Option]:
    return [
        click.Option(
            [_flag(each.name)],
            default=each.default,
            envvar=_variable(each.name),
            show_default=bool(each.default),
            show_envvar=True,
            **each.metadata,
        )
        for each in dataclasses.fields(Settings)
    ]
