"""What the ``outboard caffe`` commands share."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from outboard.caffe import Net
from outboard.caffe._message import format_for
from outboard.cli import display
from outboard.cli.connecting import client_for
from outboard.cli.data import named_shape
from outboard.cli.outputs import check_output
from outboard.cli.paths import EXISTING_FILE, NEW_FILE


@dataclass(frozen=True)
class NetFiles:
    definition: Path
    weights: Path | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def check_output(self, path: Path) -> None:
        check_output(path, self.definition, self.weights)

    def check_new_definition(self, path: Path) -> None:
        """It may replace the old one, if its name says that the format stays."""
        check_output(path, self.weights, None if format_for(path, None) else self.definition)

    @contextmanager
    def loaded(self) -> Iterator[Net]:
        with client_for("caffe") as client:
            with display.working(f"Reading {self.definition.name}"):
                net = client.caffe.load(self.definition, self.weights, **self.options)
            yield net


def takes_net(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command its first argument: the NetFiles that the command line names."""

    @click.argument("prototxt", type=EXISTING_FILE)
    @click.option("--weights", type=EXISTING_FILE, help="The net's .caffemodel.")
    @click.option(
        "--input-shape",
        "input_shapes",
        type=named_shape,
        multiple=True,
        metavar="NAME=DIMS",
        help="Such as data=1,3,224,224.",
    )
    @click.option(
        "--phase",
        type=click.Choice(["TEST", "TRAIN"], case_sensitive=False),
        default="TEST",
        help="The phase that selects layers.",
    )
    @click.option("--stage", "stages", multiple=True, help="A stage that selects layers.")
    @click.option("--level", type=int, help="The level that selects layers.")
    @functools.wraps(command)
    def with_files(prototxt: Path, weights: Path | None, **given: Any) -> None:
        options = {name: given.pop(name) for name in ("input_shapes", "phase", "stages", "level")}
        command(NetFiles(prototxt, weights, options), **given)

    return with_files


def output_option(what: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "-o", "--output", type=NEW_FILE, required=True, help=f"The {what} to write."
    )
