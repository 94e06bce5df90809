"""Turns a valid request into one that is nearly valid, knowing only its descriptor."""

import math
from contextlib import suppress
from dataclasses import dataclass
from random import Random

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import strategies as st

from outboard.v1.tensor_pb2 import DataType
from outboard.wire import tensors
from tests.hostile.rpcs import scripts
from tests.hostile.rpcs.descriptors import element_of, is_map

_INTEGERS = [
    *(0, 1, 2, 3, 4, 5, -1, -2, 100, 257, 65536),
    *(
        sign * (1 << bits) - less
        for bits in (31, 32, 63, 64)
        for sign in (1, -1)
        for less in (0, 1)
    ),
]
_RANGES = {
    Field.CPPTYPE_INT32: range(-(1 << 31), 1 << 31),
    Field.CPPTYPE_INT64: range(-(1 << 63), 1 << 63),
    Field.CPPTYPE_UINT32: range(1 << 32),
    Field.CPPTYPE_UINT64: range(1 << 64),
}
_REALS = [0.0, 1.0, -1.0, 0.5, 2.0, 1e-320, 1e30, 1e308, 2.0**63, math.inf, -math.inf, math.nan]
_TEXTS = [
    *("", " ", "\0", "\n", "\r\nx", "\x1b[2J", "é", "\U0001f600", "\u202e", "²", "٣", "'\"\\"),
    *("0", "1", "-1", "00", "1e999", "nan", "9" * 5000, "x" * 300, "x" * 70_000),
    *(
        ".",
        "..",
        "/",
        ":",
        ":0",
        ":-1",
        ":99",
        "*",
        "[",
        "[0]",
        "[-1]",
        "[9]",
        "(",
        "{}",
        "%s",
        "[]",
    ),
]
_JUNK = [b"", b"\0", b"\xff", b"\x0a\xff\xff\xff\xff\x0f", b"\x0b" * 200, b"not a protobuf", b"PK"]
_SHAPES = [(), (0,), (1,), (2,), (1, 1), (2, 0), (0, 4), (1, 4), (3, 4), (2, 2, 2), (1,) * 32]
_MAX_DEPTH = 8


