"""Triton's model configuration: config.pbtxt, or the JSON that comes with a load."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from outboard.errors import UnsupportedError
from outboard.inference.v1 import inference_pb2 as pb
from outboard.v1.publish_pb2 import ModelSettings
from outboard.wire import tensors
from outboard.wire.datatypes import datatype_code
from outboard.wire.text import decode_text
from outboard_workers.core.common.settings_files import check_settings_size
from outboard_workers.serving.front.settings import MAXIMA, Config, reading

#: Triton's backends and platforms whose files one of the workers reads.
_OFFERED = re.compile(
    "|outboard|caffe|(armnn_)?tflite|onnxruntime(_onnx)?|pytorch(_libtorch)?"
    "|tensorflow(_savedmodel|_graphdef)?"
)
_SIGNATURE = "TF_SIGNATURE_DEF"
_POSITION = re.compile(r".*__([0-9]{1,4})")
_BRACKETS = {"{": "}", "<": ">"}


class BackendError(UnsupportedError):
    """No worker serves the model."""


def read(path: Path, worker: str) -> Config:
    with reading(path.name):
        check_settings_size(path.stat().st_size)
        try:
            tokens = text_format.Tokenizer(decode_text(path.read_bytes(), True).split("\n"))
            values = _message(tokens, end="")
        except text_format.ParseError as error:
            raise ValueError(error) from None
        return _apply(Config(), values, path.name, worker)


def override(config: Config, text: str, worker: str) -> Config:
    with reading(what := "the load's config"):
        check_settings_size(len(text))
        if not isinstance(values := json.loads(text), dict):
            raise ValueError("it is not a JSON object")
        return _apply(config, values, what, worker)


def _apply(base: Config, values: dict[str, Any], what: str, worker: str) -> Config:
    ignored: list[str] = []
    config = json_format.ParseDict(
        _known(values, pb.ModelConfig.DESCRIPTOR, "", ignored), pb.ModelConfig()
    )
    for backend in (config.backend, config.platform):
        if not _OFFERED.fullmatch(backend):
            raise BackendError(f"{what} asks for the backend {backend!r}, which is not offered")
    given = ModelSettings(
        instances=sum(group.count or 1 for group in config.instance_group),
        max_batch_size=config.max_batch_size,
        max_wait_ms=config.dynamic_batching.max_queue_delay_microseconds / 1000,
        sequence_idle_seconds=config.sequence_batching.max_sequence_idle_microseconds / 1e6,
    )
    devices = list(dict.fromkeys(_devices(config.instance_group, worker)))
    given.device = devices[0] if devices else ""
    ignored += [f"instance_group on {device}" for device in devices[1:]]
    ignored += [f"parameters.{key}" for key in sorted(config.parameters) if key != _SIGNATURE]
    given.signature = config.parameters[_SIGNATURE].string_value
    policy, pinned = config.version_policy, None
    given.versions = MAXIMA["versions"] if policy.HasField("all") else policy.latest.num_versions
    if policy.HasField("specific"):
        pinned = frozenset(policy.specific.versions)
        given.versions = len(pinned)
    for port in config.input:
        described = given.inputs[port.name]
        if kind := port.data_type and pb.DataType.Name(port.data_type).removeprefix("TYPE_"):
            described.dtype = tensors.dtype_name(datatype_code(kind.replace("STRING", "BYTES")))
        if "input.reshape" not in ignored and (port.dims or config.max_batch_size):
            described.shape[:] = [-1] * bool(config.max_batch_size) + list(port.dims)
    updated = base.updated(given)
    # As in Triton, max_batch_size joins requests only together with dynamic_batching.
    updated.settings.max_batch_size = config.HasField("dynamic_batching") * config.max_batch_size
    by_order = "pytorch" in config.backend + config.platform
    return replace(
        updated,
        pinned=pinned,
        max_rows=config.max_batch_size,
        input_positions=_positions([port.name for port in config.input], by_order),
        output_positions=_positions([port.name for port in config.output], by_order),
        ignored=f"{what} sets what is not offered: {', '.join(dict.fromkeys(ignored))}"
        if ignored
        else "",
    )


def _devices(groups: Sequence[pb.InstanceGroup], worker: str) -> Iterator[str]:
    for group in groups:
        if group.kind == pb.InstanceGroup.KIND_GPU or group.gpus:
            yield from (
                f"{'cuda' if worker == 'pytorch' else 'gpu'}:{n}" for n in group.gpus or [0]
            )
        elif group.kind == pb.InstanceGroup.KIND_CPU:
            yield "cpu"


def _positions(names: Sequence[str], by_order: bool) -> dict[str, int]:
    """Triton's PyTorch backend reads INPUT__1 as the second, and other names by their order."""
    numbered = {name: int(match[1]) for name in names if (match := _POSITION.fullmatch(name))}
    return numbered or {name: at for at, name in enumerate(names) if by_order}


def _known(value: Any, kind: Descriptor | None, path: str, ignored: list[str]) -> Any:
    """The value without the fields that our ModelConfig lacks, whose paths go into ``ignored``."""
    if isinstance(value, list):
        return [_known(each, kind, path, ignored) for each in value]
    if not (kind and isinstance(value, dict)):
        return value
    kept = {}
    for name, inner in value.items():
        field = kind.fields_by_name.get(name) or kind.fields_by_camelcase_name.get(name)
        if field:
            kept[name] = _field(field, inner, f"{path}{field.name}.", ignored)
        elif inner not in ([], [False], "", 0, None):  # Triton's JSON spells out its defaults.
            ignored.append(path + name)
    return kept


def _field(field: FieldDescriptor, value: Any, path: str, ignored: list[str]) -> Any:
    """As JSON has it. The text format has a list for every field, and for a map."""
    kind = field.message_type
    if kind and kind.GetOptions().map_entry and isinstance(value, dict):
        return value
    value = _known(value, kind, path, ignored)
    if kind and kind.GetOptions().map_entry:
        return {entry["key"]: entry.get("value", {}) for entry in value if "key" in entry}
    single = isinstance(value, list) and len(value) == 1 and not _is_repeated(field)
    return value[0] if single else value


def _is_repeated(field: FieldDescriptor) -> bool:
    return isinstance(field.default_value, list)


def _message(tokens: text_format.Tokenizer, end: str) -> dict[str, Any]:
    """Protobuf's own parser either refuses a field that we lack, or skips it without a word."""
    fields: dict[str, Any] = {}
    while not (tokens.TryConsume(end) if end else tokens.AtEnd()):
        values = fields.setdefault(tokens.ConsumeIdentifier(), [])
        tokens.TryConsume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_value(tokens))
                tokens.TryConsume(",")
        else:
            values.append(_value(tokens))
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return fields


def _value(tokens: text_format.Tokenizer) -> Any:
    token = tokens.token
    if token.startswith(("'", '"')):
        return tokens.ConsumeString()
    if not (token in _BRACKETS or re.fullmatch(r"[\w.+-]+", token)):
        raise tokens.ParseError("Expected a value.")  # type: ignore[arg-type]  # Its stub is wrong.
    tokens.NextToken()
    if token in _BRACKETS:
        return _message(tokens, _BRACKETS[token])
    return {"true": True, "false": False}.get(token.lower(), token)
