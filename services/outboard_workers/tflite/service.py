"""TfLiteService."""

import ai_edge_litert

from outboard.errors import InvalidArgumentError
from outboard.tflite.v1 import tflite_pb2 as pb
from outboard_workers.core.runtime.context import Context, Runtime
from outboard_workers.core.runtime.inputs import bind_inputs, choose
from outboard_workers.core.runtime.operations import operation
from outboard_workers.tflite.model import Model
from outboard_workers.tflite.partition import Mode, partition

RUNTIME = Runtime("ai-edge-litert", ai_edge_litert.__version__)

_MODES = {
    pb.PARTITION_MODE_UNSPECIFIED: Mode.GREEDY,
    pb.PARTITION_MODE_GREEDY: Mode.GREEDY,
    pb.PARTITION_MODE_IN_ORDER: Mode.IN_ORDER,
    pb.PARTITION_MODE_SINGLE_NODE: Mode.SINGLE_NODE,
}


@operation
def load_model(request: pb.LoadModelRequest, context: Context) -> pb.LoadModelResponse:
    model = Model(context.file(request.file))
    return pb.LoadModelResponse(
        model=context.handles.add(model),
        subgraphs=model.subgraphs,
        signatures=model.signatures.values(),
    )


@operation
def run_model(request: pb.RunModelRequest, context: Context) -> pb.RunModelResponse:
    model = context.handles.get(request.model, Model)
    if request.signature:
        signature = choose(model.signatures, request.signature, "signature")
        inputs = bind_inputs(signature.inputs, request.inputs, context)
        outputs = model.run_signature(signature, inputs)
    else:
        specs = model.subgraphs[0].inputs
        outputs = model.run(bind_inputs(specs, request.inputs, context, model.input_aliases))
    return pb.RunModelResponse(outputs=context.results(outputs, request.keep_outputs))


@operation
def partition_model(request: pb.PartitionRequest, context: Context) -> pb.PartitionResponse:
    if request.mode not in _MODES:
        raise InvalidArgumentError(f"there is no partition mode {request.mode}")
    if request.HasField("model"):
        model = context.handles.get(request.model, Model)
    else:
        model = Model(context.file(request.file, "the model"))
    response = pb.PartitionResponse()
    for subset in partition(model.graph(request.subgraph), request.nodes, _MODES[request.mode]):
        response.subsets.add(
            type=pb.NodeSubset.TYPE_PARTITION
            if subset.delegated
            else pb.NodeSubset.TYPE_NON_PARTITION,
            nodes=subset.nodes,
            input_tensors=subset.input_tensors,
            output_tensors=subset.output_tensors,
        )
    return response
