"""The rest of the Open Inference Protocol: the messages of its gRPC methods, as Triton's JSON."""

from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf.message import Message

from outboard.errors import InvalidArgumentError, ModelNotReadyError
from outboard.inference.v1 import inference_pb2 as pb
from outboard.wire.tensors import Bytes
from outboard_workers.serving.http import json_tensors, json_text
from outboard_workers.serving.http.exchange import HttpRequest, Reply, Services, json_reply
from outboard_workers.serving.http.json_text import Object, optional, required

T = TypeVar("T")


def server_live(*_: object) -> Reply:
    return json_reply({"live": True})


def server_ready(request: HttpRequest, services: Services) -> Reply:
    ready = services.control.server_ready(pb.ServerReadyRequest(), request).ready
    return json_reply({"ready": ready}, 200 if ready else 503)


def server_metadata(request: HttpRequest, services: Services) -> Reply:
    described = services.control.server_metadata(pb.ServerMetadataRequest(), request)
    described.extensions.append("binary_tensor_data")
    return json_reply(_plain(described))


def model_ready(request: HttpRequest, services: Services) -> Reply:
    """Clients go by the status, so the body of a failure is free to say why."""
    model = services.inference.repository.model(request.name, request.identity)
    if not model.is_ready(request.version):
        model.find(request.version)
        raise ModelNotReadyError(f"{request.name!r} is restarting")
    return json_reply({"name": request.name, "ready": True})


def model_metadata(request: HttpRequest, services: Services) -> Reply:
    asked = pb.ModelMetadataRequest(name=request.name, version=request.version)
    return json_reply(_plain(services.control.model_metadata(asked, request)))


def model_config(request: HttpRequest, services: Services) -> Reply:
    asked = pb.ModelConfigRequest(name=request.name, version=request.version)
    return json_reply(_plain(services.control.model_config(asked, request).config))


def model_statistics(request: HttpRequest, services: Services) -> Reply:
    asked = pb.ModelStatisticsRequest(name=request.name, version=request.version)
    return json_reply(_plain(services.control.model_statistics(asked, request)))


def repository_index(request: HttpRequest, services: Services) -> Reply:
    asked = _read(request, services, _index_request)
    return json_reply(_plain(services.control.repository_index(asked, request))["models"])


def repository_load(request: HttpRequest, services: Services) -> Reply:
    parameters = _read(request, services, _repository_parameters)
    asked = pb.RepositoryModelLoadRequest(model_name=request.name, parameters=parameters)
    services.control.repository_model_load(asked, request)
    return json_reply({"name": request.name, "load": True})


def repository_unload(request: HttpRequest, services: Services) -> Reply:
    parameters = _read(request, services, _repository_parameters)
    asked = pb.RepositoryModelUnloadRequest(model_name=request.name, parameters=parameters)
    services.control.repository_model_unload(asked, request)
    return json_reply({"name": request.name, "unload": True})


def shared_memory_status(request: HttpRequest, services: Services) -> Reply:
    asked = pb.SystemSharedMemoryStatusRequest(name=request.name)
    regions = _plain(services.control.system_shared_memory_status(asked, request))["regions"]
    return json_reply([regions[name] for name in sorted(regions)])


def shared_memory_register(request: HttpRequest, services: Services) -> Reply:
    asked = _read(request, services, _register_request)
    asked.name = request.name
    return json_reply(_plain(services.control.system_shared_memory_register(asked, request)))


def shared_memory_unregister(request: HttpRequest, services: Services) -> Reply:
    asked = pb.SystemSharedMemoryUnregisterRequest(name=request.name)
    return json_reply(_plain(services.control.system_shared_memory_unregister(asked, request)))


def cuda_shared_memory_unregister(*_: object) -> Reply:
    return json_reply({})


def _read(request: HttpRequest, services: Services, parse: Callable[[Bytes], T]) -> T:
    body = request.body or b"{}"
    return services.offload.run(json_text.check_size(body), request, parse, body)


def _index_request(text: Bytes) -> pb.RepositoryIndexRequest:
    document = json_text.parse(text, ["ready"])
    return pb.RepositoryIndexRequest(ready=bool(optional(document, "ready", bool)))


def _register_request(text: Bytes) -> pb.SystemSharedMemoryRegisterRequest:
    document = json_text.parse(text, ("key", "offset", "byte_size"))
    offset, size = optional(document, "offset", int) or 0, required(document, "byte_size", int)
    if min(offset, size) < 0 or max(offset, size) >= 1 << 64:
        raise InvalidArgumentError("'offset' and 'byte_size' must be numbers of bytes")
    key = required(document, "key", str)
    return pb.SystemSharedMemoryRegisterRequest(key=key, offset=offset, byte_size=size)


def _repository_parameters(text: Bytes) -> dict[str, pb.ModelRepositoryParameter]:
    given: Object = optional(json_text.parse(text, ["parameters"]), "parameters", dict) or {}
    json_tensors.check_count(len(given))
    parameters = {}
    for key, value in given.items():
        json_text.check_name(key, "a parameter's name")
        what = f"parameter {key!r}"
        parameters[key] = parameter = pb.ModelRepositoryParameter()
        if key.startswith("file:"):
            parameter.bytes_param = json_tensors.from_base64(value, what)
        elif isinstance(value, str | int):
            parameter.string_param = json_text.utf8(str(value), what).decode()
        else:
            raise InvalidArgumentError(
                f"{what} must be a string, not {json_text.noun(type(value))}"
            )
    return parameters


def _plain(message: Message) -> Object:
    """Unlike protobuf's JSON, Triton's has every scalar, and 64-bit integers as numbers."""

    def convert(field: Any, value: Any) -> object:
        if field.enum_type:
            return field.enum_type.values_by_number[value].name
        return _plain(value) if field.message_type else value

    document: Object = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            inner = field.message_type.fields_by_name["value"]
            document[field.name] = {key: convert(inner, each) for key, each in value.items()}
        elif hasattr(value, "append"):
            document[field.name] = [convert(field, each) for each in value]
        elif not field.has_presence or message.HasField(field.name):
            document[field.name] = convert(field, value)
    return document