@dataclass
class Mutator:
    """Hypothesis draws a seed for the choices, and a value of each type to join the usual ones."""

    random: Random
    integer: int
    real: float
    text: str
    junk: bytes

    def pick(self, choices):
        return self.random.choice(choices)

    def chance(self, one_in):
        return not self.random.randrange(one_in)

    def mutate(self, example, scene):
        self._scene, example = scene, example.copy()
        requests = example.requests
        for _ in range(self.pick([1, 1, 1, 2, 3])):
            self._change(self.pick(requests), 0)
        if self.chance(12):
            at = self.pick(range(len(requests)))
            requests[at] = self._bytes(requests[at].SerializePartialToString())
        if example.method.client_streaming and self.chance(4):
            requests[:] = [self.pick(requests) for _ in range(self.pick(range(5)))]
        return example

    def _change(self, message, depth):
        """Change one thing in a message, or in one below it."""
        whole = getattr(self, f"_whole_{message.DESCRIPTOR.name.lower()}", None)
        if whole and not self.chance(3):
            whole(message)
        elif (fields := message.DESCRIPTOR.fields) and depth < _MAX_DEPTH:
            present = [field for field, _ in message.ListFields()]
            field = self.pick(present if present and self.chance(2) else fields)
            if self.chance(10) or field.name == "compile":  # That would take half a minute.
                message.ClearField(field.name)
            elif is_map(field):
                self._change_map(getattr(message, field.name), field, depth)
            elif field.is_repeated:
                self._change_list(getattr(message, field.name), field, depth)
            elif field.message_type:
                getattr(message, field.name).SetInParent()
                self._change_message(getattr(message, field.name), depth)
            else:
                with suppress(ValueError):  # The enums of Caffe's messages are closed.
                    setattr(message, field.name, self._scalar(field, getattr(message, field.name)))

    def _change_message(self, message, depth):
        if (others := self._scene.seen[type(message)]) and self.chance(6):
            message.CopyFrom(self.pick(others))
        else:
            self._change(message, depth + 1)

    def _change_list(self, elements, field, depth):
        how = self.pick(["change", "change", "change", "add", "drop", "repeat"])
        if how == "add" or not elements:
            if field.message_type:
                self._change_message(elements.add(), depth)
            else:
                elements.append(self._scalar(field, None))
            return
        at = self.pick(range(len(elements)))
        if how == "drop":
            del elements[at]
        elif how == "repeat":
            elements.extend([elements[at]] * self.pick([1, 1, 40]))
        elif field.message_type:
            self._change_message(elements[at], depth)
        else:
            elements[at] = self._scalar(field, elements[at])

    def _change_map(self, entries, field, depth):
        key = self.pick(sorted(entries)) if entries else None
        if key is None or self.chance(3):
            old, key = key, self._scalar(field.message_type.fields_by_name["key"], key)
            if old not in (None, key) and element_of(field).message_type:
                entries[key].CopyFrom(entries[old])
                del entries[old]
                return
        if element_of(field).message_type:
            self._change_message(entries[key], depth)
        else:
            entries[key] = self._scalar(element_of(field), None)

    def _scalar(self, field, old):
        if field.cpp_type in _RANGES:
            near = [old - 1, old + 1] * 2 if old else []
            allowed = _RANGES[field.cpp_type]
            return self.pick([n for n in (*_INTEGERS, *near, self.integer) if n in allowed])
        if field.enum_type:
            return self.pick([*field.enum_type.values_by_number, 99, -1])
        if field.type == Field.TYPE_BOOL:
            return not old
        if field.type == Field.TYPE_BYTES:
            return self._bytes(old or b"")
        if field.type == Field.TYPE_STRING:
            return self._text(old or "", self._scene.seen[field.name] or self._scene.seen[str])
        return self.pick([*_REALS, self.real])

    def _text(self, old, plausible):
        odd, cut = self.pick([*_TEXTS, *[self.text] * 4]), self.pick([0, len(old) // 2, len(old)])
        near = [odd, old + odd, odd + old, old[:cut] + odd, old.upper(), old[:-1]]
        return self.pick([self.pick(near), self.pick(near), self.pick(plausible)])

    def _bytes(self, old):
        junk = self.pick([*_JUNK, self.junk, self.junk])
        return self.pick([junk, old + junk, junk + old, old[:-1], old[: len(old) // 2], old * 2])

    def _whole_handle(self, handle):
        if self.chance(8):
            handle.from_step.step, handle.from_step.index = self.pick([(0, 0), (0, 1), (1, 0)])
        else:  # The scene's include a released one.
            handle.id = self.pick([*self._scene.kinds, 0, 1, (1 << 64) - 1])

    def _whole_tensor(self, tensor):
        """A sound tensor, of another type, shape or content, or else a resident one."""
        name, shape = tensor.name, tuple(tensor.shape)
        if self.chance(4):
            tensor.Clear()
            tensor.name = name
            self._whole_handle(tensor.handle)
            return
        dtype = tensor.dtype
        if dtype not in DataType.values()[1:] or self.chance(2):
            dtype = self.pick(DataType.values()[1:])
        if not (shape and all(0 <= n <= 64 for n in shape) and len(shape) < 5) or self.chance(2):
            shape = self.pick(_SHAPES)
        dtype = tensors.numpy_dtype(dtype)
        with np.errstate(all="ignore"):
            value = b"1" if dtype.hasobject else np.float64(self.pick(_REALS)).astype(dtype)
        tensor.CopyFrom(scripts.tensor(np.full(shape, value, dtype), name))
        tensor.convert = self.chance(3)

    def _whole_any(self, step):
        """A step of a batch: any request of the scene, as it is or changed."""
        request = self.pick(self._scene.examples).copy().requests[0]
        if self.chance(2):
            self._change(request, 0)
        step.CopyFrom(scripts.step(request))


mutators = st.builds(
    Mutator,
    st.randoms(use_true_random=True),
    st.integers(min_value=65),  # Up to 64 would be granted as a model's number of processes.
    st.floats(),
    st.text(),
    st.binary(),
)
