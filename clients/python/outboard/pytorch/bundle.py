"""The format of a bundle: a zip archive of a manifest and one torch.export file for each mode.

The eval file is whole. In the train file, each tensor that the manifest lists as "shared" is empty,
and stands for the eval file's tensor of that name. Version 1 had every tensor in both.

A model that has no such pair, such as TorchScript or ONNX, is one member in its own format. A task
model is a folder of members, which the worker alone writes and reads.

This module imports no framework, so it knows programs and tensors only by their methods.
"""

import json
import zipfile
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any, BinaryIO, Final, TypeAlias

#: A torch.export.ExportedProgram.
Program: TypeAlias = Any

FORMAT: Final = "outboard.bundle"
VERSION: Final = 2
#: Holds {"format": FORMAT, "version": VERSION, "shared": [NAME, ...]}, or in place of "shared",
#: "model": MEMBER or "task": {...}.
MANIFEST: Final = "outboard.json"
#: The member for each value of ``module.training``.
GRAPHS: Final = {True: "train.pt2", False: "eval.pt2"}


def write(
    file: BinaryIO, program: Callable[[bool], Program], serialize: Callable[[Program], memoryview]
) -> None:
    """``program`` gives the one for a value of ``module.training``."""
    train, whole = program(True), program(False)
    in_eval = tensors_of(whole)
    shared = {n: t for n, t in tensors_of(train).items() if _same(t, in_eval.get(n))}
    with zipfile.ZipFile(file, "w") as archive:
        manifest = {"format": FORMAT, "version": VERSION, "shared": sorted(shared)}
        archive.writestr(MANIFEST, json.dumps(manifest))
        with archive.open(GRAPHS[False], "w", force_zip64=True) as member:
            member.write(serialize(whole))
        with _emptied(train, shared), archive.open(GRAPHS[True], "w", force_zip64=True) as member:
            member.write(serialize(train))


def wrap(file: BinaryIO, name: str, content: bytes | memoryview) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        manifest = {"format": FORMAT, "version": VERSION, "model": name}
        archive.writestr(MANIFEST, json.dumps(manifest))
        with archive.open(name, "w", force_zip64=True) as member:
            member.write(content)


def tensors_of(program: Program) -> Mapping[str, Any]:
    """Its parameters, buffers and constants."""
    return ChainMap(program.state_dict, program.constants)


def replace_tensors(program: Program, tensors: Mapping[str, Any]) -> None:
    stored: MutableMapping[str, Any]
    for stored in (program.state_dict, program.constants):
        stored.update({name: tensors[name] for name in stored.keys() & tensors.keys()})


def _same(one: Any, other: Any) -> bool:
    """A tensor that ``forward`` makes is a new one in each trace, under a numbered name."""
    if not (hasattr(one, "is_set_to") and type(one) is type(other) and one.dtype == other.dtype):
        return False
    return bool(one.is_set_to(other) or (one.device == other.device and one.equal(other)))


@contextmanager
def _emptied(program: Program, tensors: Mapping[str, Any]) -> Iterator[None]:
    # The loader checks that a parameter is one, which the result of an op is not.
    parameters = {name for name, _ in program.named_parameters()}
    empty = {name: tensor.detach().new_empty(0) for name, tensor in tensors.items()}
    empty |= {n: type(tensors[n])(empty[n], requires_grad=False) for n in parameters & set(empty)}
    replace_tensors(program, empty)
    try:
        yield
    finally:
        replace_tensors(program, tensors)
