"""A message that callers send, as a class with a fluent setter for each field."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Field

from scripts.java_types import catalog
from scripts.java_types.catalog import Form
from scripts.java_types.syntax import (
    SCALARS,
    block,
    enum,
    is_map,
    javadoc,
    lower,
    optional_of,
    upper,
)
from scripts.schema import Schema

_UNSIGNED = (Field.CPPTYPE_UINT32, Field.CPPTYPE_UINT64)


class OptionsWriter:
    """Writes one class. The types of its fields that have no name of their own go inside it."""

    def __init__(self, schema: Schema, entry: catalog.Entry) -> None:
        self._schema = schema
        self._entry = entry
        self._message = schema.pool.FindMessageTypeByName(entry.type)
        self._nested: dict[str, list[str]] = {}

    def write(self) -> Iterator[str]:
        yield from javadoc(f"{self._entry.doc} What is not set is left to the worker.")
        body = list(self._members(self._message, self._entry.name))
        body += (line for lines in self._nested.values() for line in lines)
        yield from block(f"public final class {self._entry.name}", body)

    def write_family(self) -> Iterator[str]:
        """For a message that is one ``oneof``: a subclass and a factory for each choice."""
        entry, choices = self._entry, list(self._message.fields)
        body = [f"private {entry.name}() {{}}", ""]
        for choice in choices:
            body += self._factory(choice)
        cases = (f"case {c.name.upper()} -> new {_choice_name(c)}(m.toBuilder());" for c in choices)
        unknown = "default -> throw Conversions.newerWorker(m);"
        switch = ["return switch (m.getKindCase()) {", *(f"  {c}" for c in (*cases, unknown)), "};"]
        body += block(f"static {entry.base} of({entry.type} m)", switch)
        body += javadoc("Any of these. Changing one has no effect on what was made from it.")
        body += block(f"public abstract static sealed class {entry.base}", self._base(choices))
        for choice in choices:
            body += javadoc(self._schema.comments[choice.full_name] or choice.name)
            head = f"public static final class {_choice_name(choice)} extends {entry.base}"
            body += block(head, self._subclass(choice))
        yield from javadoc(entry.doc)
        yield from block(f"public final class {entry.name}", body)

    def _factory(self, choice: Any) -> Iterator[str]:
        """Its parameters are the fields that have no default."""
        name = _choice_name(choice)
        needed = [f for f in choice.message_type.fields if not (f.has_presence or f.is_repeated)]
        parameters = ", ".join(f"{SCALARS[f.cpp_type].primitive} {lower(f.name)}" for f in needed)
        calls = "".join(f".{lower(f.name)}({lower(f.name)})" for f in needed)
        yield from javadoc(self._schema.comments[choice.full_name] or choice.name)
        yield from block(
            f"public static {name} {name[0].lower()}{name[1:]}({parameters})",
            [
                f"var message = {self._entry.type}.newBuilder();",
                f"message.get{upper(choice.name)}Builder();",
                f"return new {name}(message){calls};",
            ],
        )

    def _base(self, choices: list[Any]) -> Iterator[str]:
        base, builder = self._entry.base, f"{self._entry.type}.Builder"
        yield from (f"final {builder} message;", "")
        yield from block(f"private {base}({builder} message)", ["this.message = message;"])
        for field in choices[0].message_type.fields:
            if all(field.name in each.message_type.fields_by_name for each in choices):
                name, scalar = lower(field.name), SCALARS[field.cpp_type]
                yield from javadoc(f"The {field.name}. Empty: the runtime's default.")
                yield from (f"public abstract {scalar.optional} {name}();", "")
                yield from javadoc(f"Sets the {field.name}.")
                yield from (f"public abstract {base} {name}({scalar.primitive} {name});", "")
        yield from (*javadoc("A copy."), "@Override", f"public abstract {base} clone();", "")
        yield "@Override"
        yield from block("public String toString()", ["return Conversions.text(message);"])

    def _subclass(self, choice: Any) -> Iterator[str]:
        name, owner = _choice_name(choice), f"message.get{upper(choice.name)}Builder()"
        yield from block(f"private {name}({self._entry.type}.Builder message)", ["super(message);"])
        for field in choice.message_type.fields:
            yield from self._setters(field, name, owner)
            if field.has_presence and (scalar := SCALARS.get(field.cpp_type)):
                value = optional_of(scalar.optional, "m", field, f"m.get{upper(field.name)}()")
                yield from javadoc("What was set.")
                yield from block(
                    f"public {scalar.optional} {lower(field.name)}()",
                    [f"var m = {owner};", f"return {value};"],
                )
        yield "@Override"
        yield from block(f"public {name} clone()", [f"return new {name}(message.clone());"])

    def _members(self, message: Any, name: str) -> Iterator[str]:
        yield f"final {message.full_name}.Builder message =\n    {message.full_name}.newBuilder();"
        yield from ("", *javadoc("Starts with nothing set."), f"public {name}() {{}}", "")
        for field in message.fields:
            yield from self._setters(field, name, "message")

    def _setters(self, field: Any, returned: str, owner: str) -> Iterator[str]:
        """``owner`` is an expression for the protobuf builder that has the field."""
        accessor, entry = upper(field.name), self._entry
        if field.name in entry.skip:
            return
        if field.name in entry.flatten:
            for each in field.message_type.fields:
                yield from self._setters(each, returned, f"{owner}.get{accessor}Builder()")
            return
        name = catalog.RENAMED.get(field.full_name, lower(field.name))
        element = field.message_type.fields[1] if is_map(field) else field
        for form in self._forms(element, name):
            method, parameters = name, form.parameters
            if is_map(field):
                key = SCALARS[field.message_type.fields[0].cpp_type].primitive
                method, parameters = f"put{accessor.removesuffix('s')}", f"{key} key, {parameters}"
                statement = f"{owner}.put{accessor}(key, {form.value});"
            elif field.is_repeated and field.cpp_type in SCALARS:
                parameters = parameters.replace(" ", "... ")
                each = form.value.replace(name, "each") if field.cpp_type in _UNSIGNED else "each"
                statement = (
                    f"var m = {owner}.clear{accessor}();\n"
                    f"for (var each : {name}) {{\n  m.add{accessor}({each});\n}}"
                )
            elif field.is_repeated:
                method = f"add{accessor.removesuffix('s')}"
                statement = f"{owner}.add{accessor}({form.value});"
            else:
                statement = f"{owner}.set{accessor}({form.value});"
            throws = " throws IOException" if "Path " in parameters else ""
            yield from javadoc(self._schema.comments[field.full_name])
            head = f"public {returned} {method}({parameters}){throws}"
            yield from block(head, [statement, "return this;"])

    def _forms(self, field: Any, name: str) -> list[Form]:
        if forms := catalog.FORMS.get(field.full_name):
            return forms
        if not (descriptor := field.message_type or field.enum_type):
            checked = f"Conversions.unsigned({name})" if field.cpp_type in _UNSIGNED else name
            return [Form(f"{SCALARS[field.cpp_type].primitive} {name}", checked)]
        if forms := catalog.FORMS.get(descriptor.full_name):
            return forms
        kind = catalog.JAVA_NAMES.get(descriptor.full_name) or self._nest(field)
        if field.enum_type:
            return [Form(f"{kind} {name}", f"{descriptor.full_name}.forNumber({name}.number)")]
        return [Form(f"{kind} value", "value.message.build()")]

    def _nest(self, field: Any) -> str:
        descriptor = field.message_type or field.enum_type
        name: str = descriptor.name
        if field.enum_type:
            self._nested[name] = list(enum(self._schema, descriptor, name))
        elif name not in self._nested:
            self._nested[name] = list(javadoc(self._schema.comments[descriptor.full_name]))
            members = self._members(descriptor, name)
            self._nested[name] += block(f"public static final class {name}", members)
        return name


def _choice_name(choice: Any) -> str:
    name: str = choice.message_type.name.removesuffix("Options")
    return catalog.RENAMED.get(choice.message_type.full_name, name)
