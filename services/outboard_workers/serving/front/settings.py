"""A published model's settings: from NAME.toml, from a request, or from Triton's JSON."""

import json
import re
from pathlib import Path

from google.protobuf import json_format

from outboard.errors import InvalidArgumentError
from outboard.inference.v1.inference_pb2 import ModelConfig
from outboard.v1.publish_pb2 import ModelSettings
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.common.settings_files import JSON_ERRORS, check_settings_size, parse_toml

_DEFAULTS = ModelSettings(
    instances=1, max_wait_ms=2, max_queue=128, versions=2, load_timeout_seconds=600
)
MAXIMA = {
    "instances": 64,  # Limit: The setting `instances` (INVALID_ARGUMENT)
    "max_batch_size": 65536,  # Limit: The setting `max_batch_size` (INVALID_ARGUMENT)
    "max_wait_ms": 60_000,  # Limit: The setting `max_wait_ms` (INVALID_ARGUMENT)
    "max_queue": 480,  # Limit: The setting `max_queue` (INVALID_ARGUMENT)
    "versions": 64,  # Limit: The setting `versions` (INVALID_ARGUMENT)
    "threads": 256,  # Limit: The setting `threads` (INVALID_ARGUMENT)
    "load_timeout_seconds": 86_400,  # Limit: The setting `load_timeout_seconds` (INVALID_ARGUMENT)
}


def complete(given: ModelSettings) -> ModelSettings:
    """Checked, and with the defaults filled in."""
    for name, most in MAXIMA.items():
        if not 0 <= (value := getattr(given, name)) <= most:
            raise InvalidArgumentError(f"{name} must be from 0 to {most}, not {value:g}")
    settings = ModelSettings()
    settings.MergeFrom(_DEFAULTS)
    settings.MergeFrom(given)
    return settings


def read(path: Path | None) -> ModelSettings:
    if not path:
        return complete(ModelSettings())
    try:
        check_settings_size(path.stat().st_size)
        values = parse_toml(path.read_bytes())
        if unknown := values.keys() - (known := ModelSettings.DESCRIPTOR.fields_by_name.keys()):
            raise InvalidArgumentError(
                f"there is no setting {listing(sorted(unknown))}; the settings are {listing(known)}"
            )
        return complete(json_format.ParseDict(values, ModelSettings()))
    except (InvalidArgumentError, *JSON_ERRORS) as error:
        problem = re.sub(r"\s+", " ", str(error))
        raise InvalidArgumentError(f"{path.name} cannot be used: {problem}") from None


def override(settings: ModelSettings, triton_config: str) -> ModelSettings:
    """As in Triton, max_batch_size joins requests only together with dynamic_batching."""
    try:
        check_settings_size(len(triton_config))
        if not isinstance(values := json.loads(triton_config), dict):
            raise ValueError("it is not an object")
        config = json_format.ParseDict(values, ModelConfig(), ignore_unknown_fields=True)
        changed = complete(settings)
        if config.instance_group:
            changed.instances = sum(group.count or 1 for group in config.instance_group)
        changed.max_batch_size = config.max_batch_size if config.HasField("dynamic_batching") else 0
        changed.max_wait_ms = config.dynamic_batching.max_queue_delay_microseconds / 1000
    except JSON_ERRORS as error:
        raise InvalidArgumentError(f"the config is not a ModelConfig in JSON: {error}") from None
    return complete(changed)
