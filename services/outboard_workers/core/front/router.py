"""Takes each call from gRPC to whoever serves it: the front, a lease's process or the pool."""

import errno
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeAlias

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_reflection.v1alpha import reflection, reflection_pb2

from outboard import wire
from outboard.errors import (
    InvalidArgumentError,
    LeaseRequiredError,
    OutboardError,
    OutOfSpaceError,
    UnauthenticatedError,
    UnsupportedError,
    WorkerBusyError,
)
from outboard.wire.methods import Method
from outboard_workers.core.front import status
from outboard_workers.core.front.access import Access
from outboard_workers.core.front.leases import Leases
from outboard_workers.core.front.pool import Pool
from outboard_workers.core.front.process import Audience
from outboard_workers.core.spec import WorkerSpec

log = logging.getLogger(__name__)

#: Calls that may be running in runtimes or waiting for them. Each holds a thread.
MAX_RELAYED_CALLS = 480
HEALTH_SERVICE = "grpc.health.v1.Health"
# The two versions are the same on the wire.
_REFLECTION_SERVICES = ("grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME)
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT)

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
#: Takes the request and the lease header.
FrontOperation: TypeAlias = Callable[[Any, str], Message]


class Router(grpc.GenericRpcHandler):
    def __init__(
        self,
        spec: WorkerSpec,
        access: Access,
        leases: Leases,
        pool: Pool,
        front_operations: Mapping[type[Message], FrontOperation],
    ) -> None:
        self._access = access
        self._leases = leases
        self._pool = pool
        self._relaying = threading.Semaphore(MAX_RELAYED_CALLS)
        #: Counts relayed calls, so that the front can tell when it has gone idle.
        self.activity = 0
        self.services = sorted({method.service for method in spec.methods})
        self._handlers = _reflection_handlers([*self.services, HEALTH_SERVICE])
        for index, method in enumerate(spec.methods):
            if operation := front_operations.get(method.request):
                self._handlers[method.path] = _front_handler(method, operation)
            else:
                self._handlers[method.path] = self._relay_handler(index, method)
        self._stranger = _refusal(
            UnauthenticatedError(
                "the token is missing or wrong; send it as 'authorization: Bearer TOKEN', "
                "or set OUTBOARD_TOKEN"
            )
        )
        self._unknown = _refusal(
            UnsupportedError(f"this is the {spec.name} worker, and it has no such method")
        )

    def service(self, details: grpc.HandlerCallDetails) -> Handler:
        # Decided from the headers alone, so that no stranger's message is ever read.
        if not self._access.admits(_header(details.invocation_metadata, "authorization")):
            return self._stranger
        return self._handlers.get(details.method, self._unknown)

    def _relay_handler(self, index: int, method: Method) -> Handler:
        def respond(request: Any, context: grpc.ServicerContext) -> bytes:
            self._admit(context)
            try:
                return self._relay(index, method, request, context)
            except Exception as error:
                _fail(context, error)
            finally:
                self._relaying.release()

        def respond_in_stream(request: Any, context: grpc.ServicerContext) -> Iterator[bytes]:
            self._admit(context)
            try:
                lease_id = _header(context.invocation_metadata(), wire.LEASE_HEADER)
                lease = self._leases.find(require_lease(lease_id, method.name))
                audience = Audience([context])
                with lease:
                    if method.one_to_one:  # The lease is free for other calls between messages.
                        for each in request:
                            yield lease.process.call(index, each, audience)
                    else:
                        yield from lease.process.stream(index, iter([request]), audience)
            except grpc.RpcError:
                return  # The caller has left.
            except Exception as error:
                _fail(context, error)
            finally:
                self._relaying.release()

        if method.server_streaming and method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(respond_in_stream)
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(respond_in_stream)
        if method.client_streaming:
            return grpc.stream_unary_rpc_method_handler(respond)
        return grpc.unary_unary_rpc_method_handler(respond)

    def _admit(self, context: grpc.ServicerContext) -> None:
        self.activity += 1
        if not self._relaying.acquire(blocking=False):
            status.abort(context, WorkerBusyError("too many calls are waiting; try again soon"))

    def _relay(
        self, index: int, method: Method, request: Any, context: grpc.ServicerContext
    ) -> bytes:
        headers = context.invocation_metadata()
        lease_id = _header(headers, wire.LEASE_HEADER)
        if not lease_id and method.lease_optional:
            return self._pool.call(index, request, Audience([context]))
        lease = self._leases.find(require_lease(lease_id, method.name))

        def run(audience: Audience) -> bytes:
            if method.client_streaming:
                (reply,) = lease.process.stream(index, request, audience)
                return reply
            return lease.process.call(index, request, audience)

        with lease:
            if sequence := _header(headers, wire.SEQUENCE_HEADER):
                return lease.replies.once(_sequence_number(sequence), method, context, run)
            return run(Audience([context]))


def require_lease(lease_id: str, method_name: str) -> str:
    if not lease_id:
        raise LeaseRequiredError(
            f"{method_name} needs a lease; call OpenLease, and send its lease_id in the "
            f"{wire.LEASE_HEADER} header"
        )
    return lease_id


def _header(headers: Any, name: str) -> str:
    for key, value in headers:
        if key == name:
            return str(value)
    return ""


def _sequence_number(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 20):
        raise InvalidArgumentError(f"{wire.SEQUENCE_HEADER} must be a whole number, not {text!r}")
    return int(text)


def _front_handler(method: Method, operation: FrontOperation) -> Handler:
    def respond(payload: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            lease_id = _header(context.invocation_metadata(), wire.LEASE_HEADER)
            if not method.lease_optional:
                require_lease(lease_id, method.name)
            return operation(method.request.FromString(payload), lease_id).SerializeToString()
        except Exception as error:
            _fail(context, error)

    return grpc.unary_unary_rpc_method_handler(respond)


def _reflection_handlers(services: list[str]) -> dict[str, Handler]:
    handler: Handler = grpc.stream_stream_rpc_method_handler(
        reflection.ReflectionServicer([*services, reflection.SERVICE_NAME]).ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    return {f"/{service}/ServerReflectionInfo": handler for service in _REFLECTION_SERVICES}


def _refusal(error: OutboardError) -> Handler:
    # As a stream it fits a method of any shape, and starts without waiting for a request.
    return grpc.stream_stream_rpc_method_handler(lambda _, context: status.abort(context, error))


def _fail(context: grpc.ServicerContext, error: Exception) -> NoReturn:
    if isinstance(error, DecodeError):
        error = InvalidArgumentError(f"the request does not parse: {error}")
    elif isinstance(error, OSError) and error.errno in _EXHAUSTED:
        error = OutOfSpaceError(f"the worker's host has run short: {error.strerror}")
    elif not isinstance(error, OutboardError):
        log.exception("a call failed in the front")
        error = OutboardError(f"the worker failed with {error!r}; its log has the traceback")
    status.abort(context, error)
