"""Tells a graph's parameters from its constants, by the file's record or else by their use."""

import re
from collections.abc import Iterator, Sequence

from outboard.wire.tensors import Array
from outboard_workers.interchange.graph import Graph, Node, reads
from outboard_workers.interchange.reading import subgraph
from outboard_workers.interchange.recurrent import RECURRENT
from outboard_workers.interchange.subgraphs import bodies
from outboard_workers.pytorch.onnx.ops import OPS

#: As the Caffe worker names a layer's learned blobs, and its constants.
CAFFE_BLOB = re.compile(r".*\.\d+", re.S)
_CAFFE_CONSTANT = re.compile(r".*/constant(_\d+)?", re.S)
_PARAMETER_NAME = re.compile(r".*(weight|bias|gamma|beta)", re.S)
#: As a layer calls its own, where a fixed ``class_weight`` or ``position_bias`` has more.
_LAYER_PARAMETER_NAME = re.compile(r"(.*[./])?(weight|bias|gamma|beta)", re.S)
#: Where a BatchNormalization takes its mean and its variance.
STATISTICS = (3, 4)

#: The inputs at which each op takes weights.
_WEIGHTED = {
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "Gemm": (0, 1, 2),
    "MatMul": (0, 1),
    "Einsum": (0, 1),
    "PRelu": (1,),
    "BatchNormalization": (1, 2),
    "GroupNormalization": (1, 2),
    "InstanceNormalization": (1, 2),
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
}
#: Beside something learned, these take a bias, a layer scale or a class token, or a fixed table.
_MIXING = ("Add", "Mul", "Concat")
_BIASED = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_REARRANGING = (
    *("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
)


def classify(graph: Graph) -> tuple[dict[str, bool], list[str]]:
    """Whether each parameter is trainable, and BatchNorm's statistics, in the file's order.

    An array that may or may not have been learned is a frozen parameter, for the user to decide.
    """
    floats = [name for name, array in graph.arrays.items() if "float" in array.dtype.name]
    # Some exporters write every weight as a Constant node.
    stored = [name for name in floats if name not in graph.literals] or floats
    #: For each value that is just one of those, rearranged: which.
    origins = {name: name for name in stored if not _CAFFE_CONSTANT.fullmatch(name)}
    #: Those that stand where a parameter could, and those that belong to a recognized layer.
    possible, recognized, statistics = set[str](), set[str](), set[str]()
    #: The values that depend on a possible parameter, and on the numbers in the inputs.
    learned, fed = set[str](), {value.name for value in graph.inputs}
    #: The outputs of layers that have no bias yet.
    unbiased = set[str]()
    nodes = list(_in_running_order(graph))
    for node in nodes:
        if node.op in _REARRANGING and node.inputs[0] in origins:
            origins.update(dict.fromkeys(node.outputs, origins[node.inputs[0]]))
            continue
        operands = {at: origins[name] for at, name in enumerate(node.inputs) if name in origins}
        if node.op == "BatchNormalization":
            statistics.update(operands[at] for at in STATISTICS if at in operands)
        found = set(_weights(graph, node, operands, not learned.isdisjoint(node.inputs)))
        settings = {node.inputs[at] for at in OPS[node.op].settings if at < len(node.inputs)}
        data = (origins[name] for name in {*reads(node.proto)} - settings if name in origins)
        found.update(filter(_is_named_as_a_weight, data))
        possible |= found
        own = {operands[at] for at in _WEIGHTED.get(node.op, ()) if at in operands}
        if node.op == "Gather" and node.inputs[1] in fed:  # An embedding, not a table of positions.
            own = found
        elif node.op == "Add" and not unbiased.isdisjoint(node.inputs):
            own = {name for name in found if _is_vector(graph.arrays[name])}
        recognized |= own | {name for name in found if _is_layer_parameter(name, node, graph)}
        if own and node.op in _BIASED and not any(node.inputs[2:]):
            unbiased.update(node.outputs)
        if node.op not in ("Shape", "Size"):
            learned.update(node.outputs if found or not learned.isdisjoint(node.inputs) else ())
            fed.update(() if fed.isdisjoint(reads(node.proto)) else node.outputs)
    recognized |= (recurrent := _recurrent_weights(nodes) & set(stored))
    possible |= recurrent
    outputs = (origins[value.name] for value in graph.outputs if value.name in origins)
    possible.update(filter(_is_named_as_a_weight, outputs))
    recorded = {name for name in origins if graph.trainable.get(name)}
    wanted = (possible | recorded) - statistics
    parameters = {
        name: graph.trainable.get(name, name in recognized or bool(CAFFE_BLOB.fullmatch(name)))
        for name in stored
        if name in wanted
    }
    return parameters, [name for name in stored if name in statistics]


def _in_running_order(graph: Graph) -> Iterator[Node]:
    """With the nodes of subgraphs, whose weights are the main graph's."""
    for node in graph.nodes:
        for body in bodies(node.proto):
            yield from _in_running_order(subgraph(body, graph.opset))
        yield node


def _recurrent_weights(nodes: Sequence[Node]) -> set[str]:
    """Exporters cut a layer's weights up, and join the pieces in ONNX's order of the gates."""
    found = set[str]()
    for node in reversed(nodes):
        if node.op in RECURRENT:
            found.update(node.inputs[1:4], node.inputs[7:])
        elif node.op in ("Concat", *_REARRANGING) and not found.isdisjoint(node.outputs):
            found.update(node.inputs if node.op == "Concat" else node.inputs[:1])
    return found


def _weights(
    graph: Graph, node: Node, operands: dict[int, str], follows_learning: bool
) -> Iterator[str]:
    for position, name in operands.items():
        array = graph.arrays[name]
        if position in _WEIGHTED.get(node.op, ()):
            yield name
        elif name in graph.literals or not (abs(array) < 1e30).all():  # A mask, in the second case.
            continue
        elif (node.op == "Gather" and array.ndim > 1) or (
            node.op in _MIXING and follows_learning and array.ndim
        ):
            yield name


def _is_named_as_a_weight(name: str) -> bool:
    return bool(CAFFE_BLOB.fullmatch(name) or _PARAMETER_NAME.fullmatch(name))


def _is_layer_parameter(name: str, node: Node, graph: Graph) -> bool:
    """Of an embedding, or of a normalization that is spelt out in simpler ops."""
    fits = node.op == "Gather" or (node.op in ("Add", "Mul") and _is_vector(graph.arrays[name]))
    return fits and bool(_LAYER_PARAMETER_NAME.fullmatch(name))


def _is_vector(array: Array) -> bool:
    return bool(array.ndim) and array.size == max(array.shape)
