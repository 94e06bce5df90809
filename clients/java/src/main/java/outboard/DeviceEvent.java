package outboard;

import static outboard.tensorflow.v1.StreamServiceGrpc.*;

import java.time.Duration;
import java.util.concurrent.CompletableFuture;
import outboard.tensorflow.v1.*;
import outboard.v1.Handle;

/** A point in a {@link DeviceStream}, which completes when all the work before it has. */
public final class DeviceEvent extends LeaseObject {
  DeviceEvent(Lease lease, Handle handle) {
    super(lease, handle);
  }

  /** Whether it is done, and any failure, without waiting or throwing. */
  public EventState query() {
    var request = QueryEventRequest.newBuilder().setEvent(handle()).build();
    return EventState.of(lease.call(getQueryEventMethod(), request).getStatus());
  }

  /** Waits for it, and throws the failure of the work before it. */
  public void await() {
    await(null);
  }

  /** The same, but after a timeout it throws DEADLINE_EXCEEDED, and the work goes on. */
  public void await(Duration timeout) {
    var request = WaitEventRequest.newBuilder().setEvent(handle()).build();
    Polling.until(
        () -> lease.call(getWaitEventMethod(), request), WaitEventResponse::getDone, timeout);
  }

  /** A future for callbacks. It does not hold back the lease's other asynchronous calls. */
  public CompletableFuture<EventState> awaitAsync() {
    return Background.start(
        () -> {
          await();
          return query();
        });
  }

  /** The time from another event to this one. Both must have completed. */
  public Duration since(DeviceEvent start) {
    var request = MeasureEventsRequest.newBuilder().setStart(start.handle()).setEnd(handle());
    return Conversions.duration(lease.call(getMeasureEventsMethod(), request.build()).getElapsed());
  }
}
