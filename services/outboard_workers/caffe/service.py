"""CaffeService."""

import google.protobuf

from outboard.caffe.v1 import caffe_pb2 as pb
from outboard.caffe.v1.schema_pb2 import NetParameter, NetState
from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.v1.tensor_pb2 import DATA_TYPE_FLOAT32, Shape
from outboard.v1.transfer_pb2 import File
from outboard_workers.caffe import message_service, weights  # noqa: F401 - registers its operations
from outboard_workers.caffe.messages.upgrade import upgrade_net as upgrade
from outboard_workers.caffe.net import Net
from outboard_workers.caffe.reading import read_net
from outboard_workers.core.runtime.context import Context, Runtime
from outboard_workers.core.runtime.handles import Held
from outboard_workers.core.runtime.inputs import listing
from outboard_workers.core.runtime.operations import operation

RUNTIME = Runtime("protobuf", google.protobuf.__version__)


class HeldNet(Held):
    noun = "a net"

    def __init__(self, net: Net) -> None:
        self.net = net

    def nbytes(self) -> int:
        return sum(param.nbytes for layer in self.net.layers for param in layer.params)


@operation
def load_net(request: pb.LoadNetRequest, context: Context) -> pb.LoadNetResponse:
    net = _build(request.source, context)
    return pb.LoadNetResponse(handle=context.handles.add(HeldNet(net)), net=_describe(net))


@operation
def inspect_net(request: pb.InspectNetRequest, context: Context) -> pb.InspectNetResponse:
    return pb.InspectNetResponse(net=_describe(_build(request.source, context)))


@operation
def get_params(request: pb.GetParamsRequest, context: Context) -> pb.GetParamsResponse:
    for layer in context.handles.get(request.net, HeldNet).net.layers:
        if layer.definition.name == request.layer:
            if layer.param_shapes and not layer.params:
                raise InvalidArgumentError(f"no weights were loaded for layer {request.layer!r}")
            return pb.GetParamsResponse(params=[context.result(param) for param in layer.params])
    raise InvalidArgumentError(f"the net has no layer {request.layer!r}")


def _build(source: pb.NetSource, context: Context) -> Net:
    definition = _read(source.definition, "the definition", context)
    stored = (
        _read(source.weights, "the weights file", context) if source.HasField("weights") else None
    )
    if stored and _has_blobs(definition) and not _has_blobs(stored):
        raise InvalidModelError("the two files are in the wrong order; give the prototxt first")
    state = NetState()
    state.MergeFrom(definition.state)
    state.phase = source.state.phase  # As in Caffe, the caller's phase wins, and stages add up.
    state.MergeFrom(source.state)
    shapes = {name: tuple(shape.dims) for name, shape in source.input_shapes.items()}
    net = Net(definition, state, shapes)
    weights.attach(net, stored or definition)
    if stored and (
        bare := [e.definition.name for e in net.layers if e.param_shapes and not e.params]
    ):
        net.warnings.append(f"the weights file has nothing for the layers {listing(bare)}")
    for layer in net.layers:
        # A copy without the blobs, so that the parsed file can be freed.
        layer.definition.ClearField("blobs")
        layer.definition = type(layer.definition).FromString(
            layer.definition.SerializePartialToString()
        )
    return net


def _read(file: File, what: str, context: Context) -> NetParameter:
    net = read_net(context.file(file, what).read_bytes(), what)
    upgrade(net)
    return net


def _has_blobs(net: NetParameter) -> bool:
    return any(layer.blobs for layer in net.layer)


def _describe(net: Net) -> pb.Net:
    described = pb.Net(name=net.name, inputs=net.inputs, outputs=net.outputs, warnings=net.warnings)
    for layer in net.layers:
        shapes = [param.shape for param in layer.params] or layer.param_shapes or []
        described.layers.add(
            definition=layer.definition,
            param_shapes=[Shape(dims=shape) for shape in shapes],
            has_params=bool(layer.params),
        )
    for name, shape in net.blobs.items():
        described.blobs.add(
            name=name, dtype=DATA_TYPE_FLOAT32, shape=shape, unknown_rank=shape is None
        )
    return described
