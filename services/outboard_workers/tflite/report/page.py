"""The report as one HTML page, with no script and nothing to fetch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape

from outboard.tflite.v1 import partition_pb2 as pb
from outboard.wire.durations import format_milliseconds
from outboard.wire.sizes import format_size
from outboard_workers.tflite.report.advice import Report, Stage
from outboard_workers.tflite.report.drawing import GUTTER, ROW, Drawing

_NUMBERS_SHOWN = 12
_EVIDENCE = {
    pb.EVIDENCE_GIVEN: "the supported nodes were given",
    pb.EVIDENCE_RULES: "the supported nodes are derived from rules",
    pb.EVIDENCE_MEASURED: "the supported nodes were measured, by applying the real delegate",
    pb.EVIDENCE_REPORTED: "the supported nodes are derived from the accelerator's log",
}
_STYLE = f"""
body {{ font: 14px/1.45 system-ui, sans-serif; margin: 24px auto; padding: 0 16px;
  max-width: 1200px; color: #1c2330; background: #fff; overflow-wrap: anywhere }}
h1 {{ font-size: 22px; margin-bottom: 4px }} h2 {{ font-size: 17px; margin: 32px 0 8px }}
small, .name, .notes {{ color: #566072 }} small {{ display: block }}
table {{ border-collapse: collapse; width: 100% }} tr {{ border-bottom: 1px solid #e3e6ee }}
th, td {{ padding: 6px 16px 6px 0; text-align: left; vertical-align: top }}
th, .figure {{ white-space: nowrap }} tr:target {{ background: #fff6d6 }}
.delegate {{ --ink: #1263b8; --paper: #e6f0fb }} .cpu {{ --ink: #a84a00; --paper: #fdeedd }}
.wide {{ width: 45% }} nav {{ display: flex; height: 20px; overflow: hidden }}
nav a {{ background: var(--ink) }} nav .cpu {{ min-width: 1px; background: #f08a24 }}
.stretch {{ position: relative; padding-left: {GUTTER}px }}
svg {{ position: absolute; left: 0; top: 0; fill: none; stroke: #98a2b3 }}
.crossing {{ stroke: #c4183c; stroke-width: 1.5 }} circle {{ fill: var(--ink); stroke: none }}
.row {{ height: {ROW}px; line-height: {ROW}px; padding: 0 8px; background: var(--paper);
  overflow: hidden; white-space: nowrap }}
.head {{ background: var(--ink); color: #fff; font-weight: 600 }} .op {{ font-weight: 600 }}
.node {{ display: grid; grid-template-columns: 44px 220px 200px 1fr 32px; gap: 8px }}
.node span {{ overflow: hidden; text-overflow: ellipsis }} .node:hover {{ filter: brightness(.94) }}
summary {{ cursor: pointer }} summary h2 {{ display: inline-block }}
.fold > summary {{ margin: 2px 0 2px {GUTTER}px; padding: 4px 8px; border: 1px dashed #98a2b3 }}
"""


def draw(report: Report, name: str, seconds: Mapping[int, float]) -> bytes:
    """``seconds`` are those of the subsets of the model as it is."""
    planning = report.before.planning
    target = planning.target_name or "the given nodes"
    title = escape(f"{name or 'A model'} on {target}")
    stages = {"before": report.before} | ({"after": report.after} if report.after else {})
    causes = {key: _causes(stage) for key, stage in stages.items()}
    drawings = {
        key: Drawing(
            stage.planning, key, _links(key, causes[key]), seconds if key == "before" else {}
        )
        for key, stage in stages.items()
    }
    notes = (_EVIDENCE[planning.verdict.evidence], *planning.verdict.notes, *report.notes)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        f'<p class="notes">{" ".join(escape(_sentence(each)) for each in notes)}</p>',
        *_overview(report, stages, drawings),
        *_advice(report.advice),
    ]
    for key, stage in stages.items():
        when = " after optimizing" * (key == "after")
        parts += _table(
            f"Why nodes stay on the CPU{when}",
            ("Op", "Cause", "Nodes", "Time"),
            _cause_rows(key, causes[key], stage),
        )
    for key, drawing in drawings.items():
        when = " after optimizing" * (key == "after")
        parts += [
            f"<details{' open' * (key == 'before')}><summary><h2>Nodes{when}</h2></summary>",
            '<p class="notes">In the order that they run. Red edges cross between subsets.</p>',
            *drawing.rows(),
            "</details>",
        ]
    return "\n".join([*parts, "</html>"]).encode(errors="replace")


def _overview(
    report: Report, stages: Mapping[str, Stage], drawings: Mapping[str, Drawing]
) -> Iterator[str]:
    rows, measured = [], report.optimization
    for key, stage in stages.items():
        planning = stage.planning
        figures = getattr(measured, key, None)
        cells = (
            "Optimized" if key == "after" else "As it is",
            planning.partitions,
            f"{len(planning.ops) - len(planning.on_cpu)} of {len(planning.ops)}",
            format_size(len(planning.model.file.content)) if planning.model else "",
            _time(stage.time_of(planning.on_cpu)),
            _time(figures.seconds if figures and figures.HasField("seconds") else None),
        )
        rows.append(f"<tr>{_figures(cells)}<td class=wide>{drawings[key].strip()}</td></tr>")
    columns = ("", "Partitions", "Delegated nodes", "Size", "Time left to the CPU", "Latency")
    yield from _table("", (*columns, "Blue is delegated, and orange on the CPU"), rows)
    if measured and measured.timed_on:
        yield f'<p class="notes">Latency is measured on {escape(measured.timed_on)}.</p>'


def _advice(advice: Sequence[pb.Advice]) -> Iterator[str]:
    rows = (
        f"<tr><td>{escape(each.action)}<small>{escape(', '.join(each.ops))}</small></td>"
        + _figures(
            (_time(each.seconds if each.HasField("seconds") else None), each.nodes, each.partitions)
        )
        + "</tr>"
        for each in advice
    )
    columns = ("Action", "Time off the CPU", "Nodes off the CPU", "Partitions then")
    return _table("What you can do", columns, rows)


def _causes(stage: Stage) -> list[list[pb.CpuNode]]:
    """The nodes that have one op and one cause, the costliest first."""
    alike = defaultdict(list)
    for each in stage.planning.cpu_nodes:
        alike[each.op, each.reason].append(each)
    return sorted(alike.values(), key=lambda g: (-(stage.time_of(n.node for n in g) or 0), -len(g)))


def _links(key: str, causes: Sequence[Sequence[pb.CpuNode]]) -> dict[int, str]:
    return {each.node: f"{key}-cause-{at}" for at, group in enumerate(causes) for each in group}


def _cause_rows(key: str, causes: Sequence[Sequence[pb.CpuNode]], stage: Stage) -> Iterator[str]:
    for at, group in enumerate(causes):
        forms = list(dict.fromkeys(each.tensors for each in group))
        first, others = f"<small>{escape(forms[0])}</small>", ""
        if forms[1:]:
            listed = "".join(f"<small>{escape(each)}</small>" for each in forms[1:])
            others = (
                f"<details><summary>Other shapes ({len(forms) - 1})</summary>{listed}</details>"
            )
        numbers = ", ".join(str(each.node) for each in group[:_NUMBERS_SHOWN])
        numbers += ", ..." * (len(group) > _NUMBERS_SHOWN)
        yield (
            f'<tr id="{key}-cause-{at}"><td class="op figure">{escape(group[0].op)}</td>'
            f"<td>{escape(group[0].reason)}{first}{others}</td>"
            f"<td>{len(group)}<small>{numbers}</small></td>"
            f"{_figures([_time(stage.time_of(each.node for each in group))])}</tr>"
        )


def _table(title: str, columns: Sequence[str], rows: Iterable[str]) -> Iterator[str]:
    if listed := list(rows):
        yield f"<h2>{title}</h2>" * bool(title)
        yield f"<table><tr>{''.join(f'<th>{each}</th>' for each in columns)}</tr>"
        yield from listed
        yield "</table>"


def _figures(cells: Iterable[object]) -> str:
    return "".join(f'<td class="figure">{escape(str(each))}</td>' for each in cells)


def _time(seconds: float | None) -> str:
    return "" if seconds is None else format_milliseconds(seconds)


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}{'.' * (not text.endswith('.'))}" if text else ""
