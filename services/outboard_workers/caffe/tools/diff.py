"""The differences between two nets, layer by layer and field by field."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from google.protobuf.message import Message

from outboard.caffe.v1.schema_pb2 import LayerParameter
from outboard_workers.caffe.messages.blobs import Blob
from outboard_workers.caffe.messages.prototxt import field_text
from outboard_workers.caffe.messages.reflection import is_present, is_repeated
from outboard_workers.caffe.messages.unknown import unknown_fields
from outboard_workers.caffe.model.loader import Source


@dataclass(frozen=True)
class Difference:
    #: Empty for a field of the net itself.
    layer: str
    #: Empty for a whole layer, whose type is then ``first`` or ``second``.
    path: str
    #: In text form. None: absent.
    first: str | None
    second: str | None


def compare(first: Source, second: Source) -> Iterator[Difference]:
    """Layers match by name, and repeats of a name in order. Weights count if both have any."""
    yield from _fields("", "", first.definition, second.definition)
    ours, theirs = _by_name(first.definition.layer), _by_name(second.definition.layer)
    for key in ours | theirs:
        name, one, other = key[0], ours.get(key), theirs.get(key)
        if one is None or other is None:
            yield Difference(name, "", one.type if one else None, other.type if other else None)
            continue
        yield from _fields(name, "", one, other)
        if first.weights and second.weights and key[1] == 1:
            yield from _blobs(name, first.weights.get(name, ()), second.weights.get(name, ()))
    orders = ([key[0] for key in a if key in b] for a, b in ((ours, theirs), (theirs, ours)))
    if moved := next(((a, b) for a, b in zip(*orders, strict=True) if a != b), None):
        yield Difference(
            "", "order of layers", f"{moved[0]} comes first", f"{moved[1]} comes first"
        )


def _by_name(layers: Sequence[LayerParameter]) -> dict[tuple[str, int], LayerParameter]:
    seen: Counter[str] = Counter()
    keyed = {}
    for layer in layers:
        seen[layer.name] += 1
        keyed[layer.name, seen[layer.name]] = layer
    return keyed


def _fields(layer: str, prefix: str, first: Message, second: Message) -> Iterator[Difference]:
    pair = (first, second)
    present = {field.number: field for message in pair for field, _ in message.ListFields()}
    for _, field in sorted(present.items()):
        values = [getattr(message, field.name) for message in pair]
        if field.name == "layer":
            continue
        if field.message_type and not is_repeated(field):
            yield from _fields(layer, f"{prefix}{field.name}.", *values)
            continue
        one, other = (
            field_text(field, value) if is_present(message, field) else None
            for message, value in zip(pair, values, strict=True)
        )
        if one != other:
            yield Difference(layer, prefix + field.name, one, other)
    ours, theirs = map(_unknown_values, pair)
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            yield Difference(layer, prefix + name, ours.get(name), theirs.get(name))


def _unknown_values(message: Message) -> dict[str, str]:
    values = defaultdict(list)
    for name, text in unknown_fields(message):
        values[name].append(text[len(name) :].lstrip(": "))
    return {name: " ".join(texts) for name, texts in values.items()}


def _blobs(layer: str, first: Sequence[Blob], second: Sequence[Blob]) -> Iterator[Difference]:
    for index, (one, other) in enumerate(zip_longest(first, second)):
        shapes = [f"shape {list(blob.shape)}" if blob else None for blob in (one, other)]
        alike = one and other and (one.fits(other.shape) or other.fits(one.shape))
        if not alike or one.values.size != other.values.size:
            yield Difference(layer, f"blobs.{index}", *shapes)
        elif not np.array_equal(one.values, other.values, equal_nan=True):
            with np.errstate(all="ignore"):
                gap = np.abs(one.values - other.values).max()
            yield Difference(layer, f"blobs.{index}", shapes[0], f"differs by up to {gap:.3g}")
