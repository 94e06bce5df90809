"""``outboard status``: what someone on call wants to know first."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

import click

import outboard
from outboard import wire
from outboard._client.launch import discovery
from outboard.cli import display, job_display
from outboard.errors import OutboardError, StoreUnavailableError
from outboard.pytorch import JobStatus
from outboard.v1 import publish_pb2
from outboard.v1.worker_pb2 import GetStatusResponse
from outboard.wire.sizes import format_size

_OPTIONS = outboard.Options(timeout=5, retry_for=0)
_WATCH_SECONDS = 2
#: A job that failed longer ago is left to 'outboard jobs list'.
_RECENT = timedelta(days=1)


@dataclass
class _Report:
    worker: str
    state: str = "not running"
    address: str = ""
    #: Why it counts as down.
    error: str = ""
    reason: str = ""
    answer: GetStatusResponse | None = None
    models: publish_pb2.ListModelsResponse | None = None
    jobs: list[JobStatus] = field(default_factory=list)
    store_problem: str = ""
    #: What it could not be asked.
    warnings: list[str] = field(default_factory=list)


@click.command()
@click.argument("workers", type=click.Choice(list(wire.WORKERS)), nargs=-1, metavar="[WORKER]...")
@click.option("--watch", is_flag=True, help=f"Show it again every {_WATCH_SECONDS} s.")
@display.json_option
def status(workers: tuple[str, ...], watch: bool, as_json: bool) -> None:
    """Show the workers, their stores, failed models, and unfinished or newly failed jobs.

    It exits with 1 if an expected worker is down, starting or not ready. A worker is expected if
    you name it, if a variable has its address, or if 'outboard up' started it and was not stopped.
    """
    names = list(dict.fromkeys(workers or wire.WORKERS))
    while True:
        with ThreadPoolExecutor() as threads:
            reports = list(threads.map(lambda name: _examine(name, bool(workers)), names))
        if as_json:
            display.print_json({"workers": {each.worker: _as_json(each) for each in reports}})
        else:
            if watch:
                display.clear()
                display.say(time.strftime("%Y-%m-%d %H:%M:%S"), "dim")
            _show(reports)
        errors = [each.error for each in reports if each.error]
        if not watch:
            break
        for error in errors:
            display.warn(error)
        time.sleep(_WATCH_SECONDS)
    if errors:
        raise click.ClickException("; ".join(errors))


def _examine(name: str, expected: bool) -> _Report:
    if not (endpoint := discovery.locate(name)):
        if address := discovery.crashed(name):
            error = f"the {name} worker of 'outboard up' has died; see its log, or run it again"
            return _Report(name, "crashed", address, error)
        return _Report(name, error=f"no {name} worker is running" if expected else "")
    report = _Report(name, address=endpoint.address)
    with outboard.Client({name: endpoint}, _OPTIONS, asynchronous=False) as client:
        try:
            report.answer = client.worker(name).status()
        except OutboardError as error:
            report.state, report.error, report.reason = "not answering", error.message, error.reason
            return report
        report.state = _state(report.answer)
        if report.state == "starting":
            report.error = f"the {name} worker is still starting"
        elif report.state == "not ready":
            report.error = f"the {name} worker is not ready"
        try:
            report.models = client.worker(name).list_models()
            report.store_problem = report.models.store_problem
            if name == "pytorch" and not report.store_problem:
                report.jobs = list(filter(_needs_attention, client.pytorch.jobs()))
        except StoreUnavailableError as error:
            report.store_problem = error.message
        except OutboardError as error:
            report.warnings.append(f"{name}'s models or jobs are not shown: {error.message}")
    return report


def _state(answer: GetStatusResponse) -> str:
    if answer.ready:
        return "ready"
    return "draining" if answer.draining else "not ready" if answer.problem else "starting"


def _needs_attention(job: JobStatus) -> bool:
    if job.end_time is None:
        return True
    return job.state == "failed" and job.end_time > datetime.now(UTC) - _RECENT


def _failed_models(report: _Report) -> Iterator[tuple[str, int | None, str]]:
    for model in report.models.models if report.models else ():
        if model.reason not in ("", "unloaded"):
            yield model.name, None, model.reason
        for each in model.versions:
            if each.state == publish_pb2.VERSION_STATE_UNAVAILABLE and each.reason != "unloaded":
                yield model.name, each.version, each.reason


def _as_json(report: _Report) -> dict[str, Any]:
    found: dict[str, Any] = {"state": report.state}
    optional = ("address", "error", "reason", "warnings")
    found |= {key: value for key in optional if (value := getattr(report, key))}
    if report.answer:
        found |= display.fields_of(report.answer) | {"uptime": report.answer.uptime.seconds}
    if report.models:
        keys = ("name", "version", "reason")
        found["store"] = {"location": report.models.store or None, "problem": report.store_problem}
        found["models"] = len(report.models.models)
        found["failed_models"] = [dict(zip(keys, f, strict=True)) for f in _failed_models(report)]
        found["jobs"] = list(map(job_display.as_json, report.jobs))
    return found


def _show(reports: Sequence[_Report]) -> None:
    columns = ("Worker", "State", "Address", "Up", "Leases", "Models", "Crashes", "Front memory")
    display.table(columns, map(_row, reports))
    for line in dict.fromkeys(line for each in reports for line in _sentences(each)):
        display.say(line)
    if jobs := [job for each in reports for job in each.jobs]:
        display.say()
        job_display.listing(jobs)
    for warning in (warning for each in reports for warning in each.warnings):
        display.warn(warning)


def _row(report: _Report) -> list[object]:
    cells: list[object] = [report.worker, report.state, report.address]
    if answer := report.answer:
        failed = len({name for name, *_ in _failed_models(report)})
        models = str(len(report.models.models)) if report.models else ""
        cells += [
            display.duration(answer.uptime.seconds),
            f"{answer.leases} of {answer.max_leases}",
            f"{models}, {failed} failed" if failed else models,
            answer.crashes,
            format_size(answer.front_physical_bytes),
        ]
    return cells


def _sentences(report: _Report) -> Iterator[str]:
    if report.answer and report.answer.problem:
        yield f"The {report.worker} worker is not ready: {report.answer.problem}."
    if report.store_problem:
        yield f"The store of {report.worker} is failing: {report.store_problem}"
    elif report.models and report.models.store:
        yield f"The store {report.models.store} answers."
    elif report.models:
        yield f"The {report.worker} worker has no store, so what it publishes ends with it."
    for name, version, reason in _failed_models(report):
        which = name if version is None else f"{name} version {version}"
        yield f"The {report.worker} model {which} has failed: {reason}"
