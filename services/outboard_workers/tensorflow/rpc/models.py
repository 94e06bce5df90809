"""TensorFlowService."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from outboard.errors import ExecutionError, InvalidArgumentError, OutboardError
from outboard.tensorflow.v1 import tensorflow_pb2 as pb
from outboard.tflite.v1 import quantize_pb2
from outboard.v1.tensor_pb2 import Tensor, TensorSpec
from outboard.wire import tensors
from outboard.wire.onnx_files import holds_onnx
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import check_shape, choose, match_inputs
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.operations import failing_as, operation
from outboard_workers.core.runtime.sample_inputs import concrete_shape, random_inputs
from outboard_workers.core.runtime.verification import Layers, Verifier
from outboard_workers.litert.quantization.quantizer import Quantizer, Samples
from outboard_workers.tensorflow.base.arrays import EagerTensor, to_numpy, to_shape, with_shapes
from outboard_workers.tensorflow.base.tensors import operand
from outboard_workers.tensorflow.formats import archive
from outboard_workers.tensorflow.formats.loader import Selection
from outboard_workers.tensorflow.model import placement
from outboard_workers.tensorflow.model.model import Model, Options
from outboard_workers.tensorflow.model.prepared_graph import EntryPoint
from outboard_workers.tensorflow.streams.submit import Job, check_same_device, dispatch, stream_of
from outboard_workers.tensorflow.to_tflite import converter
from outboard_workers.tensorflow.to_tflite.layer_matching import side_by_side
from outboard_workers.tensorflow.to_tflite.traits import traits_of

_QUANTIZE_MODES = {
    pb.QUANTIZATION_FLOAT16: quantize_pb2.QUANTIZE_MODE_FLOAT16,
    pb.QUANTIZATION_DYNAMIC_RANGE: quantize_pb2.QUANTIZE_MODE_DYNAMIC,
    pb.QUANTIZATION_INT8: quantize_pb2.QUANTIZE_MODE_INT8,
    pb.QUANTIZATION_INTEGER: quantize_pb2.QUANTIZE_MODE_INTEGER,
}


@operation
def load_model(request: pb.LoadModelRequest, context: Context) -> pb.LoadModelResponse:
    path, verification = context.file(request.file), None
    options = Options(request.device, request.xla, request.clear_devices)
    if holds_onnx(path):
        # Imported here, so that only a lease that reads ONNX pays for its packages.
        from outboard_workers.tensorflow.onnx import importer

        with context.runtime.gpus.full_precision():
            model, verification = importer.load(path, request, options, context)
    elif request.input_shapes or request.channels_last or request.verify.samples:
        raise InvalidArgumentError("only ONNX takes input_shapes, channels_last and samples")
    else:
        selection = Selection(list(request.tags), list(request.inputs), list(request.outputs))
        model = Model(path, replace(options, selection=selection), context.handles.make_room)
    try:
        handle = context.handles.add(model)
    except OutboardError:
        model.close()
        raise
    return pb.LoadModelResponse(
        model=handle,
        signatures=[entry.describe() for entry in model.entry_points.values()],
        device=model.device,
        default_signature=model.default_signature,
        variables=model.variables.specs.values(),
        format=model.format,
        verification=verification,
    )


@operation
def run_model(request: pb.RunModelRequest, context: Context) -> pb.RunModelResponse:
    model, stream = context.handles.get(request.model, Model), stream_of(request, context)
    check_same_device(stream, model.device, "the model")
    entry = model.entry_point(request.signature)
    if not (stream or request.keep_outputs) and (runner := model.session_runner(entry)):
        arrays = _sample(entry, entry.specs, request.inputs, context).values()
        outputs = zip((port.spec.name for port in entry.outputs), runner(arrays), strict=True)
        return pb.RunModelResponse(outputs=context.results(outputs))

    function, operands = model.function(entry), []
    for port, tensor in zip(entry.inputs, _match(entry, request.inputs), strict=True):
        operands.append(operand(tensor, context, f"input {port.spec.name!r}", port.spec.dtype))
        if stream and not operands[-1].resident:  # A pending tensor has no shape to check yet.
            check_shape(port.spec, operands[-1].get().shape)

    def compute(inputs: Sequence[EagerTensor]) -> Sequence[EagerTensor]:
        for port, tensor in zip(entry.inputs, inputs, strict=True):
            check_shape(port.spec, tensor.shape.as_list())
        return function(inputs)

    job = Job(compute, operands, [port.spec for port in entry.outputs], model.device, [model])
    return pb.RunModelResponse(outputs=dispatch(job, stream, context, request.keep_outputs))


@operation
def read_variables(request: pb.ReadVariablesRequest, context: Context) -> pb.ReadVariablesResponse:
    variables = context.handles.get(request.model, Model).variables
    names = [choose(variables.specs, n, "variable").name for n in request.names or variables.specs]
    values = zip(names, map(to_numpy, variables.read(names)), strict=True)
    return pb.ReadVariablesResponse(values=context.results(values))


@operation
def assign_variables(
    request: pb.AssignVariablesRequest, context: Context
) -> pb.AssignVariablesResponse:
    variables, values = context.handles.get(request.model, Model).variables, {}
    for tensor in request.values:
        spec = choose(variables.specs, tensor.name, "variable")
        if spec.name in values:
            raise InvalidArgumentError(f"variable {spec.name!r} is given twice")
        values[spec.name] = operand(tensor, context, f"variable {spec.name!r}", spec.dtype).get()
        wanted, given = to_shape(spec), values[spec.name].shape
        if not wanted.is_compatible_with(given):
            raise InvalidArgumentError(f"variable {spec.name!r} has shape {wanted}, not {given}")
    variables.assign(values)
    return pb.AssignVariablesResponse()


@operation
def save_model(request: pb.SaveModelRequest, context: Context) -> pb.SaveModelResponse:
    model = context.handles.get(request.model, Model)
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder))
        archive.pack(Path(folder), (stored := StoredFile()).path)
    return pb.SaveModelResponse(archive=context.file_result(stored))


@operation
def report_placement(
    request: pb.ReportPlacementRequest, context: Context
) -> pb.ReportPlacementResponse:
    model = context.handles.get(request.model, Model)
    entry = model.entry_point(request.signature)
    specs = entry.specs
    inputs = _sample(entry, specs, request.inputs, context) if request.inputs else _invent(specs)
    with (
        failing_as(ExecutionError, "the model cannot be traced"),
        model.copy(entry, model.device) as folder,
    ):
        return placement.trace(folder, entry.name, inputs)


@operation
def convert_to_tflite(
    request: pb.ConvertToTfLiteRequest, context: Context
) -> pb.ConvertToTfLiteResponse:
    model = context.handles.get(request.model, Model)
    entry = model.entry_point(request.signature)
    specs, quantization = with_shapes(entry.specs, request.input_shapes), request.quantization
    verifier = Verifier(
        request.verify,
        specs,
        context,
        tolerance=math.inf if quantization else 0,
        bind=lambda given: _sample(entry, specs, given, context),
    )
    traits = model.traits or traits_of(model.nodes_of(entry), specs)
    mode = _QUANTIZE_MODES.get(quantization, -1)
    samples = Samples.take(verifier, request.verify, mode) if quantization else None
    report, warnings = None, list[str]()
    with model.copy(entry, shapes={each.name: each.shape for each in request.input_shapes}) as copy:
        converted = converter.convert(copy, entry, specs, verifier.samples)
        layers: Layers = partial(side_by_side, copy, entry.name, converted, model.layers)
        if samples:
            quantizer = Quantizer(
                converted, entry.name, mode, samples, context.check_cancelled, model.layers
            )
            (converted, report, warnings), layers = quantizer.quantize(), quantizer.worst_layer
        is_integer = quantization == pb.QUANTIZATION_INTEGER
        verification = converter.verify(
            copy, entry.name, converted, verifier, layers, traits, is_integer
        )
    verification.warnings.extend(warnings)
    if (
        verification.not_verified
        and request.verify.HasField("tolerance")
        and not request.verify.skip
    ):
        raise ExecutionError(f"the tolerance cannot be checked: {verification.not_verified}")
    file = context.file_result(StoredFile([converted]))
    return pb.ConvertToTfLiteResponse(
        file=file, size=len(converted), verification=verification, report=report
    )


def _match(entry: EntryPoint, given: Sequence[Tensor]) -> list[Tensor]:
    """The tensors in the order of the signature's inputs, with defaults for those left out."""
    specs = entry.specs
    if entry.defaults:
        named = {t.name or (specs[i].name if i < len(specs) else "") for i, t in enumerate(given)}
        given = [*given, *(_by_value(k, v) for k, v in entry.defaults.items() if k not in named)]
    return match_inputs(specs, given, {name: index for index, name in enumerate(entry.feeds)})


def _by_value(name: str, array: Array) -> Tensor:
    dtype, data = tensors.dtype_code(array.dtype), bytes(tensors.encode(array))
    return Tensor(name=name, dtype=dtype, shape=array.shape, data=data)


def _sample(
    entry: EntryPoint, specs: Sequence[TensorSpec], given: Sequence[Tensor], context: Context
) -> dict[str, Array]:
    arrays = {}
    for spec, tensor in zip(specs, _match(entry, given), strict=True):
        arrays[spec.name] = context.array(tensor, spec.dtype, f"input {spec.name!r}")
        check_shape(spec, arrays[spec.name].shape)
    return arrays


def _invent(specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """One of unknown rank is a scalar."""
    ranked = [TensorSpec(name=spec.name, dtype=spec.dtype, shape=spec.shape) for spec in specs]
    return random_inputs(ranked, [concrete_shape(spec) for spec in specs], low=0)
