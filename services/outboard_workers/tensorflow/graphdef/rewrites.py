"""Reading and rewriting GraphDefs, without running or importing them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import tensorflow as tf

from outboard.errors import InvalidModelError

GraphDef: TypeAlias = Any
NodeDef: TypeAlias = Any
FunctionDef: TypeAlias = Any

# Grappler may replace a function by another with the same value here, such as a cuDNN LSTM.
_INTERFACE = "api_implements"
_PAIRED_FUNCTIONS = ("forward_function_name", "backward_function_name")


def node_of(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]


def full_name(tensor: str) -> str:
    """One spelling for "x", "x:0" and "x:00"."""
    node, _, slot = tensor.partition(":")
    if tensor.startswith("^") or ":" in slot:  # A control input, or a tensor in a function.
        return tensor
    return f"{node}:{int(slot or 0)}"


def every_node(graph: GraphDef) -> Iterator[NodeDef]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def by_name(nodes: Collection[NodeDef]) -> dict[str, NodeDef]:
    named = {node.name: node for node in nodes}
    if len(named) < len(nodes):
        raise InvalidModelError("two nodes of the graph have the same name")
    return named


def function_references(attributes: Mapping[str, Any]) -> Iterator[Any]:
    """Each NameAttrList among a node's attributes, at any depth."""
    for value in attributes.values():
        kind = value.WhichOneof("value")
        if kind in ("func", "list"):
            for reference in [value.func] if kind == "func" else value.list.func:
                if reference.name:
                    yield reference
                yield from function_references(reference.attr)


class Library:
    """A graph's functions, and which of them call which."""

    def __init__(self, graph: GraphDef) -> None:
        self.functions = {each.signature.name: each for each in graph.library.function}
        if len(self.functions) < len(graph.library.function):
            raise InvalidModelError("two functions of the graph have the same name")
        self._implementations = defaultdict(list)
        for name, function in self.functions.items():
            if _INTERFACE in function.attr:
                self._implementations[function.attr[_INTERFACE].s].append(name)

    def callees(self, node: NodeDef) -> list[str]:
        named = [node.op, *(reference.name for reference in function_references(node.attr))]
        callees = [name for name in named if name in self.functions]
        for function in [self.functions[name] for name in callees]:
            if _INTERFACE in function.attr:
                callees += self._implementations[function.attr[_INTERFACE].s]
        return callees

    def reached_from(self, nodes: Iterable[NodeDef]) -> list[FunctionDef]:
        reached: dict[str, FunctionDef] = {}
        waiting = list(nodes)
        while waiting:
            for name in self.callees(waiting.pop()):
                if name not in reached:
                    reached[name] = self.functions[name]
                    waiting.extend(reached[name].node_def)
        return list(reached.values())


def needed(
    nodes: Mapping[str, NodeDef], fetches: Iterable[str], feeds: Collection[str] = ()
) -> list[NodeDef]:
    """The nodes that a session would run, in the graph's order."""
    fed_nodes = (nodes[name] for name in map(node_of, feeds) if name in nodes)
    fed = {*feeds, *(f"^{node.name}" for node in fed_nodes if _is_source(node))}
    names: set[str] = set()
    waiting = list(fetches)
    while waiting:
        tensor = full_name(waiting.pop())
        if tensor not in fed and (name := node_of(tensor)) not in names:
            if name not in nodes:
                raise InvalidModelError(f"the graph refers to a node {name!r} that it lacks")
            names.add(name)
            waiting.extend(nodes[name].input)
    return [node for name, node in nodes.items() if name in names]


def subgraph(graph: GraphDef, nodes: Collection[NodeDef]) -> GraphDef:
    """A copy of these nodes, with the functions that they need."""
    part = tf.compat.v1.GraphDef(node=nodes, versions=graph.versions)
    part.library.function.extend(Library(graph).reached_from(nodes))
    return part


def cut(graph: GraphDef, dtypes: Mapping[str, int]) -> dict[str, str]:
    """Rewire the readers of these tensors to new placeholders, and return their names."""
    stand_ins = {name: f"outboard_feed_{index}:0" for index, name in enumerate(dtypes)}
    present = {node.name for node in graph.node}
    for node in graph.node:
        inputs = [name for name in node.input if not name.startswith("^") or name[1:] in present]
        node.input[:] = [stand_ins.get(full_name(name), name) for name in inputs]
    for name, dtype in dtypes.items():
        graph.node.add(name=node_of(stand_ins[name]), op="Placeholder").attr["dtype"].type = dtype
    return stand_ins


def make_unique(graph: GraphDef, suffix: str) -> None:
    """A process keeps functions and resources by name, and its models must not share any."""
    library = Library(graph).functions
    graph.library.ClearField("gradient")
    for node in every_node(graph):
        if node.op in library:
            node.op += suffix
        for reference in function_references(node.attr):
            reference.name += suffix
        if "shared_name" in node.attr and node.attr["shared_name"].s:
            node.attr["shared_name"].s += suffix.encode()
        if "_class" in node.attr:  # Colocation may name a node that pruning drops.
            del node.attr["_class"]
    for function in library.values():
        function.signature.name += suffix
        for name in _PAIRED_FUNCTIONS:
            if name in function.attr:
                function.attr[name].s += suffix.encode()


def constant(node: NodeDef, text: str) -> None:
    """Turn a node into a scalar string."""
    name = node.name
    node.Clear()
    node.name, node.op = name, "Const"
    node.attr["dtype"].type = tf.string.as_datatype_enum
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(text))


def _is_source(node: NodeDef) -> bool:
    """Whether nothing is left to run of a node that is fed."""
    return bool(node.op.startswith("Placeholder") or not node.input)
