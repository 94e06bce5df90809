"""``outboard jobs``: training that lives in the store of the PyTorch worker."""

import hashlib
import itertools
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from outboard import pytorch
from outboard.cli import data_sets, display, job_display
from outboard.cli.connecting import running
from outboard.cli.outputs import check_output
from outboard.cli.paths import NEW_FILE
from outboard.cli.settings import parse_model_settings, parse_option
from outboard.errors import JobNotFoundError
from outboard.pytorch._options import OPTIMIZERS
from outboard.wire.pretrained import is_hub_name

_COUNT = click.IntRange(min=1)
#: The options that ``submit`` takes as they are.
_PASSED_ON = (
    *("task", "loss", "epochs", "batch_size", "seed", "lora", "patience", "replicas", "shards"),
    *("threads", "checkpoint_seconds", "publish", "min_score", "device", "frozen", "only"),
    *("clip_norm", "method", "logits", "classes"),
)


@click.group()
def jobs() -> None:
    """Train models in jobs, which outlast this command and the replicas that run them."""


@jobs.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@data_sets.reading_options
@click.option("--publish", metavar="NAME", help="Serve the result under this name.")
@click.option("--model", metavar="MODEL", help="hf:NAME, a file or a folder. A table needs none.")
@click.option("--task", help="Such as table-regression. Default: what the data calls for.")
@click.option("--name", help="The job's. Default: one that is made from the request.")
@click.option("--epochs", type=_COUNT, help="Passes over the data.")
@click.option("--batch-size", type=_COUNT, help="Examples in each step.")
@click.option("--loss", help="A loss such as mse.")
@click.option(
    "--optimizer",
    type=click.Choice(list(OPTIMIZERS), case_sensitive=False),
    help="Default: adamw.",
)
@click.option("--lr", type=float, help="The learning rate.")
@click.option(
    "--set",
    "settings",
    type=parse_option,
    multiple=True,
    metavar="NAME=VALUE",
    help="Another option of the optimizer.",
)
@click.option("--clip-norm", type=float, help="Scale the gradients down to this total norm.")
@click.option("--lora", type=_COUNT, metavar="RANK", help="Train adapters, and not every weight.")
@click.option("--freeze", "frozen", multiple=True, metavar="PATTERN", help="Parameters to leave.")
@click.option("--only", multiple=True, metavar="PATTERN", help="The only parameters to train.")
@click.option("--method", help="TorchScript: the method to call, in place of forward.")
@click.option("--logits", is_flag=True, help="ONNX: take the final Softmax off.")
@click.option("--classes", type=_COUNT, help="ONNX: replace the last layer.")
@click.option(
    "--validation", metavar="SHARE|DATA", help="A share to hold out, such as 0.1, or more data."
)
@click.option(
    "--patience", type=click.IntRange(min=0), help="Stop after this many epochs with no gain."
)
@click.option("--min-score", type=float, help="The least accuracy, or R², to publish with.")
@click.option(
    "--publish-set",
    multiple=True,
    metavar="NAME=VALUE",
    help="A setting of the published model, such as instances=2.",
)
@click.option("--replicas", type=_COUNT, help="The most replicas that train together.")
@click.option("--shards", type=_COUNT, help="The parts of a batch, at least one for each replica.")
@click.option("--threads", type=_COUNT, help="For each replica.")
@click.option("--device", help="cpu, cuda:N or auto.")
@click.option("--seed", type=click.IntRange(min=0), help="For new weights, shuffling and dropout.")
@click.option("--checkpoint-seconds", type=float, help="The most work that a kill can cost.")
@click.option("-d", "--detach", is_flag=True, help="Return once the job is queued.")
@display.json_option
def submit(data: Path, **given: Any) -> None:
    """Train on DATA, and watch. The same command again finds the same job.

    DATA is a CSV, TSV, JSON Lines, Parquet or .npz file, or a folder or zip of pictures with a
    subfolder for each class. The worker chooses whatever is left out.
    """
    arguments = {name: given[name] for name in _PASSED_ON if given[name] is not None}
    arguments["optimizer"] = _optimizer(given)
    arguments["publish_settings"] = parse_model_settings(given["publish_set"], "--publish-set")
    arguments["model"] = _model(given["model"])
    validation: float | Path | str | None = _validation(given["validation"])
    with _worker() as worker:
        with display.working(f"Reading {data.name}") as show:
            arguments["data"] = (examples := data_sets.upload(worker, data, given, show)).id
            if isinstance(validation, Path):
                validation = data_sets.upload(worker, validation, given, show).id
            arguments["validation"] = validation
            show(
                description="Fetching the model, and checking the job"
                if given["model"]
                else "Checking the job",
                total=None,
            )
            name = given["name"]
            if name is None:
                name = _default_name(worker, given["publish"] or data.resolve().stem, arguments)
            job = worker.submit(name, **arguments)
            status = job.status()
        if not given["as_json"]:
            job_display.introduce(status, examples)
            if not worker.list_models().store:
                display.warn("the worker has no store, so the job ends with it; use --store")
        if not given["detach"]:
            _watch(job, given["as_json"])
        elif given["as_json"]:
            display.print_json(job_display.as_json(status))


