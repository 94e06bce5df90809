"""Writes the RPC reference from the protos' comments."""

import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from google.protobuf import descriptor_pb2 as pb

from outboard.v1 import options_pb2

ROOT = Path(__file__).parent.parent
#: Caffe's own messages, which its documentation describes.
SCHEMA = "outboard/caffe/v1/schema.proto"
NOTICE = "<!-- `make generate` writes this page from protos/. -->"
# The field numbers by which a comment's path goes through a descriptor.
_MESSAGES, _ENUMS, _SERVICES = 4, 5, 6
_MEMBERS, _NESTED_MESSAGES, _NESTED_ENUMS = 2, 3, 4

Place = tuple[int, ...]
Type = pb.DescriptorProto | pb.EnumDescriptorProto


def page_of(package: str) -> str:
    return package.removeprefix("outboard.").removesuffix("v1").strip(".") or "core"


class File:
    def __init__(self, proto: pb.FileDescriptorProto) -> None:
        self.proto = proto
        self.page = page_of(proto.package)
        self._comments = {
            tuple(each.path): each.leading_comments for each in proto.source_code_info.location
        }
        #: By their names in the package.
        self.types: dict[str, tuple[Type, Place]] = {}
        self._collect(proto.message_type, (_MESSAGES,))
        self._collect(proto.enum_type, (_ENUMS,))

    def _collect(self, types: Iterable[Type], path: Place, prefix: str = "") -> None:
        for index, each in enumerate(types):
            self.types[name := prefix + each.name] = each, (*path, index)
            if isinstance(each, pb.DescriptorProto):
                self._collect(each.nested_type, (*path, index, _NESTED_MESSAGES), f"{name}.")
                self._collect(each.enum_type, (*path, index, _NESTED_ENUMS), f"{name}.")

    def comment(self, *path: int) -> str:
        return escaped(self._comments.get(path, ""))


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
        intro += "[The protocol](../protocol.md) covers headers, retries and large tensors."
        yield "README", _page("RPC reference", [intro, table(("Package", "Services"), index)])
        for package, files in packages.items():
            yield page_of(package), _page(f"`{package}`", self._package(files))

    def _package(self, files: Sequence[File]) -> Iterator[str]:
        for file in files:
            for position, service in enumerate(file.proto.service):
                yield f"## {service.name}"
                yield file.comment(_SERVICES, position)
                rows = (
                    (f"`{m.name}`", self._signature(m), _remarks(m, comment))
                    for index, m in enumerate(service.method)
                    for comment in [file.comment(_SERVICES, position, _MEMBERS, index)]
                )
                yield table(("Method", "Takes and returns", "Does"), rows)
        yield "## Messages"
        for file in files:
            for name, (kind, path) in file.types.items():
                if not (isinstance(kind, pb.DescriptorProto) and kind.options.map_entry):
                    yield f"### {name}"
                    yield file.comment(*path)
                    yield self._members(file, kind, path) or "It has no fields."

    def _signature(self, method: pb.MethodDescriptorProto) -> str:
        sides = (
            (method.client_streaming, method.input_type),
            (method.server_streaming, method.output_type),
        )
        return " → ".join("stream " * streams + self._link(name) for streams, name in sides)

    def _members(self, file: File, kind: Type, path: Place) -> str:
        if isinstance(kind, pb.EnumDescriptorProto):
            values = (
                (f"`{value.name}`", str(value.number), file.comment(*path, _MEMBERS, index))
                for index, value in enumerate(kind.value)
            )
            return table(("Value", "Number", "Meaning"), values)
        fields = (
            (f"`{field.name}`", self._type(field, kind), file.comment(*path, _MEMBERS, index))
            for index, field in enumerate(kind.field)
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
    buf = Path(sys.executable).with_name("buf")
    image = subprocess.check_output([buf, "build", "--exclude-imports", "--output", "-"], cwd=ROOT)
    protos = sorted(pb.FileDescriptorSet.FromString(image).file, key=lambda file: file.name)
    protos.sort(key=lambda file: file.package != "outboard.v1")
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.md"):
        stale.unlink()
    for name, text in Reference([File(proto) for proto in protos]).pages():
        (folder / f"{name}.md").write_text(text, encoding="utf-8")
