"""TensorFlowService."""

import tensorflow as tf

from outboard.tensorflow.v1 import tensorflow_pb2 as pb
from outboard_workers.core.runtime.context import Context, Runtime
from outboard_workers.core.runtime.inputs import bind_inputs
from outboard_workers.core.runtime.operations import operation
from outboard_workers.tensorflow import devices
from outboard_workers.tensorflow.model import Model


def _start() -> None:
    # Soft placement would run work meant for a GPU on the CPU, without a word.
    tf.config.set_soft_device_placement(False)


RUNTIME = Runtime("tensorflow", tf.__version__, _start)


@operation
def list_devices(request: pb.ListDevicesRequest, context: Context) -> pb.ListDevicesResponse:
    return pb.ListDevicesResponse(devices=devices.list_devices())


@operation
def load_model(request: pb.LoadModelRequest, context: Context) -> pb.LoadModelResponse:
    device = devices.find_device(request.device).name
    model = Model(context.file(request.archive), device, context.handles.make_room)
    return pb.LoadModelResponse(
        model=context.handles.add(model),
        signatures=model.signatures.values(),
        device=device,
        default_signature=model.default_signature,
    )


@operation
def run_model(request: pb.RunModelRequest, context: Context) -> pb.RunModelResponse:
    model = context.handles.get(request.model, Model)
    signature = model.signature(request.signature)
    outputs = model.run(signature, bind_inputs(signature.inputs, request.inputs, context))
    return pb.RunModelResponse(outputs=context.results(outputs, request.keep_outputs))
