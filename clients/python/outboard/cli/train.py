"""``outboard train``."""

import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from outboard import Tensor, pytorch
from outboard._client.arrays import Convertible
from outboard._client.outputs import all_or_none
from outboard.cli import data, display
from outboard.cli.connecting import client_for
from outboard.cli.outputs import check_output
from outboard.cli.paths import EXISTING_FILE, NEW_FILE
from outboard.cli.settings import parse_option
from outboard.errors import InvalidArgumentError, NotFiniteError, OutboardError
from outboard.pytorch._formats import check_checkpoint_name, output_format
from outboard.pytorch._options import OPTIMIZERS
from outboard.pytorch.v1.training_pb2 import Choices, FitResponse, Metrics, Recipe

_OWN_LOSS = "own"
_FORMATS = (".safetensors", ".bundle", ".pt2", ".pt", ".onnx")
_BLOCK_BYTES = 16 << 20
_LISTED = 20


@click.command()
@click.argument("model_file", metavar="MODEL", type=EXISTING_FILE)
@click.argument("data_file", metavar="DATA.npz", type=EXISTING_FILE)
@click.option("--target", help="The array of targets. Default: y, target or labels.")
@click.option(
    "--loss",
    default="auto",
    help=f"A loss such as mse, or '{_OWN_LOSS}' for the model's. By default the targets decide.",
)
@click.option("--loss-output", default="", help="Of several outputs, the one that the loss reads.")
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
    type=parse_option,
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
@click.option("--method", default="", help="TorchScript: the method to call, in place of forward.")
@click.option("--outputs", multiple=True, metavar="VALUE", help="ONNX: end the model here.")
@click.option("--no-verify", is_flag=True, help="ONNX: do not compare with onnxruntime.")
@click.option(
    "--epochs",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    help="Passes over the data, counting those in the checkpoint.",
)
@click.option(
    "--batch-size",
    type=click.IntRange(min=1),
    default=32,
    show_default=True,
    help="Examples in each step.",
)
@click.option("--validation", type=EXISTING_FILE, help="A second .npz, evaluated after each epoch.")
@click.option("--freeze", multiple=True, metavar="PATTERN", help="Parameters not to train.")
@click.option("--only", multiple=True, metavar="PATTERN", help="The only parameters to train.")
@click.option("--device", default="cpu", show_default=True, help="cpu, cuda:N or auto.")
@click.option("--seed", type=click.IntRange(min=0), help="For new weights, shuffling and dropout.")
@click.option(
    "--checkpoint", type=NEW_FILE, help="Written after each epoch, and resumed from if it exists."
)
@click.option(
    "-o",
    "--output",
    "saved",
    type=NEW_FILE,
    multiple=True,
    help="Save the weights (.safetensors) or the whole model (.bundle, .pt2, .pt or .onnx).",
)
@display.json_option
def train(model_file: Path, data_file: Path, **given: Any) -> None:
    """Train a PyTorch or ONNX model on the arrays of a .npz file, named after its inputs."""
    checkpoint, batch_size, verify = (
        given["checkpoint"],
        given["batch_size"],
        not given["no_verify"],
    )
    name = "" if given["loss"] == _OWN_LOSS else given["loss"]
    loss = pytorch.Loss(name, output=given["loss_output"])
    _check_paths(model_file, given["saved"], checkpoint, data_file, given["validation"])
    options, recipe = _optimizer_settings(given)

    with client_for("pytorch") as client, display.working("Loading") as show:
        worker = client.pytorch
        model = _load(worker, model_file, given)
        formats = {path: _format_of(path, model, model_file) for path in given["saved"]}
        examples = _upload(worker, data_file, given["target"])
        validation = given["validation"] and _upload(worker, given["validation"], given["target"])
        optimizer = worker.optimizer(model, options, recipe=recipe, only=given["only"])
        done = _resume(optimizer, checkpoint, given) if checkpoint and checkpoint.exists() else 0

        def on_progress(now: FitResponse) -> None:
            epoch, epochs, name = done + now.epoch + 1, given["epochs"], now.choices.loss or "loss"
            show(
                description=f"Epoch {epoch} of {epochs}, {name} {now.loss:.4f}",
                completed=(epoch - 1) * now.batches + now.batches_done,
                total=epochs * now.batches,
            )
            if checkpoint and now.batches_done == now.batches:
                optimizer.save_checkpoint(checkpoint)

        history = optimizer.fit(
            examples,
            loss=loss,
            epochs=max(given["epochs"] - done, 0),
            batch_size=batch_size,
            validation=validation,
            on_progress=on_progress,
        )
        show(description="Evaluating", total=None)
        evaluated = validation or examples
        with (
            _rescuing_weights(model, needed=bool(formats) and not checkpoint),
            all_or_none(*formats),
        ):
            if validation and history:
                final = history[-1].validation
            else:
                chosen = replace(loss, name=history[-1].choices.loss) if history else loss
                final = model.evaluate(evaluated, loss=chosen, batch_size=batch_size)
            if not math.isfinite(final.loss):
                raise NotFiniteError(f"the trained model's loss is {final.loss}; lower the rate")
            show(description="Saving", total=None)
            for path, kind in formats.items():
                if kind == "onnx":
                    sample = _sample(evaluated, final.choices, batch_size)
                    model.to_onnx(path, samples=[sample], verify=verify)
                elif kind == "safetensors":
                    model.save_weights(path)
                else:
                    model.save(path)
    _report(history, final, done, bool(validation), model.frozen, given["as_json"])
    if not (formats or checkpoint):
        display.warn("the trained weights were not saved; pass -o or --checkpoint")


