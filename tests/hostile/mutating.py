"""Seeded damage to bytes, text, JSON, messages and archives. Each takes a ``random.Random``."""

import copy
import json
import math
import re
import struct
import zipfile

from outboard_workers.caffe.messages.reflection import is_repeated
from tests.hostile.packing import zipped

EDGES = (0, -1, -2, 31, 32, 33, 255, 1000, 65536, 2**31 - 1, -(2**31), 2**32 - 1, 2**63 - 1)
_FLOATS = (0.0, 0.5, 1.0, 2.0, -1.0, 1e-30, 1e9, 3e38, math.inf, -math.inf, math.nan)
_STRINGS = ("", " ", "a", "0", "../a", "/", "a:1", "^a", "\0", "\n", "é", "<&\"'\\", "x" * 300)
_WORDS = (
    *map(str, (*EDGES, *_FLOATS)),
    *"{}[]<>:,;=.#-\"'\\\n\r\0\ufeff٣²",
    *('""', r'"\377"', r'"\ud800"', r'"\u0000"', "0x", "1e999", "true", "null", "9" * 5000),
)
_TOKEN = re.compile(r'"[^"\n]*"|[\w.+-]+|\s+|.', re.S)


def damaged_bytes(random, content):
    data = bytearray(content)
    for _ in _few(random):
        at, other = (random.randrange(len(data) + 1) for _ in range(2))
        length = random.choice((1, 2, 4, 8, 64))
        match random.randrange(10):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = data[other : other + length]
            case 3 | 4:
                at -= at % 4
                data[at : at + 4] = struct.pack("<I", random.choice(EDGES) % 2**32)
            case 5 | 6:
                data[at : at + 1] = random.randbytes(1)
            case _:
                data[at : at + 1] = bytes(b ^ 1 << random.randrange(8) for b in data[at : at + 1])
    return bytes(data)


def damaged_text(random, content):
    """Mostly by whole words, which gets further into a parser than damage to bytes."""
    if random.random() < 0.1:
        return damaged_bytes(random, content)
    tokens = _TOKEN.findall(content.decode(errors="replace"))
    for _ in _few(random):
        places = [place for place, token in enumerate(tokens) if token.strip()] or [0]
        at, other = random.choice(places), random.choice(places)
        match random.randrange(6):
            case 0:
                del tokens[at : at + random.choice((1, 4, 5))]
            case 1:
                tokens[at:at] = tokens[other : other + random.choice((1, 5, 40))]
            case 2:
                tokens[at : at + 1] = [random.choice(_WORDS)]
            case _ if tokens:
                alike = [t for t in (*tokens, *_WORDS) if _sort_of(t) == _sort_of(tokens[at])]
                tokens[at] = random.choice(alike)
    return "".join(tokens).encode()


def damaged_json(random, value):
    """A copy in which a few values are missing, repeated, or of another size or type."""
    root = [copy.deepcopy(value)]
    for _ in _few(random):
        slots = list(_slots(root))
        (owner, key), (other, other_key) = random.choice(slots), random.choice(slots)
        match random.randrange(5):
            case 0 if owner is not root:
                del owner[key]
            case 1:
                owner[key] = copy.deepcopy(other[other_key])
            case 2:
                owner[key] = random.choice((None, True, [], {}, [owner[key]], "\ud800", 10**400))
            case _:
                owner[key] = random.choice(_STRINGS if isinstance(owner[key], str) else EDGES)
    return root[0]


def damage_message(random, message):
    """In place: sets, clears or repeats a few fields, at any depth."""
    strings = [v for p in _parts(message) for _, v in p.ListFields() if isinstance(v, str)]
    for _ in _few(random):
        part = random.choice(list(_parts(message)))
        present = [field for field, _ in part.ListFields()]
        if fields := present if present and random.random() < 0.6 else part.DESCRIPTOR.fields:
            damage_field(random, part, random.choice(list(fields)), strings)


def damage_field(random, message, field, strings=()):
    held = getattr(message, field.name)
    if random.random() < 0.15:
        message.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        if held:
            del held[random.choice(sorted(held))]
    elif field.message_type and is_repeated(field):
        held.append(random.choice(held)) if held else held.add()
    elif field.message_type:
        if inner := list(field.message_type.fields):
            damage_field(random, held, random.choice(inner), strings)
    elif not is_repeated(field):
        setattr(message, field.name, _value(random, field, strings))
    elif held and random.random() < 0.6:
        held[random.randrange(len(held))] = _value(random, field, strings)
    else:
        held.append(_value(random, field, strings))


def damaged_zip(random, members, favourites=()):
    """With a member damaged, missing or renamed, or else with damage to the archive itself."""
    members = dict(members)
    name = random.choice(favourites if favourites and random.random() < 0.7 else sorted(members))
    match random.randrange(8):
        case 0:
            del members[name]
        case 1:
            members[random.choice((*_STRINGS[1:], f"{name}/a", name.upper()))] = members[name]
        case 2 | 3:
            whole = zipped(members, random.choice((zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)))
            start = random.choice((0, whole.index(b"PK\x01\x02")))  # Or in its directory alone.
            return whole[:start] + damaged_bytes(random, whole[start:])
        case _ if name.endswith(".json"):
            members[name] = json.dumps(damaged_json(random, json.loads(members[name]))).encode()
        case _:
            members[name] = damaged_bytes(random, members[name])
    return zipped(members)


def _few(random):
    return range(random.choice((1, 1, 1, 2, 3, 6)))


def _sort_of(token):
    return re.sub(r"[-\d]", "0", re.sub(r"[A-Za-z_]", "a", token[:1]))


def _slots(owner):
    for key in owner if isinstance(owner, dict) else range(len(owner)):
        yield owner, key
        if isinstance(owner[key], dict | list):
            yield from _slots(owner[key])


def _parts(message):
    yield message
    for field, held in message.ListFields():
        if field.message_type:
            members = [held[key] for key in sorted(held)] if hasattr(held, "keys") else held
            for member in members if is_repeated(field) else [held]:
                yield from _parts(member) if hasattr(member, "ListFields") else ()


def _value(random, field, strings):
    if field.enum_type:
        return random.choice(field.enum_type.values).number
    if field.cpp_type == field.CPPTYPE_STRING:
        text = random.choice(strings if strings and random.random() < 0.7 else _STRINGS)
        return text.encode() if field.type == field.TYPE_BYTES else text
    if field.cpp_type == field.CPPTYPE_BOOL:
        return random.random() < 0.5
    if field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE):
        return random.choice(_FLOATS)
    number = random.choice(EDGES) if random.random() < 0.25 else random.randint(-2, 5)
    bits = 32 if field.cpp_type in (field.CPPTYPE_INT32, field.CPPTYPE_UINT32) else 64
    if field.cpp_type in (field.CPPTYPE_UINT32, field.CPPTYPE_UINT64):
        return abs(number) % 2**bits
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
