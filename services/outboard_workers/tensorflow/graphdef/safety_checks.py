"""Refuses a graph that could reach outside its folder, before any of it runs.

Most ops that do are refused wherever they stand. Those that load variables and vocabularies are
allowed when every path that can reach them is provably in the model's folder.
"""

import enum
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import NoReturn, TypeAlias

from outboard.errors import InvalidModelError, UnsupportedError
from outboard_workers.tensorflow.base import private_api
from outboard_workers.tensorflow.graphdef import rewrites, unsafe_ops
from outboard_workers.tensorflow.graphdef.rewrites import GraphDef, NodeDef

#: Every string that a tensor may hold, or None if that is not known.
Strings: TypeAlias = frozenset[bytes] | None

_MAX_STRINGS = 1024
_MAX_PATH_BYTES = 4096
_MAX_CALLS = 10_000  # Limit: Ways that a graph passes paths to functions (INVALID_MODEL)
_PASS_ON = frozenset({"Identity", "PlaceholderWithDefault", "Reshape", "Squeeze", "ExpandDims"})
#: For ops whose functions get the op's own inputs, the first of those inputs.
_FIRST_ARGUMENT = {
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), 0),
    **dict.fromkeys(("If", "StatelessIf", "Case", "StatelessCase"), 1),
}


class Purpose(enum.Enum):
    RUN = enum.auto()
    #: The one entry that may write, which the worker runs to save the variables.
    SAVE = enum.auto()
    #: What no entry reaches. Honest graphs keep spare savers and warm starts there.
    NEVER_RUN = enum.auto()


@dataclass(frozen=True)
class Entry:
    """One way in which the worker runs the graph."""

    fetches: Sequence[str]
    #: The fed tensors. None stands for whatever a client sends.
    feeds: Mapping[str, Path | None]
    purpose: Purpose = Purpose.RUN


def screen_ops(graph: GraphDef) -> None:
    functions = rewrites.Library(graph).functions
    for name in functions:
        if private_api.op_definition(name):
            raise InvalidModelError(f"the graph has a function with the name of the op {name}")
    for node in rewrites.every_node(graph):
        for reference in rewrites.function_references(node.attr):
            if reference.name not in functions:
                _refuse(node, f"calls {reference.name!r}, which is not one of its functions")
        if node.op in functions:
            continue
        if not private_api.op_definition(node.op):
            raise UnsupportedError(
                f"node {node.name!r} needs the op {node.op!r}, which this TensorFlow lacks; it may "
                "come from a newer release, or from a library such as tensorflow-text",
                {"op": node.op},
            )
        if hazard := unsafe_ops.hazard_of(node):
            _refuse(node, hazard)


def screen_paths(graph: GraphDef, entries: Iterable[Entry], folder: Path) -> None:
    nodes, checker = rewrites.by_name(graph.node), _PathChecker(graph, folder)
    for entry in entries:
        given = {name: _one(path) for name, path in entry.feeds.items()}
        reached = rewrites.needed(nodes, entry.fetches, given)
        checker.visit(reached, _Scope(nodes, given), entry.purpose)
    checker.visit(graph.node, _Scope(nodes, {}), Purpose.NEVER_RUN)
    for function in graph.library.function:
        checker.call(function.signature.name, (), Purpose.NEVER_RUN)


class _Scope:
    """Follows strings through the graph, or through one call of a function."""

    def __init__(self, nodes: Mapping[str, NodeDef], given: Mapping[str, Strings]) -> None:
        self._nodes = nodes
        self._known = dict(given)

    def strings(self, tensor: str) -> Strings:
        tensor = rewrites.full_name(tensor)
        if tensor not in self._known:
            self._known[tensor] = None  # For a cycle.
            node = self._nodes.get(rewrites.node_of(tensor))
            found = node and self._evaluate(node)
            if found and len(found) <= _MAX_STRINGS and max(map(len, found)) <= _MAX_PATH_BYTES:
                self._known[tensor] = frozenset(found)
        return self._known[tensor]

    def _evaluate(self, node: NodeDef) -> Collection[bytes] | None:
        inputs = _data_inputs(node)
        if node.op == "Const":
            tensor = node.attr["value"].tensor if "value" in node.attr else None
            # TensorFlow would read the content instead.
            return list(tensor.string_val) if tensor and not tensor.tensor_content else None
        if node.op in _PASS_ON and inputs:
            return self.strings(inputs[0])
        if node.op == "ShardedFilename" and inputs:
            return [base + b"-00000-of-00001" for base in self.strings(inputs[0]) or ()]
        if node.op in ("Pack", "Select", "SelectV2"):
            choices = self._all(inputs if node.op == "Pack" else inputs[1:])
            return [string for choice in choices for string in choice]
        if node.op in ("StringJoin", "Add", "AddV2") and (parts := self._all(inputs)):
            separator = b""
            if node.op == "StringJoin" and "separator" in node.attr:
                if not node.attr["separator"].HasField("s"):
                    return None
                separator = node.attr["separator"].s
            if prod(map(len, parts)) <= _MAX_STRINGS:
                return [separator.join(each) for each in product(*parts)]
        return None

    def _all(self, tensors: Iterable[str]) -> list[frozenset[bytes]]:
        """Empty unless every one is known."""
        known = []
        for tensor in tensors:
            if not (strings := self.strings(tensor)):
                return []
            known.append(strings)
        return known


