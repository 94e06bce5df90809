"""``outboard models``: the published models of the workers that are running."""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import click

import outboard
from outboard import wire
from outboard._client.model_files import gather
from outboard.cli import data, display, model_listing, rows
from outboard.cli.connecting import running
from outboard.cli.outputs import arrays_format, check_output, write_arrays
from outboard.cli.paths import EXISTING_FILE, NEW_FILE, ModelSource
from outboard.cli.settings import parse_model_settings
from outboard.errors import ModelNotFoundError, OutboardError
from outboard.v1.publish_pb2 import ListModelsResponse

_VERSION = click.IntRange(min=1)
_LIST_OPTIONS = outboard.Options(retry_for=2)
_worker_option = click.option(
    "--worker",
    type=click.Choice(list(wire.WORKERS)),
    help="The worker, where more than one could be meant.",
)


@click.group()
def models() -> None:
    """Publish, call and manage the models that running workers serve."""


@models.command("list")
@click.argument("name", default="")
@_worker_option
@display.json_option
def list_models(name: str, worker: str | None, as_json: bool) -> None:
    """Show each version's state, calls and times. With a NAME, also who published it and when.

    The calls and times are those of the replica that answers.
    """
    found: dict[str, ListModelsResponse] = {}
    failures = []
    with running(worker, _LIST_OPTIONS) as (client, workers):
        for each in workers:
            try:
                found[each] = client.worker(each).list_models(name)
            except ModelNotFoundError:
                continue
            except OutboardError as error:
                failures.append(f"{each}: {error.message} ({error.reason})")
    if not (found or failures):
        raise _not_found(name, workers)
    if as_json:
        display.print_json(model_listing.as_json(found))
    elif found:
        model_listing.show(found, with_provenance=bool(name))
    if failures:
        raise click.ClickException("; ".join(failures))


@models.command()
@click.argument("path", type=ModelSource(exists=True))
@click.option("--name", help="What callers call it. Default: PATH's name, without its suffix.")
@click.option("--task", help="What a Hugging Face model does, if its files do not say.")
@click.option("--weights", type=EXISTING_FILE, help="A .safetensors or .caffemodel file for it.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="A setting, such as max_batch_size=16. With none, the live version's carry over.",
)
@click.option("--source", default="", help="For the record. Default: the files' names.")
@click.option("--request-id", default="", help="Runs with the same id make only one version.")
@_worker_option
@display.json_option
def publish(
    path: Path | str,
    name: str | None,
    task: str | None,
    weights: Path | None,
    settings: tuple[str, ...],
    source: str,
    request_id: str,
    worker: str | None,
    as_json: bool,
) -> None:
    """Store a model as the next version of a name, and serve it from every replica.

    PATH is a file or a folder that a models folder would take. As there, the weights and the .toml
    file that have its name go with it. It may also be hf:NAME[@REVISION], on the Hugging Face Hub.
    """
    files, chosen = gather(path, weights), parse_model_settings(settings, "--set")
    if task and chosen.setdefault("task", task) != task:
        raise click.UsageError("--task and --set task differ; keep one of them")
    name = files.name if name is None else name
    worker = worker or _only(files.workers, f"{path} has models for")
    with running(worker) as (client, _):
        service = client.worker(worker)
        with display.loading(f"Publishing {name}", path):
            version = service.publish(
                name, path, weights=weights, source=source, request_id=request_id, **chosen
            ).version
        listed = service.list_models(name)
        versions = (each for model in listed.models for each in model.versions)
        hub_source = next((each.hub_source for each in versions if each.version == version), "")
        if not (store := listed.store):
            display.warn(
                f"the {worker} worker has no store, so only that replica serves the model, and "
                "only until it stops; start it with --store"
            )
    if as_json:
        report = {"worker": worker, "name": name, "version": version, "store": store}
        display.print_json(report | ({"hub_source": hub_source} if hub_source else {}))
    else:
        origin = files.source if files.paths else hub_source
        display.say(f"Published {name} version {version} on {worker}, from {origin}.")


