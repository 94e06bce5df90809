"""The client of the Caffe worker. Caffe's own messages are in ``outboard.caffe.schema``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto

from outboard._client.arrays import specs
from outboard._client.files import FileSource, read_bytes
from outboard._client.operands import Operands, fetch
from outboard._client.operation import Driver, M, Steps, operation
from outboard._client.resource import Resource
from outboard._client.tensor import as_dims, checked_arguments
from outboard._client.worker import Worker
from outboard.caffe._message import Message, MessageLike, content_of, document
from outboard.caffe.v1 import caffe_pb2 as pb
from outboard.caffe.v1 import messages_pb2
from outboard.caffe.v1 import schema_pb2 as schema
from outboard.v1.tensor_pb2 import Shape
from outboard.wire.tensors import Array

__all__ = ["Caffe", "Layer", "Message", "Net", "schema"]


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

    @operation
    def message(self, type: str, source: MessageLike = "") -> Steps[Message[M]]:
        """A message of a type such as ``"BatchNormParameter"``: empty, or a copy of ``source``."""
        with Operands(self._driver) as operands, checked_arguments():
            reply: messages_pb2.EditMessageResponse = yield messages_pb2.EditMessageRequest(
                message=messages_pb2.Document(type=type),
                edits=[messages_pb2.Edit(copy_from=document(source, operands))],
            )
        return Message(self._driver, reply.message.type, content_of(self._driver, reply.message))

    @operation
    def open(self, file: FileSource, type: str = "") -> Steps[Message[M]]:
        """A file in any format. A net, solver, solver state or mean file needs no ``type``."""
        with Operands(self._driver) as operands, checked_arguments():
            content = file if isinstance(file, bytes) else read_bytes(file)
            reply: messages_pb2.ReadMessageResponse = yield messages_pb2.ReadMessageRequest(
                message=messages_pb2.Document(type=type, file=operands.file(content))
            )
        return Message(self._driver, reply.type, content)

    @operation
    def blob(self, array: Any) -> Steps[Message[M]]:
        """A BlobProto, which saved is a mean file."""
        with Operands(self._driver) as operands:
            reply: messages_pb2.EncodeBlobResponse = yield messages_pb2.EncodeBlobRequest(
                blob=operands.tensor(array)
            )
        return Message(self._driver, reply.message.type, content_of(self._driver, reply.message))

    @operation
    def descriptor(self, type: str) -> Steps[DescriptorProto]:
        with checked_arguments():
            reply: messages_pb2.DescribeMessageResponse = yield (
                messages_pb2.DescribeMessageRequest(type=type)
            )
        return reply.message_type
