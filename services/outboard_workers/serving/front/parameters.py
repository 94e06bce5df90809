"""What the `parameters` of an Open Inference Protocol request mean, over gRPC and HTTP alike."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

from outboard.errors import InvalidArgumentError, UnsupportedError
from outboard.wire.datatypes import datatype_code
from outboard_workers.serving.front.messages import Header, Input, Step
from outboard_workers.serving.shared_memory import Slice

log = logging.getLogger(__name__)

Parameters: TypeAlias = Mapping[str, object]

_MAX_SEQUENCE_ID = 128  # Limit: Characters in a `sequence_id` (INVALID_ARGUMENT)
_KNOWN = frozenset(
    {"priority", "sequence_id", "sequence_start", "sequence_end", "binary_data_output"}
    | {"triton_enable_empty_final_response"}
)


def read_input(name: str, datatype: str, shape: Iterable[int], parameters: Parameters) -> Input:
    return Input(
        name,
        datatype_code(datatype),
        tuple(shape),
        _slice(parameters),
        convert=parameters.get("convert") is True,
        optional=parameters.get("optional") is True,
    )


def read_header(
    model: str, version: str, inputs: Sequence[Input], outputs: Sequence[tuple[str, Parameters]]
) -> Header:
    if any("classification" in parameters for _, parameters in outputs):
        raise UnsupportedError("the classification extension is not offered; take the scores")
    wanted = tuple((name, _slice(parameters)) for name, parameters in outputs)
    if len(dict(wanted)) < len(wanted):
        raise InvalidArgumentError("the request asks for an output twice")
    slices = filter(None, [each.shared for each in inputs] + [at for _, at in wanted])
    needs_fitting = any(each.convert or each.optional for each in inputs)
    return Header(model, version, tuple(inputs), wanted, tuple(slices), needs_fitting)


def read_step(parameters: Parameters) -> Step | None:
    if not parameters:
        return None
    for name in parameters.keys() - _KNOWN:
        _warn_once(name[:64])
    if parameters.get("priority"):
        raise UnsupportedError("priorities are not offered; requests run in the order they came")
    sequence, start, end = (parameters.get(f"sequence_{each}") for each in ("id", "start", "end"))
    if not sequence and (start or end):
        raise InvalidArgumentError("sequence_start and sequence_end need a sequence_id")
    if not all(isinstance(flag, int | None) for flag in (start, end)):
        raise InvalidArgumentError("sequence_start and sequence_end must be booleans")
    if len(str(sequence)) > _MAX_SEQUENCE_ID:
        raise InvalidArgumentError(f"a sequence_id has at most {_MAX_SEQUENCE_ID} characters")
    return Step(repr(sequence), bool(start), bool(end)) if sequence else None


@lru_cache(256)
def _warn_once(name: str) -> None:
    """The protocol lets clients send any, so a refusal would turn theirs away."""
    log.warning("the request parameter %r means nothing here, and is ignored", name)


def _slice(parameters: Parameters) -> Slice | None:
    if (region := parameters.get("shared_memory_region")) is None:
        return None
    if (size := parameters.get("shared_memory_byte_size")) is None:
        raise InvalidArgumentError("shared_memory_region needs shared_memory_byte_size beside it")
    offset = parameters.get("shared_memory_offset", 0)
    if not (isinstance(region, str) and isinstance(offset, int) and isinstance(size, int)):
        raise InvalidArgumentError(
            "shared_memory_region must be text, and its offset and byte size whole numbers"
        )
    return Slice(region, offset, size)
