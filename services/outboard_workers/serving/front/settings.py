"""A published model's settings: from NAME.toml, or from a request."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from outboard.errors import InvalidArgumentError
from outboard.v1.publish_pb2 import ModelSettings
from outboard.wire.pretrained import HubName
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.common.settings_files import JSON_ERRORS, check_settings_size, parse_toml

#: The one key of NAME.toml that is no setting.
_MODEL = "model"
_DEFAULTS = ModelSettings(
    instances=1,
    max_queue=128,
    versions=2,
    load_timeout_seconds=600,
    run_timeout_seconds=600,
    max_sequences=64,
    sequence_idle_seconds=60,
)
MAXIMA = {
    "instances": 64,  # Limit: The setting `instances` (INVALID_ARGUMENT)
    "max_batch_size": 65536,  # Limit: The setting `max_batch_size` (INVALID_ARGUMENT)
    "max_wait_ms": 60_000,  # Limit: The setting `max_wait_ms` (INVALID_ARGUMENT)
    "max_queue": 480,  # Limit: The setting `max_queue` (INVALID_ARGUMENT)
    "versions": 64,  # Limit: The setting `versions` (INVALID_ARGUMENT)
    "threads": 256,  # Limit: The setting `threads` (INVALID_ARGUMENT)
    "load_timeout_seconds": 86_400,  # Limit: The setting `load_timeout_seconds` (INVALID_ARGUMENT)
    "run_timeout_seconds": 86_400,  # Limit: The setting `run_timeout_seconds` (INVALID_ARGUMENT)
    "max_sequences": 65536,  # Limit: The setting `max_sequences` (INVALID_ARGUMENT)
    "sequence_idle_seconds": 86400,  # Limit: The setting `sequence_idle_seconds` (INVALID_ARGUMENT)
}


@dataclass(frozen=True)
class Config:
    """How a version is served. Only Triton's configs set more than the settings."""

    settings: ModelSettings = field(default_factory=lambda: copy(_DEFAULTS))
    #: The only versions to serve.
    pinned: frozenset[int] | None = None
    #: Triton's max_batch_size where no requests are joined. It only shapes what ModelConfig says.
    max_rows: int = 0
    #: The position of each input and output that the config may have a name of its own for.
    input_positions: Mapping[str, int] = field(default_factory=dict)
    output_positions: Mapping[str, int] = field(default_factory=dict)
    #: What the config asks for in vain.
    ignored: str = ""

    def updated(self, given: ModelSettings) -> "Config":
        _check(given)
        settings = copy(self.settings)
        settings.MergeFrom(given)
        return replace(self, settings=settings)


def _check(given: ModelSettings) -> None:
    for name, most in MAXIMA.items():
        if not 0 <= (value := getattr(given, name)) <= most:
            raise InvalidArgumentError(f"{name} must be from 0 to {most}, not {value:g}")


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except (InvalidArgumentError, OSError, *JSON_ERRORS) as error:
        problem = getattr(error, "strerror", None) or re.sub(r"\s+", " ", str(error))
        raise InvalidArgumentError(f"{what} cannot be used: {problem}") from None


def read(path: Path | None) -> ModelSettings:
    if not path:
        return ModelSettings()
    with reading(path.name):
        values = _values(path)
        values.pop(_MODEL, None)
        if unknown := values.keys() - (known := ModelSettings.DESCRIPTOR.fields_by_name.keys()):
            raise InvalidArgumentError(
                f"there is no setting {listing(sorted(unknown))}; the settings are {listing(known)}"
            )
        _check(given := json_format.ParseDict(values, ModelSettings()))
        return given


def read_hub_name(path: Path | None) -> str:
    """The model on the hub that the file names, if it does."""
    if not path:
        return ""
    with reading(path.name):
        name = _values(path).get(_MODEL)
        return "" if name is None else str(HubName.parse(str(name)))


def _values(path: Path) -> dict[str, Any]:
    check_settings_size(path.stat().st_size)
    return parse_toml(path.read_bytes())
