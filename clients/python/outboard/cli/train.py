"""``outboard train``."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from outboard import pytorch
from outboard._client.arrays import Convertible
from outboard.cli import data, display
from outboard.cli.connecting import client_for
from outboard.cli.paths import EXISTING_FILE, NEW_FILE
from outboard.errors import InvalidArgumentError, UnsupportedError
from outboard.pytorch._options import OPTIMIZERS
from outboard.pytorch.v1.training_pb2 import FitResponse, Metrics, Recipe

_OWN_LOSS = "own"


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


@click.command()
@click.argument("model_file", metavar="MODEL", type=EXISTING_FILE)
@click.argument("data_file", metavar="DATA.npz", type=EXISTING_FILE)
@click.option("--target", help="The array of targets. Default: y, target or labels.")
@click.option(
    "--loss",
    default="auto",
    help=f"Default: cross_entropy for integer targets, mse for others, and '{_OWN_LOSS}' for none.",
)
@click.option(
    "--optimizer",
    "kind",
    type=click.Choice(list(OPTIMIZERS), case_sensitive=False),
    help="Default: adamw.",
)
@click.option("--lr", type=float, help="Default: the optimizer's.")
@click.option(
    "--set",
    "settings",
    type=_setting,
    multiple=True,
    metavar="NAME=VALUE",
    help="Another option of the optimizer.",
)
@click.option(
    "--solver",
    type=EXISTING_FILE,
    help="A Caffe solver, in place of --optimizer. It brings its schedule.",
)
@click.option(
    "--net", type=EXISTING_FILE, help="The prototxt with the solver's lr_mult and decay_mult."
)
@click.option("--logits", is_flag=True, help="ONNX: take the final Softmax off.")
@click.option("--classes", type=click.IntRange(min=1), help="ONNX: replace the last layer.")
@click.option("--outputs", multiple=True, metavar="VALUE", help="ONNX: end the model here.")
@click.option("--no-verify", is_flag=True, help="ONNX: do not compare with onnxruntime.")
@click.option("--epochs", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--batch-size", type=click.IntRange(min=1), default=32, show_default=True)
@click.option("--validation", type=EXISTING_FILE, help="A second .npz, evaluated after each epoch.")
@click.option("--freeze", multiple=True, metavar="PATTERN", help="Parameters not to train.")
@click.option("--only", multiple=True, metavar="PATTERN", help="The only parameters to train.")
@click.option("--device", default="cpu", show_default=True, help="cpu, cuda:N or auto.")
@click.option("--seed", type=click.IntRange(min=0))
@click.option(
    "--checkpoint", type=NEW_FILE, help="Written after each epoch, and resumed from if it exists."
)
@click.option(
    "-o",
    "--output",
    "saved",
    type=NEW_FILE,
    multiple=True,
    help="Save the weights as safetensors, or the model if the name ends in .onnx.",
)
@display.json_option
def train(model_file: Path, data_file: Path, **given: Any) -> None:
    """Train a PyTorch or ONNX model on the arrays of a .npz file, named after its inputs."""
    checkpoint, saved, batch_size = given["checkpoint"], given["saved"], given["batch_size"]
    for path in filter(None, (checkpoint, *saved)):
        if not path.resolve().parent.is_dir():  # Better now than after the training.
            raise InvalidArgumentError(f"cannot write {path}: its folder does not exist")
    options, recipe = _optimizer_settings(given)

    with client_for("pytorch") as client, display.working("Loading") as show:
        worker = client.pytorch
        if given["seed"] is not None:
            worker.seed(given["seed"])
        model = worker.load(
            model_file,
            device=given["device"],
            frozen=given["freeze"],
            outputs=given["outputs"],
            logits=given["logits"],
            classes=given["classes"],
            verify=not given["no_verify"],
        )
        if model.verification and model.verification.not_verified and not given["no_verify"]:
            display.warn(f"the model was not verified: {model.verification.not_verified}")
        examples = _upload(worker, data_file, given["target"])
        validation = given["validation"] and _upload(worker, given["validation"], given["target"])
        loss = None if given["loss"] == _OWN_LOSS else given["loss"]
        if any(map(_is_onnx, saved)) and "eval" not in model.modes:
            raise UnsupportedError("the model has only train mode, so it cannot be saved as ONNX")
        optimizer = worker.optimizer(model, options, recipe=recipe, only=given["only"])
        if checkpoint and checkpoint.exists():
            optimizer.load_checkpoint(checkpoint)
        history: list[dict[str, Any]] = []
        for epoch in range(optimizer.state().epochs + 1, given["epochs"] + 1):
            (result,) = optimizer.fit(
                examples,
                loss=loss,
                batch_size=batch_size,
                validation=(validation, None) if validation else None,
                on_progress=partial(_show_progress, show, epoch, given["epochs"]),
            )
            measured = _metrics(result.validation) if validation else None
            history.append({"epoch": epoch, "loss": result.loss, "validation": measured})
            if checkpoint:
                optimizer.save_checkpoint(checkpoint)
        show(description="Evaluating", total=None)
        evaluated = validation or examples
        metrics = model.evaluate(evaluated, loss=loss, batch_size=batch_size)
        for path in sorted(saved, key=_is_onnx):  # The weights first, since an export can fail.
            if _is_onnx(path):
                show(description="Exporting", total=None)
                sample = {
                    spec.name: _first_rows(evaluated.arrays[name], batch_size)
                    for spec, name in zip(model.inputs, metrics.choices.inputs, strict=True)
                }
                model.to_onnx(path, samples=[sample], verify=not given["no_verify"])
            else:
                model.save_weights(path)
    final = _metrics(metrics)
    if given["as_json"]:
        display.print_json({"epochs": history, "evaluation": final})
        return
    rows = ((e["epoch"], f"{e['loss']:.4f}", _summary(e["validation"])) for e in history)
    display.table(("Epoch", "Training loss", "Validation" if validation else ""), rows)
    display.say(f"On the {'validation' if validation else 'training'} data: {_summary(final)}")
    if not (saved or checkpoint):
        display.warn("the trained weights were not saved; pass -o or --checkpoint")


def _optimizer_settings(given: Mapping[str, Any]) -> tuple[pytorch.OptimizerOptions, Recipe | None]:
    if given["solver"] and given["kind"]:
        raise click.UsageError("--solver picks the optimizer, so leave out --optimizer")
    if given["net"] and not given["solver"]:
        raise click.UsageError("--net is for the multipliers of a --solver")
    options, recipe = OPTIMIZERS[given["kind"] or "adamw"](), None
    if given["solver"]:
        with client_for("caffe") as client:
            solver = client.caffe.solver(given["solver"], given["net"])
        options, recipe = solver.options, solver.recipe
        for note in solver.notes:
            display.warn(note)
    rate = {} if given["lr"] is None else {"lr": given["lr"]}
    try:
        return replace(options, **rate | dict(given["settings"])), recipe
    except TypeError as error:
        raise click.BadParameter(str(error), param_hint="--set") from None


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _first_rows(rows: Any, count: int) -> Any:
    shape = (min(count, rows.shape[0]), *rows.shape[1:])
    return rows.view(0, math.prod(shape), shape).numpy().view(Convertible)


def _upload(worker: pytorch.PyTorch, path: Path, target: str | None) -> pytorch.NamedArrays:
    arrays = data.read_data(str(path))
    named = arrays if isinstance(arrays, dict) else {"x": arrays}
    return pytorch.NamedArrays({name: worker.tensor(each) for name, each in named.items()}, target)


def _show_progress(show: Callable[..., None], epoch: int, epochs: int, now: FitResponse) -> None:
    show(
        description=f"Epoch {epoch} of {epochs}, loss {now.loss:.4f}",
        completed=(epoch - 1) * now.batches + now.batches_done,
        total=epochs * now.batches,
    )


def _metrics(metrics: Metrics) -> dict[str, float | None]:
    return {
        "loss": metrics.loss,
        "accuracy": metrics.accuracy if metrics.HasField("accuracy") else None,
    }


def _summary(metrics: Mapping[str, Any] | None) -> str:
    if not metrics:
        return ""
    accuracy = "" if metrics["accuracy"] is None else f", accuracy {metrics['accuracy']:.1%}"
    return f"loss {metrics['loss']:.4f}{accuracy}"
