"""CaffeService."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from outboard.caffe.v1 import caffe_pb2 as pb
from outboard.caffe.v1.schema_pb2 import LayerParameter, NetParameter
from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.v1.handle_pb2 import Handle
from outboard.v1.tensor_pb2 import DATA_TYPE_FLOAT32, Shape, Tensor, TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.caffe.layers.normalization import BatchNorm
from outboard_workers.caffe.messages import formats
from outboard_workers.caffe.messages.blobs import Blob
from outboard_workers.caffe.messages.problems import Problem, refuse_errors
from outboard_workers.caffe.messages.reflection import as_text
from outboard_workers.caffe.model import writer
from outboard_workers.caffe.model.loader import Source, read_source, take_blobs
from outboard_workers.caffe.model.net import Net, build
from outboard_workers.caffe.model.nodes import Layer
from outboard_workers.caffe.onnx.exporter import Cut, to_onnx
from outboard_workers.caffe.onnx.loaded_net import LoadedNet
from outboard_workers.caffe.onnx.verification import Check
from outboard_workers.caffe.rpc import messages
from outboard_workers.caffe.tools.deploy_net import derive_deploy
from outboard_workers.caffe.tools.diff import compare
from outboard_workers.caffe.tools.fold_batch_norm import fold
from outboard_workers.caffe.tools.import_weights import read_trained, with_trained
from outboard_workers.caffe.tools.solver import read_solver, translate
from outboard_workers.caffe.tools.svg import draw
from outboard_workers.core.common.casting import convert
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.common.named_arrays import select_inputs
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.operations import operation

_MAX_THREADS = 256  # Limit: Threads of a net (INVALID_ARGUMENT)


@operation
def load_net(request: pb.LoadNetRequest, context: Context) -> pb.LoadNetResponse:
    if request.threads > _MAX_THREADS:
        raise InvalidArgumentError(f"threads must be at most {_MAX_THREADS}")
    net = _build(request.source, context)
    return pb.LoadNetResponse(handle=_hold(net, request.threads, context), net=_describe(net))


@operation
def inspect_net(request: pb.InspectNetRequest, context: Context) -> pb.InspectNetResponse:
    net = _build(request.source, context)
    refuse_errors(net.problems)
    return pb.InspectNetResponse(net=_describe(net))


@operation
def check_net(request: pb.CheckNetRequest, context: Context) -> pb.CheckNetResponse:
    try:
        problems = _build(request.source, context).problems
    except InvalidModelError as error:
        line = int(error.metadata.get("line", 0))
        unread = pb.Problem(severity=pb.SEVERITY_ERROR, line=line, text=error.message)
        return pb.CheckNetResponse(problems=[unread])
    return pb.CheckNetResponse(problems=map(_problem, problems))


@operation
def get_params(request: pb.GetParamsRequest, context: Context) -> pb.GetParamsResponse:
    arrays = _net(request.net, context).layer(request.layer).arrays
    if arrays is None:
        raise InvalidArgumentError(f"no weights were loaded for layer {request.layer!r}")
    return pb.GetParamsResponse(params=[context.result(array) for array in arrays])


@operation
def set_params(request: pb.SetParamsRequest, context: Context) -> pb.SetParamsResponse:
    held = context.handles.get(request.net, LoadedNet)
    net, changed = held.net, {}
    for each in request.layers:
        arrays = [_floats(t, f"a blob of layer {each.layer!r}", context) for t in each.params]
        if blobs := _fitted(net.layer(each.layer), arrays):
            changed[each.layer] = blobs
    source = net.source.with_weights(changed)
    added = (blobs for name, blobs in changed.items() if name not in net.source.weights)
    context.handles.make_room(sum(blob.values.nbytes for blobs in added for blob in blobs))
    held.replace(Net(source, net.state, net.input_shapes))
    context.handles.remeasure(held)
    return pb.SetParamsResponse(net=_describe(held.net))


@operation
def get_batch_norms(request: pb.GetBatchNormsRequest, context: Context) -> pb.GetBatchNormsResponse:
    response = pb.GetBatchNormsResponse()
    for layer in _net(request.net, context).layers:
        if isinstance(norm := layer.behaviour, BatchNorm):
            described = response.batch_norms.add(
                layer=layer.name,
                use_global_stats=norm.use_global_stats,
                moving_average_fraction=norm.settings.moving_average_fraction,
                eps=norm.eps,
            )
            if len(arrays := layer.arrays or []) >= 3 and arrays[2].size:
                tensors = (described.mean, described.variance, described.scale, described.bias)
                for tensor, array in zip(
                    tensors, (*norm.statistics(arrays), *arrays[3:]), strict=False
                ):
                    tensor.CopyFrom(context.result(array))
    return response


@operation
def run_net(request: pb.RunNetRequest, context: Context) -> pb.RunNetResponse:
    held = context.handles.get(request.net, LoadedNet)
    inputs = _feeds(held.net, context, request.inputs)
    before = held.runner.nbytes()
    outputs = held.runner.run(inputs, request.outputs)
    if held.runner.nbytes() != before:
        context.handles.remeasure(held)
    return pb.RunNetResponse(outputs=context.results(outputs.items(), request.keep_outputs))


@operation
def reset_net(request: pb.ResetNetRequest, context: Context) -> pb.ResetNetResponse:
    held = context.handles.get(request.net, LoadedNet)
    held.runner.state = {}
    context.handles.remeasure(held)
    return pb.ResetNetResponse()


@operation
def export_onnx(request: pb.ExportOnnxRequest, context: Context) -> pb.ExportOnnxResponse:
    net, batch = _net(request.net, context), not request.fixed_batch
    bind = partial(_feeds, net, context)
    check = Check(cut := Cut(net, request.outputs), request.verify, context, bind, batch)
    model = to_onnx(
        net,
        request.outputs,
        batch=batch,
        image=not request.fixed_size,
        expose_state=request.expose_state,
    )
    stored = StoredFile([model.SerializeToString()])
    del model  # It holds a copy of the weights, and the check needs more.
    verification = check.of_file(stored.path, request.expose_state)
    if cut.states and not request.expose_state:
        verification.warnings.append(
            f"layer {cut.states[0][0].name!r} keeps its state between passes, and in this file "
            "each run starts from zero; give it whole sequences, or export it with expose_state"
        )
    return pb.ExportOnnxResponse(model=context.file_result(stored), verification=verification)


@operation
def export_net(request: pb.ExportNetRequest, context: Context) -> pb.ExportNetResponse:
    net = _net(request.net, context)
    content = formats.write(writer.definition_of(net), messages.format_of(request.format) or "text")
    response = pb.ExportNetResponse(definition=context.file_result(StoredFile([content])))
    if request.weights:
        if net.params and not net.source.weights:
            raise InvalidArgumentError("the net has no weights to save")
        response.weights.CopyFrom(context.file_result(StoredFile(writer.caffemodel(net))))
    return response


@operation
def edit_net(request: pb.EditNetRequest, context: Context) -> pb.EditNetResponse:
    held = context.handles.get(request.net, LoadedNet)
    definition = NetParameter()
    definition.CopyFrom(held.net.source.definition)
    messages.apply_edits(request.edits, definition, context)
    _, inline = take_blobs(definition)
    source = replace(held.net.source, definition=definition, lines=(), problems=())
    if inline or source.is_binary:  # Then the old file would hold the old definition.
        source = source.with_weights(inline)
    net = Net(source, held.net.state, held.net.input_shapes)
    return pb.EditNetResponse(handle=_hold(net, held.threads, context), net=_describe(net))


@operation
def replace_weights(
    request: pb.ReplaceWeightsRequest, context: Context
) -> pb.ReplaceWeightsResponse:
    held = context.handles.get(request.net, LoadedNet)
    path = context.file(request.weights, "the weights file")
    context.handles.make_room(path.stat().st_size)
    net, notes = with_trained(held.net, read_trained(path))
    handle = _hold(net, held.threads, context)
    return pb.ReplaceWeightsResponse(handle=handle, net=_describe(net), notes=notes)


@operation
def translate_solver(
    request: pb.TranslateSolverRequest, context: Context
) -> pb.TranslateSolverResponse:
    solver = read_solver(context.file(request.solver, "the solver").read_bytes())
    given = _source(request.net, context).definition if request.HasField("net") else None
    return translate(solver, given)


@operation
def fold_batch_norm(request: pb.FoldBatchNormRequest, context: Context) -> pb.FoldBatchNormResponse:
    held = context.handles.get(request.net, LoadedNet)
    check = Check(Cut(held.net), request.verify, context, partial(_feeds, held.net, context))
    net, outcomes = fold(held.net)
    return pb.FoldBatchNormResponse(
        verification=check.of_net(net),
        handle=_hold(net, held.threads, context),
        net=_describe(net),
        folds=[pb.Fold(**asdict(outcome)) for outcome in outcomes],
    )


@operation
def derive_deploy_net(
    request: pb.DeriveDeployNetRequest, context: Context
) -> pb.DeriveDeployNetResponse:
    held = context.handles.get(request.net, LoadedNet)
    net, notes = derive_deploy(held.net)
    handle = _hold(net, held.threads, context)
    return pb.DeriveDeployNetResponse(handle=handle, net=_describe(net), notes=notes)


@operation
def diff_nets(request: pb.DiffNetsRequest, context: Context) -> pb.DiffNetsResponse:
    differences = compare(_source(request.first, context), _source(request.second, context))
    return pb.DiffNetsResponse(differences=[pb.Difference(**asdict(d)) for d in differences])


@operation
def draw_net(request: pb.DrawNetRequest, context: Context) -> pb.DrawNetResponse:
    return pb.DrawNetResponse(
        svg=context.file_result(StoredFile([draw(_net(request.net, context))]))
    )


def _net(handle: Handle, context: Context) -> Net:
    return context.handles.get(handle, LoadedNet).net


def _hold(net: Net, threads: int, context: Context) -> Handle:
    refuse_errors(net.problems)
    return context.handles.add(LoadedNet(net, threads))


def _read(source: pb.NetSource, context: Context) -> Source:
    files = [context.file(source.definition, "the definition")]
    if source.HasField("weights"):
        files.append(context.file(source.weights, "the weights file"))
    return read_source(*(file.read_bytes() for file in files))


def _source(operand: pb.NetOperand, context: Context) -> Source:
    if operand.HasField("handle"):
        return _net(operand.handle, context).source
    read = _read(operand.source, context)
    refuse_errors(read.problems)
    return read


def _build(source: pb.NetSource, context: Context) -> Net:
    shapes = {name: tuple(shape.dims) for name, shape in source.input_shapes.items()}
    return build(_read(source, context), source.state, shapes)


def _feeds(net: Net, context: Context, tensors: Sequence[Tensor]) -> dict[str, Array]:
    declared, inputs = list(net.inputs), {}
    specs = [TensorSpec(name=name, shape=blob.shape or ()) for name, blob in net.inputs.items()]
    for place, tensor in enumerate(select_inputs(specs, tensors)):
        if not tensor.name and place >= len(declared):
            raise InvalidArgumentError(
                f"the net has no input number {place + 1}; its inputs are {listing(declared)}"
            )
        if (name := tensor.name or declared[place]) in inputs:
            raise InvalidArgumentError(f"input {name!r} is given twice")
        inputs[name] = _floats(tensor, f"input {name!r}", context)
    return inputs


def _floats(tensor: Tensor, what: str, context: Context) -> Array:
    """Caffe holds labels and indices as floats too, so any real numbers are taken."""
    return convert(context.array(tensor, what=what), DATA_TYPE_FLOAT32, what)


def _fitted(layer: Layer, arrays: Sequence[Array]) -> list[Blob]:
    given = [array.shape for array in arrays]
    wanted = layer.shapes.params if layer.shapes else given
    if len(given) != len(wanted) or any(
        one != other and not math.prod(one) == math.prod(other) == 1
        for one, other in zip(given, wanted, strict=True)
    ):
        raise InvalidArgumentError(
            f"layer {layer.name!r} takes blobs of shapes {[list(shape) for shape in wanted]}, "
            f"not {[list(shape) for shape in given]}"
        )
    return [Blob.of(array.reshape(shape)) for array, shape in zip(arrays, wanted, strict=True)]


def _problem(problem: Problem) -> pb.Problem:
    return pb.Problem(
        severity=pb.Severity.Value(f"SEVERITY_{problem.severity.name}"),
        line=problem.line,
        layer=problem.layer,
        text=str(problem),
    )


def _describe(net: Net) -> pb.Net:
    described = pb.Net(
        name=as_text(net.source.definition.name),
        inputs=net.inputs,
        outputs=net.outputs,
        problems=map(_problem, net.problems),
        parameter_count=sum(math.prod(param.shape) for param in net.params),
    )
    for layer in net.layers:
        definition = LayerParameter()
        definition.CopyFrom(layer.definition)
        if not definition.IsInitialized():  # It could not be sent.
            definition.ClearField("clip_param")
        described.layers.add(
            definition=definition,
            param_shapes=[Shape(dims=shape) for shape in layer.param_shapes],
            has_params=bool(layer.arrays),
            line=layer.line,
            flops=layer.flops,
        )
    described.flops = sum(layer.flops for layer in described.layers)
    for name, shape in net.blob_shapes.items():
        described.blobs.add(
            name=name, dtype=DATA_TYPE_FLOAT32, shape=shape, unknown_rank=shape is None
        )
    return described
