"""``outboard tflite``."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from outboard.cli import display
from outboard.cli.connecting import client_for
from outboard.tflite import MODES, Plan, SubsetType

_MAX_RANGE = 10_000_000


def _node_numbers(text: str) -> list[int]:
    nodes: list[int] = []
    for part in text.replace(",", " ").split():
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        run = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(run) < _MAX_RANGE:
            raise click.BadParameter(f"{part!r} is not a node number, or a range such as 3-7")
        nodes += run
    return nodes


@click.group()
def tflite() -> None:
    """Work with TFLite models."""


@tflite.command()
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--nodes",
    type=_node_numbers,
    required=True,
    metavar="LIST",
    help="The nodes that the delegate supports, such as 0,3,7-9.",
)
@click.option("--subgraph", type=int, default=0, show_default=True)
@click.option("--mode", type=click.Choice(list(MODES)), default="greedy", show_default=True)
@display.json_option
def partition(model: Path, nodes: list[int], subgraph: int, mode: str, as_json: bool) -> None:
    """Show the node subsets that the runtime makes for a delegate."""
    with client_for("tflite") as client, display.working(f"Partitioning {model.name}"):
        loaded = client.tflite.load(model)
        plan = loaded.partition(nodes, subgraph=subgraph, mode=mode)
    if as_json:
        display.print_json(plan)
    else:
        show_plan(plan, loaded.subgraphs[subgraph].ops)


def show_plan(plan: Plan, ops: Sequence[str]) -> None:
    rows = []
    for number, subset in enumerate(plan.subsets):
        counts = Counter(ops[node] for node in subset.nodes).most_common()
        rows.append(
            (
                number,
                "delegate" if subset.type is SubsetType.PARTITION else "CPU",
                display.ranges(subset.nodes),
                ", ".join(f"{count} {op}" if count > 1 else op for op, count in counts),
                display.ranges(subset.input_tensors),
                display.ranges(subset.output_tensors),
            )
        )
    display.table(("Subset", "Runs on", "Nodes", "Ops", "Reads", "Writes"), rows)
