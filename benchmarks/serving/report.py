"""Writes the comparison as a Markdown table and an SVG chart."""

from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import TypeAlias

from benchmarks.harness import duration
from benchmarks.serving.plan import Figures

OURS = "Outboard"
#: By work, and then by server.
Results: TypeAlias = Mapping[str, Mapping[str, Figures]]

_LEFT, _UNIT, _LONGEST, _LINE = 110, 90, 5, 18


def write(results: Results, folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.md").write_text("\n".join(_table(results)) + "\n")
    (folder / f"{name}.svg").write_text("\n".join(_chart(results)) + "\n")


def _table(results: Results) -> Iterator[str]:
    yield "| Work | Server | Median | p99 | Throughput | CPU a call | Memory |"
    yield "| --- " * 7 + "|"
    for work, servers in results.items():
        ours = servers[OURS]
        own = (
            duration(ours.median),
            duration(ours.p99) if ours.p99 else "",
            f"{ours.throughput:,.0f}/s" if ours.throughput else "",
            duration(ours.cpu),
            f"{ours.memory / 1e6:.0f} MB",
        )
        yield f"| **{work}** | {OURS} | {' | '.join(own)} |"
        for name, theirs in servers.items():
            if name != OURS:
                pairs = zip(vars(theirs).values(), vars(ours).values(), strict=True)
                yield f"| | {name} | {' | '.join(f'{a / b:.2f}' if b else '' for a, b in pairs)} |"


def _chart(results: Results) -> Iterator[str]:
    lines = 2 + sum(len(servers) + 2 for servers in results.values())
    size = f'width="{_LEFT + _UNIT * _LONGEST + 130}" height="{lines * _LINE}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    yield f'<rect {size} fill="white"/>'
    yield _text(8, y := _LINE, f"Median time of a call, over {OURS}'s. Bars stop at {_LONGEST}.")
    for work, servers in results.items():
        yield _text(8, y := y + 2 * _LINE, work, 'font-weight="bold"')
        for name, figures in servers.items():
            ratio = figures.median / servers[OURS].median
            width, colour = _UNIT * min(ratio, _LONGEST), "#1f6fb2" if name == OURS else "#a9b1ba"
            yield _text(_LEFT - 6, y := y + _LINE, name, 'text-anchor="end"')
            place = f'x="{_LEFT}" y="{y - 11}" width="{width:.0f}" height="14"'
            yield f'<rect {place} fill="{colour}"/>'
            yield _text(_LEFT + width + 6, y, f"{ratio:.2f} ({duration(figures.median)})")
    yield "</svg>"


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'
