"""What the service descriptors say: each worker's methods, and where handles lie in messages."""

from functools import cache

from google.protobuf.message import Message

from outboard.inference.v1 import inference_pb2
from outboard.pytorch.v1 import jobs_pb2
from outboard.v1 import data_set_pb2, hub_pb2, publish_pb2
from outboard.v1.handle_pb2 import Handle
from outboard.wire.methods import methods_in
from outboard_workers.core.spec import WorkerSpec


@cache
def methods_of(worker):
    """By name. test_access.py holds this to what a running worker says that it serves."""
    every = [
        *WorkerSpec.named(worker).methods,
        *methods_in(publish_pb2.DESCRIPTOR),
        *(methods_in(hub_pb2.DESCRIPTOR) if WorkerSpec.named(worker).loads_pretrained else ()),
        *methods_in(inference_pb2.DESCRIPTOR),
    ]
    if WorkerSpec.named(worker).trains:
        every += [*methods_in(data_set_pb2.DESCRIPTOR), *methods_in(jobs_pb2.DESCRIPTOR)]
    named = {method.name: method for method in every}
    assert len(named) == len(every)
    return named


def is_map(field):
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def element_of(field):
    """The field that describes one element: a map's value, or else the field itself."""
    return field.message_type.fields_by_name["value"] if is_map(field) else field


def values_in(message):
    """Each message and string, at any depth, with its field."""
    for field, value in message.ListFields():
        if element_of(field).type not in (field.TYPE_MESSAGE, field.TYPE_STRING):
            continue
        elements = value.values() if is_map(field) else value if field.is_repeated else [value]
        for element in elements:
            yield field, element
            if isinstance(element, Message):
                yield from values_in(element)


def handles_in(*messages):
    """Each handle, with a word for its kind: the name of its field, or "tensor" or "file"."""
    for message in messages:
        for field, value in values_in(message):
            if isinstance(value, Handle):
                owner = field.containing_type.name
                yield owner.lower() if owner in ("Tensor", "File") else field.name, value


def handle_paths(descriptor, above=()):
    """Each chain of fields that leads to a handle. A recursive message is entered twice."""
    for field in descriptor.fields:
        inner = element_of(field).message_type
        if inner is Handle.DESCRIPTOR:
            yield (field,)
        elif inner and above.count(inner) < 2:
            yield from ((field, *rest) for rest in handle_paths(inner, (*above, inner)))


def copy_of(message):
    twin = type(message)()
    twin.CopyFrom(message)
    return twin