@models.command()
@click.argument("name")
@click.argument("inputs", nargs=-1, metavar="[NAME=]INPUT...")
@click.option("--version", type=_VERSION, help="Default: the live one.")
@rows.lines_option
@click.option("-o", "--output", type=NEW_FILE, help="Save the outputs as .npz, .npy or .json.")
@_worker_option
@display.json_option
def call(
    name: str,
    inputs: tuple[str, ...],
    version: int | None,
    lines: bool,
    output: Path | None,
    worker: str | None,
    as_json: bool,
) -> None:
    """Run a published model. An INPUT is a .npy, .npz or JSON file, or JSON: x='[[1, 2]]'.

    For a model with a task, it may also be text, a text or picture file, a folder of pictures, one
    column's value (age=41), a CSV or JSON Lines file, or one of its columns (text=FILE.csv:COLUMN).
    """
    if output:
        arrays_format(output)
        check_output(output, *inputs)
    with running(worker) as (client, workers), display.working(f"Calling {name}"):
        # The inference token may ask for a model's metadata, and not for a list.
        worker = _holder(name, workers, lambda each: client.worker(each).published(name).info())
        model = client.worker(worker).published(name, version)
        info = model.info()
        missing = json.loads(info.properties.get("missing", "[]"))
        given = rows.read(inputs, info.properties.get("task", ""), info.inputs, lines, missing)
        if given:
            outputs = given.run(model.run)
        else:
            outputs = model.run(data.read_inputs(inputs, [spec.name for spec in info.inputs]))
    if output:
        write_arrays(output, outputs)
    if as_json:
        display.print_json({"outputs": outputs})
    elif given:
        given.show(outputs)
    else:
        display.outputs_table(outputs)


@models.command()
@click.argument("name")
@click.argument("version", type=_VERSION, required=False)
@_worker_option
@display.json_option
def rollback(name: str, version: int | None, worker: str | None, as_json: bool) -> None:
    """Make VERSION the live one on every replica. Default: the highest below the live one."""
    with running(worker) as (client, workers), display.working(f"Rolling back {name}"):
        worker = _holder(name, workers, lambda each: client.worker(each).list_models(name))
        live = client.worker(worker).published(name).rollback(version)
    if as_json:
        display.print_json({"worker": worker, "name": name, "version": live})
    else:
        display.say(f"Version {live} of {name} is now live.")


@models.command()
@click.argument("name")
@click.argument("version", type=_VERSION, required=False)
@click.option("-y", "--yes", is_flag=True, help="On a terminal, do not ask before deleting all.")
@_worker_option
@display.json_option
def remove(name: str, version: int | None, yes: bool, worker: str | None, as_json: bool) -> None:
    """Delete VERSION from the store for good. Default: every version."""
    with running(worker) as (client, workers):
        worker = _holder(name, workers, lambda each: client.worker(each).list_models(name))
        if version is None and not yes and sys.stdin.isatty():
            question = display.printable(f"Delete every version of {name} from {worker}?")
            click.confirm(question, abort=True, err=True)
        removed = client.worker(worker).published(name).remove(version)
    if as_json:
        display.print_json({"worker": worker, "name": name, "versions": removed})
    else:
        plural = "s" * (len(removed) > 1)
        display.say(f"Removed version{plural} {display.ranges(removed)} of {name}.")


def _holder(name: str, workers: Sequence[str], look_up: Callable[[str], object]) -> str:
    """The one worker that has the model."""
    if not name:
        raise click.UsageError("the model's name is empty")
    holders = []
    for each in workers:
        with suppress(ModelNotFoundError):
            look_up(each)
            holders.append(each)
    if not holders:
        raise _not_found(name, workers)
    return _only(holders, f"there is a model {name!r} on")


def _only(workers: Sequence[str], finding: str) -> str:
    if len(workers) > 1:
        raise click.UsageError(f"{finding} {' and '.join(workers)}; choose one with --worker")
    return workers[0]


def _not_found(name: str, workers: Sequence[str]) -> ModelNotFoundError:
    return ModelNotFoundError(
        f"there is no model {name!r} on {', '.join(workers)}; 'outboard models list' shows them"
    )
