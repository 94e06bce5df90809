"""DeviceContextService."""

from fnmatch import fnmatchcase

from outboard.errors import InvalidArgumentError
from outboard.tensorflow.v1 import devices_pb2 as pb
from outboard.v1.device_pb2 import ListDevicesRequest
from outboard.v1.tensor_pb2 import TensorSpec
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import ResidentTensor
from outboard_workers.core.runtime.operations import failing_as, operation
from outboard_workers.core.runtime.rpc.devices import list_devices
from outboard_workers.tensorflow.base import devices, waiting
from outboard_workers.tensorflow.base.tensors import DeviceTensor, copy_to, device_of, operand
from outboard_workers.tensorflow.streams import call_op
from outboard_workers.tensorflow.streams.submit import Job, check_same_device, dispatch, stream_of


@operation
def configure_devices(
    request: pb.ConfigureDevicesRequest, context: Context
) -> pb.ConfigureDevicesResponse:
    devices.configure(request)
    return pb.ConfigureDevicesResponse(devices=list_devices(ListDevicesRequest(), context).devices)


@operation
def place_tensor(request: pb.PlaceTensorRequest, context: Context) -> pb.PlaceTensorResponse:
    if request.to_host and request.device:
        raise InvalidArgumentError("a copy goes to the host or to a device, and this names both")
    stream = stream_of(request, context)
    named = request.device or (stream.device if stream else "")
    device = "" if request.to_host else devices.find_device(named)
    source = operand(request.tensor, context, "the tensor")
    result = TensorSpec(dtype=source.dtype)
    job = Job(lambda tensors: [copy_to(device, tensors[0])], [source], [result], device)
    return pb.PlaceTensorResponse(tensor=dispatch(job, stream, context)[0], device=device)


@operation
def describe_tensor(
    request: pb.DescribeTensorRequest, context: Context
) -> pb.DescribeTensorResponse:
    tensor = context.handles.get(request.tensor, ResidentTensor)
    timeout = waiting.timeout_of(request)
    if isinstance(tensor, DeviceTensor) and not waiting.done_within(tensor.value, timeout, context):
        return pb.DescribeTensorResponse()
    spec = TensorSpec(dtype=tensor.dtype, shape=tensor.shape)
    return pb.DescribeTensorResponse(done=True, spec=spec, device=device_of(tensor))


@operation
def call_operator(request: pb.CallOpRequest, context: Context) -> pb.CallOpResponse:
    stream = stream_of(request, context)
    device = devices.find_device(request.device) if request.device else ""
    with failing_as(InvalidArgumentError, "the attributes cannot be read"):
        attributes = {
            name: call_op.plain(value) for name, value in request.attributes.fields.items()
        }
    call = call_op.Call(request.name, request.inputs, attributes, context)
    homes = (each.resident.device for each in call.operands if each.resident)
    device = device or (stream.device if stream else next(filter(None, homes), devices.HOST))
    check_same_device(stream, device, "the op")
    job = Job(lambda tensors: call.run(tensors, device), call.operands, call.results, device)
    return pb.CallOpResponse(outputs=dispatch(job, stream, context), device=device)


@operation
def list_ops(request: pb.ListOpsRequest, context: Context) -> pb.ListOpsResponse:
    pattern = request.pattern.lower() or "*"
    names = [name for name in call_op.offered() if fnmatchcase(name.lower(), pattern)]
    return pb.ListOpsResponse(ops=[pb.Op(name=n, signature=call_op.signature(n)) for n in names])
