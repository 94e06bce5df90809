"""Tells a graph's parameters from its constants. ONNX stores both alike, so this goes by use."""

import re
from collections.abc import Iterator

from outboard_workers.interchange.graph import Graph, Node, reads
from outboard_workers.pytorch.onnx.ops import OPS

#: As the Caffe worker names a layer's learned blobs, and its constants.
CAFFE_BLOB = re.compile(r".*\.\d+", re.S)
_CAFFE_CONSTANT = re.compile(r".*/constant(_\d+)?", re.S)
_PARAMETER_NAME = re.compile(r".*(weight|bias|gamma|beta)", re.S)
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
#: These take a weight only beside something learned: a bias, a layer scale, a class token.
_MIXING = ("Add", "Mul", "Concat")
_REARRANGING = (
    *("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
)


def classify(graph: Graph) -> tuple[list[str], list[str]]:
    """The names of the parameters, and of BatchNorm's statistics, in the file's order."""
    floats = [name for name, array in graph.arrays.items() if "float" in array.dtype.name]
    # Some exporters write every weight as a Constant node.
    stored = [name for name in floats if name not in graph.literals] or floats
    #: For each value that is just one of those, rearranged: which.
    origins = {name: name for name in stored if not _CAFFE_CONSTANT.fullmatch(name)}
    parameters: set[str] = set()
    statistics: set[str] = set()
    learned: set[str] = set()
    for node in graph.nodes:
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
        parameters |= found
        if (found or not learned.isdisjoint(node.inputs)) and node.op not in ("Shape", "Size"):
            learned.update(node.outputs)
    outputs = (origins[value.name] for value in graph.outputs if value.name in origins)
    parameters.update(filter(_is_named_as_a_weight, outputs))
    return (
        [name for name in stored if name in parameters and name not in statistics],
        [name for name in stored if name in statistics],
    )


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
