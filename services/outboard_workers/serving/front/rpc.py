"""Inference over gRPC, and PublishService."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from outboard.errors import InvalidArgumentError
from outboard.v1 import publish_pb2
from outboard.wire.methods import method_for
from outboard_workers.core.common.internal_pb2 import (
    SaveFilesRequest,
    SaveModelRequest,
    SaveModelResponse,
    SavePretrainedRequest,
)
from outboard_workers.core.front.calls import (
    Caller,
    ConcurrencyLimit,
    Waiters,
    concerning,
    explain,
    header,
)
from outboard_workers.core.front.process import RuntimeProcess
from outboard_workers.core.front.server import Front
from outboard_workers.core.front.telemetry import Call
from outboard_workers.hub import Hub
from outboard_workers.serving.front import codec, listing, unpacking
from outboard_workers.serving.front.inference import Inference
from outboard_workers.serving.front.publishing import Publishing
from outboard_workers.serving.front.unpacking import Staged

_STREAM_PATH = "/GRPCInferenceService/ModelStreamInfer"


class Service:
    """Each method is named after its RPC. Inference and Publish work on serialized messages."""

    def __init__(
        self, front: Front, inference: Inference, publishing: Publishing, hub: Hub
    ) -> None:
        self._hub = hub
        self._front = front
        self._infer = inference.infer
        self._identify = inference.identify
        self._repository = inference.repository
        self._publishing = publishing
        self._limit = inference.limit
        # An open stream holds a thread, but is not work in flight.
        self._streams = ConcurrencyLimit()

    def model_infer(self, message: bytes, caller: Caller) -> bytes:
        request, id_field = codec.read_request(message)
        return self._infer(request, caller, partial(codec.write_response, id_field))

    def model_stream_infer(self, messages: Iterator[bytes], caller: Caller) -> Iterator[bytes]:
        with self._streams:
            for message in messages:
                started = time.perf_counter()
                try:
                    response = codec.stream_response(self.model_infer(message, caller))
                except Exception as error:
                    # The stream goes on, so no status will tell the log of this.
                    call = Call(_STREAM_PATH, caller, started, time.perf_counter() - started)
                    call.fail(failure := explain(error))
                    self._front.observers.log(call)
                    response = codec.stream_failure(
                        message, f"{failure.message} ({failure.reason})"
                    )
                yield response

    def publish(self, message: bytes, caller: Caller) -> bytes:
        request = publish_pb2.PublishRequest.FromString(message)
        request.author = request.author or header(caller.invocation_metadata(), "user-agent")[:128]
        given = [
            f.name for f, _ in request.ListFields() if f.name in ("model", "files", "pretrained")
        ]
        if len(given) > 1:
            raise InvalidArgumentError(f"the request has both {given[0]} and {given[1]}; send one")
        if given == ["pretrained"] and not self._front.spec.loads_pretrained:
            raise InvalidArgumentError("only the PyTorch worker publishes Hugging Face models")

        def run(lease: RuntimeProcess, waiters: Waiters) -> bytes:
            def stage(folder: Path) -> Staged:
                if request.pretrained.HasField("hub"):
                    self._hub.fetch(request.pretrained.hub, waiters.present).copy_to(folder)
                    return Staged()
                if request.HasField("pretrained"):
                    archive = SavePretrainedRequest(archive=request.pretrained, folder=str(folder))
                    lease.call_internal(archive, waiters)
                    return Staged()
                if not request.files:
                    saving = SaveModelRequest(model=request.model, folder=str(folder))
                    saved = SaveModelResponse.FromString(lease.call_internal(saving, waiters))
                    return Staged(gpu=saved.gpu)
                with self._repository.staging() as sent:
                    paths = unpacking.make_room(request.files, sent)
                    files = {str(path): request.files[name] for name, path in paths.items()}
                    lease.call_internal(SaveFilesRequest(files=files), waiters)
                    return unpacking.stage_highest_version(sent, folder, self._front.spec)

            response = self._publishing.publish(request, stage, self._identify(caller), waiters)
            return response.SerializeToString()

        with concerning(model=request.name):
            return self._front.relay.on_lease(method_for(type(request)), caller, run)

    def roll_back_model(
        self, request: publish_pb2.RollBackModelRequest, caller: Caller
    ) -> publish_pb2.RollBackModelResponse:
        with self._limit:
            live = self._publishing.roll_back(
                request.name, request.version, request.request_id, self._identify(caller)
            )
        return publish_pb2.RollBackModelResponse(version=live)

    def remove_model(
        self, request: publish_pb2.RemoveModelRequest, caller: Caller
    ) -> publish_pb2.RemoveModelResponse:
        version = request.version if request.HasField("version") else None
        with self._limit:
            removed = self._publishing.remove(
                request.name, version, request.request_id, self._identify(caller)
            )
        return publish_pb2.RemoveModelResponse(versions=removed)

    def list_models(
        self, request: publish_pb2.ListModelsRequest, caller: Caller
    ) -> publish_pb2.ListModelsResponse:
        repository, stored = self._repository, self._repository.stored
        with self._limit:
            stored.catch_up()
        name, identity = request.name, self._identify(caller)
        models = [repository.model(name, identity)] if name else repository.models(identity)
        return publish_pb2.ListModelsResponse(
            models=(listing.describe(model, repository.cache) for model in models),
            store="" if stored.catalog.objects.temporary else stored.catalog.objects.location,
            store_problem=stored.problem,
        )
