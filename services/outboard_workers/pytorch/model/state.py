"""Finds the attributes that a module's graph may write to, and swaps their values."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from functools import reduce
from typing import Any

import torch
from torch import fx

from outboard_workers.pytorch.base import private_api


class ModuleState:
    """The graph is read, not run, so a write on a branch that is seldom taken is found too."""

    def __init__(self, module: Any, method: str = "forward") -> None:
        written: set[str] = set()
        if isinstance(module, fx.GraphModule):
            _follow_fx(module, [], written)
        elif isinstance(module, torch.jit.ScriptModule):
            graph = getattr(module, method).inlined_graph
            _follow_script(graph, {next(graph.inputs()).unique(): {""}}, written)
        self._places = {}
        for path in written:
            owner, (name, *rest) = module, path.strip(".").split(".")
            # An attribute that is no module is swapped whole, whatever changes inside it.
            while rest and isinstance(inner := getattr(owner, name), torch.nn.Module):
                owner, (name, *rest) = inner, rest
            self._places[path] = owner, name
        self._initial = self.read()

    def __bool__(self) -> bool:
        return bool(self._places)

    def read(self) -> dict[str, Any]:
        """A copy, since a value may be a view of an input."""
        return deepcopy({path: getattr(*place) for path, place in self._places.items()})

    def restore(self, values: Mapping[str, Any] | None) -> None:
        """The module takes the values over. With none, it is as it was loaded."""
        for path, value in (values or deepcopy(self._initial)).items():
            setattr(*self._places[path], value)


def _follow_fx(module: fx.GraphModule, operands: list[set[str]], written: set[str]) -> set[str]:
    """Each value maps to the attributes that it may share memory with. Returns the outputs'."""
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    shared = dict(zip(placeholders[::-1], operands[::-1], strict=False))

    def of(arguments: Any) -> list[set[str]]:
        found: list[set[str]] = []
        fx.node.map_arg(arguments, lambda node: found.append(shared.get(node, set())))
        return found

    subgraphs = {}
    for node in module.graph.nodes:
        if node.op == "get_attr":
            value = reduce(getattr, node.target.split("."), module)
            if isinstance(value, fx.GraphModule):
                subgraphs[node] = value
            else:
                shared[node] = {node.target}
        elif schema := private_api.schema_of(node.target):
            given = (
                dict(zip((a.name for a in schema.arguments), node.args, strict=False)) | node.kwargs
            )
            shared[node] = _call(
                schema, [_union(of(given.get(a.name))) for a in schema.arguments], written
            )
        elif bodies := [subgraphs[each] for each in node.all_input_nodes if each in subgraphs]:
            # Such as no_grad and cond, whose last arguments are the body's.
            shared[node] = _union([_follow_fx(body, of(node.args), written) for body in bodies])
        elif node.op != "placeholder":
            shared[node] = _union(of(node.args))
    return shared[node]


def _follow_script(block: Any, shared: dict[int, set[str]], written: set[str]) -> set[str]:
    def of(values: Iterable[Any]) -> list[set[str]]:
        return [shared.get(value.unique(), set()) for value in values]

    for node in block.nodes():
        operands = of(node.inputs())
        result = _union(operands)
        if node.kind() in ("prim::GetAttr", "prim::SetAttr"):
            result = {f"{path}.{node.s('name')}" for path in operands[0]}
            if node.kind() == "prim::SetAttr":
                written |= result
        elif node.schema() != "(no schema)":
            result = _call(private_api.parse_schema(node.schema()), operands, written)
        blocks = list(node.blocks())
        if node.kind() == "prim::If" and _is_false_in_eval(next(node.inputs())):
            del blocks[0]  # Such as BatchNorm's count of batches.
        for inner in blocks:
            shared.update({value.unique(): result for value in inner.inputs()})
            result = result | _follow_script(inner, shared, written)
        shared.update({value.unique(): result for value in node.outputs()})
    return _union(of(block.outputs()))


def _is_false_in_eval(value: Any) -> bool:
    node = value.node()
    if node.kind() == "prim::If" and _is_false_in_eval(next(node.inputs())):  # "training and ..."
        _, otherwise = node.blocks()
        return _is_false_in_eval(list(otherwise.outputs())[value.offset()])
    if node.kind() == "prim::GetAttr":
        return bool(node.s("name") == "training")
    return node.kind() == "prim::Constant" and value.toIValue() is False


def _call(schema: Any, operands: list[set[str]], written: set[str]) -> set[str]:
    """What an operator's results may share memory with."""
    pairs = zip(schema.arguments, operands, strict=False)
    aliased = [(argument.alias_info, paths) for argument, paths in pairs if argument.alias_info]
    written.update(*(paths for info, paths in aliased if info.is_write))
    return _union(paths for _, paths in aliased)


def _union(sets: Iterable[set[str]]) -> set[str]:
    return set().union(*sets)
