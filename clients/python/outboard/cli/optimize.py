"""``outboard tflite optimize``."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from outboard.cli import data, display, samples
from outboard.cli.connecting import client_for
from outboard.cli.outputs import check_output
from outboard.cli.paths import EXISTING_FILE, NEW_FILE
from outboard.tflite import Figures, Optimization
from outboard.wire.durations import format_milliseconds
from outboard.wire.sizes import format_size

TARGETS_HELP = "xnnpack, gpu, ethos-u, a delegate library that the worker has, or a rules file."


def target_arguments(target: str) -> dict[str, Any]:
    """For ``optimize``. A name with a suffix or a folder is a rules file's."""
    path = Path(target)
    if path.suffix or path.name != target:
        return {"rules": EXISTING_FILE.convert(target, None, None)}
    return {"target": target}


@click.command()
@click.argument("source", metavar="IN", type=EXISTING_FILE)
@click.argument("output", metavar="OUT", type=NEW_FILE)
@click.option("--target", default="xnnpack", show_default=True, help=TARGETS_HELP)
@click.option(
    "--input-shape",
    "input_shapes",
    type=data.named_shape,
    multiple=True,
    metavar="NAME=1,128",
    help="Fix an input's dynamic sizes, so that arithmetic on them folds away.",
)
@click.option(
    "--samples",
    "given",
    multiple=True,
    metavar="[NAME=]INPUT",
    help="Examples along the first axis, to verify on. The default is random inputs.",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="Leave out rewrites that move an output past this share of its largest value. The "
    "default is 1e-4, and more for a quantized model.",
)
@click.option("--no-verify", is_flag=True, help="Check each rewritten node, but not the whole.")
@display.json_option
def optimize(
    source: Path,
    output: Path,
    target: str,
    input_shapes: Sequence[tuple[str, Sequence[int]]],
    given: Sequence[str],
    tolerance: float | None,
    no_verify: bool,
    as_json: bool,
) -> None:
    """Rewrite the nodes that a target refuses into ones that it takes, and verify the result."""
    chosen = target_arguments(target)
    check_output(output, source, chosen.get("rules"), *given)
    with client_for("tflite") as client, display.working(f"Optimizing {source.name}"):
        done = client.tflite.optimize(
            source,
            output,
            input_shapes=dict(input_shapes),
            samples=samples.read(given),
            tolerance=tolerance,
            verify=not no_verify,
            **chosen,
        )
    if as_json:
        display.print_json(done)
        return
    show_optimization(done)
    if not done.changed:
        display.say(f"Nothing was gained, so {output} is a copy of {source}.")
        return
    if not (report := done.verification).not_verified:
        display.say(
            f"Verified on {samples.described(report)}: the largest difference is "
            f"{report.difference:.2g} of an output's largest value, within {report.tolerance:.2g}."
        )
    display.say(f"Wrote {output}.")


def show_optimization(done: Optimization) -> None:
    if rewritten := list(_rewritten(done)):
        display.table(("Rewritten", "Nodes", "By", "Rounding"), rewritten)
    labels = ("Partitions", "Delegated nodes", "Size", "Latency")
    columns = (labels, _cells(done.before), _cells(done.after))
    display.table((f"On {done.target}", "Before", "After"), zip(*columns, strict=True))
    alike = defaultdict(list)
    for each in done.remaining:
        alike[each.subgraph, each.op, each.reason, each.obstacle].append(each.node)
    rows = [
        (f"subgraph {subgraph}: " * bool(subgraph) + display.ranges(nodes), *rest)
        for (subgraph, *rest), nodes in alike.items()
    ]
    if rows:
        display.table(("Still on the CPU", "Op", "Reason", "Not rewritten because"), rows)
    if done.timed_on:
        display.say(f"Latency is the best of several calls, on {done.timed_on}.")
    for note in done.notes:
        display.say(f"Note: {' '.join(note.split())}")


def _rewritten(done: Optimization) -> Iterator[tuple[object, ...]]:
    if done.folded_nodes:
        yield "sizes and constants", done.folded_nodes, "folding", ""
    for each in done.rewrites:
        rounding = f"{each.steps} step" if each.steps else "none" * each.HasField("steps")
        yield each.op, each.nodes, each.name, rounding
    if done.reordered:
        yield "the order of nodes", "", "starting on the CPU", ""


def _cells(figures: Figures) -> tuple[object, ...]:
    return (
        figures.partitions,
        f"{figures.delegated_nodes} of {figures.nodes}",
        format_size(figures.size),
        "not measured" if figures.seconds is None else format_milliseconds(figures.seconds),
    )
