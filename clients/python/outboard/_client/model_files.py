"""Gathers a model's files for publishing: those that a models folder would count as its own."""

import os
from dataclasses import dataclass
from pathlib import Path

from outboard._client.external_data import data_files
from outboard._client.files import FilePath, pretrained_files, reading
from outboard.errors import InvalidArgumentError
from outboard.wire.model_suffixes import MODEL_SUFFIXES, WEIGHT_SUFFIXES
from outboard.wire.pretrained import HubName, is_hub_name

_SETTINGS = ".toml"
_SAVED_MODEL = "saved_model.pb"


@dataclass(frozen=True)
class ModelFiles:
    #: What a models folder would call the model.
    name: str
    #: The workers that have a model among the files.
    workers: tuple[str, ...]
    #: Each file, by its path in the request. A model on the hub has none.
    paths: dict[str, Path]
    #: For the record.
    source: str


def gather(model: FilePath, weights: FilePath | None = None) -> ModelFiles:
    if is_hub_name(model):
        if weights:
            raise InvalidArgumentError(
                f"{model} holds its own weights, so {weights} cannot be used"
            )
        name = HubName.parse(str(model)).repository.rpartition("/")[2]
        return ModelFiles(name, ("pytorch",), {}, str(model))
    needed = None
    path = Path(os.path.abspath(model))  # noqa: PTH100 - a link keeps its name, and ".." gets one.
    path = path.parent if path.name == _SAVED_MODEL else path
    with reading(model):
        path.stat()
        if path.is_dir():
            if weights:
                raise InvalidArgumentError(f"{model} is a folder, so put the weights in it")
            needed = pretrained_files(path)
            name, parts, files = path.name, [path], needed or _visible_files(path)
        else:
            name, parts = _with_weights(path, weights)
            files = {each.name: each for each in (*parts, *data_files(path))}
        paths = {f"model/{relative}": each for relative, each in files.items()}
        if (settings := path.parent / f"{name}{_SETTINGS}").is_file():
            paths[f"model{_SETTINGS}"] = settings
            parts.append(settings)
    workers = [w for w in MODEL_SUFFIXES if any(_suffix(n, MODEL_SUFFIXES[w]) for n in files)]
    workers = ["pytorch"] if needed else workers
    if not workers:
        raise _no_model(model)
    return ModelFiles(name, tuple(workers), paths, ", ".join(each.name for each in parts))


def _with_weights(model: Path, weights: FilePath | None) -> tuple[str, list[Path]]:
    """The model's name; and its file, with the weights that are given or else lie beside it."""
    worker = next((w for w, ends in MODEL_SUFFIXES.items() if _suffix(model.name, ends)), None)
    if not worker:
        raise _no_model(model)
    own = _suffix(model.name, MODEL_SUFFIXES[worker])
    name, suffixes = model.name[: -len(own)], WEIGHT_SUFFIXES.get(worker, ())
    if own in suffixes:  # A net's weights, whose definition may lie beside them.
        suffixes = MODEL_SUFFIXES[worker]
    others = [each for each in suffixes if each != own and not each.startswith(".onnx")]
    if not weights:
        names = {f"{name}{suffix}".lower() for suffix in others}
        beside = (each for each in model.parent.iterdir() if each.name.startswith(name))
        return name, [model, *sorted(each for each in beside if each.name.lower() in names)]
    if not _suffix(Path(weights).name, tuple(others)):
        takes = f"takes its weights as {others[0]}" if others else "holds its own weights"
        raise InvalidArgumentError(f"{model.name} {takes}, so {weights} cannot be used")
    return name, [model, Path(weights)]


def _visible_files(folder: Path) -> dict[str, Path]:
    def fail(error: OSError) -> None:
        raise error

    files = {}
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [each for each in folders if not each.startswith(".")]
        for path in (Path(parent, each) for each in sorted(names) if not each.startswith(".")):
            if path.is_file() or not path.exists():  # A broken link is an error, as it is read.
                files[path.relative_to(folder).as_posix()] = path
    return files


def _suffix(name: str, suffixes: tuple[str, ...]) -> str:
    return next((each for each in suffixes if name.lower().endswith(each)), "")


def _no_model(path: FilePath) -> InvalidArgumentError:
    known = ", ".join(suffix for each in MODEL_SUFFIXES.values() for suffix in each)
    return InvalidArgumentError(
        f"{path} holds no model; a model's name ends in one of {known}, or it is a folder with "
        "config.json and model.safetensors"
    )
