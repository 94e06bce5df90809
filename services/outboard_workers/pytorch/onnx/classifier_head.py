"""Changes to the end of a classifier: dropping its Softmax, and replacing its last layer."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx
import torch

from outboard.errors import InvalidArgumentError
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import listing
from outboard_workers.interchange.graph import Graph, Node
from outboard_workers.pytorch.onnx.rewrites import SHAPE_INPUTS, Draft

#: Of a new layer's weights. It is small, since a Caffe net's features may be in the hundreds.
_DEVIATION = 0.001
_SOFTMAXES = ("Softmax", "LogSoftmax")
_RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
#: Ops that may follow the last layer. Each input's number is what leaves a class's score alone.
_NEUTRAL: dict[str, tuple[float, ...]] = {
    "Add": (0, 0),
    "Sub": (0, 0),
    "Mul": (1, 1),
    "Div": (1, 1),
    "PRelu": (0, 0.25),
    "BatchNormalization": (0, 1, 0, 0, 1),
    **dict.fromkeys((*_SOFTMAXES, *_RESHAPING, "Cast", "Dropout", "Pad", "Resize", "Slice"), ()),
    **dict.fromkeys(("Clip", "LeakyRelu", "Relu", "Sigmoid", "Tanh", "ReduceMean"), ()),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"), ()),
}


def made_by(graph: Graph, op: str) -> list[str]:
    """The outputs that this op makes."""
    draft = Draft(graph)
    ends = ((value.name, _under_reshaping(draft, value.name)) for value in graph.outputs)
    return [name for name, path in ends if path and draft.nodes[path[-1]].op == op]


def with_logits(graph: Graph) -> Graph:
    """An output that a Softmax makes gives way to that Softmax's input."""
    draft, found = Draft(graph), False
    for place, value in enumerate(graph.outputs):
        path = _under_reshaping(draft, value.name)
        if not (path and (softmax := draft.nodes[path[-1]]).op in _SOFTMAXES):
            continue
        found = True
        if path[1:]:
            draft.rewrite(path[-2], [softmax.inputs[0], *draft.nodes[path[-2]].inputs[1:]])
        else:
            draft.outputs[place] = onnx.ValueInfoProto(name=softmax.inputs[0], type=value.type)
    if not found:
        raise InvalidArgumentError(
            f"no Softmax makes {listing(value.name for value in graph.outputs)}, so there is none "
            "to take off; leave out logits, or name the outputs that you want"
        )
    return draft.finish()


def with_classes(
    graph: Graph, classes: int, make_room: Callable[[int], None]
) -> tuple[Graph, list[str]]:
    """With a new last layer, drawn from PyTorch's random state. Also the names of its arrays."""
    if len(graph.outputs) != 1:
        raise InvalidArgumentError(
            f"the model has the outputs {listing(value.name for value in graph.outputs)}; name "
            "the one whose last layer is to be replaced"
        )
    draft, output = Draft(graph), graph.outputs[0].name
    path = list(_upstream(draft, output, lambda node: node.op in _NEUTRAL))
    if not path or (layer := draft.nodes[path[-1]]).op not in _LAYERS:
        end = draft.nodes[path[-1]] if path else None
        raise _irreplaceable(f"{output!r} comes from {_called(end) if end else 'no node'}")
    at, position, axis = _weight_of(draft, path[-1])
    weight = draft.arrays[draft.nodes[at].inputs[position]]
    old, shape = weight.shape[axis], _resized(weight, axis, classes)
    make_room(weight.nbytes // max(old, 1) * classes)
    new = [draft.put(at, position, (torch.randn(shape) * _DEVIATION).numpy().astype(weight.dtype))]
    # SqueezeNet rectifies its scores, and a class that started below zero would never learn.
    bias = float(any(draft.nodes[at].op == "Relu" for at in path))
    for at in reversed(path):
        node = draft.nodes[at]
        numbers = {2: bias} if node is layer else dict(enumerate(_NEUTRAL.get(node.op, ())))
        for position, name in enumerate(node.inputs):
            array = draft.arrays.get(name)
            if position == SHAPE_INPUTS.get(node.op) and name:
                _recount(draft, at, position, old, classes)
            elif position in numbers and array is not None and array.ndim and array.size == old:
                shape = _resized(array, array.shape.index(old), classes)
                new.append(draft.put(at, position, np.full(shape, numbers[position], array.dtype)))
    draft.trainable.update(dict.fromkeys(new, True))
    draft.forget_sizes()
    return draft.finish(), new


def _upstream(draft: Draft, name: str, passes: Callable[[Node], bool]) -> Iterator[int]:
    """The nodes behind a value, up to the first that does not pass, or that joins two."""
    while name in draft.makers:
        yield (at := draft.makers[name])
        node = draft.nodes[at]
        operands = node.inputs[: len(_NEUTRAL.get(node.op, ())) or 1]
        computed = [each for each in operands if each not in draft.arrays]
        if not passes(node) or len(computed) != 1:
            return
        (name,) = computed


def _under_reshaping(draft: Draft, name: str) -> list[int]:
    return list(_upstream(draft, name, lambda node: node.op in _RESHAPING))


def _weight_of(draft: Draft, at: int) -> tuple[int, int, int]:
    """The node and the input that read a layer's weight, and the weight's axis of classes."""
    layer = draft.nodes[at]
    if layer.attributes.get("group", 1) != 1:
        raise _irreplaceable(f"{_called(layer)} has groups")
    classes_first = layer.op == "Conv" or bool(layer.attributes.get("transB"))
    position, maker = 1, draft.makers.get(layer.inputs[1])
    if maker is not None and draft.nodes[maker].op == "Transpose" and "Conv" not in layer.op:
        at, position, classes_first = maker, 0, not classes_first
    weight = draft.arrays.get(draft.nodes[at].inputs[position])
    if weight is None or not (weight.ndim > 2 if "Conv" in layer.op else weight.ndim == 2):
        raise _irreplaceable(f"{_called(layer)} has no stored matrix or filters")
    return at, position, 0 if classes_first else 1


def _recount(draft: Draft, at: int, position: int, old: int, classes: int) -> None:
    """Change the number of classes in a shape, which may be a Concat of its parts."""
    maker = draft.makers.get(draft.nodes[at].inputs[position])
    places = [(at, position)]
    if maker is not None and draft.nodes[maker].op == "Concat":
        places = [(maker, part) for part in range(len(draft.nodes[maker].inputs))]
    adapts = False
    for reader, part in places:
        sizes = draft.arrays.get(draft.nodes[reader].inputs[part])
        if sizes is None:
            adapts = True
            continue
        # The first size of all is the batch's, unless it is the only one.
        skipped = int((reader, part) == places[0] and (len(places) > 1 or sizes.size > 1))
        if found := np.flatnonzero(sizes[skipped:] == old).tolist():
            sizes = sizes.copy()
            sizes[skipped + found[0]] = classes
            draft.put(reader, part, sizes)
            return
        adapts |= bool((sizes[skipped:] <= 0).any())
    if not adapts:
        raise _irreplaceable(f"{_called(draft.nodes[at])} splits its {old} classes up")


def _resized(array: Array, axis: int, size: int) -> tuple[int, ...]:
    return (*array.shape[:axis], size, *array.shape[axis + 1 :])


def _called(node: Node) -> str:
    return f"the {node.op} node {node.name!r}"


def _irreplaceable(why: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the last layer cannot be replaced, because {why}; name an output that a Gemm, a MatMul "
        "or a convolution makes"
    )
