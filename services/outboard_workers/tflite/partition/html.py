"""Draws a plan as one HTML page, with no script and nothing to fetch.

Each node has a row, in the order of execution, and the edges are arcs beside the rows. Unlike a
layout in two dimensions, that stays readable at any length, and the browser can search it.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape

from outboard.tflite.v1 import partition_pb2 as pb
from outboard.wire.sizes import format_size
from outboard_workers.tflite.partition.explain import Planning

_ROW = 24
_GUTTER = 150
_EVIDENCE = {
    pb.EVIDENCE_GIVEN: "The supported nodes were given.",
    pb.EVIDENCE_RULES: "The supported nodes are derived from rules.",
    pb.EVIDENCE_MEASURED: "The supported nodes were measured, by applying the real delegate.",
    pb.EVIDENCE_REPORTED: "The supported nodes are derived from the accelerator's log.",
}
_STYLE = f"""
body {{ font: 14px system-ui, sans-serif; margin: 24px auto; padding: 0 16px; max-width: 1200px;
  color: #1c2330; background: #fff }}
h1 {{ font-size: 22px }} h2 {{ font-size: 16px; margin-top: 28px }}
table {{ border-collapse: collapse }} th, td {{ padding: 3px 20px 3px 0; text-align: left }}
th {{ border-bottom: 1px solid #ccd }}
.delegate {{ --ink: #1263b8; --paper: #e6f0fb }} .cpu {{ --ink: #a84a00; --paper: #fdeedd }}
nav {{ display: flex; height: 28px }} nav a {{ background: var(--ink); min-width: 1px }}
main {{ position: relative; padding-left: {_GUTTER}px }}
svg {{ position: absolute; left: 0; top: 0; fill: none; stroke: #98a2b3 }}
.crossing {{ stroke: #c4183c; stroke-width: 1.5 }} circle {{ fill: var(--ink); stroke: none }}
.row {{ height: {_ROW}px; line-height: {_ROW}px; padding: 0 8px; background: var(--paper);
  overflow: hidden; white-space: nowrap }}
.head {{ background: var(--ink); color: #fff; font-weight: 600 }}
.node {{ display: grid; grid-template-columns: 44px 200px 150px 1fr 1fr; gap: 8px }}
.node span {{ overflow: hidden; text-overflow: ellipsis }} .node:hover {{ filter: brightness(.94) }}
.name:has(+ :empty) {{ grid-column: span 2 }} .reason:empty {{ display: none }}
.op {{ font-weight: 600 }} .name {{ color: #566072 }} .reason {{ color: var(--ink) }}
"""


def draw(planning: Planning, seconds: Mapping[int, float]) -> bytes:
    subsets, explanation = planning.subsets, planning.explanation
    delegated = [subset for subset in subsets if subset.delegated]
    title = (
        f"{sum(len(subset.nodes) for subset in delegated)} of {len(planning.ops)} nodes delegated, "
        f"in {len(delegated)} partition{'s' * (len(delegated) != 1)}"
    )
    notes = (_EVIDENCE[planning.verdict.evidence], *planning.verdict.notes)
    overview = (
        f'<a class="{_kind(s.delegated)}" style="flex: {len(s.nodes)}" href="#subset-{place}" '
        f'title="Subset {place}"></a>'
        for place, s in enumerate(subsets)
    )
    savings = [
        (s.op, s.nodes, s.partitions, format_size(s.activation_bytes)) for s in explanation.savings
    ]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        *(f"<p>{escape(note[:1].upper() + note[1:])}</p>" for note in notes),
        f"<nav>{''.join(overview)}</nav>",
        "<p>Blue runs on the delegate, and orange on the CPU. Red edges cross between subsets.</p>",
        *_table(
            "What supporting one more op would save",
            ("Op", "Nodes", "Partitions", "Bytes crossing"),
            savings,
        ),
        "<h2>Nodes, in the order that they run</h2><main>",
        *_arcs(planning),
        *_rows(planning, seconds),
        "</main></html>",
    ]
    return "\n".join(parts).encode()


def _rows(planning: Planning, seconds: Mapping[int, float]) -> Iterator[str]:
    explanation, subgraph = planning.explanation, planning.subgraph
    reasons = {each.node: each.reason for each in explanation.cpu_nodes}
    received = [0] * len(planning.subsets)
    for boundary in explanation.boundaries:
        received[boundary.destination] += boundary.activation_bytes
    for place, subset in enumerate(planning.subsets):
        kind = _kind(subset.delegated)
        facts = [
            f"Subset {place}: {'delegate' if subset.delegated else 'CPU'}",
            f"{format_size(received[place])} from other subsets",
            f"weights {format_size(explanation.weight_bytes[place])}",
            *([f"{seconds[place] * 1000:.3g} ms on the CPU"] if place in seconds else []),
        ]
        yield f'<div class="row head {kind}" id="subset-{place}">{" · ".join(facts)}</div>'
        for index in subset.nodes:
            results = planning.graph.nodes[index].outputs if subgraph else ()
            spec = subgraph.tensors[results[0]].spec if subgraph and results else None
            cells = {
                "number": str(index),
                "op": planning.ops[index],
                "shape": " x ".join(map(str, spec.shape)) if spec else "",
                "name": spec.name if spec else "",
                "reason": reasons.get(index, ""),
            }
            spans = (
                f'<span class="{k}" title="{escape(v)}">{escape(v)}</span>'
                for k, v in cells.items()
            )
            yield f'<div class="row node {kind}">{"".join(spans)}</div>'


def _arcs(planning: Planning) -> Iterator[str]:
    spots: dict[int, tuple[int, int]] = {}  # Each node's subset and height.
    for place, subset in enumerate(planning.subsets):
        for index in subset.nodes:
            spots[index] = place, (len(spots) + place + 1) * _ROW + _ROW // 2
    nodes, x = planning.graph.nodes, _GUTTER - 8
    weights = planning.subgraph.unpackers if planning.subgraph else {}
    makers = {n: i for i, node in enumerate(nodes) for n in node.outputs if n not in weights}
    yield f'<svg width="{_GUTTER}" height="{(len(spots) + len(planning.subsets)) * _ROW}">'
    for index, (place, bottom) in spots.items():
        for maker in sorted({makers[number] for number in nodes[index].inputs if number in makers}):
            source, top = spots[maker]
            bend = x - min(30 * math.log2(abs(bottom - top) / _ROW or 1), 180)
            style = ' class="crossing"' if source != place else ""
            yield f'<path{style} d="M{x} {top}C{bend:.0f} {top} {bend:.0f} {bottom} {x} {bottom}"/>'
    for place, y in spots.values():
        kind = _kind(planning.subsets[place].delegated)
        yield f'<circle class="{kind}" cx="{x}" cy="{y}" r="4"/>'
    yield "</svg>"


def _table(title: str, columns: Sequence[str], rows: Sequence[Iterable[object]]) -> Iterator[str]:
    if rows:
        yield f"<h2>{title}</h2><table><tr>{''.join(f'<th>{c}</th>' for c in columns)}</tr>"
        for row in rows:
            yield f"<tr>{''.join(f'<td>{escape(str(cell))}</td>' for cell in row)}</tr>"
        yield "</table>"


def _kind(delegated: bool) -> str:
    return "delegate" if delegated else "cpu"
