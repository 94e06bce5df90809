"""Small models, written node by node. The stock interpreter works out their shapes."""

import numpy as np

from outboard_workers.litert.formats import editable, packing
from outboard_workers.litert.formats.editable import (
    EditableModel,
    Node,
    Quantization,
    Signature,
    Subgraph,
    Tensor,
)
from outboard_workers.litert.runner import Runner

SAME, VALID = 0, 1


class Net:
    def __init__(self, seed=0):
        self.random, self.inputs, self.nodes, self.subgraphs = (
            np.random.default_rng(seed),
            [],
            [],
            [],
        )
        #: Values for inputs, where random ones will not do.
        self.given = {}

    def input(self, shape, dtype="float32", quantization=None, dynamic=False):
        tensor = Tensor(f"x{len(self.inputs)}", dtype, tuple(shape), quantization)
        tensor.signature = (-1, *shape[1:]) if dynamic else None
        self.inputs.append(tensor)
        return tensor

    def add(self, op, *inputs, options=None, outputs=1, **changes):
        """A list is an int32 constant. ``options`` are the kind and its fields."""
        inputs = [
            each if each is None or isinstance(each, Tensor) else constant(each) for each in inputs
        ]
        like = next((each for each in inputs if each and not each.is_constant), inputs[0])
        results = [
            like.like(f"y{len(self.nodes)}_{n}", shape=(), **changes) for n in range(outputs)
        ]
        settings = options and editable.options(options[0], **dict(*options[1:]))
        self.nodes.append(Node(op, inputs, results, settings))
        return results[0] if outputs == 1 else results

    def model(self, *outputs):
        graph = Subgraph(self.inputs, list(outputs or self.nodes[-1].outputs), self.nodes)
        ports = [{f"port_{t.name}": t for t in side} for side in (graph.inputs, graph.outputs)]
        model = EditableModel([graph, *self.subgraphs], [Signature("serve", 0, *ports)])
        runner, shapes = Runner(packing.pack(model), keep=True), []
        computed = {n: each for n, each in enumerate(graph.tensors()) if not each.is_constant}
        for times in (1, 2):
            runner.run(self.sample(times))
            shapes.append([runner.tensor(n).shape for n in computed])
        for tensor, shape, doubled in zip(computed.values(), *shapes, strict=True):
            declared = tuple(
                n if n == other else -1 for n, other in zip(shape, doubled, strict=True)
            )
            tensor.shape, tensor.signature = shape, declared if -1 in declared else None
        return model

    def file(self, *outputs):
        return packing.pack(self.model(*outputs))

    def sample(self, times=1):
        """With each dynamic axis this many times its declared size."""
        inputs = {}
        for each in self.inputs:
            shape = (each.shape[0] * times, *each.shape[1:]) if each.is_dynamic else each.shape
            inputs[each.name] = self.given.get(each, self.values)(shape, each.dtype)
        return inputs

    def values(self, shape, dtype="float32"):
        if dtype == "float32":
            return np.asarray(self.random.uniform(-8, 8, shape), dtype)
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(self.random.integers(low, high, shape, endpoint=True), dtype)

    def convolution(self, x, channels):
        """In float, to stand for the part of a model that every target takes."""
        weights = constant(self.values((channels, 3, 3, channels)) / (20 * channels), "float32")
        bias = constant(self.values([channels]) / 8, "float32")
        return self.add("CONV_2D", x, weights, bias, options=("Conv2D", STEP))


STEP = {"padding": SAME, "strideH": 1, "strideW": 1}


def constant(values, dtype="int32", quantization=None):
    return Tensor.constant("constant", np.asarray(values, dtype), quantization)


def scaled(scale, zero_point=0):
    return Quantization.of(scale, zero_point)
