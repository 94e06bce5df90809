"""What a net is built from: its definition and its weights, read from files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from google.protobuf.message import DecodeError

from outboard.caffe.v1.schema_pb2 import NetParameter
from outboard.errors import InvalidModelError
from outboard.wire import wire_format
from outboard.wire.tensors import Bytes
from outboard_workers.caffe.messages import blobs, formats, limits
from outboard_workers.caffe.messages.blobs import Blob
from outboard_workers.caffe.messages.problems import Problem, Severity, refuse_errors
from outboard_workers.caffe.messages.reflection import mend_strings, walk
from outboard_workers.caffe.messages.unknown import unknown_fields
from outboard_workers.caffe.messages.upgrade import upgrade_net
from outboard_workers.core.common.inputs import listing

_LAYER_FIELDS = ("layer", "layers")


@dataclass(frozen=True)
class Source:
    #: In the current format, and with no blobs.
    definition: NetParameter
    #: By layer. Of those that share a blob, the last one here gives it its numbers.
    weights: Mapping[str, Sequence[Blob]] = field(default_factory=dict)
    #: The line of each layer, where the definition was text.
    lines: Sequence[int] = ()
    problems: Sequence[Problem] = ()
    is_binary: bool = False
    #: The .caffemodel that the weights are views of, while they are as it has them.
    weights_file: bytes | None = None

    def with_weights(self, changed: Mapping[str, Sequence[Blob]]) -> "Source":
        kept = {name: stored for name, stored in self.weights.items() if name not in changed}
        return replace(self, weights={**kept, **changed}, weights_file=None)


def read_source(definition: bytes, weights: bytes | None = None) -> Source:
    source = _read(definition, "the definition")
    if weights is None:
        return source
    stored = _read(weights, "the weights file")
    if source.is_binary and not stored.is_binary and not stored.weights:
        raise InvalidModelError("the two files are in the wrong order; give the prototxt first")
    if not (stored.is_binary or stored.weights):
        raise InvalidModelError(
            "the weights file is a prototxt with no blobs; give the .caffemodel"
        )
    refuse_errors(stored.problems, "the weights file is not valid: ")
    problems = list(source.problems)
    if unknown := sorted(set(_unknown_names(stored.definition))):
        note = f"the weights file has fields of another fork, which are ignored: {listing(unknown)}"
        problems.append(Problem(Severity.WARNING, note))
    return replace(
        source.with_weights(stored.weights),
        problems=problems,
        weights_file=None if source.weights else stored.weights_file,
    )


def take_blobs(
    net: NetParameter, found: Sequence[list[Blob]] = ()
) -> tuple[list[int | None], dict[str, list[Blob]]]:
    """Upgrade a net, and move its blobs out. ``found`` has those already taken from each layer.

    Returns the place that each layer had before, and the blobs by layer.
    """
    places, weights = upgrade_net(net), {}
    for layer, place in zip(net.layer, places, strict=True):
        mend_strings(layer)
        stored = [blobs.decode(memoryview(blob.SerializeToString())) for blob in layer.blobs]
        if stored := stored or (found[place] if found and place is not None else []):
            weights[layer.name] = stored
        layer.ClearField("blobs")
    return places, weights


def _read(content: bytes, what: str) -> Source:
    form = formats.detect(content, what)
    found: list[list[Blob]] = []
    if form == "binary":
        _require_net(formats.identify_binary(content), what)
        limits.check_binary(content, NetParameter.DESCRIPTOR)
        try:
            light = b"".join(_without_blobs(memoryview(content), NetParameter.DESCRIPTOR, found))
        except DecodeError:
            raise formats.damaged(what, NetParameter) from None
        parsed = formats.read(light, NetParameter, form, what)
        parsed.problems.clear()  # Each layer reports the clashes that matter to it.
    else:
        parsed = formats.read(content, None, form, what)
        _require_net(type(parsed.message), what)
    net = parsed.message
    if not (net.layer or net.layers or net.input):
        refuse_errors(parsed.problems)
        raise InvalidModelError(f"{what} has no layers, so it is not a Caffe net")
    places, weights = take_blobs(net, found)
    lines = [parsed.layer_lines[p] if parsed.layer_lines and p is not None else 0 for p in places]
    is_binary = form == "binary"
    return Source(net, weights, lines, parsed.problems, is_binary, content if is_binary else None)


def _require_net(kind: type, what: str) -> None:
    if kind is not NetParameter:
        raise InvalidModelError(f"{what} is {formats.FILE_TYPES[kind]}, and not a net")


def _without_blobs(encoded: memoryview, descriptor: Any, found: list[list[Blob]]) -> list[Bytes]:
    """A net or a layer, less its blobs. Those go to ``found``, in a list for each layer."""
    pieces: list[Bytes] = []
    for number, wire_type, start, payload, end in wire_format.spans(encoded):
        known = descriptor.fields_by_number.get(number)
        name = known.name if known and wire_type == wire_format.DELIMITED else ""
        if name == "blobs":
            found[-1].append(blobs.decode(encoded[payload:end]))
        elif name in _LAYER_FIELDS:
            if descriptor is NetParameter.DESCRIPTOR:
                found.append([])
            inner = _without_blobs(encoded[payload:end], known.message_type, found)
            pieces += wire_format.delimited(number, inner)
        else:
            pieces.append(encoded[start:end])
    return pieces


def _unknown_names(net: NetParameter) -> Iterator[str]:
    for _, part in walk(net):
        yield from (f"{part.DESCRIPTOR.name}.{each.name}" for each in unknown_fields(part))
