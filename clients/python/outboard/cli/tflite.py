"""``outboard tflite``."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from outboard._client.file_names import check_name
from outboard.cli import display
from outboard.cli.connecting import client_for
from outboard.cli.optimize import optimize
from outboard.cli.outputs import check_output
from outboard.cli.paths import EXISTING_FILE, NEW_FILE
from outboard.cli.quantize import quantize
from outboard.errors import ExecutionError, InvalidArgumentError, UnsupportedError
from outboard.tflite import MODES, Model, Plan, SubsetType
from outboard.tflite._plan import is_archive_name
from outboard.tflite.v1.partition_pb2 import CpuNode, Explanation
from outboard.wire.durations import format_milliseconds
from outboard.wire.sizes import format_size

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


def _op_names(text: str) -> list[str]:
    return text.replace(",", " ").split()


_SOURCES = ("nodes", "ops", "exclude_ops", "rules", "delegate")
_EVIDENCE = {
    "given": "as given",
    "rules": "derived from the rules",
    "measured": "measured with the real delegate",
    "reported": "derived from the accelerator's log",
}
_QUESTION = (
    click.argument("model", type=EXISTING_FILE),
    click.option(
        "--nodes", type=_node_numbers, metavar="LIST", help="Supported nodes, such as 0,3,7-9."
    ),
    click.option(
        "--ops", type=_op_names, metavar="LIST", help="Supported ops, such as CONV_2D,ADD."
    ),
    click.option(
        "--exclude-ops", type=_op_names, metavar="LIST", help="Ops that are not supported."
    ),
    click.option(
        "--rules", type=EXISTING_FILE, help="A TOML or JSON file that describes an accelerator."
    ),
    click.option(
        "--delegate", help="xnnpack (the default), gpu, or a library that the worker has."
    ),
    click.option(
        "--subgraph", type=int, default=0, show_default=True, help="The subgraph to divide."
    ),
    click.option(
        "--mode",
        type=click.Choice(list(MODES)),
        default="greedy",
        show_default=True,
        help="How nodes are grouped into subsets.",
    ),
    click.option(
        "--max-partitions", type=click.IntRange(min=0), help="The delegate keeps only this many."
    ),
    click.option(
        "--min-nodes", type=click.IntRange(min=0), help="The delegate drops smaller partitions."
    ),
    display.json_option,
)


def _question(command: Callable[..., None]) -> Callable[..., None]:
    for parameter in reversed(_QUESTION):
        command = parameter(command)
    return command


def _plan(model: Model, question: dict[str, Any]) -> Plan:
    given = {name: value for name, value in question.items() if value is not None}
    if given.keys().isdisjoint(_SOURCES):
        given["delegate"] = "xnnpack"
    return model.partition(**given)


@click.group()
def tflite() -> None:
    """Work with TFLite models."""


tflite.add_command(quantize)
tflite.add_command(optimize)


@tflite.command()
@_question
@click.option("--time", "timed", is_flag=True, help="Run each subset on the CPU, and time it.")
@click.option("--html", type=NEW_FILE, help="Also write the report as a page.")
@click.option("--no-advice", is_flag=True, help="Do not time the nodes, or try to optimize.")
@click.option(
    "--max-partitions-allowed",
    "allowed",
    type=click.IntRange(min=0),
    help="Exit 1 if more are delegated.",
)
def partition(
    model: Path,
    as_json: bool,
    timed: bool,
    html: Path | None,
    no_advice: bool,
    allowed: int | None,
    **question: Any,
) -> None:
    """Show the node subsets that the runtime makes for a delegate, why, and what to do."""
    if html:
        check_name(html, "a page", ".html", ".htm")
        check_output(html, model, question["rules"])
    with client_for("tflite") as client, display.working(f"Partitioning {model.name}"):
        loaded = client.tflite.load(model)
        plan = _plan(loaded, question)
        seconds = _time_subsets(plan) if timed else {}
        explanation = (
            plan.save_html(html, seconds=seconds, advise=not no_advice)
            if html
            else plan.explain(advise=not no_advice)
        )
    notes = [*plan.notes, *explanation.notes]
    if as_json:
        answer: dict[str, Any] = {"subsets": plan.subsets, "evidence": plan.evidence}
        answer |= display.fields_of(explanation) | {"notes": notes, "seconds": seconds}
        display.print_json(answer)
    else:
        show_plan(plan, loaded.subgraphs[question["subgraph"]].ops)
        _show_explanation(plan, explanation, seconds)
        for note in notes:
            display.say(f"Note: {note}")
    if allowed is not None and plan.partitions > allowed:
        raise click.ClickException(
            f"{plan.partitions} partitions are delegated, and {allowed} allowed"
        )


@tflite.command()
@_question
@click.argument("folder", type=click.Path(path_type=Path))
@click.option(
    "--at", multiple=True, metavar="TENSOR", help="Cut at this tensor, by name or number."
)
@click.option("--segments", type=click.IntRange(min=1), help="Cut into this many balanced pieces.")
@click.option(
    "--balance",
    type=click.Choice(["bytes", "time"]),
    help="What segments have equal shares of. The default is bytes; time is measured on the CPU.",
)
def split(
    model: Path,
    folder: Path,
    at: tuple[str, ...],
    segments: int | None,
    balance: str | None,
    as_json: bool,
    **question: Any,
) -> None:
    """Write standalone .tflite files and a manifest: one for each subset, or as cut."""
    if (at or segments) and (
        question["subgraph"] or any(question[n] is not None for n in _SOURCES)
    ):
        raise click.UsageError("--at and --segments cut the main subgraph, and take no delegate")
    if balance and not segments:
        raise click.UsageError("--balance needs --segments")
    if is_archive_name(folder):
        check_output(folder, model)
    for piece in folder.glob("piece_*.tflite"):
        check_output(piece, model)
    with client_for("tflite") as client, display.working(f"Splitting {model.name}"):
        loaded = client.tflite.load(model)
        pieces = (
            loaded.split(at=at, segments=segments, balance=balance or "")
            if at or segments
            else _plan(loaded, question).split()
        )
        paths = pieces.save(folder)
    if as_json:
        display.print_json(display.fields_of(pieces.manifest))
        return
    rows = (
        (
            path,
            format_size(each.size),
            *map(display.ranges, (each.nodes, each.inputs, each.outputs)),
        )
        for path, each in zip(paths, pieces.pieces, strict=True)
    )
    display.table(("File", "Size", "Nodes", "Reads", "Writes"), rows)


def _time_subsets(plan: Plan) -> dict[int, float]:
    try:
        pieces = plan.split()
        return {each.subset: s for each, s in zip(pieces.pieces, pieces.time(), strict=True)}
    except (ExecutionError, InvalidArgumentError, UnsupportedError) as error:
        display.warn(f"the subsets cannot be timed: {error.message}")  # The plan still stands.
        return {}


def _show_explanation(plan: Plan, explanation: Explanation, seconds: dict[int, float]) -> None:
    alike = defaultdict(list)
    for node in explanation.cpu_nodes:
        alike[node.op, node.reason].append(node)
    tables: dict[tuple[str, ...], Sequence[Sequence[object]]] = {
        ("From subset", "To", "Tensors", "Activations", "Weights"): [
            (
                b.source,
                b.destination,
                display.ranges(b.tensors),
                format_size(b.activation_bytes),
                format_size(b.weight_bytes),
            )
            for b in explanation.boundaries
        ],
        ("Subset", "Time on the CPU"): [(n, format_milliseconds(s)) for n, s in seconds.items()],
        ("On the CPU", "Op", "Tensors", "Reason", "Time"): list(map(_cause_row, alike.values())),
    }
    for columns, rows in tables.items():
        if rows:
            display.table(columns, rows)
    display.say(
        f"Delegated partitions: {plan.partitions}. Supported nodes: {_EVIDENCE[plan.evidence]}."
    )
    if explanation.advice:
        display.say("What you can do, with the most time at stake first:")
    for number, each in enumerate(explanation.advice, 1):
        time = f" ({format_milliseconds(each.seconds)})" * each.HasField("seconds")
        display.say(f"{number}. {each.action}")
        display.say(
            f"   Nodes off the CPU: {each.nodes}{time}. Partitions then: {each.partitions}."
        )


def _cause_row(alike: Sequence[CpuNode]) -> tuple[str, ...]:
    first, others = alike[0], len({each.tensors for each in alike}) - 1
    timed = [each.seconds for each in alike if each.HasField("seconds")]
    return (
        display.ranges([each.node for each in alike]),
        first.op,
        first.tensors + ", and other shapes" * bool(others),
        first.reason,
        format_milliseconds(sum(timed)) if timed else "",
    )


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
