"""Reads PyTorch's own files, and bundles, as graphs for train and eval mode."""

import json
import logging
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.pytorch import bundle
from outboard.wire.chunks import split_file
from outboard_workers.core.common.archives import make_room_for
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.model import export_devices
from outboard_workers.pytorch.model.archive_checks import Kind, screen, screen_export
from outboard_workers.pytorch.model.export_classes import without_classes
from outboard_workers.pytorch.model.modules import Exported, Graph, named_state
from outboard_workers.pytorch.model.torchscript import Scripted

_CANNOT_LOAD = "PyTorch cannot load this model"

private_api.allow_text_outputs()


def load(
    path: Path,
    device: torch.device,
    under_autocast: bool,
    method: str,
    make_room: Callable[[int], None],
) -> dict[bool, Graph]:
    """The graph for each mode that the file has, by whether it is train mode."""
    with failing_as(InvalidModelError, _CANNOT_LOAD):
        kind = screen(path, make_room)
        if method not in ("", "forward") and kind is not Kind.TORCHSCRIPT:
            raise InvalidArgumentError("only TorchScript has methods other than forward")
        load_export = partial(_load_export, device=device, under_autocast=under_autocast)
        if kind is Kind.BUNDLE:
            return _load_bundle(path, load_export, make_room)
        graph = load_export(path) if kind is Kind.EXPORT else Scripted(path, device, method)
    return {mode: graph for mode in (True, False) if graph.training in (None, mode)}


def manifest_of(path: Path) -> dict[str, Any]:
    """Empty if it is no bundle."""
    if not zipfile.is_zipfile(path):
        return {}
    with failing_as(InvalidModelError, _CANNOT_LOAD), zipfile.ZipFile(path) as archive:
        if bundle.MANIFEST not in archive.namelist():
            return {}
        make_room_for(path, archive, lambda _: None)
        return _manifest(archive)


def wrapped_name(path: Path) -> str | None:
    """The member of a bundle that holds one file in another format."""
    name: str | None = manifest_of(path).get("model")
    return name


@contextmanager
def unwrapped(path: Path, make_room: Callable[[int], None] = lambda _: None) -> Iterator[Path]:
    """The file inside such a bundle, and any other as it is."""
    if not (name := wrapped_name(path)):
        yield path
        return
    with failing_as(InvalidModelError, _CANNOT_LOAD), zipfile.ZipFile(path) as archive:
        make_room_for(path, archive, make_room)
        with archive.open(name) as member:
            inner = StoredFile(split_file(member))
    yield inner.path


def _manifest(archive: zipfile.ZipFile) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads(archive.read(bundle.MANIFEST))
    found, version = manifest.get("format"), manifest.get("version")
    if found != bundle.FORMAT or version not in range(1, bundle.VERSION + 1):
        raise InvalidModelError(
            f"this worker reads {bundle.FORMAT} up to version {bundle.VERSION}, and the file "
            f"is version {version} of {found}; upgrade the worker"
        )
    return manifest


def _load_bundle(
    path: Path, load_export: Callable[..., Exported], make_room: Callable[[int], None]
) -> dict[bool, Graph]:
    with zipfile.ZipFile(path) as archive:
        manifest = _manifest(archive)

        def load_member(training: bool, shared: Mapping[str, torch.Tensor]) -> Exported:
            with archive.open(name := bundle.GRAPHS[training]) as member:
                inner = StoredFile(split_file(member))
            if screen(inner.path, make_room) is not Kind.EXPORT:
                raise InvalidModelError(f"the bundle's {name} is not a torch.export file")
            return load_export(inner.path, shared=shared)

        whole = load_member(False, {})
        state, tensors = named_state(whole.module), bundle.tensors_of(whole.program())
        names = manifest["shared"] if manifest["version"] > 1 else ()
        if absent := [name for name in names if name not in tensors]:
            raise InvalidModelError(f"the bundle's {bundle.GRAPHS[False]} lacks {listing(absent)}")
        train = load_member(True, {name: tensors[name] for name in names} | state)
    if train.inputs != whole.inputs:
        raise InvalidModelError("the bundle's two graphs take different inputs")
    _share(train.module, state)
    return {True: train, False: whole}


def _load_export(
    path: Path,
    device: torch.device,
    under_autocast: bool,
    shared: Mapping[str, torch.Tensor] | None = None,
) -> Exported:
    """``shared`` has tensors to use in place of the file's."""
    if plain := without_classes(path):
        path = plain.path
    screen_export(path)
    if (recorded := export_devices.recorded_on(path)) != "cpu":
        path = (_kept := export_devices.for_cpu(path)).path
    bundle.replace_tensors(program := _read_program(path), shared or {})
    # Tied weights load as two tensors on one storage, of which one would get no gradient.
    # They are found before the move, which gives each a storage of its own.
    first_names: dict[object, str] = {}
    ties = {
        name: first_names.setdefault((t.data_ptr(), t.dtype, t.shape, t.stride()), name)
        for name, t in program.state_dict.items()
        if t.numel()
    }
    graph = Exported(export_devices.moved(program, recorded, device), under_autocast)
    state = named_state(graph.module)
    _share(graph.module, {name: state[first] for name, first in ties.items() if first in state})
    return graph


def _read_program(path: Path) -> torch.export.ExportedProgram:
    # torch.export.load logs the cause of a failure, and raises only "check the warnings".
    causes: list[BaseException] = []

    def note_cause(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return False

    logger = logging.getLogger("torch.export")
    logger.addFilter(note_cause)
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except RuntimeError as error:
        raise (*causes, error)[0] from None
    finally:
        logger.removeFilter(note_cause)


def _share(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    for name in named_state(module).keys() & tensors.keys():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, tensors[name])
