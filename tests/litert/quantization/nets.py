"""Small float .tflite files, written node by node."""

import numpy as np

from outboard_workers.litert.formats import packing
from outboard_workers.litert.formats.editable import (
    EditableModel,
    Node,
    Signature,
    Subgraph,
    Tensor,
    options,
)

STRIDES = {"strideW": 1, "strideH": 1}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


class Net:
    def __init__(self):
        self.graph = Subgraph([], [], [])

    def input(self, name, *shape, dtype="float32"):
        self.graph.inputs.append(Tensor(name, dtype, shape))
        return self.graph.inputs[-1]

    def add(self, op, *inputs, name="", shape=None, dtype="float32", count=1, version=1, **kinds):
        """Arrays become constants. ``Add={...}`` gives its options."""
        name = name or f"{op.lower()}_{len(self.graph.nodes)}"
        inputs = [
            Tensor.constant(f"{name}_{n}", each)
            if isinstance(each, np.ndarray | np.generic)
            else each
            for n, each in enumerate(inputs)
        ]
        shape = inputs[0].shape if shape is None else shape
        outputs = [Tensor(name + "'" * n, dtype, tuple(shape)) for n in range(count)]
        chosen = next((options(kind, **fields) for kind, fields in kinds.items()), None)
        self.graph.nodes.append(Node(op, inputs, outputs, chosen, version))
        return outputs[0]

    def conv(self, x, name, weights=None, bias=None):
        """1x1, by default with random weights that keep the size of the values."""
        depth, seed = x.shape[-1], len(self.graph.nodes)
        weights = normal(depth, depth, seed=seed) / depth**0.5 if weights is None else weights
        bias = normal(len(weights), seed=seed) / 10 if bias is None else bias
        shape, filters = (*x.shape[:-1], len(weights)), np.float32(weights)[:, None, None]
        name = f"{name}/BiasAdd;{name}/Conv2D"
        return self.add("CONV_2D", x, filters, bias, name=name, shape=shape, Conv2D=STRIDES)

    def dense(self, x, name, weights):
        shape, kept = (*x.shape[:-1], len(weights)), {"keepNumDims": True}
        weights, name = np.float32(weights), f"{name}/MatMul"
        return self.add(
            "FULLY_CONNECTED", x, weights, None, name=name, shape=shape, FullyConnected=kept
        )

    def silu(self, x):
        return self.add("MUL", x, self.add("LOGISTIC", x), Mul={})

    def model(self, *outputs):
        self.graph.outputs = list(outputs or self.graph.nodes[-1].outputs)
        inputs = {f"in_{tensor.name}": tensor for tensor in self.graph.inputs}
        named = {f"out_{n}": tensor for n, tensor in enumerate(self.graph.outputs)}
        return EditableModel([self.graph], [Signature("serve", 0, inputs, named)])

    def file(self, *outputs):
        return packing.pack(self.model(*outputs))
