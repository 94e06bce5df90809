"""Draws a net as one SVG image.

Each layer has a row, in the order of execution, and each blob runs down a lane beside the rows, as
branches do in a history of commits. That stays readable at any length, and a browser can search it.
"""

import math
from collections.abc import Iterator
from heapq import heappop, heappush
from html import escape

from outboard_workers.caffe.messages.problems import Severity
from outboard_workers.caffe.model.net import Net
from outboard_workers.caffe.model.nodes import Layer, Version

_ROW, _LANE, _MARGIN, _CHARACTER = 24, 14, 20, 7.9
_HEADINGS = ("Layer", "Type", "Tops", "Parameters", "FLOPs")
_MAX_CELL = 60
_STYLE = """
text { font: 13px ui-monospace, Menlo, Consolas, monospace; fill: #1c2330 }
.heading { font-weight: bold } .number { text-anchor: end }
path { fill: none; stroke: #98a2b3; stroke-width: 1.5 } .stripe { fill: #f4f6f9 }
circle { fill: #566072 } circle.learned { fill: #1263b8 } circle.source { fill: #1a7f4b }
circle.blocked, text.blocked { fill: #c4183c }
"""


def draw(net: Net) -> bytes:
    rows = {layer: index + 2 for index, layer in enumerate(net.layers)}
    lanes, edges = _route(net, rows)
    table = [_HEADINGS, *map(_cells, net.layers)]
    lefts = [_x(max([0, *lanes.values(), *(lane for _, lane, _ in edges)]) + 1) + _LANE]
    for column in zip(*table, strict=True):
        lefts.append(lefts[-1] + math.ceil(max(map(len, column)) * _CHARACTER) + _MARGIN)
    width, height = lefts[-1], _y(len(rows) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}">',
        f'<style>{_STYLE}</style><rect width="100%" height="100%" fill="#fff"/>',
        *(
            f'<rect class="stripe" y="{_y(row) - _ROW // 2}" width="100%" height="{_ROW}"/>'
            for row in range(2, len(rows) + 2, 2)
        ),
    ]
    for source, lane, reader in edges:
        top, bottom, half = _y(rows[source]), _y(rows[reader]), _ROW // 2
        points = f"{_x(lanes[source])} {top}L{_x(lane)} {top + half}V{bottom - half}"
        parts.append(f'<path d="M{points}L{_x(lanes[reader])} {bottom}"/>')
    parts += _texts(_HEADINGS, lefts, 1, "heading")
    for layer, cells in zip(net.layers, table[1:], strict=True):
        kind, notes = _kind(layer), "; ".join(problem.message for problem in layer.problems)
        parts.append(f"<g><title>{_safe(notes or layer.name)}</title>")
        parts.append(
            f'<circle class="{kind}" cx="{_x(lanes[layer])}" cy="{_y(rows[layer])}" r="5"/>'
        )
        parts += [*_texts(cells, lefts, rows[layer], kind), "</g>"]
    return "\n".join([*parts, "</svg>\n"]).encode()


def _route(
    net: Net, rows: dict[Layer, int]
) -> tuple[dict[Layer, int], list[tuple[Layer, int, Layer]]]:
    """Each layer's lane, and each edge with the lane that it runs down."""
    busy: dict[Version, int] = {}
    written: dict[str, Version] = {}
    lanes, edges = {}, []
    sources = {}
    for layer in net.layers:
        sources[layer] = [written[name] for name in layer.definition.bottom if name in written]
        written.update({version.blob: version for version in layer.writes})
    last_reader = {version: layer for layer, versions in sources.items() for version in versions}

    free = list(range(len(last_reader) + 1))  # A heap.
    for layer in net.layers:
        edges += [(version.producer, busy[version], layer) for version in sources[layer]]
        ending = sorted(busy.pop(v) for v in set(sources[layer]) if last_reader[v] is layer)
        lanes[layer] = ending.pop(0) if ending else heappop(free)
        for lane in ending:
            heappush(free, lane)
        going_on = [version for version in layer.writes if version in last_reader]
        for place, version in enumerate(going_on):
            busy[version] = heappop(free) if place else lanes[layer]
        if not going_on:
            heappush(free, lanes[layer])
    return lanes, edges


def _cells(layer: Layer) -> tuple[str, ...]:
    shapes = (
        "?" if v.shape is None else " x ".join(map(str, v.shape)) or "scalar" for v in layer.writes
    )
    numbers = (sum(map(math.prod, layer.param_shapes)), layer.flops)
    cells = (
        layer.name,
        layer.definition.type,
        ", ".join(shapes),
        *(f"{n:,}" if n else "" for n in numbers),
    )
    return tuple(c if len(c) <= _MAX_CELL else c[: _MAX_CELL - 3] + "..." for c in cells)


def _texts(cells: tuple[str, ...], lefts: list[int], row: int, kind: str) -> Iterator[str]:
    for column, cell in enumerate(cells):
        x, style = (lefts[column + 1] - _MARGIN, " number") if column > 2 else (lefts[column], "")
        if cell:
            yield f'<text class="{kind}{style}" x="{x}" y="{_y(row) + 4}">{_safe(cell)}</text>'


def _kind(layer: Layer) -> str:
    if any(problem.severity > Severity.WARNING for problem in layer.problems):
        return "blocked"
    return "learned" if layer.params else "plain" if layer.reads else "source"


def _safe(text: str) -> str:
    """XML has no way to write most control characters."""
    return escape("".join(c if c.isprintable() else "\ufffd" for c in text))


def _x(lane: int) -> int:
    return _MARGIN + lane * _LANE


def _y(row: int) -> int:
    return row * _ROW
