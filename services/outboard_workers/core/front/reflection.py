"""gRPC server reflection, which lets grpcurl work with no proto files."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha import reflection, reflection_pb2

from outboard.errors import WorkerBusyError
from outboard_workers.core.front import status
from outboard_workers.core.front.calls import ConcurrencyLimit
from outboard_workers.core.front.identity import Role
from outboard_workers.core.front.router import Router

#: Each holds a thread for as long as it is open.
MAX_STREAMS = 32  # Limit: Reflection streams (WORKER_BUSY)
# The two versions are the same on the wire.
_SERVICES = ("grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME)


def add_reflection(
    router: Router, services: Iterable[str], more: Iterable[descriptor_pool.DescriptorPool]
) -> None:
    """``more`` holds what cannot be in the default pool."""
    servicer = reflection.ReflectionServicer([*services, reflection.SERVICE_NAME], _Pools(more))
    limit = ConcurrencyLimit(MAX_STREAMS)

    def respond(requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        try:
            with limit:
                yield from servicer.ServerReflectionInfo(requests, context)
        except WorkerBusyError as error:
            status.abort(context, error)

    handler: Any = grpc.stream_stream_rpc_method_handler(
        respond,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    for service in _SERVICES:
        router.add_handler(f"/{service}/ServerReflectionInfo", handler, Role.USER)


class _Pools:
    """Looks in the default pool, and then in others."""

    def __init__(self, others: Iterable[descriptor_pool.DescriptorPool]) -> None:
        self._pools = [descriptor_pool.Default(), *others]

    def __getattr__(self, lookup: str) -> Any:
        def find(*key: Any) -> Any:
            for pool in self._pools:
                with suppress(KeyError):
                    return getattr(pool, lookup)(*key)
            raise KeyError(key)

        return find
