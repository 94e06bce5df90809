"""A message that workers send, as a record."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Field

from scripts.java_types import catalog
from scripts.java_types.syntax import (
    SCALARS,
    block,
    enum,
    html_text,
    is_map,
    javadoc,
    listed,
    lower,
    optional_of,
    upper,
)
from scripts.schema import Schema

#: These belong to a lease, so the object that made the call takes charge of them.
_ON_A_LEASE = ("outboard.v1.Handle", "outboard.v1.Tensor", "outboard.v1.File")
_CONVERTED = {
    "google.protobuf.Duration": ("Duration", "Conversions.duration"),
    "google.protobuf.Timestamp": ("Instant", "Conversions.instant"),
    **{each.type: (each.name, f"{each.name}.of") for each in catalog.RECORDS},
    **{each.type: (f"{each.name}.{each.base}", f"{each.name}.of") for each in catalog.FAMILIES},
}


class RecordWriter:
    """Writes one record. The types of its fields that have no name of their own go inside it."""

    def __init__(self, schema: Schema, entry: catalog.Entry) -> None:
        self._schema = schema
        self._entry = entry
        self._nested: dict[str, list[str]] = {}

    def write(self) -> Iterator[str]:
        pool, entry = self._schema.pool, self._entry
        try:
            message = pool.FindMessageTypeByName(entry.type)
        except KeyError:
            return enum(self._schema, pool.FindEnumTypeByName(entry.type), entry.name, entry.doc)
        return self._record(message, entry.name, entry.doc)

    def _record(self, message: Any, name: str, doc: str = "") -> Iterator[str]:
        comments = self._schema.comments
        fields = {lower(field.name): field for field in message.fields if self._is_kept(field)}
        read = {key: self._component(field) for key, field in fields.items()}
        yield from javadoc(
            doc or comments[message.full_name] or f"A part of {self._entry.name}.",
            (
                f"@param {key} {html_text(comments[field.full_name] or key)}"
                for key, field in fields.items()
            ),
        )
        body = list(
            block(
                f"static {name} of({message.full_name} m)",
                [listed(f"return new {name}(", (value for _, value in read.values()), ");")],
            )
        )
        if name == self._entry.name:
            body += (line for lines in self._nested.values() for line in lines)
        components = (f"{kind} {key}" for key, (kind, _) in read.items())
        yield from block(listed(f"public record {name}(", components, ")"), body)

    def _is_kept(self, field: Any) -> bool:
        on_a_lease = field.message_type and field.message_type.full_name in _ON_A_LEASE
        return not on_a_lease and field.name not in self._entry.skip

    def _component(self, field: Any) -> tuple[str, str]:
        """Its type, and the expression that reads it from the message ``m``."""
        # protoc keeps clear of the method that every message has.
        get = f"m.get{upper(field.name)}{'_' if field.name == 'unknown_fields' else ''}"
        if is_map(field):
            (key, _), (kind, convert) = map(self._element, field.message_type.fields)
            return f"Map<{key}, {kind}>", f"Conversions.map({get}Map(), v -> {convert.format('v')})"
        kind, convert = self._element(field)
        if field.is_repeated:
            return f"List<{kind}>", f"Conversions.list({get}List(), v -> {convert.format('v')})"
        value = convert.format(f"{get}()")
        if field.enum_type:
            value = f"{kind}.of({get}Value())"
        scalar = SCALARS.get(field.cpp_type) if convert == "{}" else None
        if not field.has_presence or field.name in self._entry.always:
            return scalar.primitive if scalar else kind, value
        kind = scalar.optional if scalar else f"Optional<{kind}>"
        return kind, optional_of(kind, "m", field, value)

    def _element(self, field: Any) -> tuple[str, str]:
        """The class of one value, and a template that makes one from protobuf's."""
        if field.type == Field.TYPE_BYTES:
            return "ByteBuffer", "{}.asReadOnlyByteBuffer()"
        if not (descriptor := field.message_type or field.enum_type):
            return SCALARS[field.cpp_type].boxed, "{}"
        name, convert = _CONVERTED.get(descriptor.full_name) or self._nest(field)
        return name, f"{convert}({{}}{'.getNumber()' if field.enum_type else ''})"

    def _nest(self, field: Any) -> tuple[str, str]:
        name = (field.message_type or field.enum_type).name
        if name not in self._nested:
            self._nested[name] = []
            self._nested[name] += (
                self._record(field.message_type, name)
                if field.message_type
                else enum(self._schema, field.enum_type, name)
            )
        return name, f"{name}.of"
