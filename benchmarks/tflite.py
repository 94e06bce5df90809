"""Partitioning a long chain, against the native runtime."""

import time
from collections.abc import Iterator

from ai_edge_litert.interpreter import Interpreter

import outboard
from benchmarks.harness import Row, duration, race
from benchmarks.synthetic import model_of
from outboard_workers.litert.formats.graph import Graph, Node
from outboard_workers.tflite.partition import delegate_probe

_NODES = 50_000


def partitioning() -> Iterator[Row]:
    content = model_of(Graph([Node([n], [n + 1]) for n in range(_NODES)], [_NODES]))
    supported = range(0, _NODES, 2)
    with outboard.local("tflite") as ob:
        (ours,) = race(lambda: ob.tflite.load(content).partition(supported), rounds=3)
    start = time.perf_counter()  # Once, because it takes half a minute or more.
    delegate_probe.preview(Interpreter(model_content=content), 0, supported)
    theirs = time.perf_counter() - start
    work = "Loading and partitioning 50,000 nodes, speed-up over native"
    yield Row(work, f"{duration(ours)} against {duration(theirs)}", theirs / ours, "at least", 20)
