"""Commands that start workers."""

import os
import signal
from contextlib import closing, suppress
from itertools import takewhile
from typing import Any

import click
from click.core import ParameterSource

from outboard import wire
from outboard._client.launch import discovery, launcher
from outboard._client.launch.containers import Docker, WorkerContainer
from outboard._client.launch.supervisor import Ports, Supervisor
from outboard.cli import display
from outboard.errors import WorkerUnavailableError
from outboard.wire.undumpable import make_undumpable

_FIRST_PORT = min(wire.WORKERS.values())
_PASS_THROUGH = {"ignore_unknown_options": True}


@click.command(context_settings=_PASS_THROUGH, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def serve(arguments: tuple[str, ...]) -> None:
    """Run one worker in the foreground."""
    os.execv(launcher.WORKER_COMMAND[0], [*launcher.WORKER_COMMAND, *arguments])


@click.command(context_settings=_PASS_THROUGH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[WORKER]... [FLAG]...")
@click.option(
    "--port",
    type=click.IntRange(0, 65535 - len(wire.WORKERS)),
    default=_FIRST_PORT,
    envvar="OUTBOARD_PORT",
    show_default=True,
    help="The port of pytorch; tensorflow, tflite and caffe take the next three. 0: any.",
)
@click.option(
    "--http-listen",
    metavar="HOST:PORT",
    envvar="OUTBOARD_HTTP_LISTEN",
    help="Where the first worker serves HTTP; each of the others takes the next port. By default "
    "each takes its own port plus 1000, so pytorch has 8701. '': no HTTP.",
)
@click.option(
    "--token",
    envvar="OUTBOARD_TOKEN",
    help="Use this token, and not the one that is kept in ~/.local/state/outboard/token.",
)
@click.option(
    "--store",
    metavar="FOLDER|URL",
    envvar="OUTBOARD_STORE",
    help="Keep models, data sets and jobs in this folder or bucket, and not in "
    "~/.local/state/outboard/store. '': forget them when the workers stop.",
)
@click.option("--docker", is_flag=True, help="Run the workers in containers.")
@click.option("--image", metavar="NAME", help="With --docker: the image, with {worker} in it.")
@click.option("--memory", metavar="SIZE", help="With --docker: each container's memory limit.")
@click.option("--gpus", is_flag=True, help="With --docker: give pytorch and tensorflow the GPUs.")
def up(
    arguments: tuple[str, ...],
    port: int,
    http_listen: str | None,
    token: str | None,
    store: str | None,
    docker: bool,
    **container: Any,
) -> None:
    """Run workers on loopback until interrupted: those named, or all that are installed.

    A worker that dies is restarted. They take a token, which stays the same from run to run, and
    which your own clients find by themselves. The flags of 'outboard serve' may follow the names.
    With --metrics-listen or --health-listen, the first worker takes that port, and each of the
    others the next.
    """
    named = list(takewhile(lambda argument: not argument.startswith("-"), arguments))
    flags = arguments[len(named) :]
    given = {flag.partition("=")[0] for flag in flags}
    if given & {"--listen", "--token-file"}:
        raise click.UsageError("'up' picks its addresses and token; use 'outboard serve' for these")
    if any(container.values()) and not docker:
        raise click.UsageError("--image, --memory and --gpus need --docker")
    launcher.check_names(named)
    names = list(dict.fromkeys(named or wire.WORKERS))
    token = _chosen_token(token) or (None if "--no-token" in flags else discovery.default_token())
    make_undumpable()  # Or models could read the token here.
    environment = launcher.with_hub(os.environ)
    for chosen_here in ("OUTBOARD_TOKEN", "OUTBOARD_TOKEN_FILE", "OUTBOARD_HTTP_LISTEN"):
        environment.pop(chosen_here, None)
    store = str(discovery.default_store()) if store is None else store
    environment["OUTBOARD_STORE"] = store
    if token:
        environment["OUTBOARD_TOKEN"] = token

    def start(name: str, ports: Ports | None) -> launcher.Supervised:
        offset = names.index(name)
        its_port = ports.grpc if ports else port and port + wire.WORKERS[name] - _FIRST_PORT
        if (http := _http_address(http_listen, its_port, offset)) and ports:
            http = http[0], ports.http
        if docker:
            chosen = Docker(**container)
            return WorkerContainer(name, flags, environment, chosen, its_port, http=http)
        own = [f"--listen=127.0.0.1:{its_port}", f"--port-offset={offset}"]
        if http:  # The worker adds the offset again.
            own.append(f"--http-listen={http[0]}:{http[1] and http[1] - offset}")
        return launcher.WorkerProcess(name, [*own, *flags], environment)

    for request in (signal.SIGINT, signal.SIGTERM):
        signal.signal(request, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Closing the terminal is no crash.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    has_teams = "--tokens" in given or bool(environment.get("OUTBOARD_TOKENS"))
    supervisor = Supervisor(start, token, has_teams, display.warn)
    with suppress(KeyboardInterrupt), closing(supervisor):
        running = supervisor.start(names, optional=not named)
        rows = ((each.worker, address, each.url) for each, address in running.items())
        display.table(("Worker", "Address", "HTTP"), rows)
        display.say(f"Published models are kept {f'in {store}' if store else 'until this stops'}.")
        if token:
            display.say("Ready. 'outboard token' prints the token for other clients. Ctrl-C stops.")
        else:
            display.say("Ready, with no token: anyone on this machine can run code. Ctrl-C stops.")
        supervisor.keep_running()


def _http_address(given: str | None, its_port: int, offset: int) -> tuple[str, int] | None:
    if given is None:
        port = its_port + wire.HTTP_PORT_OFFSET
        return "127.0.0.1", port if its_port and port < 1 << 16 else 0
    if not given:
        return None
    host, _, first = given.rpartition(":")
    if not (host and first.isdecimal() and int(first) + offset < 1 << 16):
        raise click.UsageError(f"--http-listen takes HOST:PORT, not {given!r}")
    return host, int(first) and int(first) + offset


def _chosen_token(given: str | None) -> str | None:
    if click.get_current_context().get_parameter_source("token") is ParameterSource.COMMANDLINE:
        if not (given := (given or "").strip()):
            raise click.UsageError("--token is empty")
        return given
    token = discovery.configured_token()
    if token and given and token.strip() != given.strip():
        raise click.UsageError("OUTBOARD_TOKEN and OUTBOARD_TOKEN_FILE differ; keep one of them")
    return token


@click.command()
@click.argument("worker", type=click.Choice(list(wire.WORKERS)), required=False)
def token(worker: str | None) -> None:
    """Print the token of the running workers, for clients in other languages."""
    for name in [worker] if worker else wire.WORKERS:
        if (endpoint := discovery.locate(name)) and endpoint.token:
            click.echo(endpoint.token)
            return
    raise WorkerUnavailableError("no worker with a token is running; start with 'outboard up'")
