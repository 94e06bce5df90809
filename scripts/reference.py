"""Writes the manual's generated pages from the code: ``python -m scripts.reference FOLDER``."""

import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click

from outboard import cli, wire
from outboard_workers.__main__ import serve
from scripts import rpc_reference
from scripts.rpc_reference import escaped, table
from scripts.schema import ROOT

#: What comes before it on a page is written by hand.
MARK = "<!-- `make generate` writes the rest of this page from the code. -->"
#: ``MAX_STEPS = 100_000  # Limit: Steps in a batch (LIMIT_EXCEEDED)``, or so in a dict.
_LIMIT = re.compile(r"^ *(\S+)(?:.* =|:) (.+?),?  # Limit: (.+?)(?: \(([A-Z_]+)\))?$", re.MULTILINE)
_TITLES = {
    "core": "Every worker",
    "interchange": "ONNX files",
    "jobs": "Jobs",
    "litert": "TFLite files",
    "serving": "Published models",
    "datasets": "Data sets",
    "store": "The store",
}


class Limit(NamedTuple):
    section: str
    description: str
    value: int
    in_bytes: bool
    reason: str


def limits() -> Iterator[Limit]:
    """Read from the source text, because importing a worker takes its whole framework."""
    names = vars(wire) | {"wire": wire}
    workers = sorted((ROOT / "services/outboard_workers").iterdir())
    for folder in (ROOT / "clients/python", *sorted(workers, key=lambda f: f.name != "core")):
        name = folder.name if folder in workers else "core"
        for path in sorted(folder.rglob("*.py")):
            for constant, value, text, reason in _LIMIT.findall(path.read_text(encoding="utf-8")):
                section = f"The `{name}` worker" if name in wire.WORKERS else _TITLES[name]
                section = "HTTP" if path.parent.name == "http" else section
                yield Limit(section, text, eval(value, names), "BYTES" in constant, reason)


def _limits_page() -> Iterator[str]:
    sections: dict[str, list[tuple[str, str, str]]] = {}
    for section, description, value, in_bytes, reason in limits():
        shown = f"{value:,}" + " bytes" * in_bytes
        for shift, unit in ((10, "KiB"), (20, "MiB")):
            if in_bytes and value % (1 << shift) == 0:
                shown = f"{value >> shift:,} {unit}"
        sections.setdefault(section, []).append((description, shown, reason and f"`{reason}`"))
    for section, rows in sections.items():
        yield from (f"## {section}", table(("Limit", "At most", "Error"), rows))


def _options(context: click.Context) -> str:
    rows = []
    for each in context.command.params:
        if isinstance(each, click.Option) and (record := each.get_help_record(context)):
            default = "required" if each.required else each.get_help_extra(context).get("default")
            names = f"`{record[0]}`" + f" or `{each.envvar}`" * bool(each.envvar)
            rows.append((escaped(names), default or "", escaped(each.help or "")))
    return table(("Option", "Default", "Meaning"), rows)


def _commands(parent: click.Context) -> Iterator[str]:
    for name, command in getattr(parent.command, "commands", {}).items():
        context = click.Context(serve if name == "serve" else command, parent, name)
        usage = " ".join([context.command_path, *context.command.collect_usage_pieces(context)])
        yield from (f"## {context.command_path}", f"`{usage}`")
        yield from map(escaped, inspect.cleandoc(command.help or "").split("\n\n"))
        yield (
            "Its options are [the settings](settings.md)." if name == "serve" else _options(context)
        )
        yield from _commands(context)


def main(folder: Path) -> None:
    rpc_reference.write(folder / "rpc")
    for name, paragraphs in {
        "cli.md": _commands(click.Context(cli.outboard, info_name="outboard")),
        "settings.md": [_options(click.Context(serve))],
        "limits.md": _limits_page(),
    }.items():
        by_hand = (folder / name).read_text(encoding="utf-8").partition(MARK)[0].rstrip()
        page = "\n\n".join(filter(None, [by_hand, MARK, *paragraphs]))
        (folder / name).write_text(page + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
