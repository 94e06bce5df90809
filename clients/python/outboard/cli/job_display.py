"""What ``outboard jobs`` prints: a list, a progress bar with a loss curve, and the outcome."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from google.protobuf.json_format import MessageToDict
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from outboard.cli import display
from outboard.pytorch import DataSet, JobStatus, Validation

_CURVE_ROWS, _CURVE_COLUMNS, _AXIS_COLUMNS = 8, 60, 12
#: A braille character has four rows of two dots.
_BRAILLE, _DOTS = 0x2800, np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
_LOG_SECONDS = 5.0
_LARGEST_MATRIX = 12


def as_json(status: JobStatus) -> dict[str, Any]:
    error = status.error
    return vars(status) | {
        "error": error and {"reason": error.reason, "message": error.message},
        "spec": MessageToDict(status.spec, preserving_proto_field_name=True),
        "submit_time": status.submit_time.isoformat(),
        "end_time": status.end_time and status.end_time.isoformat(),
    }


def listing(jobs: Sequence[JobStatus]) -> None:
    if not jobs:
        display.say("There is no job. 'outboard jobs submit DATA' submits one.")
        return
    columns = ("Job", "State", "Epoch", "Loss", "Validation", "Replicas", "Left", "Published")
    display.table(columns, map(_row, jobs))
    for job in jobs:  # Below the table, since they are sentences.
        if job.error:
            display.say(f"{job.name}: {job.error.message} ({job.error.reason})")
        elif job.not_published:
            display.say(f"{job.name} was not published: {job.not_published}")


def introduce(job: JobStatus, data: DataSet) -> None:
    classes = f" of {len(data.classes)} classes" if data.classes else ""
    task = f"{job.spec.task} on " if job.spec.task else ""
    display.say(f"Job {job.name}: {task}{data.rows:,} examples{classes}.")


@contextmanager
def following(quiet: bool) -> Iterator[Callable[[JobStatus], None]]:
    """On a terminal, a view that is redrawn. Otherwise a line now and then, for a log."""
    console = Console(stderr=True, highlight=False)
    if console.is_terminal:
        with Live(console=console, transient=True, redirect_stdout=False) as live:
            yield lambda job: live.update(_view(job, console.width))
        return
    logged_at, logged_state = 0.0, ""

    def log(job: JobStatus) -> None:
        nonlocal logged_at, logged_state
        due = job.state != logged_state or time.monotonic() > logged_at + _LOG_SECONDS
        if due and not (quiet or job.ended):
            logged_at, logged_state = time.monotonic(), job.state
            console.print(Text(display.printable(_activity(job))), soft_wrap=True)

    yield log


def conclude(job: JobStatus) -> None:
    if job.state in ("succeeded", "failed"):
        for line in curve(job.curve, Console().width, Console().encoding):
            display.say(line)
    if (validation := job.validation) and job.state == "succeeded":
        _confusion(validation)
        display.say(
            f"On {validation.examples:,} held-out examples: {_score(validation)}, "
            f"with the weights of epoch {validation.epoch}."
        )
    progress = f"{job.step:,} of {job.steps:,} steps"
    if not job.ended:
        display.say(f"The job {job.name} is {'stopping' if job.stopped else 'publishing'}.")
    elif job.state == "cancelled":
        display.say(f"The job {job.name} is cancelled.")
    elif job.state == "failed":
        display.say(f"The job {job.name} failed after {progress}.")
    elif job.step < job.steps:
        why = "was stopped" if job.stopped else "stopped improving, and ended"
        display.say(f"The job {job.name} {why} after {progress}.")
    else:
        display.say(f"The job {job.name} succeeded.")
    if job.published_version:
        display.say(f"Published {job.spec.publish} version {job.published_version}.", "bold")
    elif job.not_published:
        display.warn(f"{job.spec.publish} was not published: {job.not_published}")


def curve(points: Sequence[tuple[int, float]], width: int, encoding: str) -> list[str]:
    """The loss over the steps, in braille, or in asterisks for a terminal that lacks that."""
    points = [point for point in points if math.isfinite(point[1])]
    if len(points) < 2:
        return []
    steps, losses = np.array(points).T
    columns = max(min(_CURVE_COLUMNS, width - _AXIS_COLUMNS - 1), 1)
    line = np.interp(np.linspace(steps[0], steps[-1], 2 * columns), steps, losses)
    low, high = line.min(), line.max()
    depths = np.rint((high - line) / ((high - low) or 1) * (4 * _CURVE_ROWS - 1)).astype(int)
    cells = np.zeros((_CURVE_ROWS, columns), int)
    for x, (depth, before) in enumerate(zip(depths, [depths[0], *depths[:-1]], strict=True)):
        for y in range(min(depth, before), max(depth, before) + 1):
            cells[y // 4, x // 2] |= _DOTS[y % 4, x % 2]

    def drawn(dots: int) -> str:
        return " " if not dots else chr(_BRAILLE + dots) if encoding.startswith("utf") else "*"

    labels = [f"{high:.3g}", *[""] * (_CURVE_ROWS - 2), f"{low:.3g}"]
    labels[_CURVE_ROWS // 2 - 1] = "loss"
    rows = [
        f"{label:>{_AXIS_COLUMNS - 2}} |{''.join(map(drawn, row))}".rstrip()
        for label, row in zip(labels, cells.tolist(), strict=True)
    ]
    return [*rows, f"step {int(steps[-1]):,}".rjust(_AXIS_COLUMNS + columns)]


def _view(job: JobStatus, width: int) -> RenderableType:
    bar = Table.grid(padding=(0, 1))
    bar.add_row(
        Text(display.printable(job.name), "bold"),
        ProgressBar(job.steps if job.step else None, job.step, width=40),
        f"{job.step / (job.steps or 1):.0%}",
    )
    lines = [Text(line, "cyan") for line in curve(job.curve, width, Console().encoding)]
    return Group(*lines, bar, Text(display.printable(_activity(job))))


def _activity(job: JobStatus) -> str:
    cause = f"; its last try crashed: {job.error.message}" if job.error else ""
    if job.state == "queued":
        return f"Waiting for a replica with a free slot{cause}"
    if job.loss is None:
        return f"Loading{cause}"
    parts = [
        f"Epoch {min(job.epoch + 1, job.epochs)} of {job.epochs}",
        f"step {job.step:,} of {job.steps:,}",
        f"loss {job.loss:.4g}",
        job.validation and f"best validation {_score(job.validation)}",
        job.replicas > 1 and f"{job.replicas} replicas",
        job.seconds_left is not None and f"{display.duration(job.seconds_left)} left",
    ]
    return ", ".join(part for part in parts if part)


def _row(job: JobStatus) -> tuple[object, ...]:
    return (
        job.name,
        job.state,
        f"{job.epoch} of {job.epochs}",
        "" if job.loss is None else f"{job.loss:.4g}",
        _score(job.validation) if job.validation else "",
        job.replicas or "",
        "" if job.seconds_left is None else display.duration(job.seconds_left),
        f"{job.spec.publish} version {job.published_version}" if job.published_version else "",
    )


def _confusion(validation: Validation) -> None:
    if 0 < len(validation.confusion) <= _LARGEST_MATRIX:
        labels = validation.labels or tuple(map(str, range(len(validation.confusion))))
        rows = ((label, *row) for label, row in zip(labels, validation.confusion, strict=True))
        display.table(("True \\ predicted", *labels), rows)


def _score(validation: Validation) -> str:
    if validation.accuracy is not None:
        return f"accuracy {validation.accuracy:.1%}"
    if validation.score is not None:
        return f"R-squared {validation.score:.3f}"
    return f"loss {validation.loss:.4g}"
