"""Draws a plan's nodes as rows, in the order that they run, with the edges as arcs beside them.

Unlike a layout in two dimensions, that stays readable at any length, and the browser can search it.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from html import escape
from itertools import groupby
from typing import NamedTuple

from outboard.wire.durations import format_milliseconds
from outboard.wire.sizes import format_size
from outboard_workers.tflite.partition import causes
from outboard_workers.tflite.partition.explain import Planning
from outboard_workers.tflite.report.folds import Fold, repeats

ROW, GUTTER = 24, 150
#: Of a longer run of nodes that has no repeats, only so many at each end stay in view.
_LONG_RUN, _ENDS_SHOWN = 60, 6


class _Row(NamedTuple):
    subset: int
    #: None for the subset's heading.
    node: int | None


class Drawing:
    def __init__(
        self, planning: Planning, name: str, links: Mapping[int, str], seconds: Mapping[int, float]
    ) -> None:
        """``name`` starts its anchors. ``links`` lead from nodes, and ``seconds`` are subsets'."""
        self._planning, self._name, self._links, self._seconds = planning, name, links, seconds
        self._rows = [
            _Row(place, node)
            for place, subset in enumerate(planning.subsets)
            for node in (None, *subset.nodes)
        ]
        self._places = {row.node: at for at, row in enumerate(self._rows)}
        weights = planning.subgraph.unpackers if planning.subgraph else {}
        nodes = enumerate(planning.graph.nodes)
        self._makers = {n: i for i, node in nodes for n in node.outputs if n not in weights}
        self._received = Counter[int]()
        for boundary in planning.boundaries:
            self._received[boundary.destination] += boundary.activation_bytes

    def strip(self) -> str:
        """The whole plan in one line, with a link to each subset."""
        links = (
            f'<a class="{self._kind(place)}" style="flex: {len(each.nodes)}" '
            f'href="#{self._name}-{place}" title="Subset {place}"></a>'
            for place, each in enumerate(self._planning.subsets)
        )
        return f"<nav>{''.join(links)}</nav>"

    def rows(self) -> Iterator[str]:
        at = 0
        for fold in self._folds():
            yield from self._stretch(at, fold.start)
            yield f'<details class="fold"><summary>{escape(self._summary(fold))}</summary>'
            yield from self._stretch(fold.start, fold.end)
            yield "</details>"
            at = fold.end
        yield from self._stretch(at, len(self._rows))

    def _folds(self) -> Iterator[Fold]:
        ops = self._planning.ops
        keys = [(self._kind(row.subset), row.node is None or ops[row.node]) for row in self._rows]
        at = 0
        for fold in repeats(keys):
            yield from self._long_runs(at, fold.start - fold.period)
            yield fold
            at = fold.end
        yield from self._long_runs(at, len(keys))

    def _long_runs(self, start: int, end: int) -> Iterator[Fold]:
        for _, run in groupby(range(start, end), lambda at: self._rows[at].subset):
            if len(places := list(run)) > _LONG_RUN:
                yield Fold(places[_ENDS_SHOWN], places[-_ENDS_SHOWN], period=0)

    def _summary(self, fold: Fold) -> str:
        nodes = [(n, self._kind(s)) for s, n in self._rows[fold.start : fold.end] if n is not None]
        on_cpu = Counter(self._planning.ops[node] for node, kind in nodes if kind == "cpu")
        parts = [f"{len(nodes)} more nodes"]
        if fold.period:
            block = "the row" if fold.period == 1 else f"the {fold.period} rows"
            parts.append(f"{block} above, repeated {(fold.end - fold.start) // fold.period} times")
        if on_cpu:
            common = ", ".join(f"{count} {op}" for op, count in on_cpu.most_common(4))
            parts.append(f"on the CPU: {common}{', and more' * (len(on_cpu) > 4)}")
        return " · ".join(parts)

    def _stretch(self, start: int, end: int) -> Iterator[str]:
        if start < end:
            yield f'<div class="stretch"><svg width="{GUTTER}" height="{(end - start) * ROW}">'
            yield from self._arcs(start, end)
            yield "</svg>"
            for subset, node in self._rows[start:end]:
                yield self._heading(subset) if node is None else self._node(subset, node)
            yield "</div>"

    def _arcs(self, start: int, end: int) -> Iterator[str]:
        """One from an earlier stretch runs off the top of this one."""
        x, nodes = GUTTER - 8, self._planning.graph.nodes
        rows = [(at, r.subset, r.node) for at, r in enumerate(self._rows[start:end], start)]
        for at, subset, node in rows:
            inputs = () if node is None else nodes[node].inputs
            for source in sorted(
                {self._places[self._makers[n]] for n in inputs if n in self._makers}
            ):
                top, bottom = ((each - start) * ROW + ROW // 2 for each in (source, at))
                bend = x - min(30 * math.log2(abs(at - source) or 1), 180)
                style = ' class="crossing"' if self._rows[source].subset != subset else ""
                curve = f"M{x} {top}C{bend:.0f} {top} {bend:.0f} {bottom} {x} {bottom}"
                yield f'<path{style} d="{curve}"/>'
        for at, subset, node in rows:
            if node is not None:
                y = (at - start) * ROW + ROW // 2
                yield f'<circle class="{self._kind(subset)}" cx="{x}" cy="{y}" r="4"/>'

    def _heading(self, place: int) -> str:
        kind, seconds = self._kind(place), self._seconds
        facts = [
            f"Subset {place}: {'delegate' if kind == 'delegate' else 'CPU'}",
            f"{format_size(self._received[place])} from other subsets",
            f"weights {format_size(self._planning.weight_bytes[place])}",
            *([f"{format_milliseconds(seconds[place])} on the CPU"] if place in seconds else []),
        ]
        return f'<div class="row head {kind}" id="{self._name}-{place}">{" · ".join(facts)}</div>'

    def _node(self, place: int, index: int) -> str:
        graph, results = self._planning.subgraph, self._planning.graph.nodes[index].outputs
        result = results[0] if results and results[0] >= 0 else None
        known = graph and result is not None
        cells = {
            "number": str(index),
            "op": self._planning.ops[index],
            "shape": causes.type_and_shape(graph, result or 0) if graph and known else "",
            "name": graph.tensors[result or 0].spec.name if graph and known else "",
        }
        spans = (
            f'<span class="{k}" title="{escape(v)}">{escape(v)}</span>' for k, v in cells.items()
        )
        why = f'<a href="#{link}">why</a>' if (link := self._links.get(index)) else ""
        return f'<div class="row node {self._kind(place)}">{"".join(spans)}{why}</div>'

    def _kind(self, subset: int) -> str:
        return "delegate" if self._planning.subsets[subset].delegated else "cpu"