def _check_paths(
    model_file: Path, saved: Sequence[Path], checkpoint: Path | None, *inputs: Path | None
) -> None:
    """Better now than after the training."""
    paths = [*saved, *filter(None, [checkpoint])]
    for path in paths:
        check_output(path, *inputs)
        if not os.access(path if path.exists() else path.resolve().parent, os.W_OK):
            raise InvalidArgumentError(f"cannot write {path}: permission denied")
    if checkpoint:
        check_checkpoint_name(checkpoint)
    if len({path.resolve() for path in paths}) < len(paths):
        raise click.UsageError("each -o, and --checkpoint, needs a file of its own")
    for path in saved:
        if path.suffix.lower() not in ("", *_FORMATS) and path.resolve() != model_file.resolve():
            raise click.BadParameter(
                f"{path} names no format; end it in {', '.join(_FORMATS)}", param_hint="-o"
            )


def _format_of(path: Path, model: pytorch.Model, model_file: Path) -> str:
    if path.suffix or path.resolve() == model_file.resolve():
        return model.save_format(path)
    return output_format(path, ["safetensors"], "weights alone")


def _load(worker: pytorch.PyTorch, model_file: Path, given: Mapping[str, Any]) -> pytorch.Model:
    if given["seed"] is not None:
        worker.seed(given["seed"])
    model = worker.load(
        model_file,
        device=given["device"],
        frozen=given["freeze"],
        method=given["method"],
        outputs=given["outputs"],
        logits=given["logits"],
        classes=given["classes"],
        verify=not given["no_verify"],
    )
    if model.verification and model.verification.not_verified and not given["no_verify"]:
        display.warn(f"the model was not verified: {model.verification.not_verified}")
    return model


def _resume(optimizer: pytorch.Optimizer, checkpoint: Path, given: Mapping[str, Any]) -> int:
    """Returns the number of epochs that are done."""
    optimizer.load_checkpoint(checkpoint, keep_options=True)
    done = optimizer.state().epochs
    if done >= given["epochs"]:
        display.warn(f"nothing is trained: {checkpoint} is at epoch {done}; raise --epochs")
    elif given["seed"] is not None:
        display.warn(f"--seed is not used again: the random state comes from {checkpoint}")
    return done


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


def _upload(worker: pytorch.PyTorch, path: Path, target: str | None) -> pytorch.NamedArrays:
    arrays = data.read_data(str(path))
    named = arrays if isinstance(arrays, dict) else {"x": arrays}
    return pytorch.NamedArrays({n: _resident(worker, each) for n, each in named.items()}, target)


def _resident(worker: pytorch.PyTorch, array: Any) -> Tensor:
    """An array that needs reordering goes in blocks, so that it is never copied whole."""
    is_large = isinstance(array, np.ndarray) and array.nbytes > _BLOCK_BYTES
    if (
        not is_large
        or array.dtype.kind in "SU"
        or (array.flags.c_contiguous and array.dtype.isnative)
    ):
        return worker.tensor(array)
    tensor, row = worker.zeros(array.shape, array.dtype.name), array[0].size
    rows = max(_BLOCK_BYTES // array[0].nbytes, 1)
    for start in range(0, len(array), rows):
        block = array[start : start + rows]
        with tensor.view(start * row, start * row + block.size) as view:
            view.copy_from(block)
    return tensor


def _first_rows(rows: Tensor, count: int) -> Tensor:
    shape = (min(count, rows.shape[0]), *rows.shape[1:]) if rows.shape else ()
    return rows.view(0, math.prod(shape), shape)


def _sample(examples: pytorch.NamedArrays, choices: Choices, count: int) -> dict[str, Any]:
    """The first batch, to verify an export on."""
    return {
        name: _first_rows(examples.arrays[array], count).numpy().view(Convertible)
        for name, array in choices.inputs.items()
    }


@contextmanager
def _rescuing_weights(model: pytorch.Model, needed: bool) -> Iterator[None]:
    """An export can fail, or a disk be full, and that should not cost the training."""
    try:
        yield
    except OutboardError:
        if needed:
            with suppress(OutboardError, OSError):
                path = Path(tempfile.mkdtemp(prefix="outboard-train-"), "weights.safetensors")
                model.save_weights(path)
                display.warn(f"no output was written, so the trained weights are in {path}")
        raise


def _report(
    history: Sequence[FitResponse],
    final: Metrics,
    done: int,
    validated: bool,
    frozen: Sequence[str],
    as_json: bool,
) -> None:
    choices = history[-1].choices if history else final.choices
    if choices.unused:
        display.warn(f"these arrays were not used: {', '.join(choices.unused)}")
    if choices.skipped:
        display.warn("each epoch skipped its last batch: the model cannot take a single example")
    epochs: list[dict[str, Any]] = [
        {
            "epoch": done + each.epoch + 1,
            "loss": each.loss,
            "lr": each.lr,
            "validation": _metrics(each.validation) if validated else None,
        }
        for each in history
    ]
    if as_json:
        chosen = {
            "loss": choices.loss or _OWN_LOSS,
            "target": choices.target or None,
            "frozen": frozen,
        }
        display.print_json({**chosen, "epochs": epochs, "evaluation": _metrics(final)})
        return
    if done:
        display.say(f"Resumed after epoch {done}.")
    rows = ((e["epoch"], f"{e['loss']:.4f}", _summary(e["validation"])) for e in epochs)
    display.table(("Epoch", "Training loss", "Validation" if validated else ""), rows)
    loss = f"{choices.loss}, against {choices.target!r}" if choices.loss else "the model's own"
    if frozen:
        more = f" and {len(frozen) - _LISTED} more" * (len(frozen) > _LISTED)
        display.say(f"Frozen: {', '.join(frozen[:_LISTED])}{more}.")
    display.say(f"The loss is {loss}.")
    display.say(
        f"On the {'validation' if validated else 'training'} data: {_summary(_metrics(final))}"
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
