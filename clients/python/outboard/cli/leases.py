"""``outboard leases``: who is using a worker, and a way to stop them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import click

import outboard
from outboard import wire
from outboard._client.transport.connection import Endpoint
from outboard.cli import display
from outboard.cli.connecting import running_endpoints
from outboard.errors import OutboardError
from outboard.v1.lease_pb2 import LeaseInfo
from outboard.wire.sizes import format_size

_OPTIONS = outboard.Options(timeout=10, retry_for=0)
_worker_option = click.option(
    "--worker", type=click.Choice(list(wire.WORKERS)), help="Ask only this worker."
)


@dataclass
class _Replica:
    worker: str
    endpoint: Endpoint
    leases: list[LeaseInfo] = field(default_factory=list)
    failure: str = ""

    def connect(self) -> outboard.Client:
        return outboard.Client({self.worker: self.endpoint}, _OPTIONS, asynchronous=False)

    def ask(self) -> None:
        try:
            with self.connect() as client:
                self.leases = client.worker(self.worker).leases()
        except OutboardError as error:
            self.failure = f"{self.worker}: {error.message} ({error.reason})"


@click.group()
def leases() -> None:
    """See and end open leases. An admin's token reaches all of them, and a user's its own.

    A name with several addresses, such as a headless Service's, stands for all those replicas.
    """


@leases.command("list")
@_worker_option
@display.json_option
def list_leases(worker: str | None, as_json: bool) -> None:
    """Show each lease's owner, age and running call, and the CPU and memory that it uses."""
    replicas = _ask_all(worker)
    found = [(replica, lease) for replica in replicas for lease in replica.leases]
    if as_json:
        rows = [
            {"worker": replica.worker, "address": replica.endpoint.address}
            | display.fields_of(lease)
            for replica, lease in found
        ]
        display.print_json({"leases": rows})
    elif found:
        several = len({each.worker for each in replicas}) < len(replicas)
        columns = ("Lease", "Worker", "Owner", "Age", "Call", "CPU", "Memory", "GPU memory")
        display.table(columns, (_row(*each, several) for each in found))
    elif not all(each.failure for each in replicas):
        display.say("No lease is open.")
    if failures := [each.failure for each in replicas if each.failure]:
        raise click.ClickException("; ".join(failures))


@leases.command()
@click.argument("labels", nargs=-1, required=True, metavar="LABEL...")
@_worker_option
def end(labels: tuple[str, ...], worker: str | None) -> None:
    """End leases, by the labels that 'list' shows. Their calls fail, and their handles go."""
    replicas = _ask_all(worker)
    homes = {lease.label: replica for replica in replicas for lease in replica.leases}
    for label in dict.fromkeys(labels):
        if home := homes.get(label):
            with home.connect() as client:
                client.worker(home.worker).end_lease(label)
            display.say(f"Ended the {home.worker} lease {label}.")
    if unknown := [label for label in labels if label not in homes]:
        raise click.ClickException("; ".join(_why_not_found(unknown, replicas)))


def _ask_all(worker: str | None) -> list[_Replica]:
    endpoints = running_endpoints(worker).items()
    replicas = [_Replica(name, each) for name, found in endpoints for each in found.replicas()]
    with ThreadPoolExecutor(len(replicas)) as threads:
        list(threads.map(_Replica.ask, replicas))
    return replicas


def _why_not_found(labels: Sequence[str], replicas: Sequence[_Replica]) -> Iterator[str]:
    yield f"no open lease has the label {' or '.join(labels)}; 'outboard leases list' shows them"
    yield from (each.failure for each in replicas if each.failure)


def _row(replica: _Replica, lease: LeaseInfo, with_address: bool) -> tuple[str, ...]:
    running_for = display.duration(lease.call_time.seconds)
    return (
        lease.label,
        f"{replica.worker} at {replica.endpoint.address}" if with_address else replica.worker,
        f"{lease.owner} at {lease.client}" if lease.client else lease.owner,
        display.duration(lease.age.seconds),
        f"{lease.call} for {running_for}" if lease.call else "idle",
        f"{lease.cpu_cores:.0%}",
        format_size(lease.physical_bytes),
        format_size(lease.gpu_bytes) if lease.gpu_bytes else "",
    )
