"""``outboard devices``."""

from contextlib import ExitStack
from typing import Any

import click

from outboard import Client, wire
from outboard._client.launch import discovery
from outboard._client.launch.launcher import LocalWorkers
from outboard.cli import display
from outboard.errors import OutboardError, WorkerNotInstalledError
from outboard.v1.device_pb2 import Device
from outboard.wire.sizes import format_size


@click.command()
@click.argument("workers", nargs=-1, type=click.Choice(list(wire.WORKERS)))
@display.json_option
def devices(workers: tuple[str, ...], as_json: bool) -> None:
    """Show what each worker can compute on, and why it sees no GPU."""
    with ExitStack() as cleanup, display.working("Asking the workers"):
        # All start before any is waited for, and one that is not installed spoils no other.
        started = {
            name: None if discovery.locate(name) else _start(name, cleanup)
            for name in dict.fromkeys(workers or wire.WORKERS)
        }
        reports = {name: _ask(name, local) for name, local in started.items()}
    if as_json:
        display.print_json({"workers": reports})
    else:
        _show(reports)
    excused = () if workers else (WorkerNotInstalledError.reason,)
    failed = [name for name, r in reports.items() if "error" in r and r["reason"] not in excused]
    if failed:
        raise click.ClickException("; ".join(reports[name]["error"] for name in failed))


def _start(name: str, cleanup: ExitStack) -> LocalWorkers:
    local = LocalWorkers([name], flags=())
    cleanup.callback(local.stop)
    return local


def _ask(name: str, local: LocalWorkers | None) -> dict[str, Any]:
    try:
        if local:
            local.await_ready()
        endpoint = local.endpoints[name] if local else discovery.locate(name)
        with Client({name: endpoint} if endpoint else {}, None, asynchronous=False) as client:
            worker = client.worker(name)
            return {
                "devices": list(map(_fields, worker.devices())),
                "why_no_gpu": worker.why_no_gpu(),
            }
    except OutboardError as error:
        return {"error": error.message, "reason": error.reason}


def _fields(device: Device) -> dict[str, Any]:
    card = display.fields_of(device.card) if device.HasField("card") else None
    if card and not device.card.HasField("utilization"):
        card["utilization"] = None
    return {**display.fields_of(device), "card": card}


def _show(reports: dict[str, dict[str, Any]]) -> None:
    listed = [
        (name, each) for name, report in reports.items() for each in report.get("devices", ())
    ]
    columns = ("Worker", "Device", "gpu_id", "Memory limit", "Used", "Peak")
    sizes = ("memory_limit", "memory_used", "memory_peak")
    display.table(
        columns,
        ((name, d["name"], d["gpu_id"], *(format_size(d[s]) for s in sizes)) for name, d in listed),
    )
    if cards := [_card_row(name, device) for name, device in listed if device["card"]]:
        display.table(("Worker", "Device", "Model", "Capability", "Busy", "Taken", "UUID"), cards)
    for name, report in reports.items():
        if "error" in report:
            display.say(f"{name}: {report['error']}")
        elif report["why_no_gpu"]:
            display.say(f"{name} sees no GPU: {'; '.join(report['why_no_gpu'])}")


def _card_row(worker: str, device: dict[str, Any]) -> tuple[str, ...]:
    card = device["card"]
    busy = "" if card["utilization"] is None else f"{card['utilization']}%"
    taken = format_size(card["memory_used"]) if card["memory_total"] else ""
    capability = card["compute_capability"]
    return worker, device["name"], card["model"], capability, busy, taken, card["uuid"]
