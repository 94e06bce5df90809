"""``outboard export``."""

import importlib
import inspect
import re
import runpy
import sys
from pathlib import Path
from typing import Any

import click

from outboard import pytorch
from outboard.cli import data, display
from outboard.cli.paths import NEW_FILE
from outboard.errors import InvalidArgumentError, InvalidModelError, OutboardError
from outboard.pytorch._formats import exported_format

_SHAPE = re.compile(r"(?:(?P<dtype>[a-z]\w*):)?(?P<dims>[0-9]{1,9}(?:[,x][0-9]{1,9})*)")


@click.command()
@click.argument("source", metavar="MODULE:NAME")
@click.argument("output", type=NEW_FILE)
@click.option(
    "--input",
    "examples",
    multiple=True,
    required=True,
    metavar="[NAME=]EXAMPLE",
    help="An example input: a shape such as 2,3,32,32 or int64:2,128, or a .npy or .npz file.",
)
@click.option(
    "--weights",
    type=click.Path(exists=True, dir_okay=False),
    help="A state dict, as safetensors or .pth.",
)
@click.option("--static", is_flag=True, help="Fix the batch size at the example's.")
def export(
    source: str, output: Path, examples: tuple[str, ...], weights: str | None, static: bool
) -> None:
    """Write a PyTorch module's train and eval graphs into one bundle.

    If OUTPUT ends in .pt2, it gets only the eval graph, as a torch.export file.

    MODULE is a Python file or an importable name. NAME is a module in it, or a class or function
    that makes one when called with no arguments.
    """
    modes = "train and eval mode" if exported_format(output) == "bundle" else "only eval mode"
    pytorch.require_torch()
    with display.working(f"Exporting {source}"):
        named = [_example(each) for each in examples]
        if len({bool(name) for name, _ in named}) > 1:
            raise click.UsageError("name every --input, or none")
        try:
            module = _find_module(source)
            if weights:
                _load_weights(module, weights)
        except OutboardError:
            raise
        except Exception as error:  # The user's own code can raise anything.
            raise InvalidModelError(f"cannot make the module {source}: {error!r}") from error
        pytorch.export(
            module, _arguments(module, named), output, dynamic_shapes=() if static else None
        )
    display.say(f"Wrote {output}, with {modes}.")


def _example(text: str) -> tuple[str, Any]:
    import torch

    name, _, source = ("", "", text) if Path(text).exists() else text.rpartition("=")
    if not (shape := _SHAPE.fullmatch(source)):
        return name, data.read_data(source)
    dtype = vars(torch).get(shape["dtype"] or "float32")
    if not isinstance(dtype, torch.dtype):
        raise InvalidArgumentError(f"PyTorch has no type {shape['dtype']!r}")
    return name, torch.zeros([int(size) for size in re.split("[,x]", shape["dims"])], dtype=dtype)


def _arguments(module: Any, named: list[tuple[str, Any]]) -> Any:
    """A .npz file gives the arrays that the module has arguments for."""
    if named[0][0]:
        return {name: v.get(name, v) if isinstance(v, dict) else v for name, v in named}
    if len(named) > 1 or not isinstance(arrays := named[0][1], dict):
        return tuple(value for _, value in named)
    parameters = inspect.signature(module.forward).parameters
    if used := [name for name in arrays if name in parameters]:
        example: Any = {name: arrays[name] for name in used}
    elif "x" in arrays and "dict" not in str(list(parameters.values())[:1]).lower():
        used, example = ["x"], arrays["x"]
    else:
        return arrays
    if unused := [name for name in arrays if name not in used]:
        display.warn(f"the module has no argument for {', '.join(unused)}, which is left out")
    return example


def _find_module(source: str) -> Any:
    import torch

    place, _, name = source.rpartition(":")
    if not place:
        raise InvalidArgumentError(
            f"{source!r} should look like model.py:Net or package.module:make"
        )
    is_file = place.endswith(".py")
    sys.path.insert(0, str(Path(place).parent if is_file else Path.cwd()))
    names = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
    if name not in names:
        raise InvalidArgumentError(f"{place} has nothing called {name!r}")
    return names[name] if isinstance(names[name], torch.nn.Module) else names[name]()


def _load_weights(module: Any, path: str) -> None:
    import safetensors.torch
    import torch

    if path.endswith(".safetensors"):
        safetensors.torch.load_model(module, path)
    else:
        module.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
