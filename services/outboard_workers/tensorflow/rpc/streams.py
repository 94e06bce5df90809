"""StreamService."""

import time
from collections.abc import Iterator
from functools import partial

from outboard.errors import InvalidArgumentError, OutboardError
from outboard.tensorflow.v1 import streams_pb2 as pb
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import operation, progress_operation
from outboard_workers.tensorflow.base import devices, waiting
from outboard_workers.tensorflow.streams import streams
from outboard_workers.tensorflow.streams.streams import Event, Stream, completions

MAX_LABEL_LENGTH = 256  # Limit: Characters in an event's label (INVALID_ARGUMENT)
_EVENTS_IN_A_RESPONSE = 256


@operation
def create_stream(request: pb.CreateStreamRequest, context: Context) -> pb.CreateStreamResponse:
    stream = Stream(devices.claim(request.device), request.capacity)
    try:
        handle = context.handles.add(stream)
    except OutboardError:
        stream.close()
        raise
    return pb.CreateStreamResponse(stream=handle, device=stream.device, capacity=stream.capacity)


@operation
def query_stream(request: pb.QueryStreamRequest, context: Context) -> pb.QueryStreamResponse:
    stream = context.handles.get(request.stream, Stream)
    return pb.QueryStreamResponse(
        unfinished=stream.unfinished, failure=streams.describe_failure(stream.failure)
    )


@operation
def reset_stream(request: pb.ResetStreamRequest, context: Context) -> pb.ResetStreamResponse:
    stream = context.handles.get(request.stream, Stream)
    stream.check_room(marker=True)
    stream.put(streams.Reset(stream))
    return pb.ResetStreamResponse()


@operation
def record_event(request: pb.RecordEventRequest, context: Context) -> pb.RecordEventResponse:
    stream = context.handles.get(request.stream, Stream)
    if len(request.label) > MAX_LABEL_LENGTH:
        raise InvalidArgumentError(f"a label has at most {MAX_LABEL_LENGTH} characters")
    stream.check_room(marker=True)
    event = Event(stream.device, request.label)
    handle = context.handles.add(event)
    event.status.id = handle.id
    completions.recorded += 1
    stream.put(event)
    return pb.RecordEventResponse(event=handle)


@operation
def query_event(request: pb.QueryEventRequest, context: Context) -> pb.QueryEventResponse:
    return pb.QueryEventResponse(status=context.handles.get(request.event, Event).status)


@operation
def wait_event(request: pb.WaitEventRequest, context: Context) -> pb.WaitEventResponse:
    event = context.handles.get(request.event, Event)
    if done := waiting.done_within(event.time, waiting.timeout_of(request), context):
        waiting.result(event.time, context)  # Raises its failure.
    return pb.WaitEventResponse(done=done)


@operation
def enqueue_wait(request: pb.EnqueueWaitRequest, context: Context) -> pb.EnqueueWaitResponse:
    stream = context.handles.get(request.stream, Stream)
    event = context.handles.get(request.event, Event)
    stream.check_room()
    stream.put(streams.Wait(event, context))
    return pb.EnqueueWaitResponse()


@operation
def measure_events(request: pb.MeasureEventsRequest, context: Context) -> pb.MeasureEventsResponse:
    events = [context.handles.get(handle, Event) for handle in (request.start, request.end)]
    if not all(event.status.done for event in events):
        raise InvalidArgumentError("an event has not completed; wait for both first")
    start, end = (waiting.result(event.time, context) for event in events)
    response = pb.MeasureEventsResponse()
    response.elapsed.FromNanoseconds(end - start)
    return response


@progress_operation
def watch_events(
    request: pb.WatchEventsRequest, context: Context
) -> Iterator[pb.WatchEventsResponse]:
    position = request.after
    if position > completions.count:
        raise InvalidArgumentError(f"no event has reached position {position}")
    end = time.monotonic() + waiting.timeout_of(request)
    while True:
        if completions.recorded > position:
            waiting.until(partial(completions.wait, position), end - time.monotonic(), context)
        events = completions.after(position, _EVENTS_IN_A_RESPONSE)
        position = events[-1].position if events else position
        pending = completions.recorded - position
        yield pb.WatchEventsResponse(events=events, position=position, pending=pending)
        if not pending or time.monotonic() >= end:
            return
