"""Expands the ops that ONNX defines as functions of simpler ones, such as Attention."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import onnx

from outboard_workers.interchange.graph import Graph, Node, op_name
from outboard_workers.interchange.subgraphs import Writer, all_nodes, bodies
from outboard_workers.interchange.values import constant_value

#: ONNX's type stubs leave out all that a schema says of its function.
_Schema: TypeAlias = Any


def is_function(node: Node, graph: Graph) -> bool:
    schema = _schema(node.proto, graph)
    return bool(schema and (schema.function_opset_versions or _typed_versions(schema)))


def expand(graph: Graph, write: Writer, node: Node) -> None:
    """Writes nothing if ONNX has no body for this node, as when its inputs' types are unknown."""
    schema = _schema(node.proto, graph)
    if not schema or not (function := _function(schema, node, graph)):
        return
    attributes = {name: each.default_value for name, each in schema.attributes.items()}
    attributes.update((each.name, each) for each in node.proto.attribute)
    for each in list(all_nodes(function.node)):
        _bind(each, attributes)
    if not all(_is_valid(each, graph) for each in all_nodes(function.node)):
        return
    names = {"": "", **dict.fromkeys(function.input, "")}
    names.update(zip(function.input, node.inputs, strict=False))
    names.update(pair for pair in zip(function.output, node.outputs, strict=False) if pair[1])
    for each in function.node:
        is_inner = op_name(each) == "Constant" and each.output[0] not in names
        if is_inner and (array := constant_value(each, None)) is not None:
            names[each.output[0]] = write.constant(array)
        else:
            _rename(each, names, write, node.op)
            write.nodes.append(each)


def _schema(node: onnx.NodeProto, graph: Graph) -> _Schema | None:
    version = graph.other_opsets.get(node.domain, 0) if node.domain else graph.opset
    if not onnx.defs.has(node.op_type, version, node.domain):
        return None
    return onnx.defs.get_schema(node.op_type, version, node.domain)


def _typed_versions(schema: _Schema) -> list[int]:
    """The opsets of the bodies that depend on a node's attributes and types."""
    return list(schema.context_dependent_function_opset_versions)


def _function(schema: _Schema, node: Node, graph: Graph) -> onnx.FunctionProto | None:
    versions = sorted([*schema.function_opset_versions, *_typed_versions(schema)])
    version = max((each for each in versions if each <= graph.opset), default=versions[0])
    if version not in _typed_versions(schema):
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [graph.types[name].SerializeToString() if name else b"" for name in node.inputs]
    if any(name and not kind for name, kind in zip(node.inputs, types, strict=True)):
        return None
    try:
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.proto.SerializeToString(), types
        )
    except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError):
        return None
    return onnx.FunctionProto.FromString(body) if body else None


def _bind(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    """Gives it the values of the caller's attributes that it refers to."""
    for at, attribute in reversed(list(enumerate(node.attribute))):
        if attribute.ref_attr_name:
            name, value = attribute.name, given.get(attribute.ref_attr_name)
            if value and value.type:
                attribute.CopyFrom(value)
                attribute.name = name
            else:
                del node.attribute[at]


def _is_valid(node: onnx.NodeProto, graph: Graph) -> bool:
    """A body that was written for another opset may not fit this one."""
    schema = _schema(node, graph)
    return bool(
        schema
        and len(node.input) <= schema.max_input
        and all(each.name in schema.attributes for each in node.attribute)
    )


def _rename(node: onnx.NodeProto, names: dict[str, str], write: Writer, caller: str) -> None:
    """Gives the values that it makes, at any depth, names of their own."""

    def own(scope: dict[str, str], name: str) -> str:
        return scope[name] if name in scope else scope.setdefault(name, write.name(name))

    node.name = write.name(f"{caller}/{node.op_type}")
    node.input[:] = [names.get(name, name) for name in node.input]
    for body in bodies(node):
        scope = names | {each.name: write.name(each.name) for each in _given(body)}
        for inner in body.node:
            _rename(inner, scope, write, caller)
        for each in (*_given(body), *body.output, *body.value_info):
            each.name = scope.get(each.name, each.name)
    node.output[:] = [own(names, name) for name in node.output]


def _given(body: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto | onnx.TensorProto]:
    yield from body.input
    yield from body.initializer
