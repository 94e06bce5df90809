"""The protos as descriptors, with their comments."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from google.protobuf import descriptor_pb2 as pb
from google.protobuf.descriptor_pool import DescriptorPool

ROOT = Path(__file__).parent.parent
# The field numbers by which a comment's path goes through a descriptor.
_MESSAGES, _ENUMS, _SERVICES = 4, 5, 6
_MEMBERS, _NESTED_MESSAGES, _NESTED_ENUMS = 2, 3, 4

Place = tuple[int, ...]


class Schema:
    def __init__(self) -> None:
        command = [str(Path(sys.executable).with_name("buf")), "build", "-o", "-"]
        self.pool = DescriptorPool()
        #: On one line, by the full name of a type or service, or by that and its member's name.
        self.comments: dict[str, str] = {}
        image = subprocess.check_output(command, cwd=ROOT)
        #: Ours, and those that they import.
        self.files = list(pb.FileDescriptorSet.FromString(image).file)
        for file in self.files:
            self.pool.Add(file)
            found = {tuple(at.path): at.leading_comments for at in file.source_code_info.location}
            for name, place in _places(file, file.package, ()):
                self.comments[name] = " ".join(found.get(place, "").split())


def _places(
    parent: pb.FileDescriptorProto | pb.DescriptorProto, prefix: str, place: Place
) -> Iterator[tuple[str, Place]]:
    if isinstance(parent, pb.FileDescriptorProto):
        messages, in_messages, in_enums = parent.message_type, _MESSAGES, _ENUMS
        for index, service in enumerate(parent.service):
            yield (name := f"{prefix}.{service.name}"), (_SERVICES, index)
            for position, method in enumerate(service.method):
                yield f"{name}.{method.name}", (_SERVICES, index, _MEMBERS, position)
    else:
        messages, in_messages, in_enums = parent.nested_type, _NESTED_MESSAGES, _NESTED_ENUMS
        yield prefix, place
        for index, field in enumerate(parent.field):
            yield f"{prefix}.{field.name}", (*place, _MEMBERS, index)
    for index, message in enumerate(messages):
        yield from _places(message, f"{prefix}.{message.name}", (*place, in_messages, index))
    for index, enum in enumerate(parent.enum_type):
        yield (name := f"{prefix}.{enum.name}"), (*place, in_enums, index)
        for position, value in enumerate(enum.value):
            yield f"{name}.{value.name}", (*place, in_enums, index, _MEMBERS, position)
