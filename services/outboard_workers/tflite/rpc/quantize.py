"""QuantizeService."""

import math
from collections.abc import Sequence

from outboard.errors import InvalidModelError
from outboard.tflite.v1 import quantize_pb2 as pb
from outboard.v1.tensor_pb2 import Tensor
from outboard_workers.core.runtime.agreement import Values
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.operations import failing_as, operation
from outboard_workers.core.runtime.verification import Verifier
from outboard_workers.litert.base import interpreter
from outboard_workers.litert.runner import Runner
from outboard_workers.tflite.model.inputs import bind
from outboard_workers.tflite.model.model import Model

if not interpreter.IS_LEGACY:
    from outboard_workers.litert.quantization.quantizer import Quantizer, Samples


@operation
def quantize_model(request: pb.QuantizeModelRequest, context: Context) -> pb.QuantizeModelResponse:
    model = context.handles.get(request.model, Model)
    interpreter.require_current("quantize")
    interface, mode = model.interface(request.signature), request.mode or pb.QUANTIZE_MODE_INT8
    specs = [info.spec for info in interface.inputs]
    for tensor in (tensor for each in request.verify.samples for tensor in each.inputs):
        if tensor.name in interface.aliases:  # Stacked samples are cut by their input's shape.
            tensor.name = specs[interface.aliases[tensor.name]].name

    def sample(given: Sequence[Tensor]) -> Values:
        arrays = bind(interface, given, context)
        return {spec.name: array for spec, array in zip(specs, arrays, strict=True)}

    verifier = Verifier(request.verify, specs, context, tolerance=math.inf, bind=sample)
    samples = Samples.take(verifier, request.verify, mode)
    context.handles.make_room(model.nbytes())
    source = model.path.read_bytes()
    # The runtime loads a file without checking that each node has the operands of its op.
    with failing_as(InvalidModelError, "this model cannot be quantized"):
        quantizer = Quantizer(source, request.signature, mode, samples, context.check_cancelled)
        content, report, warnings = quantizer.quantize()
    before, after = (Runner(each, request.signature) for each in (source, content))
    verification = verifier.check(before.run_real, after.run_real, quantizer.worst_layer)
    verification.warnings.extend(warnings)
    file = context.file_result(StoredFile([content]))
    return pb.QuantizeModelResponse(
        file=file, size=len(content), verification=verification, report=report
    )
