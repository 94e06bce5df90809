"""DataSetService, as an extension of a worker's front."""

import logging
import threading
from collections.abc import Iterable

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message

from outboard.errors import InvalidArgumentError
from outboard.v1 import data_set_pb2 as pb
from outboard.wire.methods import Method, method_for, methods_in
from outboard_workers.core.common.internal_pb2 import ParseDataSetRequest, ParseDataSetResponse
from outboard_workers.core.front.calls import (
    Caller,
    CallerLeftError,
    ConcurrencyLimit,
    Responder,
    Waiters,
    explain,
    named_after,
)
from outboard_workers.core.front.identity import Identity
from outboard_workers.core.front.metrics import Reading
from outboard_workers.core.front.process import RuntimeProcess
from outboard_workers.core.front.server import Front
from outboard_workers.datasets.front.stored import DataSets, check_access
from outboard_workers.serving.front.extension import Serving

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 600.0
_LONGEST_SOURCE = 512


class DataSetService:
    problem = ""

    def __init__(self, front: Front) -> None:
        self.stored = DataSets(front.extension(Serving).store, front.spec.name, front.host)
        self.limit = ConcurrencyLimit()
        self.descriptors = DescriptorPool()
        self._relay = front.relay
        self._identify = front.access.identify
        self._closed = threading.Event()
        for method in methods_in(pb.DESCRIPTOR):
            on_lease = method.request is pb.CreateDataSetRequest
            front.router.add(method, self.create_data_set if on_lease else self._responder(method))

    def start(self) -> None:
        threading.Thread(target=self._sweep, name="data-set-sweep", daemon=True).start()

    def readings(self) -> Iterable[Reading]:
        return ()

    def close(self) -> None:
        self._closed.set()

    def create_data_set(self, message: bytes, caller: Caller) -> bytes:
        request = pb.CreateDataSetRequest.FromString(message)
        if len(request.source) > _LONGEST_SOURCE:
            raise InvalidArgumentError(f"the source may have at most {_LONGEST_SOURCE} characters")

        def run(lease: RuntimeProcess, waiters: Waiters) -> bytes:
            def check() -> None:
                if not waiters.present():
                    raise CallerLeftError("the caller left before the data set was stored")

            with self.stored.staging() as folder:
                parsing = ParseDataSetRequest(
                    file=request.file, options=request.options, folder=str(folder)
                )
                parsed = ParseDataSetResponse.FromString(lease.call_internal(parsing, waiters))
                owner = self._identify(caller)
                info = self.stored.add(
                    folder, parsed.sha256, request, parsed.warnings, owner, check
                )
            return pb.CreateDataSetResponse(data_set=info).SerializeToString()

        return self._relay.on_lease(method_for(type(request)), caller, run)

    def find_data_set(
        self, request: pb.FindDataSetRequest, caller: Identity
    ) -> pb.FindDataSetResponse:
        found = self.stored.find(request.sha256, request.options, caller)
        return pb.FindDataSetResponse(data_set=found)

    def get_data_set(
        self, request: pb.GetDataSetRequest, caller: Identity
    ) -> pb.GetDataSetResponse:
        check_access(request.id, caller)
        return pb.GetDataSetResponse(data_set=self.stored.describe(request.id))

    def list_data_sets(
        self, _: pb.ListDataSetsRequest, caller: Identity
    ) -> pb.ListDataSetsResponse:
        return pb.ListDataSetsResponse(data_sets=self.stored.summaries(caller))

    def delete_data_set(
        self, request: pb.DeleteDataSetRequest, caller: Identity
    ) -> pb.DeleteDataSetResponse:
        self.stored.delete(request.id, request.request_id, caller)
        return pb.DeleteDataSetResponse()

    def _responder(self, method: Method) -> Responder:
        respond = named_after(method, self)

        def parse_and_respond(request: bytes, caller: Caller) -> bytes:
            parsed = method.request.FromString(request)
            with self.limit:
                response: Message = respond(parsed, self._identify(caller))
            return response.SerializeToString()

        return parse_and_respond

    def _sweep(self) -> None:
        while not self._closed.is_set():
            try:
                self.stored.catalog.sweep()
            except Exception as error:
                log.warning("the data sets were not swept: %s", explain(error).message)
            self._closed.wait(_SWEEP_SECONDS)
