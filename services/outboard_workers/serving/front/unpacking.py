"""Lays out the files that came with a request as a models folder, and reads that."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.spec import WorkerSpec
from outboard_workers.serving.front import discovery
from outboard_workers.serving.front.discovery import Files
from outboard_workers.serving.front.folder import offer_of
from outboard_workers.serving.front.settings import Config
from outboard_workers.serving.front.sources import Offer

_MAX_PATH_BYTES = 255  # Limit: The path of a file sent to load or publish (INVALID_ARGUMENT)


class Staged(NamedTuple):
    """What is known of a version whose files are ready to publish."""

    #: None if it has no settings of its own.
    config: Config | None = None
    warnings: tuple[str, ...] = ()
    #: The GPU that it was on, which serves it unless its settings name a device.
    gpu: str = ""


def unpack(files: Mapping[str, bytes], folder: Path, spec: WorkerSpec, triton_config: str) -> Offer:
    """Those of a load request."""
    for name, path in make_room(files, folder / "model", numbered=True).items():
        path.write_bytes(files[name])
    return _offer(discovery.scan(folder, spec)["model"], folder, spec, triton_config)


def make_room(names: Collection[str], folder: Path, numbered: bool = False) -> dict[str, Path]:
    """A free path in the folder for each name, whose own folder exists."""
    paths = {}
    for name in names:
        parts = PurePosixPath(name).parts
        try:
            in_version = len(parts) > 1 and discovery.is_version(parts[0])
            if not parts or name.startswith("/") or ".." in parts or (numbered and not in_version):
                raise ValueError(f"it is not a path such as {'1/' * numbered}model.pt2")
            if len(parts) > discovery.MAX_DEPTH or len(name.encode()) > _MAX_PATH_BYTES:
                limits = f"{discovery.MAX_DEPTH} parts and {_MAX_PATH_BYTES} bytes"
                raise ValueError(f"a path has at most {limits}")
            (path := folder.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)  # So that a later name cannot take it too.
        except ValueError as error:
            raise InvalidArgumentError(f"the file {name!r} cannot be stored: {error}") from None
        except (FileExistsError, NotADirectoryError):
            raise InvalidArgumentError(
                f"the file {name!r} cannot be stored: another has its path, or its folder's"
            ) from None
        paths[name] = path
    for path in paths.values():
        path.unlink()
    return paths


def stage_highest_version(folder: Path, target: Path, spec: WorkerSpec) -> Staged:
    """Of the one model in the folder. Its files are linked into ``target``."""
    if len(found := discovery.scan(folder, spec)) > 1:
        raise InvalidArgumentError(f"the files are of {listing(sorted(found))}; send one model")
    model = next(iter(found.values()), discovery.Listing())
    versions = _offer(model, folder, spec, "").versions
    if not versions:
        raise InvalidArgumentError("the version_policy names no version")
    if isinstance(version := versions[number := max(versions)], str):
        raise InvalidModelError(f"version {number} of the files cannot be used: {version}")
    assert isinstance(version.files, Files)
    replace(version.files, private=True).copy_to(target)
    others = ", ".join(str(each) for each in sorted(model.versions) if each != number)
    return Staged(
        version.config if model.settings else None,
        (f"only from the folder's version {number}, and not {others}",) if others else (),
    )


def _offer(found: discovery.Listing, folder: Path, spec: WorkerSpec, triton_config: str) -> Offer:
    offer = offer_of(found, folder, spec.name, triton_config)
    if offer.problem:
        raise InvalidArgumentError(offer.problem)
    if not offer.expected:
        raise InvalidArgumentError(f"no file's name ends in {listing(spec.model_suffixes)}")
    return offer
