"""Changes to a message, by the paths of its fields."""

import re
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from outboard.caffe.v1.schema_pb2 import LayerParameter, NetParameter
from outboard.errors import InvalidArgumentError
from outboard_workers.caffe.layers.base import LayerType
from outboard_workers.caffe.messages import prototxt
from outboard_workers.caffe.messages.problems import Severity
from outboard_workers.caffe.messages.reflection import (
    as_text,
    is_present,
    is_repeated,
    suggestion,
    walk,
)
from outboard_workers.caffe.messages.unknown import unknown_fields
from outboard_workers.caffe.messages.upgrade import upgrade_net

_INDEX = re.compile(r"0|[1-9][0-9]{0,9}")


def locate(message: Message, path: str) -> tuple[Any, Any]:
    """The message that holds a path's field, and that field. Looking makes nothing present."""
    parent, _, name = _in_full(message, path).rpartition(".")
    owner = descend(message, parent)
    return owner, _field(owner, name)


def descend(message: Message, path: str) -> Any:
    steps = iter(path.split(".") if path else ())
    for name in steps:
        field, owner = _field(message, name), message.DESCRIPTOR.name
        if not field.message_type:
            raise InvalidArgumentError(f"{owner}.{name} is not a message, so it has no fields")
        message = getattr(message, name)
        if is_repeated(field):
            elements: Any = message
            index = next(steps, "")
            if not (_INDEX.fullmatch(index) and int(index) < len(elements)):
                raise InvalidArgumentError(
                    f"{owner}.{name} has {len(elements)} elements; a path goes on with the number "
                    f"of one, from 0, and not with {index!r}"
                )
            message = elements[int(index)]
    return message


def assign(message: Message, path: str, text: str) -> None:
    owner, field = locate(message, path)
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES) and not text.startswith(tuple("\"'[")):
        text = prototxt.quoted(text)
    values = type(owner)()
    problems = prototxt.merge_text(f"{field.name}: {text}", values)
    causes = [problem.message for problem in problems if problem.severity == Severity.ERROR]
    causes += [f"{u.text} is not known" for _, part in walk(values) for u in unknown_fields(part)]
    causes += [f"it also sets {other.name}" for other, _ in values.ListFields() if other != field]
    if causes:
        raise InvalidArgumentError(f"cannot set {path}: {'; '.join(causes)}")
    _copy_field(values, owner, field)


def copy_fields(source: Message, target: Message, paths: Sequence[str]) -> None:
    for path in paths:
        owner, field = locate(target, path)
        _copy_field(locate(source, _in_full(target, path))[0], owner, field)


def clear(message: Message, paths: Sequence[str]) -> None:
    if not paths:
        message.Clear()
    for path in paths:
        owner, field = locate(message, path)
        if is_present(owner, field):  # Clearing would otherwise make its owner present.
            owner.ClearField(field.name)


def swap(first: Message, second: Message, paths: Sequence[str]) -> None:
    spare = type(first)()
    spare.CopyFrom(first)
    for source, target in ((second, first), (spare, second)):
        if paths:
            copy_fields(source, target, paths)
        else:
            target.CopyFrom(source)


def select_layers(net: Message, names: Sequence[str], types: Sequence[str]) -> list[LayerParameter]:
    if not isinstance(net, NetParameter):
        raise InvalidArgumentError(f"a {net.DESCRIPTOR.name} has no layers to select")
    upgrade_net(net)
    for noun, wanted, present in (
        ("named", names, {str(layer.name) for layer in net.layer}),
        ("of type", types, {str(layer.type) for layer in net.layer}),
    ):
        for each in wanted:
            if each not in present:
                raise InvalidArgumentError(
                    f"the net has no layer {noun} {each!r}{suggestion(each, present)}"
                )
    named, typed = set(names), set(types)
    return [layer for layer in net.layer if layer.name in named or layer.type in typed]


def _in_full(message: Message, path: str) -> str:
    """A layer's own settings need no prefix: in a BatchNorm, "eps" is "batch_norm_param.eps"."""
    if isinstance(message, LayerParameter) and (kind := LayerType.registry.get(message.type)):
        fields = message.DESCRIPTOR.fields_by_name
        if kind.settings_field and path.partition(".")[0] not in fields:
            return f"{kind.settings_field}.{path}"
    return path


def _field(message: Message, name: str) -> Any:
    fields = message.DESCRIPTOR.fields_by_name
    if name not in fields:
        hint = suggestion(name, fields)
        raise InvalidArgumentError(f"{message.DESCRIPTOR.name} has no field {name!r}{hint}")
    return fields[name]


def _copy_field(source: Message, target: Message, field: Any) -> None:
    clear(target, [field.name])
    if is_present(source, field):
        value = getattr(source, field.name)
        if is_repeated(field):
            getattr(target, field.name).extend(value)
        elif field.message_type:
            getattr(target, field.name).CopyFrom(value)
        else:
            setattr(
                target, field.name, as_text(value) if field.type == field.TYPE_STRING else value
            )
