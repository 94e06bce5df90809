"""The Open Inference Protocol's methods other than inference, for gRPC and HTTP alike."""

from outboard import __version__
from outboard.errors import InvalidArgumentError, ModelNotFoundError, ModelNotReadyError
from outboard.inference.v1 import inference_pb2 as pb
from outboard_workers.core.front.calls import Caller
from outboard_workers.core.front.server import Front
from outboard_workers.serving.front import metadata
from outboard_workers.serving.front.inference import Inference
from outboard_workers.serving.front.model import READY

_EXTENSIONS = ("model_configuration", "model_repository", "statistics")


class Control:
    """Each method is named after its RPC."""

    def __init__(self, front: Front, inference: Inference) -> None:
        self._front = front
        self._find = inference.find
        self._identify = inference.identify
        self._repository = inference.repository
        self._regions = inference.regions
        self._limit = inference.limit

    def server_live(self, *_: object) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    def server_ready(self, *_: object) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._front.ready and self._repository.all_ready)

    def server_metadata(self, *_: object) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(
            name=f"outboard-{self._front.spec.name}",
            version=__version__,
            extensions=[*_EXTENSIONS, *["system_shared_memory"] * self._regions.enabled],
        )

    def model_ready(self, request: pb.ModelReadyRequest, caller: Caller) -> pb.ModelReadyResponse:
        self._identify(caller).check_name(request.name, "model")
        try:
            model = self._repository.model(request.name)
        except (ModelNotFoundError, ModelNotReadyError):
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=model.is_ready(request.version))

    def model_metadata(
        self, request: pb.ModelMetadataRequest, caller: Caller
    ) -> pb.ModelMetadataResponse:
        deployment = self._find(request.name, request.version, caller)
        versions = self._repository.model(request.name).served
        return metadata.metadata(deployment, versions, self._front.spec.name)

    def model_config(
        self, request: pb.ModelConfigRequest, caller: Caller
    ) -> pb.ModelConfigResponse:
        deployment = self._find(request.name, request.version, caller)
        config = metadata.config(deployment, self._front.spec.name)
        return pb.ModelConfigResponse(config=config)

    def model_statistics(
        self, request: pb.ModelStatisticsRequest, caller: Caller
    ) -> pb.ModelStatisticsResponse:
        repository, identity = self._repository, self._identify(caller)
        models = (
            [repository.model(request.name, identity)]
            if request.name
            else repository.models(identity)
        )
        if request.name and request.version:
            on_standby = request.version in models[0].standby
            deployments = [] if on_standby else [models[0].find(request.version)]
        else:
            deployments = [each for model in models for each in list(model.serving.values())[::-1]]
        return pb.ModelStatisticsResponse(model_stats=map(metadata.statistics, deployments))

    def repository_index(
        self, request: pb.RepositoryIndexRequest, caller: Caller
    ) -> pb.RepositoryIndexResponse:
        models = self._repository.models(self._identify(caller))
        entries = (entry for model in models for entry in model.index())
        return pb.RepositoryIndexResponse(
            models=(entry for entry in entries if entry.state == READY or not request.ready)
        )

    def repository_model_load(
        self, request: pb.RepositoryModelLoadRequest, caller: Caller
    ) -> pb.RepositoryModelLoadResponse:
        name = request.model_name or request.repository_name
        files = {
            key.removeprefix("file:"): value.bytes_param
            for key, value in request.parameters.items()
            if key.startswith("file:")
        }
        if len(files) + ("config" in request.parameters) < len(request.parameters):
            raise InvalidArgumentError("the only parameters are 'config' and 'file:VERSION/NAME'")
        config = request.parameters["config"].string_param
        with self._limit:
            self._repository.load(name, config, files, self._identify(caller))
        return pb.RepositoryModelLoadResponse(model_name=name, is_loaded=True)

    def repository_model_unload(
        self, request: pb.RepositoryModelUnloadRequest, caller: Caller
    ) -> pb.RepositoryModelUnloadResponse:
        name = request.model_name or request.repository_name
        if request.parameters.keys() - {"version", "unload_dependents"}:
            raise InvalidArgumentError("the only parameters are 'version' and 'unload_dependents'")
        given = request.parameters.get("version")
        version = next((str(value) for _, value in given.ListFields()), "") if given else ""
        if given and not version:
            raise InvalidArgumentError("the parameter 'version' is empty")
        with self._limit:
            self._repository.unload(name, version, self._identify(caller))
        return pb.RepositoryModelUnloadResponse(model_name=name, is_unloaded=True)

    def system_shared_memory_status(
        self, request: pb.SystemSharedMemoryStatusRequest, caller: Caller
    ) -> pb.SystemSharedMemoryStatusResponse:
        regions = self._regions.status(self._identify(caller).name, request.name)
        return pb.SystemSharedMemoryStatusResponse(regions=regions)

    def system_shared_memory_register(
        self, request: pb.SystemSharedMemoryRegisterRequest, caller: Caller
    ) -> pb.SystemSharedMemoryRegisterResponse:
        owner = self._identify(caller).name
        self._regions.register(owner, request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    def system_shared_memory_unregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest, caller: Caller
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        self._regions.unregister(self._identify(caller).name, request.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    def cuda_shared_memory_unregister(self, *_: object) -> pb.CudaSharedMemoryUnregisterResponse:
        return pb.CudaSharedMemoryUnregisterResponse()