@jobs.command("list")
@click.argument("prefix", default="")
@display.json_option
def list_jobs(prefix: str, as_json: bool) -> None:
    """Show the jobs, or those whose names start with PREFIX, oldest first."""
    with _worker() as worker:
        found = worker.jobs(prefix)
    if as_json:
        display.print_json({"jobs": list(map(job_display.as_json, found))})
    else:
        job_display.listing(found)


@jobs.command()
@click.argument("name")
@display.json_option
def watch(name: str, as_json: bool) -> None:
    """Follow a job to its end. The status is 1 unless it succeeds, and publishes if it is to."""
    with _worker() as worker:
        _watch(worker.job(name), as_json)


@jobs.command()
@click.argument("name")
@click.option("-d", "--detach", is_flag=True, help="Do not wait for it to end.")
@display.json_option
def stop(name: str, detach: bool, as_json: bool) -> None:
    """End a job early. It keeps its result so far, and publishes that as usual."""
    with _worker() as worker, display.working(f"Stopping {name}"):
        status = worker.job(name).stop()
        if not detach:
            status = worker.job(name).wait()
    _tell(status, as_json)


@jobs.command()
@click.argument("name")
@display.json_option
def cancel(name: str, as_json: bool) -> None:
    """End a job at once, with no result."""
    with _worker() as worker:
        _tell(worker.job(name).cancel(), as_json)


@jobs.command("set-lr")
@click.argument("name")
@click.argument("lr", type=float)
def set_lr(name: str, lr: float) -> None:
    """Change the learning rate of a job that has not ended."""
    with _worker() as worker:
        worker.job(name).set_lr(lr)
    display.say(f"The job {name} goes on at a rate of {lr:g}.")


@jobs.command()
@click.argument("name")
@click.argument("path", type=NEW_FILE)
def save(name: str, path: Path) -> None:
    """Download a job's result: the whole model (.bundle), or its weights (.safetensors)."""
    check_output(path)
    with _worker() as worker, display.working(f"Saving {path.name}"):
        job = worker.job(name)
        (job.save_weights if path.suffix.lower() == ".safetensors" else job.save)(path)
    display.say(f"Wrote {path}.")


@jobs.command()
@click.argument("name")
def delete(name: str) -> None:
    """Remove a job that has ended, and its result. What it published stays."""
    with _worker() as worker:
        worker.job(name).delete()
    display.say(f"Deleted the job {name}.")


@contextmanager
def _worker() -> Iterator[pytorch.PyTorch]:
    with running("pytorch") as (client, _):
        yield client.pytorch


def _watch(job: pytorch.Job, as_json: bool) -> None:
    try:
        with job_display.following(quiet=as_json) as show:
            status = job.watch(show)
    except KeyboardInterrupt:
        display.warn(f"the job goes on; 'outboard jobs watch' or 'cancel' it as {job.name}")
        raise
    _tell(status, as_json)
    if status.error and status.state == "failed":
        raise status.error
    if status.state != "succeeded" or status.not_published:
        sys.exit(1)


def _tell(status: pytorch.JobStatus, as_json: bool) -> None:
    if as_json:
        display.print_json(job_display.as_json(status))
    else:
        job_display.conclude(status)


def _optimizer(given: Mapping[str, Any]) -> pytorch.OptimizerOptions | None:
    options = ({} if given["lr"] is None else {"lr": given["lr"]}) | dict(given["settings"])
    if not (options or given["optimizer"]):
        return None
    try:
        return replace(OPTIMIZERS[given["optimizer"] or "adamw"](), **options)
    except TypeError as error:
        raise click.BadParameter(str(error), param_hint="--set") from None


def _model(given: str | None) -> str | Path | None:
    if given is None or is_hub_name(given):
        return given
    if not Path(given).exists():
        raise click.BadParameter(
            f"there is no file {given}; a model on the hub is hf:NAME", param_hint="--model"
        )
    return Path(given)


def _validation(given: str | None) -> float | Path | None:
    if given is None or Path(given).exists():
        return None if given is None else Path(given)
    with suppress(ValueError):
        return float(given)
    raise click.BadParameter(
        f"{given} is neither a share, such as 0.1, nor a file", param_hint="--validation"
    )


def _default_name(worker: pytorch.PyTorch, stem: str, arguments: Mapping[str, Any]) -> str:
    """The same for the same request, unless that job was cut short, and so is to run again."""
    request = dict(arguments)
    if isinstance(model := request["model"], Path):
        files = [path.stat() for path in sorted((model, *model.rglob("*"))) if path.is_file()]
        request["model"] = [(file.st_size, file.st_mtime_ns) for file in files]
    digest = hashlib.sha256(repr(sorted(request.items())).encode()).hexdigest()
    first = f"{display.printable(stem)[:100]}-{digest[:8]}"
    for name in itertools.chain([first], (f"{first}-{n}" for n in itertools.count(2))):
        try:
            status = worker.job(name).status()
        except JobNotFoundError:
            break
        if status.state not in ("failed", "cancelled") and not status.stopped:
            break
    return name
