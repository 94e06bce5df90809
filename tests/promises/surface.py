"""What Outboard offers by name: one line for each name, argument, flag, variable and chart value.

A line has backticks around the words that a program writes in order to use it.
"""

import importlib
import inspect
import json
import re
from dataclasses import fields, is_dataclass
from enum import Enum
from types import ModuleType
from unittest import mock

import click
from google.protobuf.message import Message

import outboard.cli
from outboard._client.operation import operation
from outboard_workers.__main__ import serve
from tests.support import ROOT

#: A new line that ends so is a break, just as a lost line of any other kind is.
REQUIRED = " is required"
#: A constructor that takes one of these is not for users.
OURS_TO_MAKE = {"driver", "asynchronous"}
PROTOCOLS = {"__enter__", "__aenter__", "__iter__", "__aiter__", "__len__", "__array__"}


def offered():
    parts = (_python(), _java(), _node(), _go(), _commands(), _variables(), _chart_values())
    return sorted({line for part in parts for line in part})


def _python(name="outboard"):
    module = importlib.import_module(name)
    own = (n for n, v in vars(module).items() if getattr(v, "__module__", "") == name)
    for member in getattr(module, "__all__", None) or filter(_is_public, own):
        value, path = getattr(module, member), f"{name}.`{member}`"
        yield path
        if isinstance(value, ModuleType):
            if not value.__name__.endswith("_pb2"):  # buf holds the messages.
                yield from _python(value.__name__)
        elif inspect.isclass(value):
            yield from _class(path, value)
        elif callable(value):
            yield from parameters(path, value)


def _class(path, kind):
    if issubclass(kind, Message | Warning):
        return
    ours = [base for base in kind.__mro__ if base.__module__.startswith("outboard")]
    if issubclass(kind, Exception):
        yield f"{path}: reason `{kind.reason}`, code {kind.code.name}"
        yield from (f"{path}: is a `{base.__name__}`" for base in ours[1:])
        if ours[1:]:
            return
    if not (issubclass(kind, Enum) or OURS_TO_MAKE & inspect.signature(kind).parameters.keys()):
        # A result is a dataclass too, and may gain fields.
        made = parameters(path, kind)
        yield from (line for line in made if not (is_dataclass(kind) and line.endswith(REQUIRED)))
    names = {each.name for each in fields(kind)} if is_dataclass(kind) else set()
    for base in ours:
        names.update(
            vars(base), re.findall(r"\bself\.(\w+)(?=(?:: [^=\n]+)? =|,.* = )", _source(base))
        )
    path = path.replace("`", "")  # A program can use an object without naming its class.
    for name in filter(_is_public, names):
        yield f"{path}.`{name}`"
        value = inspect.getattr_static(kind, name, None)
        if isinstance(value, operation) or inspect.isfunction(value):
            yield from parameters(f"{path}.`{name}`", getattr(value, "steps", value))
    yield from (f"{path}.{name}" for name in names & PROTOCOLS)


def _source(kind):
    try:
        return inspect.getsource(kind)
    except OSError:
        return ""


def _is_public(name):
    return not name.startswith("_")


def parameters(path, function):
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, each in enumerate(given):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}: takes {'*' if each.kind == each.VAR_POSITIONAL else '**'}"
            continue
        name = label = f"`{each.name}`"
        if each.kind != each.KEYWORD_ONLY:
            label = f"argument {position + 1}"
            yield from (f"{path}: takes {label}", f"{path}: {label} is {name}")
        if each.default is each.empty:
            yield f"{path}: {label}{REQUIRED}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{path}: takes {name}"
        if isinstance(each.default, bool | int | float | str):
            yield f"{path}: {name} defaults to {each.default!r}"


# The other libraries are read as text, so that these tests need none of their compilers.
# Their formatters keep one declaration to a line, at a known indentation.


def _declared(language, text, top_level, member):
    """The names that match ``top_level``, and under each, those that match ``member``."""
    owner = None
    for line in text.splitlines():
        if found := re.match(top_level, line):
            yield f"{language} `{(owner := found[1])}`"
        elif line.startswith("}"):
            owner = None
        elif owner and (found := re.match(member, line)):
            yield f"{language} {owner}.`{found[found.lastindex]}`"


