"""DispatchModeService."""

from outboard.errors import InvalidArgumentError
from outboard.pytorch.v1 import modes_pb2 as pb
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.operations import operation
from outboard_workers.pytorch.dispatch.mode_stack import STACK, Mode, Stash
from outboard_workers.pytorch.dispatch.modes import Trace


@operation
def push(request: pb.PushModeRequest, context: Context) -> pb.PushModeResponse:
    mode = Mode(request.kind, request.max_ops)
    mode.description.handle.CopyFrom(context.handles.add(mode))
    STACK.push(mode)
    return pb.PushModeResponse(mode=mode.description)


@operation
def pop(request: pb.PopModeRequest, context: Context) -> pb.PopModeResponse:
    if request.HasField("expected"):
        expected = context.handles.resolve(request.expected)
        if [mode.description.handle.id for mode in STACK.modes[-1:]] != [expected]:
            raise InvalidArgumentError(
                f"mode {expected} is not the current one; leave modes and stashes in reverse order"
            )
    return pb.PopModeResponse(mode=STACK.take()[0].description)


@operation
def list_modes(request: pb.ListModesRequest, context: Context) -> pb.ListModesResponse:
    return pb.ListModesResponse(modes=[mode.description for mode in STACK.modes])


@operation
def stash(request: pb.StashModesRequest, context: Context) -> pb.StashModesResponse:
    guard = Stash([])
    handle = context.handles.add(guard)  # First, so that a refusal loses no mode.
    guard.modes = STACK.take(everything=request.all)
    return pb.StashModesResponse(guard=handle, modes=[mode.description for mode in guard.modes])


@operation
def get_report(request: pb.GetModeReportRequest, context: Context) -> pb.GetModeReportResponse:
    return pb.GetModeReportResponse(report=context.handles.get(request.mode, Mode).observer.report)


@operation
def export_trace(request: pb.ExportTraceRequest, context: Context) -> pb.ExportTraceResponse:
    observer = context.handles.get(request.mode, Mode).observer
    if not isinstance(observer, Trace):
        raise InvalidArgumentError("only a trace mode has a trace to export")
    return pb.ExportTraceResponse(file=context.file_result(StoredFile([observer.as_json()])))
