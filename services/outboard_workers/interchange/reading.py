"""Reads an ONNX file into a graph of one recent opset, whatever wrote it."""

import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO, TypeVar

import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError, Message

from outboard.errors import InvalidModelError, LimitExceededError, UnsupportedError
from outboard.wire.onnx_files import onnx_members
from outboard_workers.core.common.archives import FREE_BYTES, check_expansion
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.interchange import quantized, trainable
from outboard_workers.interchange.batched_scan import as_loops
from outboard_workers.interchange.branches import with_known_branches
from outboard_workers.interchange.graph import Graph, Node, captured, in_order, op_name
from outboard_workers.interchange.subgraphs import all_nodes, hoist_weights
from outboard_workers.interchange.values import ExternalData, array_of, constant_value

#: Older graphs are upgraded to this, so that a translation need not know their ops.
OLDEST_OPSET = 17
MAX_NODES = 100_000  # Limit: Nodes in an ONNX graph (LIMIT_EXCEEDED)
_HIDDEN_DOMAIN = "outboard.unknown"
#: Free text, which may be in its author's own encoding.
_REMARKS = ("doc_string", "metadata_props", "producer_name", "producer_version")
_Part = TypeVar("_Part", onnx.NodeProto, onnx.ValueInfoProto)


def read(
    path: Path, outputs: Sequence[str] = (), *, folder: Path | None = None, upgrade: bool = True
) -> Graph:
    """The part of a model that ``outputs`` depend on, which may be any of its values.

    ``path`` is an ONNX file, or a zip archive of one and its external data. ``folder`` is where
    a bare file's external data may be. Without ``upgrade``, the graph keeps the file's opset.
    """
    with _opened(path, folder) as (content, external):
        hoist_weights((model := parse(content)).graph)
        graph = _graph(model, external)
        graph = replace(graph, trainable=trainable.read(model)).cut(outputs)
        del model  # It holds the weights a second time.
    _check(graph)
    return upgraded(graph) if upgrade else graph


def upgraded(graph: Graph) -> Graph:
    """In a recent opset, with quantized ops in one form, and no If that shapes have decided."""
    graph = _upgraded(as_loops(graph)) if graph.opset < OLDEST_OPSET else graph
    return with_known_branches(quantized.in_qdq_form(graph))


def subgraph(body: onnx.GraphProto, opset: int) -> Graph:
    """A node's body. After its own inputs come the outer values that it uses."""
    model = onnx.ModelProto(graph=body, opset_import=[onnx.helper.make_opsetid("", opset)])
    model.graph.input.extend(onnx.ValueInfoProto(name=name) for name in captured(body))
    _check(graph := _graph(model, None).cut())
    return graph


@contextmanager
def _opened(path: Path, folder: Path | None) -> Iterator[tuple[bytes, ExternalData]]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
    if not zipped:
        beside = {each.name: each for each in folder.iterdir()} if folder else {}
        size = sum(each.stat().st_size for each in beside.values())
        yield path.read_bytes(), _external(lambda name: beside[name].open("rb"), size)
        return
    with failing_as(InvalidModelError, "the archive is damaged"), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_expansion(path, size)
        if len(models := onnx_members(archive)) != 1:
            raise InvalidModelError(f"the archive must hold one .onnx file, not {len(models)}")
        home = PurePosixPath(models[0]).parent
        yield archive.read(models[0]), _external(lambda name: archive.open(str(home / name)), size)


def _external(open_file: Callable[[str], IO[bytes]], stored_bytes: int) -> ExternalData:
    left = FREE_BYTES + 2 * stored_bytes  # Many tensors could name the same bytes.

    def data(location: str, offset: int, length: int | None) -> bytes:
        nonlocal left
        try:
            file = open_file(str(PurePosixPath(location)))
        except KeyError:
            raise InvalidModelError(
                f"the model keeps its weights in {location!r}, which did not come with it; "
                "send a zip archive of both files"
            ) from None
        with file:
            file.seek(offset)
            content = file.read(left + 1 if length is None else min(max(length, 0), left + 1))
        if (left := left - len(content)) < 0:
            raise LimitExceededError("the tensors take over twice the size of their external data")
        return content

    return data


def parse(content: bytes) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        raise InvalidModelError("the file is not ONNX, or is cut short") from None
    if not model.graph.output:
        raise InvalidModelError("the file is not ONNX, or its graph has no outputs")
    _count(len(model.graph.node))
    _check_names(model)
    named: list[onnx.OperatorSetIdProto | onnx.NodeProto] = [*model.opset_import, *model.graph.node]
    for each in named:
        if each.domain == "ai.onnx":
            each.domain = ""
    if model.functions:
        _count_calls(model)
        with failing_as(InvalidModelError, "the ONNX model's functions cannot be inlined"):
            model = onnx.inliner.inline_local_functions(model)
    return model


