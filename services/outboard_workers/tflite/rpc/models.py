"""TfLiteService."""

from outboard.tflite.v1 import tflite_pb2 as pb
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import operation
from outboard_workers.litert.base import quantization
from outboard_workers.tflite.model.inputs import bind
from outboard_workers.tflite.model.model import Model, Runnable


@operation
def load_model(request: pb.LoadModelRequest, context: Context) -> pb.LoadModelResponse:
    model = Model(context.file(request.file), request.options)
    return pb.LoadModelResponse(
        model=context.handles.add(model),
        subgraphs=[each.describe() for each in model.file.subgraphs],
        signatures=[each.describe() for each in model.file.signatures],
    )


@operation
def run_model(request: pb.RunModelRequest, context: Context) -> pb.RunModelResponse:
    model = context.handles.get(request.model, Runnable)  # type: ignore[type-abstract]
    interface = model.interface(request.signature)
    inputs = bind(interface, request.inputs, context, request.resize, request.quantize)
    outputs = []
    for info, array in zip(interface.outputs, model.run(inputs, request.signature), strict=True):
        if request.dequantize and quantization.is_quantized(info):
            array = quantization.dequantize(array, info)
        outputs.append(context.result(array, info.spec.name, request.keep_outputs))
    return pb.RunModelResponse(outputs=outputs)


@operation
def reset_model(request: pb.ResetModelRequest, context: Context) -> pb.ResetModelResponse:
    context.handles.get(request.model, Runnable).reset()  # type: ignore[type-abstract]
    return pb.ResetModelResponse()


@operation
def inspect_model(request: pb.InspectModelRequest, context: Context) -> pb.InspectModelResponse:
    file = context.handles.get(request.model, Model).file
    subgraph = file.subgraph(request.subgraph)
    response = pb.InspectModelResponse(
        tensors=subgraph.tensors, description=file.description, metadata=file.metadata
    )
    for (op, version), node in zip(subgraph.codes, subgraph.graph.nodes, strict=True):
        response.nodes.add(op=op, version=version, **node._asdict())
    return response


@operation
def read_tensor(request: pb.ReadModelTensorRequest, context: Context) -> pb.ReadModelTensorResponse:
    array = context.handles.get(request.model, Model).read_tensor(request.tensor)
    return pb.ReadModelTensorResponse(tensor=context.result(array))
