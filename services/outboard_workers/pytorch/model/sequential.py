"""Builds a torch.nn.Sequential from a list of layer messages."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from outboard.errors import InvalidArgumentError, LimitExceededError
from outboard.pytorch.v1.layers_pb2 import Layer
from outboard.wire.tensors import element_count
from outboard_workers.core.common.inputs import choose
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.base.arrays import spec_of
from outboard_workers.pytorch.model.modules import Layers

MAX_LAYERS = 1000  # Limit: Layers in a built model (LIMIT_EXCEEDED)
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "softmax": partial(nn.Softmax, dim=1),
    "log_softmax": partial(nn.LogSoftmax, dim=1),
}


def build(
    input_shape: Sequence[int],
    layers: Sequence[Layer],
    device: torch.device,
    make_room: Callable[[int], None],
) -> Layers:
    takes_indices = bool(layers) and layers[0].HasField("embedding")
    if not (layers and (input_shape or takes_indices) and element_count(input_shape)):
        raise InvalidArgumentError("a model needs layers, and the shape of one example")
    if len(layers) > MAX_LAYERS:
        raise LimitExceededError(f"a model built from a list has at most {MAX_LAYERS} layers")
    # First on the meta device, which finds the sizes and allocates nothing.
    dtype = torch.int64 if takes_indices else torch.float32
    value = example = torch.empty((2, *input_shape), dtype=dtype, device="meta")
    makers, nbytes = [], 0
    for position, layer in enumerate(layers):
        problem = f"layer {position} does not fit its input of shape {list(value.shape[1:])}"
        with failing_as(InvalidArgumentError, problem), torch.device("meta"):
            makers.append(_maker(layer, value.shape))
            module = makers[-1]()
            value = module(value)
        nbytes += sum(tensor.nbytes for tensor in module.state_dict().values())
    make_room(nbytes)
    takes, gives = spec_of("input", example), spec_of("output", value)
    takes.shape[0] = gives.shape[0] = -1
    return Layers(nn.Sequential(*(make() for make in makers)).to(device), takes, gives)


def _maker(layer: Layer, shape: torch.Size) -> Callable[[], nn.Module]:
    kind = layer.WhichOneof("kind")
    if not kind:
        raise ValueError("it has no kind")
    settings = getattr(layer, kind)
    if kind == "activation":
        return choose(_ACTIVATIONS, settings.name, "activation")
    given: dict[str, Any] = {field.name: value for field, value in settings.ListFields()}

    def spatial(stem: str, least: int = 1) -> Any:
        axes = len(shape) - 2
        if not least <= axes <= 3:
            raise ValueError(f"it takes channels and {least} to 3 more dimensions")
        return getattr(nn, f"{stem}{max(axes, 1)}d")

    constructors: dict[str, Callable[[], nn.Module]] = {
        "linear": lambda: nn.Linear(shape[-1], **given),
        "conv": lambda: spatial("Conv")(shape[1], **given),
        "batch_norm": lambda: spatial("BatchNorm", least=0)(shape[1], **given),
        "layer_norm": lambda: nn.LayerNorm(shape[-1], **given),
        "max_pool": lambda: spatial("MaxPool")(**given),
        "avg_pool": lambda: spatial("AvgPool")(**given),
        "global_avg_pool": lambda: spatial("AdaptiveAvgPool")(1),
        "flatten": nn.Flatten,
        "dropout": lambda: nn.Dropout(**given),
        "embedding": lambda: nn.Embedding(**given),
    }
    return constructors[kind]
