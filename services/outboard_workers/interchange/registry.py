"""The table of an importer's ops, and how a graph is brought down to them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import onnx

from outboard.errors import LimitExceededError, UnsupportedError
from outboard_workers.core.common.inputs import listing
from outboard_workers.interchange import decompositions, functions
from outboard_workers.interchange.element_types import ElementTypes
from outboard_workers.interchange.graph import Graph, Node, reads
from outboard_workers.interchange.reading import MAX_NODES, subgraph
from outboard_workers.interchange.subgraphs import Rewrite, Writer, rewritten
from outboard_workers.interchange.translation import Check as Check
from outboard_workers.interchange.translation import FunctionT as FunctionT
from outboard_workers.interchange.translation import Ints as Ints
from outboard_workers.interchange.translation import Specs as Specs
from outboard_workers.interchange.translation import Translation, input_name
from outboard_workers.interchange.values import specs_of

#: An op's definition may use other ops that have one, and each round learns more types.
_MAX_ROUNDS = 8
_NODES_TO_NAME = 3


@dataclass(frozen=True)
class Registry:
    #: The framework's name, for errors.
    target: str
    types: ElementTypes
    #: Whether settings are read when the graph is translated, and so cannot come from its inputs.
    static_settings: bool = False
    translations: dict[str, Translation] = field(default_factory=dict)

    def __getitem__(self, op: str) -> Translation:
        return self.translations[op]

    def register(
        self, *ops: str, ignores: Collection[str] = (), check: Check | None = None
    ) -> Callable[[FunctionT], FunctionT]:
        """``ignores`` are attributes that change no result of this translation."""

        def add(function: FunctionT) -> FunctionT:
            assert self.translations.keys().isdisjoint(ops), f"{ops} has a translation already"
            self.translations.update(dict.fromkeys(ops, Translation(function, ignores, check)))
            return function

        return add

    def lowered(self, graph: Graph) -> Graph:
        """The graph in ops that have a translation, or one error that names all that has none.

        Another op is replaced by its decomposition, or by the function that ONNX defines it as.
        The graph's values keep their names.
        """
        for _ in range(_MAX_ROUNDS):
            if (lower := self._one_round(graph)) is graph:
                break
            graph = lower
        self._refuse_the_rest(graph)
        return graph

    def _one_round(self, graph: Graph) -> Graph:
        specs, nodes = specs_of(graph.types), list(_at_any_depth(graph))
        size = len(nodes)

        def replace(writer: Writer, node: Node) -> None:
            nonlocal size
            if rewrite := self._rewrite(node, graph, specs):
                rewrite(writer, node)
            if (size := size + len(writer.nodes)) > MAX_NODES:
                raise LimitExceededError(f"the ONNX graph expands to over {MAX_NODES:,} nodes")

        ops = {node.op for node in nodes if self._rewrite(node, graph, specs)}
        lower = rewritten(graph, dict.fromkeys(ops, replace))
        return graph if size == len(nodes) else lower.cut()

    def _rewrite(self, node: Node, graph: Graph, specs: Specs) -> Rewrite | None:
        if widening := self.types.widening(node, graph.types):
            return widening
        translation = self.translations.get(node.op)
        if translation and not any(translation.obstacles(node, graph.opset, specs)):
            return None
        if node.op in decompositions.DECOMPOSITIONS:
            unfit = any(decompositions.obstacles(node, graph.opset, specs))
            return None if unfit else partial(decompositions.decompose, graph)
        return partial(functions.expand, graph) if functions.is_function(node, graph) else None

    def _refuse_the_rest(self, graph: Graph) -> None:
        found: dict[str, list[Node]] = defaultdict(list)
        fed = {value.name for value in graph.inputs}
        for node, obstacle in self._obstacles(graph, graph, specs_of(graph.types), fed):
            found[obstacle].append(node)
        named = [f"{what} (in {_some(nodes)})" for what, nodes in found.items()]
        for side, values in (("input", graph.inputs), ("output", graph.outputs)):
            for value in values:
                if kind := self.types.unfit_port(graph.types[value.name]):
                    named.append(f"the {side} {value.name!r}, which is {kind}")
        if named:
            ops = dict.fromkeys(node.op for nodes in found.values() for node in nodes)
            raise UnsupportedError(
                f"there is no translation to {self.target} for {'; '.join(named)}",
                {"ops": ",".join(ops)},
            )

    def _obstacles(
        self, part: Graph, whole: Graph, specs: Specs, fed: set[str]
    ) -> Iterator[tuple[Node, str]]:
        """``fed`` has the values that depend on the numbers in the model's inputs."""
        for node in part.nodes:
            for obstacle in self._lacks(node, whole, specs, fed):
                yield node, f"{node.op} {obstacle}".rstrip()
            for body in _bodies(node):
                own = {value.name for value in body.input}
                yield from self._obstacles(subgraph(body, whole.opset), whole, specs, fed | own)
            if node.op not in ("Shape", "Size") and not fed.isdisjoint(_data(node)):
                fed.update(filter(None, node.outputs))

    def _lacks(self, node: Node, graph: Graph, specs: Specs, fed: set[str]) -> Iterator[str]:
        if translation := self.translations.get(node.op):
            yield from translation.obstacles(node, graph.opset, specs)
            yield from self.types.obstacles(node, graph.types)
            for position in translation.settings if self.static_settings else ():
                if not fed.isdisjoint(node.inputs[position : position + 1]):
                    name = input_name(node, position, graph.opset)
                    yield f"with an input {name} that is not a constant"
        elif node.op in decompositions.DECOMPOSITIONS:
            yield next(decompositions.obstacles(node, graph.opset, specs), "")
        else:
            yield ""


def _data(node: Node) -> Sequence[str]:
    """The values whose numbers it reads."""
    return node.inputs[:1] if node.op == "CastLike" else reads(node.proto)


def _bodies(node: Node) -> list[onnx.GraphProto]:
    return [each for each in node.attributes.values() if isinstance(each, onnx.GraphProto)]


def _at_any_depth(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in _bodies(node):
            yield from _at_any_depth(subgraph(body, graph.opset))


def _some(nodes: Sequence[Node]) -> str:
    names = list(dict.fromkeys(node.name for node in nodes))
    more = len(names) - _NODES_TO_NAME
    return listing(names[:_NODES_TO_NAME]) + (f" and {more} more" * (more > 0))
