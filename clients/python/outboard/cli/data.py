"""Reads a model's inputs from the command line, and writes its outputs."""

import json
import os
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from io import BufferedReader
from itertools import count, islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import click
import numpy as np

from outboard._client.arrays import Convertible, Member
from outboard._client.files import reading
from outboard.cli import display
from outboard.errors import InvalidArgumentError
from outboard.wire.numpy_files import read_npy, stored_arrays
from outboard.wire.text import decode_text

_JSON_OPENINGS = tuple('[{"-0123456789')
_NUMPY_MARKS = (b"\x93NUMPY", b"PK")


def read_inputs(arguments: Sequence[str], takes: Sequence[str]) -> dict[str, Any]:
    """Arguments with no name take the model's inputs in order. A list takes all the rest."""
    inputs, unnamed = read_arguments(arguments)
    names = _expanded(takes, inputs, len(unnamed))
    free = [name for name in names if name not in inputs]
    if len(unnamed) > len(free):
        raise InvalidArgumentError(f"there are too many inputs; the model takes {list(takes)}")
    inputs |= dict(zip(free, unnamed, strict=False))
    spare = [name for name in inputs if isinstance(inputs[name], Member) and name not in names]
    if spare and len(inputs) > len(names):
        used = "one" if len(free) - len(unnamed) == 1 and len(inputs) == len(spare) else "none"
        display.warn(f"the model takes {list(takes)}, so it uses {used} of {spare}")
    return inputs


def _expanded(names: Sequence[str], given: Collection[str], unnamed: int) -> list[str]:
    """In place of a pattern such as images_*: the given names that fit it, and then new ones."""
    expanded, taken = [], {*names, *given}
    for name in names:
        if "_*" in name:
            expanded += [each for each in given if fnmatchcase(each, name)]
            numbered = (name.replace("*", str(number)) for number in count())
            expanded += islice((each for each in numbered if each not in taken), unnamed)
        else:
            expanded.append(name)
    return list(dict.fromkeys(expanded))


def read_arguments(arguments: Sequence[str]) -> tuple[dict[str, Any], list[Any]]:
    """The named values and the others. Each argument is [NAME=]SOURCE."""
    inputs: dict[str, Any] = {}
    unnamed = []
    for argument in arguments:
        name, equals, source = argument.partition("=")
        if not equals or _is_file(argument) or argument.startswith(("[", "{", '"')):
            name, source = "", argument
        value = read_data(source)
        if isinstance(value, dict) and name:
            if name not in value:
                raise InvalidArgumentError(f"{source} holds {list(value)}, and no {name!r}")
            value = value[name]
        value = _for_any_model(value)
        if not (name or isinstance(value, dict)):
            unnamed.append(value)
            continue
        for key, item in ({name: value} if name else value).items():
            if key in inputs:
                raise InvalidArgumentError(f"input {key!r} is given twice")
            inputs[key] = item
    return inputs, unnamed


def read_data(source: str) -> Any:
    """An array or a dict of arrays, from a .npy, .npz or JSON file, or from JSON itself."""
    if source.startswith(_JSON_OPENINGS) and not (_is_file(source) or source[-1].isalpha()):
        return _from_json(os.fsencode(source), "the argument")
    with reading(source), Path(source).open("rb") as file:
        if not file.peek(8).startswith(_NUMPY_MARKS):
            return _from_json(file.read(), source)
        try:
            return _from_numpy(file, source)
        except Exception as error:  # NumPy lets through those of its parsers, zipfile and malloc.
            raise InvalidArgumentError(f"cannot read {source}: {error}") from None


def _for_any_model(value: Any) -> Any:
    """Lets the worker convert a file's arrays, and pass over those that the model does not take."""
    if isinstance(value, dict):
        return {k: v.view(Member) if isinstance(v, np.ndarray) else v for k, v in value.items()}
    return value.view(Convertible) if isinstance(value, np.ndarray) else value


def _from_numpy(file: BufferedReader, source: str) -> Any:
    if not file.peek(2).startswith(b"PK"):
        return read_npy(file)

    def skip(name: str) -> None:
        display.warn(f"{name!r} in {source} is not read: it holds objects, dates or records")

    with ZipFile(file) as archive:
        arrays = {each.name: each.read() for each in stored_arrays(archive, skip)}
    return arrays["arr_0"] if list(arrays) == ["arr_0"] else arrays  # From np.savez(path, x).


def _from_json(content: bytes, what: str) -> Any:
    try:
        return json.loads(decode_text(content), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{what} is not .npy, .npz or JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an input is named twice")
    return fields


def _is_file(text: str) -> bool:
    try:
        return Path(text).exists()
    except OSError:  # Too long for a name.
        return False


def named_shape(text: str) -> tuple[str, list[int]]:
    name, _, dims = text.rpartition("=")
    if not (name and re.fullmatch(r"[0-9]{1,12}( *[,x] *[0-9]{1,12})*", dims)):
        raise click.BadParameter(f"{text!r} should look like data=1,3,224,224")
    return name, [int(size) for size in re.split("[,x]", dims)]
