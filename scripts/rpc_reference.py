"""Writes the RPC reference from the protos' comments."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from google.protobuf import descriptor_pb2 as pb

from outboard.v1 import options_pb2
from scripts.schema import Schema

#: Caffe's own messages, which its documentation describes.
SCHEMA = "outboard/caffe/v1/schema.proto"
NOTICE = "<!-- `make generate` writes this page from protos/. -->"

Type = pb.DescriptorProto | pb.EnumDescriptorProto


def page_of(package: str) -> str:
    return package.removeprefix("outboard.").removesuffix("v1").strip(".") or "core"


class File:
    def __init__(self, proto: pb.FileDescriptorProto, schema: Schema) -> None:
        self.proto = proto
        self.page = page_of(proto.package)
        self._schema = schema
        #: By their names in the package.
        self.types: dict[str, Type] = {}
        self._collect([*proto.message_type, *proto.enum_type])

    def _collect(self, types: Iterable[Type], prefix: str = "") -> None:
        for each in types:
            self.types[name := prefix + each.name] = each
            if isinstance(each, pb.DescriptorProto):
                self._collect([*each.nested_type, *each.enum_type], f"{name}.")

    def comment(self, *names: str) -> str:
        return escaped(self._schema.comments[".".join((self.proto.package, *names))])


class Reference:
    def __init__(self, files: Sequence[File]) -> None:
        self._homes = {f".{f.proto.package}.{name}": (f, name) for f in files for name in f.types}
        self._files = [file for file in files if file.proto.name != SCHEMA]

    def pages(self) -> Iterator[tuple[str, str]]:
        packages = defaultdict(list)
        for file in self._files:
            packages[file.proto.package].append(file)
        index = (
            (f"[`{package}`]({page_of(package)}.md)", ", ".join(services))
            for package, files in packages.items()
            for services in [(service.name for file in files for service in file.proto.service)]
        )
        intro = "Every worker serves the core and inference packages, and its own. "
        intro += "[The protocol](../protocol.md) covers headers, retries and large tensors. "
        intro += "A method needs the [role](../security.md#who-may-call) `user`, or the one shown."
        yield "README", _page("RPC reference", [intro, table(("Package", "Services"), index)])
        for package, files in packages.items():
            yield page_of(package), _page(f"`{package}`", self._package(files))

    def _package(self, files: Sequence[File]) -> Iterator[str]:
        for file in files:
            for service in file.proto.service:
                yield f"## {service.name}"
                yield file.comment(service.name)
                rows = (
                    (f"`{m.name}`", self._signature(m), _remarks(m, comment))
                    for m in service.method
                    for comment in [file.comment(service.name, m.name)]
                )
                yield table(("Method", "Takes and returns", "Does"), rows)
        yield "## Messages"
        for file in files:
            for name, kind in file.types.items():
                if not (isinstance(kind, pb.DescriptorProto) and kind.options.map_entry):
                    yield f"### {name}"
                    yield file.comment(name)
                    yield self._members(file, kind, name) or "It has no fields."

    def _signature(self, method: pb.MethodDescriptorProto) -> str:
        sides = (
            (method.client_streaming, method.input_type),
            (method.server_streaming, method.output_type),
        )
        return " → ".join("stream " * streams + self._link(name) for streams, name in sides)

    def _members(self, file: File, kind: Type, name: str) -> str:
        if isinstance(kind, pb.EnumDescriptorProto):
            values = (
                (f"`{value.name}`", str(value.number), file.comment(name, value.name))
                for value in kind.value
            )
            return table(("Value", "Number", "Meaning"), values)
        fields = (
            (f"`{field.name}`", self._type(field, kind), file.comment(name, field.name))
            for field in kind.field
        )
        return table(("Field", "Type", "Meaning"), fields)

    def _type(self, field: pb.FieldDescriptorProto, message: pb.DescriptorProto) -> str:
        for entry in message.nested_type:
            if entry.options.map_entry and field.type_name.endswith(f".{entry.name}"):
                return "map of " + " to ".join(self._type(each, entry) for each in entry.field)
        name = self._link(field.type_name) if field.type_name else field.Type.Name(field.type)
        name = name if field.type_name else name.removeprefix("TYPE_").lower()
        if field.label == field.LABEL_REPEATED:
            return f"repeated {name}"
        if field.proto3_optional:
            return f"optional {name}"
        if field.HasField("oneof_index"):
            return f"{name}, in oneof `{message.oneof_decl[field.oneof_index].name}`"
        return name

    def _link(self, full_name: str) -> str:
        if full_name not in self._homes:
            return full_name.removeprefix(".")
        file, name = self._homes[full_name]
        if file.proto.name == SCHEMA:
            return f"[{name}](../../../protos/{SCHEMA})"
        return f"[{name}]({file.page}.md#{name.lower().replace('.', '')})"


def _remarks(method: pb.MethodDescriptorProto, comment: str) -> str:
    role = options_pb2.Role.Name(method.options.Extensions[options_pb2.role])
    if role != "ROLE_USER":
        comment += f" *Role: `{role.removeprefix('ROLE_').lower()}`.*"
    if method.options.Extensions[options_pb2.lease_optional]:
        comment += " *Needs no lease.*"
    return comment + " *Safe to repeat.*" * bool(method.options.idempotency_level)


def escaped(text: str) -> str:
    """On one line, with what Markdown would act on escaped, except in code."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"([*<\[])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts).replace("|", r"\|")


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if lines[2:] else ""


def _page(title: str, paragraphs: Iterable[str]) -> str:
    return "\n\n".join(filter(None, [NOTICE, f"# {title}", *paragraphs])) + "\n"


def write(folder: Path) -> None:
    schema = Schema()
    ours = (file for file in schema.files if file.package.startswith("outboard."))
    protos = sorted(ours, key=lambda file: file.name)
    protos.sort(key=lambda file: file.package != "outboard.v1")
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.md"):
        stale.unlink()
    for name, text in Reference([File(proto, schema) for proto in protos]).pages():
        (folder / f"{name}.md").write_text(text, encoding="utf-8")
