"""GRPCInferenceService and PublishService."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from outboard import __version__
from outboard.errors import InvalidArgumentError, ModelNotFoundError, ModelNotReadyError
from outboard.inference.v1 import inference_pb2 as pb
from outboard.v1 import publish_pb2
from outboard.wire.methods import method_for
from outboard_workers.core.common.internal_pb2 import SaveFilesRequest, SaveModelRequest
from outboard_workers.core.front.calls import Caller, ConcurrencyLimit, Waiters, explain, header
from outboard_workers.core.front.process import RuntimeProcess
from outboard_workers.core.front.server import Front
from outboard_workers.serving.front import codec, listing, metadata, unpacking
from outboard_workers.serving.front.inference import Inference
from outboard_workers.serving.front.model import READY
from outboard_workers.serving.front.publishing import Publishing
from outboard_workers.serving.front.unpacking import Staged

_EXTENSIONS = ("model_configuration", "model_repository", "statistics")


class Service:
    """Each method is named after its RPC. One that takes a caller works on serialized messages."""

    def __init__(self, front: Front, inference: Inference) -> None:
        self._front = front
        self._infer = inference.infer
        self._find = inference.find
        self._repository = inference.repository
        self._publishing = Publishing(inference.repository, front.settings.keep_versions)
        self._regions = inference.regions
        self._limit = inference.limit
        # An open stream holds a thread, but is not work in flight.
        self._streams = ConcurrencyLimit()

    def model_infer(self, message: bytes, caller: Caller) -> bytes:
        request, id_field = codec.read_request(message)
        return self._infer(request, caller, partial(codec.write_response, id_field))

    def model_stream_infer(self, messages: Iterator[bytes], caller: Caller) -> Iterator[bytes]:
        with self._streams:
            for message in messages:
                try:
                    response = codec.stream_response(self.model_infer(message, caller))
                except Exception as error:
                    failure = explain(error)
                    response = codec.stream_failure(
                        message, f"{failure.message} ({failure.reason})"
                    )
                yield response

    def publish(self, message: bytes, caller: Caller) -> bytes:
        request = publish_pb2.PublishRequest.FromString(message)
        request.author = request.author or header(caller.invocation_metadata(), "user-agent")[:128]
        if request.files and request.HasField("model"):
            raise InvalidArgumentError("the request has both a model and files; send one")

        def run(lease: RuntimeProcess, waiters: Waiters) -> bytes:
            def stage(folder: Path) -> Staged:
                if not request.files:
                    saving = SaveModelRequest(model=request.model, folder=str(folder))
                    lease.call_internal(saving, waiters)
                    return Staged()
                with self._repository.staging() as sent:
                    paths = unpacking.make_room(request.files, sent)
                    files = {str(path): request.files[name] for name, path in paths.items()}
                    lease.call_internal(SaveFilesRequest(files=files), waiters)
                    return unpacking.stage_highest_version(sent, folder, self._front.spec)

            return self._publishing.publish(request, stage, waiters).SerializeToString()

        return self._front.relay.on_lease(method_for(type(request)), caller, run)

    def roll_back_model(
        self, request: publish_pb2.RollBackModelRequest
    ) -> publish_pb2.RollBackModelResponse:
        with self._limit:
            live = self._publishing.roll_back(request.name, request.version, request.request_id)
        return publish_pb2.RollBackModelResponse(version=live)

    def remove_model(
        self, request: publish_pb2.RemoveModelRequest
    ) -> publish_pb2.RemoveModelResponse:
        version = request.version if request.HasField("version") else None
        with self._limit:
            removed = self._publishing.remove(request.name, version, request.request_id)
        return publish_pb2.RemoveModelResponse(versions=removed)

    def list_models(self, request: publish_pb2.ListModelsRequest) -> publish_pb2.ListModelsResponse:
        repository, stored = self._repository, self._repository.stored
        with self._limit:
            stored.catch_up()
        models = [repository.model(request.name)] if request.name else repository.models()
        return publish_pb2.ListModelsResponse(
            models=(listing.describe(model, repository.budget) for model in models),
            store="" if stored.catalog.objects.temporary else stored.catalog.objects.location,
            store_problem=stored.problem,
        )

    def server_live(self, _: pb.ServerLiveRequest) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    def server_ready(self, _: pb.ServerReadyRequest) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._front.ready and self._repository.all_ready)

    def server_metadata(self, _: pb.ServerMetadataRequest) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(
            name=f"outboard-{self._front.spec.name}",
            version=__version__,
            extensions=[*_EXTENSIONS, *["system_shared_memory"] * self._regions.enabled],
        )

    def model_ready(self, request: pb.ModelReadyRequest) -> pb.ModelReadyResponse:
        try:
            model = self._repository.model(request.name)
        except (ModelNotFoundError, ModelNotReadyError):
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=model.is_ready(request.version))

    def model_metadata(self, message: bytes, caller: Caller) -> bytes:
        request = pb.ModelMetadataRequest.FromString(message)
        deployment = self._find(request.name, request.version, caller)
        versions = self._repository.model(request.name).served
        return metadata.metadata(deployment, versions, self._front.spec.name).SerializeToString()

    def model_config(self, message: bytes, caller: Caller) -> bytes:
        request = pb.ModelConfigRequest.FromString(message)
        deployment = self._find(request.name, request.version, caller)
        config = metadata.config(deployment, self._front.spec.name)
        return pb.ModelConfigResponse(config=config).SerializeToString()

    def model_statistics(self, request: pb.ModelStatisticsRequest) -> pb.ModelStatisticsResponse:
        models = (
            [self._repository.model(request.name)] if request.name else self._repository.models()
        )
        if request.name and request.version:
            on_standby = request.version in models[0].standby
            deployments = [] if on_standby else [models[0].find(request.version)]
        else:
            deployments = [each for model in models for each in list(model.serving.values())[::-1]]
        return pb.ModelStatisticsResponse(model_stats=map(metadata.statistics, deployments))

    def repository_index(self, request: pb.RepositoryIndexRequest) -> pb.RepositoryIndexResponse:
        entries = (entry for model in self._repository.models() for entry in model.index())
        return pb.RepositoryIndexResponse(
            models=(entry for entry in entries if entry.state == READY or not request.ready)
        )

    def repository_model_load(
        self, request: pb.RepositoryModelLoadRequest
    ) -> pb.RepositoryModelLoadResponse:
        name = request.model_name or request.repository_name
        files = {
            key.removeprefix("file:"): value.bytes_param
            for key, value in request.parameters.items()
            if key.startswith("file:")
        }
        if len(files) + ("config" in request.parameters) < len(request.parameters):
            raise InvalidArgumentError("the only parameters are 'config' and 'file:VERSION/NAME'")
        with self._limit:
            self._repository.load(name, request.parameters["config"].string_param, files)
        return pb.RepositoryModelLoadResponse(model_name=name, is_loaded=True)

    def repository_model_unload(
        self, request: pb.RepositoryModelUnloadRequest
    ) -> pb.RepositoryModelUnloadResponse:
        name = request.model_name or request.repository_name
        if request.parameters.keys() - {"version", "unload_dependents"}:
            raise InvalidArgumentError("the only parameters are 'version' and 'unload_dependents'")
        given = request.parameters.get("version")
        version = next((str(value) for _, value in given.ListFields()), "") if given else ""
        if given and not version:
            raise InvalidArgumentError("the parameter 'version' is empty")
        with self._limit:
            self._repository.unload(name, version)
        return pb.RepositoryModelUnloadResponse(model_name=name, is_unloaded=True)

    def system_shared_memory_status(
        self, request: pb.SystemSharedMemoryStatusRequest
    ) -> pb.SystemSharedMemoryStatusResponse:
        return pb.SystemSharedMemoryStatusResponse(regions=self._regions.status(request.name))

    def system_shared_memory_register(
        self, request: pb.SystemSharedMemoryRegisterRequest
    ) -> pb.SystemSharedMemoryRegisterResponse:
        self._regions.register(request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    def system_shared_memory_unregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        self._regions.unregister(request.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    def cuda_shared_memory_unregister(
        self, _: pb.CudaSharedMemoryUnregisterRequest
    ) -> pb.CudaSharedMemoryUnregisterResponse:
        return pb.CudaSharedMemoryUnregisterResponse()
