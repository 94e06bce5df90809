"""What Outboard offers by name, one line for each thing, and what would break a user of it.

``python -m tests.promises.surface`` prints it.
"""

import importlib
import inspect
import json
import re
from dataclasses import fields, is_dataclass
from enum import Enum
from types import ModuleType

import click
from google.protobuf.message import Message

import outboard.cli
from outboard._client.operation import operation
from outboard_workers.__main__ import serve
from tests.support import ROOT

#: Lines with this mark are demands on the user. One that is new is a break, as a lost offer is.
DEMAND = " is required"
#: A constructor that takes one of these is not for users.
OURS_TO_MAKE = {"driver", "asynchronous"}


def offered():
    parts = (_python(), _commands(), _variables(), _chart_values())
    return sorted({line for part in parts for line in part})


def breaks(released, current):
    lost = [f"gone: {x}" for x in sorted({*released} - {*current}) if not x.endswith(DEMAND)]
    owners = {line.partition(":")[0] for line in released}
    demands = [x for x in sorted({*current} - {*released}) if x.endswith(DEMAND)]
    return lost + [f"new: {x}" for x in demands if x.partition(":")[0] in owners]


def _python(name="outboard"):
    module = importlib.import_module(name)
    own = (n for n, v in vars(module).items() if getattr(v, "__module__", "") == name)
    for member in getattr(module, "__all__", None) or filter(_is_public, own):
        value, path = getattr(module, member), f"{name}.{member}"
        yield path
        if isinstance(value, ModuleType):
            if not value.__name__.endswith("_pb2"):  # buf holds the messages.
                yield from _python(value.__name__)
        elif inspect.isclass(value):
            yield from _class(path, value)
        elif callable(value):
            yield from _parameters(path, value)


def _class(path, kind):
    if issubclass(kind, Message):
        return
    ours = [base for base in kind.__mro__ if base.__module__.startswith("outboard")]
    if issubclass(kind, Exception):
        yield f"{path}: reason {kind.reason}, code {kind.code.name}"
        yield from (f"{path}: is a {base.__name__}" for base in ours[1:])
        if ours[1:]:
            return
    if not (issubclass(kind, Enum) or OURS_TO_MAKE & inspect.signature(kind).parameters.keys()):
        # A result is a dataclass too, and may gain fields.
        made = _parameters(path, kind)
        yield from (line for line in made if not (is_dataclass(kind) and line.endswith(DEMAND)))
    names = {each.name for each in fields(kind)} if is_dataclass(kind) else set()
    for base in ours:
        names.update(
            vars(base), re.findall(r"\bself\.(\w+)(?=(?:: [^=\n]+)? =|,.* = )", _source(base))
        )
    for name in filter(_is_public, names):
        yield f"{path}.{name}"
        value = inspect.getattr_static(kind, name, None)
        if isinstance(value, operation) or inspect.isfunction(value):
            yield from _parameters(f"{path}.{name}", getattr(value, "steps", value))
    for name in {
        "__enter__",
        "__aenter__",
        "__iter__",
        "__aiter__",
        "__len__",
        "__array__",
    } & names:
        yield f"{path}.{name}"


def _source(kind):
    try:
        return inspect.getsource(kind)
    except OSError:
        return ""


def _is_public(name):
    return not name.startswith("_")


def _parameters(path, function):
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, each in enumerate(given):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}: takes {'*' if each.kind == each.VAR_POSITIONAL else '**'}"
            continue
        if each.kind != each.KEYWORD_ONLY:
            yield f"{path}: argument {position + 1} is {each.name}"
        if each.default is each.empty:
            yield f"{path}: {each.name}{DEMAND}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{path}: takes {each.name}"
        if isinstance(each.default, bool | int | float | str):
            yield f"{path}: {each.name} defaults to {each.default!r}"


def _commands(path="outboard", command=outboard.cli.outboard):
    yield f"$ {path}"
    command = serve if path == "outboard serve" else command
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for each in command.params:
        if getattr(each, "hidden", False):
            continue
        names = [f"argument {arguments.index(each) + 1}"] if each in arguments else each.opts
        for name in names:
            yield f"$ {path}: takes {name}"
        yield from (f"$ {path}: {names[-1]} takes {c}" for c in getattr(each.type, "choices", ()))
        if each.required:
            yield f"$ {path}: {names[-1]}{DEMAND}"
        if each.envvar:
            yield f"variable {each.envvar}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{path} {name}", inner)


def _variables():
    sources = [*(ROOT / "clients/python").rglob("*.py"), *ROOT.glob("docker-compose*.yml")]
    for path in sources:
        found = re.findall(r"""(?:getenv\("|\$\{)(OUTBOARD_\w+)""", path.read_text())
        yield from (f"variable {name}" for name in found)


def _chart_values():
    schema = json.loads((ROOT / "deploy/helm/outboard/values.schema.json").read_text())

    def walk(path, node):
        if reference := node.get("$ref"):
            node = schema["definitions"][reference.rpartition("/")[2]]
        for name, inner in node.get("properties", {}).items():
            yield f"chart {path}{name}"
            if path != "workers.":  # Each takes what "defaults" does.
                yield from walk(f"{path}{name}.", inner)

    return walk("", schema)


if __name__ == "__main__":
    print(*offered(), sep="\n")
