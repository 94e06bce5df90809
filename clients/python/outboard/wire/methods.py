"""The table of methods, read from the service descriptors."""

from dataclasses import dataclass
from functools import cache

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from outboard.v1 import options_pb2


@dataclass(frozen=True, slots=True, eq=False)
class Method:
    service: str
    name: str
    path: str
    #: Names the request in a google.protobuf.Any.
    type_url: str
    request: type[Message]
    response: type[Message]
    client_streaming: bool
    server_streaming: bool
    #: The least that may call it, as an outboard.v1.Role.
    role: int
    lease_optional: bool
    #: It may run between two responses of another call.
    out_of_band: bool
    #: Running it twice does no harm, so it needs no sequence number.
    repeatable: bool

    @property
    def shape(self) -> str:
        """As gRPC's functions name it, such as "unary_stream"."""
        sides = (self.client_streaming, self.server_streaming)
        return "_".join("stream" if streams else "unary" for streams in sides)

    @property
    def one_to_one(self) -> bool:
        """Each request has one response. A stream both ways is served as a run of such calls."""
        return self.client_streaming == self.server_streaming


_by_request: dict[type[Message], Method] = {}


def type_url(full_name: str) -> str:
    return f"type.googleapis.com/{full_name}"


@cache
def methods_in(file: FileDescriptor) -> tuple[Method, ...]:
    return tuple(
        Method(
            service=service.full_name,
            name=method.name,
            path=f"/{service.full_name}/{method.name}",
            type_url=type_url(method.input_type.full_name),
            request=GetMessageClass(method.input_type),
            response=GetMessageClass(method.output_type),
            client_streaming=method.client_streaming,
            server_streaming=method.server_streaming,
            role=method.GetOptions().Extensions[options_pb2.role],
            lease_optional=method.GetOptions().Extensions[options_pb2.lease_optional],
            out_of_band=method.GetOptions().Extensions[options_pb2.out_of_band],
            repeatable=method.GetOptions().idempotency_level != MethodOptions.IDEMPOTENCY_UNKNOWN,
        )
        for service in file.services_by_name.values()
        for method in service.methods
    )


def method_for(request: type[Message]) -> Method:
    """The first method that takes this request. Only the inference protocol has a second."""
    if request not in _by_request:
        _by_request.update({m.request: m for m in methods_in(request.DESCRIPTOR.file)[::-1]})
    return _by_request[request]


def is_unary(request: type[Message]) -> bool:
    methods = methods_in(request.DESCRIPTOR.file)
    return any(each.request is request and each.shape == "unary_unary" for each in methods)
