"""Joins published models to a worker's front."""

import dataclasses
from collections.abc import Iterator

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message
from google.protobuf.text_format import MessageToString, Parse

from outboard.inference.v1 import inference_pb2 as pb
from outboard.v1 import options_pb2, publish_pb2
from outboard.wire.methods import Method, methods_in
from outboard_workers.core.front.calls import Caller, Responder, concerning, named_after
from outboard_workers.core.front.leases import default_quota
from outboard_workers.core.front.metrics import Reading
from outboard_workers.core.front.server import Front
from outboard_workers.hub import Hub
from outboard_workers.serving.front import readings
from outboard_workers.serving.front.control import Control
from outboard_workers.serving.front.folder import Folder
from outboard_workers.serving.front.hub import HubService
from outboard_workers.serving.front.inference import Inference
from outboard_workers.serving.front.publishing import Publishing
from outboard_workers.serving.front.repository import Repository
from outboard_workers.serving.front.rpc import Service
from outboard_workers.serving.front.stored import Stored
from outboard_workers.serving.shared_memory import Regions
from outboard_workers.store.objects import open_store, temporary_store

#: The protocol's own name for the package.
_PACKAGE = "inference"
_SERIALIZED = (pb.ModelInferRequest, publish_pb2.PublishRequest)


class Serving:
    def __init__(self, front: Front) -> None:
        self.descriptors = _under_protocol_name()
        self._settings = settings = front.settings
        #: Other extensions keep their things in it too.
        self.store = (
            open_store(settings.store) if settings.store else temporary_store(front.host.scratch)
        )
        self.hub = Hub(settings.hub)
        self._repository = Repository(
            Folder(settings.models, front.spec, self.hub),
            Stored(self.store, front.spec.name),
            settings.models_memory,
            front.spec,
            front.host,
            default_quota(settings, front.host.budget),
            front.report_health,
        )
        regions = Regions(settings.shared_memory, front.access.names)
        self.inference = inference = Inference(self._repository, regions, front.access)
        self.limit = inference.limit
        self.publishing = Publishing(self._repository, settings.keep_versions)
        if front.spec.loads_pretrained:
            HubService(front, self.hub, self.limit, front.spec.loads_pretrained)
        service = Service(front, inference, self.publishing, self.hub)
        self.control = Control(front, inference)
        for method in methods_in(publish_pb2.DESCRIPTOR):
            front.router.add(method, _responder(service, method))
        for method in methods_in(pb.DESCRIPTOR):
            name = method.service.replace(pb.DESCRIPTOR.package, _PACKAGE)
            alias = dataclasses.replace(method, service=name, path=f"/{name}/{method.name}")
            owner = service if method.request is pb.ModelInferRequest else self.control
            for each in (method, alias):
                front.router.add(each, _responder(owner, method))

    @property
    def problem(self) -> str:
        return "none of the models in its folder has loaded" * self._repository.folder_failed

    def start(self) -> None:
        self._repository.start(self._settings.models_poll, self._settings.store_poll)

    def close(self) -> None:
        self.hub.close()
        self._repository.close()

    def readings(self) -> Iterator[Reading]:
        yield from readings.of_models(self._repository.models())
        yield from readings.of_store(self._repository.stored)


def _responder(service: Service | Control, method: Method) -> Responder:
    respond = named_after(method, service)

    def parse_and_respond(request: bytes, caller: Caller) -> bytes:
        parsed = method.request.FromString(request)
        name = getattr(parsed, "model_name", "") or getattr(parsed, "name", "")
        about_model = "SharedMemory" not in method.name  # Those name a region.
        with concerning(model=about_model and name, version=getattr(parsed, "version", "")):
            response: Message = respond(parsed, caller)
        return response.SerializeToString()

    return respond if method.request in _SERIALIZED else parse_and_respond


def _under_protocol_name() -> DescriptorPool:
    """In a pool of its own, since the default one may hold another library's copy."""
    ours = FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    del ours.dependency[:]  # Only the roles need one, and they are no part of the protocol.
    for method in ours.service[0].method:
        method.options.ClearExtension(options_pb2.role)
    text = MessageToString(ours)
    file = Parse(text.replace(pb.DESCRIPTOR.package, _PACKAGE), FileDescriptorProto())
    file.name = f"{_PACKAGE}.proto"
    pool = DescriptorPool()
    pool.Add(file)
    return pool