def _check_names(message: Message) -> None:
    """protobuf hands over a string that is not UTF-8 as bytes."""
    for field, value in message.ListFields():
        if field.name in _REMARKS or field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        for each in [value] if isinstance(value, str | bytes | Message) else value:
            if isinstance(each, Message):
                _check_names(each)
            elif isinstance(each, bytes):
                raise InvalidModelError(f"{field.full_name} {each[:80]!r} is not UTF-8")


def _count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise LimitExceededError(f"the ONNX graph has over {MAX_NODES:,} nodes")


def _count_calls(model: onnx.ModelProto) -> None:
    """Functions that call each other could inline to any size."""
    bodies: dict[tuple[str, str], list[onnx.NodeProto]] = {}
    for function in model.functions:
        bodies.setdefault((function.domain, function.name), []).extend(function.node)
    pending, seen = list(model.graph.node), 0
    while pending:
        node = pending.pop()
        pending.extend(bodies.get((node.domain, node.op_type), ()))
        pending.extend(inner for attribute in node.attribute for inner in attribute.g.node)
        _count((seen := seen + 1) + len(pending))


def _graph(model: onnx.ModelProto, external: ExternalData | None) -> Graph:
    opsets = {each.domain: each.version for each in model.opset_import}
    if not 0 < (opset := opsets.pop("", OLDEST_OPSET)) <= onnx.defs.onnx_opset_version():
        raise UnsupportedError(
            f"the model is of ONNX opset {opset}, and this worker knows 1 to "
            f"{onnx.defs.onnx_opset_version()}; export it with one of those"
        )
    source = model.graph
    if source.sparse_initializer:
        raise UnsupportedError("the ONNX graph has sparse weights; export it with dense ones")
    arrays = {tensor.name: array_of(tensor, external) for tensor in source.initializer}
    inputs = [_copy(value) for value in source.input if value.name not in arrays]
    nodes, literals = [], {}
    for node in in_order(source.node, [*arrays, *(value.name for value in inputs)]):
        if op_name(node) == "Constant" and (value := constant_value(node, external)) is not None:
            literals[node.output[0]] = value
        else:
            nodes.append(Node.of(_copy(node), opset))
    outputs = [_copy(value) for value in source.output]
    return Graph(
        source.name, opset, nodes, inputs, outputs, arrays | literals, frozenset(literals), opsets
    )


def _copy(part: _Part) -> _Part:
    """A part of a message would keep the whole file in memory."""
    return type(part).FromString(part.SerializeToString())


def _check(graph: Graph) -> None:
    """Holds the nodes to their ops' schemas. A translation refuses the ops that have none."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": graph.opset}
    for node in graph.nodes:
        has_subgraph = any(attribute.HasField("g") for attribute in node.proto.attribute)
        if onnx.defs.has(node.op) and not has_subgraph:
            with failing_as(InvalidModelError, f"the {node.op} node {node.name!r} is not valid"):
                onnx.checker.check_node(node.proto, context)


def _upgraded(graph: Graph) -> Graph:
    upgraded = _graph(_converted(graph.skeleton()[0], graph.opset), None)
    added = upgraded.arrays.keys() - graph.arrays.keys()
    return replace(
        graph,
        opset=OLDEST_OPSET,
        nodes=upgraded.nodes,
        arrays={**graph.arrays, **{name: upgraded.arrays[name] for name in sorted(added)}},
        literals=graph.literals | added,
    ).cut()


def _converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """ONNX's converter passes over other domains, so ops that it does not know hide in one.

    An importer then names them, together with all else that it lacks.
    """
    nodes = list(all_nodes(model.graph.node))
    unknown = dict.fromkeys(op_name(node) for node in nodes if not onnx.defs.has(op_name(node)))
    for node in nodes:
        if not node.domain and node.op_type in unknown:
            node.domain = _HIDDEN_DOMAIN
    imported = {each.domain for each in model.opset_import}
    for domain in sorted({node.domain for node in nodes} - imported):
        model.opset_import.add(domain=domain, version=1)
    try:
        model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except MemoryError:
        raise
    except Exception as error:
        # Its messages start with a place in its source, and a failed condition.
        reason = re.sub(r"^.*(Assertion `.*?` failed|\[\w+Error\]):? *", "", str(error), flags=re.S)
        others = f"; it also has ops that ONNX does not define: {', '.join(unknown)}"
        raise UnsupportedError(
            f"ONNX cannot upgrade this graph from opset {opset} ({reason.strip()}); export it "
            f"with opset {OLDEST_OPSET} or later{others if unknown else ''}"
        ) from None
    for node in all_nodes(model.graph.node):
        if node.domain == _HIDDEN_DOMAIN:
            node.domain = ""
    return model
