"""Writes out the files that came with a load request."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from outboard.errors import InvalidArgumentError
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.spec import WorkerSpec
from outboard_workers.serving.front import discovery
from outboard_workers.serving.front.folder import offer_of
from outboard_workers.serving.front.sources import Offer

_MAX_PATH_BYTES = 255  # Limit: The path of a file sent with a load request (INVALID_ARGUMENT)


def unpack(files: Mapping[str, bytes], folder: Path, spec: WorkerSpec, triton_config: str) -> Offer:
    for name, content in files.items():
        parts = PurePosixPath(name).parts
        try:
            if len(parts) < 2 or not discovery.is_version(parts[0]) or ".." in parts:
                raise ValueError("it is not a path such as 1/model.pt2")
            if len(parts) > discovery.MAX_DEPTH or len(name.encode()) > _MAX_PATH_BYTES:
                limits = f"{discovery.MAX_DEPTH} parts and {_MAX_PATH_BYTES} bytes"
                raise ValueError(f"a path has at most {limits}")
            (path := folder.joinpath("model", *parts)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except (ValueError, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
            raise InvalidArgumentError(f"the file {name!r} cannot be stored: {error}") from None
    found = discovery.scan(folder, spec)["model"]
    offer = offer_of(found, folder, spec.name, triton_config)
    if offer.problem:
        raise InvalidArgumentError(offer.problem)
    if not offer.expected:
        raise InvalidArgumentError(f"no file's name ends in {listing(spec.model_suffixes)}")
    return offer
