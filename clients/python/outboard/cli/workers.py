"""Commands that start workers and report on them."""

import os
import secrets
import signal
import time
from contextlib import ExitStack, suppress
from itertools import takewhile
from typing import Any

import click

import outboard
from outboard import wire
from outboard._client import discovery, launcher
from outboard._client.connection import Endpoint
from outboard.cli import display
from outboard.errors import OutboardError, WorkerNotInstalledError, WorkerUnavailableError
from outboard.wire.sizes import format_size

_FIRST_PORT = min(wire.WORKERS.values())
_PASS_THROUGH = {"ignore_unknown_options": True}
_STATUS_OPTIONS = outboard.Options(timeout=5, retry_for=0)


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
@click.option("--token", envvar="OUTBOARD_TOKEN", help="Use this token instead of a new one.")
def up(arguments: tuple[str, ...], port: int, token: str | None) -> None:
    """Run workers on loopback until interrupted: those named, or all that are installed.

    They take a token, which your own clients find by themselves. The flags of 'outboard serve'
    may follow the names.
    """
    named = list(takewhile(lambda argument: not argument.startswith("-"), arguments))
    flags = arguments[len(named) :]
    if any(flag.partition("=")[0] in ("--listen", "--token-file") for flag in flags):
        raise click.UsageError("'up' picks its addresses and token; use 'outboard serve' for these")
    launcher.check_names(named)
    token = token or discovery.configured_token() or secrets.token_urlsafe(32)
    for request in (signal.SIGINT, signal.SIGTERM):
        signal.signal(request, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        processes: list[launcher.WorkerProcess] = []
        cleanup.callback(launcher.stop_all, processes)
        environment = {**os.environ, "OUTBOARD_TOKEN": token, "OUTBOARD_TOKEN_FILE": ""}
        for name in dict.fromkeys(named or wire.WORKERS):
            listen = f"--listen=127.0.0.1:{port and port + wire.WORKERS[name] - _FIRST_PORT}"
            processes.append(launcher.WorkerProcess(name, [listen, *flags], environment))
        running = _await_installed(processes, all_required=bool(named))
        for process, address in running.items():
            cleanup.enter_context(discovery.announced(process.worker, Endpoint(address, token)))
        display.table(("Worker", "Address"), ((p.worker, a) for p, a in running.items()))
        display.say("Ready. 'outboard token' prints the token for other clients. Ctrl-C stops.")
        while not (ended := [each for each in running if each.process.poll() is not None]):
            time.sleep(0.2)
        raise WorkerUnavailableError(f"the {ended[0].worker} worker has stopped")


def _await_installed(
    processes: list[launcher.WorkerProcess], all_required: bool
) -> dict[launcher.WorkerProcess, str]:
    running = {}
    for process in processes:
        try:
            running[process] = process.await_address()
        except WorkerNotInstalledError as error:
            if all_required or (process is processes[-1] and not running):
                raise
            display.warn(error.message)
    return running


@click.command()
@click.argument("worker", type=click.Choice(list(wire.WORKERS)), required=False)
def token(worker: str | None) -> None:
    """Print the token of the running workers, for clients in other languages."""
    for name in [worker] if worker else wire.WORKERS:
        if (endpoint := discovery.locate(name)) and endpoint.token:
            click.echo(endpoint.token)
            return
    raise WorkerUnavailableError("no worker with a token is running; start with 'outboard up'")


@click.command()
@display.json_option
def status(as_json: bool) -> None:
    """Show which workers are running. Exits 1 if one that should be does not answer."""
    reports: dict[str, dict[str, Any]] = {name: {"state": "not running"} for name in wire.WORKERS}
    with outboard.connect(options=_STATUS_OPTIONS) as client:
        for name, address in client.addresses.items():
            reports[name] = {"address": address, **_ask(getattr(client, name))}
    if as_json:
        display.print_json({"workers": reports})
    else:
        columns = ("Worker", "State", "Address", "Leases", "Crashes", "Front memory")
        display.table(columns, ((name, *_cells(report)) for name, report in reports.items()))
    if failures := [report["error"] for report in reports.values() if "error" in report]:
        raise click.ClickException("; ".join(failures))


def _ask(worker: outboard.Worker) -> dict[str, Any]:
    try:
        answer = worker.status()
    except OutboardError as error:
        return {"state": "not answering", "error": error.message, "reason": error.reason}
    fields = display.fields_of(answer)
    fields["uptime"] = answer.uptime.seconds
    return {"state": "ready" if answer.ready else "starting", **fields}


def _cells(report: dict[str, Any]) -> list[object]:
    cells = [report["state"], report.get("address", "")]
    if "leases" in report:
        memory = format_size(report["front_physical_bytes"])
        cells += [f"{report['leases']} of {report['max_leases']}", report["crashes"], memory]
    return cells
