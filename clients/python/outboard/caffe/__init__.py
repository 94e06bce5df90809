"""The client of the Caffe worker. Caffe's own messages are in ``outboard.caffe.schema``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from outboard._client.arrays import specs
from outboard._client.files import FileSource
from outboard._client.operands import Operands, fetch
from outboard._client.operation import Driver, M, Steps, operation
from outboard._client.resource import Resource
from outboard._client.tensor import as_dims, checked_arguments
from outboard._client.worker import Worker
from outboard.caffe.v1 import caffe_pb2 as pb
from outboard.caffe.v1 import schema_pb2 as schema
from outboard.v1.tensor_pb2 import Shape
from outboard.wire.tensors import Array

__all__ = ["Caffe", "Layer", "Net", "schema"]


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    param_shapes: tuple[tuple[int, ...], ...]
    #: Whether the weights held this layer's blobs.
    has_params: bool
    #: A copy of the whole message. ``HasField`` tells a field that was set from a default.
    definition: schema.LayerParameter


class Net(Resource[M]):
    def __init__(self, driver: Driver, loaded: pb.LoadNetResponse) -> None:
        super().__init__(driver, loaded.handle)
        self.name = loaded.net.name
        self.layers = [_layer(each) for each in loaded.net.layers]
        self.inputs = tuple(loaded.net.inputs)
        self.outputs = tuple(loaded.net.outputs)
        #: None for a blob whose shape cannot be inferred; ``warnings`` says why.
        self.blob_shapes = {blob.name: blob.shape for blob in specs(loaded.net.blobs)}
        self.warnings = tuple(loaded.net.warnings)

    @operation
    def params(self, layer: str) -> Steps[list[Array]]:
        """A layer's learned blobs, as stored."""
        with checked_arguments():
            reply: pb.GetParamsResponse = yield pb.GetParamsRequest(net=self._handle, layer=layer)
        return fetch(self._driver.lease, reply.params)


def _layer(message: pb.Layer) -> Layer:
    definition = message.definition
    return Layer(
        name=definition.name,
        type=definition.type,
        bottoms=tuple(definition.bottom),
        tops=tuple(definition.top),
        param_shapes=tuple(tuple(shape.dims) for shape in message.param_shapes),
        has_params=message.has_params,
        definition=definition,
    )


class Caffe(Worker[M]):
    @operation
    def load(
        self,
        definition: FileSource,
        weights: FileSource | None = None,
        *,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        phase: str = "TEST",
        level: int = 0,
        stages: Sequence[str] = (),
    ) -> Steps[Net[M]]:
        """Parse a prototxt, and a .caffemodel if given, and infer the shape of every blob."""
        with Operands(self._driver) as operands, checked_arguments():
            source = pb.NetSource(
                definition=operands.file(definition),
                weights=None if weights is None else operands.file(weights),
                input_shapes={k: Shape(dims=as_dims(v)) for k, v in (input_shapes or {}).items()},
                state=schema.NetState(
                    phase=schema.Phase.Value(phase.upper()), level=level, stage=stages
                ),
            )
            reply: pb.LoadNetResponse = yield pb.LoadNetRequest(source=source)
        return Net(self._driver, reply)
