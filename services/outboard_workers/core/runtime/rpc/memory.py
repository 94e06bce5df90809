"""HandleService, and what a runtime process says about itself."""

import gc
import os

import psutil

from outboard.v1 import handle_pb2 as pb
from outboard.v1.lease_pb2 import Quota
from outboard.v1.worker_pb2 import GetInfoRequest, GetInfoResponse
from outboard_workers.core.common import allocator
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.operations import operation


@operation
def get_info(request: GetInfoRequest, context: Context) -> GetInfoResponse:
    return GetInfoResponse(
        worker=context.spec.name,
        runtime=context.runtime.name,
        runtime_version=context.runtime.version,
        lease_pid=os.getpid() if context.limits.leased else 0,
    )


@operation
def retain(request: pb.RetainRequest, context: Context) -> pb.RetainResponse:
    return pb.RetainResponse(
        handle=context.handles.add(context.handles.get(request.handle, LeaseObject))
    )


@operation
def release(request: pb.ReleaseRequest, context: Context) -> pb.ReleaseResponse:
    context.handles.release([context.handles.resolve(handle) for handle in request.handles])
    for sequence in request.abandoned_calls:
        context.handles.release_call(sequence)
    return pb.ReleaseResponse()


@operation
def deallocate(request: pb.DeallocateRequest, context: Context) -> pb.DeallocateResponse:
    context.handles.deallocate(context.handles.resolve(request.handle))
    _give_back_memory(context)
    return pb.DeallocateResponse()


@operation
def get_stats(request: pb.GetMemoryStatsRequest, context: Context) -> pb.GetMemoryStatsResponse:
    return pb.GetMemoryStatsResponse(stats=_stats(context))


@operation
def trim(request: pb.TrimRequest, context: Context) -> pb.TrimResponse:
    _give_back_memory(context)
    return pb.TrimResponse(stats=_stats(context))


def _give_back_memory(context: Context) -> None:
    gc.collect()  # Frameworks' models are full of reference cycles.
    allocator.trim()
    context.runtime.gpus.release_cache()


def _stats(context: Context) -> pb.MemoryStats:
    handles, limits = context.handles, context.limits
    return pb.MemoryStats(
        live_handles=len(handles),
        live_bytes=handles.live_bytes,
        peak_bytes=handles.peak_bytes,
        physical_bytes=psutil.Process().memory_info().rss,
        quota=Quota(
            max_bytes=limits.max_bytes,
            max_physical_bytes=limits.max_physical_bytes,
            max_handles=limits.max_handles,
        ),
    )