def _java():
    top_level = r"public [a-z ]*(?:class|record|enum|interface) (\w+)"
    member = r"  public [^(=]*?(\w+)\(|  ([A-Z_]+)[,;(]"
    sources = {p.stem: p.read_text() for p in (ROOT / "clients/java/src/main").rglob("*.java")}
    for name, source in sources.items():
        yield from _declared("java", source, top_level, member)
        if base := re.search(rf"^public .*class {name} extends (\w+)", source, re.MULTILINE):
            inherited = sources.get(base[1], "").replace(f"class {base[1]}", f"class {name}")
            yield from _declared("java", inherited, top_level, member)


def _node():
    source = ROOT / "clients/node/src"
    exported = set(
        re.findall(r"(\w+)(?=,| \})", (source / "index.ts").read_text().partition("*/")[2])
    )
    yield from (f"node `{name}`" for name in exported)
    top_level = rf"export (?:abstract )?(?:class|interface) ({'|'.join(exported)})\b"
    member = r"  (?:(?:async|get|readonly|static|override) )*(\w+)\??[(:<]"
    for path in (
        each for each in source.rglob("*.ts") if "gen" not in each.relative_to(source).parts
    ):
        members = _declared("node", path.read_text(), top_level, member)
        yield from (line for line in members if "." in line)


def _go():
    for path in (ROOT / "clients/go").glob("*.go"):
        text = path.read_text()
        yield from _declared("go", text, r"type ([A-Z]\w*) struct", r"\t([A-Z]\w*) ")
        for owner, name in re.findall(
            r"^func \(\w+ \*?([A-Z]\w*)\) ([A-Z]\w*)", text, re.MULTILINE
        ):
            yield f"go {owner}.`{name}`"
        declared = r"^(?:(?:func|type|var|const) |\t(?=\w+ +(?:\w+ +)?= ))([A-Z]\w*)"
        yield from (f"go `{name}`" for name in re.findall(declared, text, re.MULTILINE))


def _commands(path="$ `outboard`", command=outboard.cli.outboard):
    yield path
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for each in command.params:
        if getattr(each, "hidden", False):
            continue
        names = [f"`{flag}`" for flag in each.opts]
        if each in arguments:
            names = [f"argument {arguments.index(each) + 1}"]
        yield from (f"{path}: takes {name}" for name in names)
        for choice in getattr(each.type, "choices", ()):
            yield f"{path}: {names[-1]} takes `{choice}`"
        if each.required:
            yield f"{path}: {names[-1]}{REQUIRED}"
        if each.envvar:
            yield f"{path}: {names[-1]} is also {each.envvar}"
    for name, inner in getattr(command, "commands", {}).items():
        inner_path = f"{path.replace('`', '')} `{name}`"
        yield from _commands(inner_path, serve if name == "serve" else inner)


def _variables():
    sources = [*(ROOT / "clients/python").rglob("*.py"), *ROOT.glob("docker-compose*.yml")]
    for path in sources:
        found = re.findall(r"""(?:"|\$\{)(OUTBOARD_[A-Z_]*[A-Z])\b""", path.read_text())
        yield from (f"variable `{name}`" for name in found)
    # The client builds some names as it runs. Connecting reads them, and makes no call.
    environment = {"OUTBOARD_PYTORCH": "127.0.0.1:1"}
    with mock.patch("os.environ", mock.MagicMock(wraps=environment)) as watched:
        outboard.connect().close()
    read = {call.args[0] for call in watched.get.call_args_list}
    yield from (f"variable `{name}`" for name in read if name.startswith("OUTBOARD_"))


def _chart_values():
    schema = json.loads((ROOT / "deploy/helm/outboard/values.schema.json").read_text())

    def walk(path, node):
        if reference := node.get("$ref"):
            node = schema["definitions"][reference.rpartition("/")[2]]
        for name, inner in node.get("properties", {}).items():
            yield f"chart {path}`{name}`"
            if path != "workers.":  # Each takes what "defaults" does.
                yield from walk(f"{path}{name}.", inner)

    return walk("", schema)