class _PathChecker:
    def __init__(self, graph: GraphDef, folder: Path) -> None:
        self._library = rewrites.Library(graph)
        self._inside = os.fsencode(folder) + b"/"
        self._touch_files = self._functions_that_touch_files()
        self._calls: set[tuple[str, tuple[Strings, ...], Purpose]] = set()

    def visit(self, nodes: Iterable[NodeDef], scope: _Scope, purpose: Purpose) -> None:
        for node in nodes:
            inputs = _data_inputs(node)
            for index in unsafe_ops.READERS.get(node.op) or unsafe_ops.SAVERS.get(node.op, ()):
                self._check(node, scope.strings(inputs[index]), purpose)
            for callee in self._touch_files.intersection(self._library.callees(node)):
                first = 0 if node.op == callee else _FIRST_ARGUMENT.get(node.op, len(inputs))
                self.call(callee, tuple(map(scope.strings, inputs[first:])), purpose)

    def call(self, name: str, arguments: tuple[Strings, ...], purpose: Purpose) -> None:
        if name not in self._touch_files or (name, arguments, purpose) in self._calls:
            return
        self._calls.add((name, arguments, purpose))
        if len(self._calls) > _MAX_CALLS:
            raise InvalidModelError("the graph passes paths around in too many ways to screen")
        function = self._library.functions[name]
        parameters = function.signature.input_arg
        if any(each.number_attr or each.type_list_attr for each in parameters):
            arguments = ()  # They would not line up with the parameters.
        given: dict[str, Strings] = {f"{each.name}:0": None for each in parameters}
        if len(given) == len(parameters):
            given.update(zip(list(given), arguments, strict=False))
        self.visit(function.node_def, _Scope(rewrites.by_name(function.node_def), given), purpose)

    def _check(self, node: NodeDef, paths: Strings, purpose: Purpose) -> None:
        verb = "writes" if node.op in unsafe_ops.SAVERS else "reads"
        outside = [path for path in sorted(paths or ()) if not self._is_inside(path)]
        if purpose is Purpose.NEVER_RUN:
            is_warm_start = node.op in unsafe_ops.RESTORERS
            outside = [] if is_warm_start else [path for path in outside if b"/" in path[:3]]
        elif paths is None:
            _refuse(node, f"{verb} a path that cannot be shown to be in the model's folder")
        elif verb == "writes" and purpose is not Purpose.SAVE and not outside:
            _refuse(node, "writes files")
        if outside:
            shown = outside[0].decode(errors="replace")
            _refuse(node, f"{verb} {shown!r}, which is outside the model's folder")

    def _is_inside(self, path: bytes) -> bool:
        return path.startswith(self._inside) and b".." not in path.split(b"/") and 0 not in path

    def _functions_that_touch_files(self) -> set[str]:
        callers, found = defaultdict(set), []
        for name, function in self._library.functions.items():
            for node in function.node_def:
                if node.op in unsafe_ops.READERS or node.op in unsafe_ops.SAVERS:
                    found.append(name)
                for callee in self._library.callees(node):
                    callers[callee].add(name)
        for name in found:  # The list grows as it is walked.
            found.extend(callers.pop(name, ()))
        return set(found)


def _one(path: Path | None) -> Strings:
    return None if path is None else frozenset([os.fsencode(path)])


def _data_inputs(node: NodeDef) -> list[str]:
    return [name for name in node.input if not name.startswith("^")]


def _refuse(node: NodeDef, hazard: str) -> NoReturn:
    raise InvalidModelError(
        f"the model is refused, because the op {node.op} at node {node.name!r} {hazard}",
        {"op": node.op},
    )
