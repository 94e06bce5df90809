"""Finds out why a delegate refuses a node, by showing it variants of that node."""

import faulthandler
import gc
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from outboard_workers.litert.formats import packing
from outboard_workers.litert.formats.editable import Node, Tensor
from outboard_workers.litert.formats.model_file import Flatbuffer
from outboard_workers.tflite.partition import variants
from outboard_workers.tflite.partition.targets import Target
from outboard_workers.tflite.partition.variants import Variant

_PROBING_SECONDS = 20  # Limit: Seconds spent on the causes of a subgraph's refused nodes
_ONE_PROBE_SECONDS = 10
#: Each variant holds a copy of the node's tensors.
_MAX_ELEMENTS = 1 << 26
_CHANGES_TOLD = 2
_STDERR = 2


class Prober:
    def __init__(self, target: Target, file: Flatbuffer, subgraph: int) -> None:
        self._name = target.name
        self._model = packing.unpack(file)
        self._graph = self._model.subgraphs[subgraph]
        numbered = self._graph.numbered
        self._unpacked = {numbered[number] for number in file.subgraphs[subgraph].unpackers}
        self._oracle = _Oracle(target)
        #: Kinds of node for which no variant helped. Those cost the most, and come by the hundred.
        self._hopeless: set[object] = set()
        self._deadline = time.monotonic() + _PROBING_SECONDS

    def close(self) -> None:
        self._oracle.close()

    def cause(self, index: int) -> str:
        """Empty if it cannot be probed."""
        node = self._graph.nodes[index]
        tensors = (*node.operands, *node.outputs)
        if not node.outputs or any(math.prod(each.shape) > _MAX_ELEMENTS for each in tensors):
            return ""
        try:
            return self._cause(variants.mapped(node, self._as_the_delegate_sees))
        except (TimeoutError, TypeError, ValueError, IndexError):  # Or a type that NumPy lacks.
            return ""

    def _cause(self, node: Node) -> str:
        if self._takes(node):
            return (
                f"{self._name} takes this node by itself, but not here, where a size or a value "
                "that it needs is known only as the model runs"
            )
        changes = []
        if (kind := _kind_of(node)) not in self._hopeless:
            changes = self._helpful(_singles(node)) or self._helpful(_pairs(node), most=1)
        if not changes:
            self._hopeless.add(kind)
            return f"{self._name} refuses this op in every type and form that was tried"
        return f"{self._name} would take it {', or '.join(changes)}"

    def _helpful(self, tried: Iterable[Variant], most: int = _CHANGES_TOLD) -> list[str]:
        found: dict[str, str] = {}
        for each in tried:
            if len(found) < most and each.subject not in found and self._takes(each.node):
                found[each.subject] = each.change
        return list(found.values())

    def _takes(self, node: Node) -> bool:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        return self._oracle.takes(packing.pack(self._model.extract([node])))

    def _as_the_delegate_sees(self, tensor: Tensor) -> Tensor:
        """A weight that another node unpacks is a constant to it."""
        return variants.constant_like(tensor) if tensor in self._unpacked else tensor


class _Oracle:
    """Asks in a child process, since a node that is not valid may crash the runtime."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._child: tuple[BaseProcess, Connection] | None = None

    def takes(self, content: bytes) -> bool:
        if not self._child:
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                process = multiprocessing.get_context("fork").Process(
                    target=self._answer, args=(theirs,)
                )
                process.start()
            self._child = process, ours
        try:
            self._child[1].send_bytes(content)
            return bool(self._child[1].recv())
        except (EOFError, OSError):
            self.close()
            return False

    def close(self) -> None:
        if self._child:
            process, connection = self._child
            self._child = None
            process.kill()
            process.join()
            connection.close()

    def _answer(self, connection: Connection) -> None:
        gc.freeze()  # Collecting the parent's objects would delete its files.
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDERR)
        while True:
            content, taken = connection.recv_bytes(), False
            signal.alarm(_ONE_PROBE_SECONDS)
            with suppress(Exception):
                taken = bool(self._target.judge(Flatbuffer(content), 0)[0].supported)
            signal.alarm(0)
            connection.send(taken)


def _singles(node: Node) -> Iterator[Variant]:
    yield from variants.of_the_rest(node)
    yield from variants.of_types(node)


def _pairs(node: Node) -> Iterator[Variant]:
    for first in variants.of_types(node):
        for second in variants.of_the_rest(first.node):
            yield second._replace(change=f"{first.change}, and {second.change}")


def _kind_of(node: Node) -> object:
    forms = ((t.dtype, len(t.shape), t.is_constant) for t in (*node.operands, *node.outputs))
    return node.op, *forms
