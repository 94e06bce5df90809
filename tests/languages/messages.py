"""Requests that several tests send."""

import numpy as np

from outboard._client.arrays import as_array
from outboard.pytorch.v1 import pytorch_pb2, training_pb2
from outboard.v1 import tensor_pb2
from outboard.wire import tensors


def by_value(values, name=""):
    dtype, array = as_array(values)
    data = bytes(tensors.encode(array))
    return tensor_pb2.Tensor(name=name, dtype=dtype, shape=array.shape, data=data)


def noise(size):
    return by_value(np.random.default_rng(size).integers(0, 256, size, np.uint8))


SMALL = noise(3)
#: More than a default gRPC message holds, and not a whole number of chunks.
LARGE = noise((5 << 20) + 17)
CREATE = tensor_pb2.CreateTensorRequest(copy_of=SMALL)


def linear_model(puppet, features=4):
    layers = [{"linear": {"out_features": 2}}]
    request = pytorch_pb2.BuildModelRequest(input_shape=[features], layers=layers)
    return puppet.call(request).info.model


def sgd(puppet, model):
    request = training_pb2.CreateOptimizerRequest(model=model, options={"sgd": {"lr": 0.1}})
    return puppet.call(request).optimizer


def steps_taken(puppet, optimizer):
    return puppet.call(training_pb2.GetOptimizerStateRequest(optimizer=optimizer)).steps
