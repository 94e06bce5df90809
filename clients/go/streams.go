package outboard

import (
	"context"
	"time"

	tensorflowv1 "outboard/pb/tensorflow/v1"
)

// Stream is a queue of work on one TensorFlow device. Its methods return at once, with tensors that
// can be used at once, and the work runs in order. After a failure, it skips its work until Reset.
type Stream struct {
	*Resource
	DeviceContext
}

// Event is a point in a Stream, which completes when all the work before it has.
type Event struct{ *Resource }

// Stream makes a stream on a device.
func (t TensorFlow) Stream(ctx context.Context, device string) (*Stream, error) {
	return t.StreamWith(ctx, StreamOptions{Device: device})
}

// StreamWith is Stream with a capacity.
func (t TensorFlow) StreamWith(ctx context.Context, options StreamOptions) (*Stream, error) {
	request := &tensorflowv1.CreateStreamRequest{}
	if err := encode(options, request); err != nil {
		return nil, err
	}
	reply, err := streams(t.lease).CreateStream(ctx, request)
	if err != nil {
		return nil, err
	}
	queue := DeviceContext{reply.Device, t.lease, reply.Stream}
	return &Stream{t.lease.Own(ctx, reply.Stream), queue}, nil
}

// Watch reports the lease's events as they complete, until none is pending or onEvent fails.
func (t TensorFlow) Watch(ctx context.Context, onEvent func(EventStatus) error) error {
	var position uint64
	return poll(func() (done bool, err error) {
		// The stream holds the lease, so it is read to its end before onEvent may make a call.
		var events []EventStatus
		err = t.lease.conn.retrying(ctx, (*Error).transient, func() error {
			request := &tensorflowv1.WatchEventsRequest{After: position}
			call, err := streams(t.lease).WatchEvents(ctx, request)
			return receiveEach(call, err, func(reply *tensorflowv1.WatchEventsResponse) error {
				events = append(events, decodeEach[EventStatus](reply.Events)...)
				position, done = reply.Position, reply.Pending == 0
				return nil
			})
		})
		for _, event := range events {
			if err := onEvent(event); err != nil {
				return false, err
			}
		}
		return done, err
	})
}

// Run queues a call of a model that is on the stream's device.
func (s *Stream) Run(
	ctx context.Context, model *TensorFlowModel, inputs any,
) (map[string]*Tensor, error) {
	tensors, err := operands(inputs)
	if err == nil {
		tensors, err = model.runner("", s.Handle())(ctx, tensors, false)
	}
	if err != nil {
		return nil, err
	}
	outputs := make(map[string]*Tensor, len(tensors))
	for _, tensor := range tensors {
		outputs[tensor.Name] = s.result(ctx, tensor, s.Device)
	}
	return outputs, nil
}

// Record makes an event that completes when all the work now queued has. The label, which may be
// empty, comes back in its status.
func (s *Stream) Record(ctx context.Context, label string) (*Event, error) {
	request := &tensorflowv1.RecordEventRequest{Stream: s.Handle(), Label: label}
	reply, err := streams(s.lease).RecordEvent(ctx, request)
	if err != nil {
		return nil, err
	}
	return &Event{s.lease.Own(ctx, reply.Event)}, nil
}

// WaitFor holds back later work until an event of any stream completes. It returns at once.
func (s *Stream) WaitFor(ctx context.Context, event *Event) error {
	request := &tensorflowv1.EnqueueWaitRequest{Stream: s.Handle(), Event: event.Handle()}
	_, err := streams(s.lease).EnqueueWait(ctx, request)
	return err
}

// Synchronize waits for all the work now queued, and returns its failure.
func (s *Stream) Synchronize(ctx context.Context) error {
	event, err := s.Record(ctx, "")
	if err != nil {
		return err
	}
	defer event.Release()
	return event.Wait(ctx)
}

// Query returns how much work is unfinished, and any failure, without waiting.
func (s *Stream) Query(ctx context.Context) (StreamStatus, error) {
	reply, err := streams(s.lease).QueryStream(ctx, &tensorflowv1.QueryStreamRequest{Stream: s.Handle()})
	return decode[StreamStatus](reply), err
}

// Reset, after a failure, lets the work that is queued from now on run.
func (s *Stream) Reset(ctx context.Context) error {
	_, err := streams(s.lease).ResetStream(ctx, &tensorflowv1.ResetStreamRequest{Stream: s.Handle()})
	return err
}

// Query returns whether the event is done, and any failure, without waiting.
func (e *Event) Query(ctx context.Context) (EventStatus, error) {
	reply, err := streams(e.lease).QueryEvent(ctx, &tensorflowv1.QueryEventRequest{Event: e.Handle()})
	return decode[EventStatus](reply.GetStatus()), err
}

// Wait returns when the event completes, with the failure of the work before it. If the context
// ends first, the work goes on.
func (e *Event) Wait(ctx context.Context) error {
	return poll(func() (bool, error) {
		reply, err := streams(e.lease).WaitEvent(ctx, &tensorflowv1.WaitEventRequest{Event: e.Handle()})
		return reply.GetDone(), err
	})
}

// Since returns the time from another event to this one. Both must have completed.
func (e *Event) Since(ctx context.Context, start *Event) (time.Duration, error) {
	request := &tensorflowv1.MeasureEventsRequest{Start: start.Handle(), End: e.Handle()}
	reply, err := streams(e.lease).MeasureEvents(ctx, request)
	return reply.GetElapsed().AsDuration(), err
}

func streams(lease *Lease) tensorflowv1.StreamServiceClient {
	return tensorflowv1.NewStreamServiceClient(lease)
}

// poll waits in short calls, which leaves the lease free for other goroutines' work.
func poll(call func() (done bool, err error)) error {
	const longestPause = 50 * time.Millisecond
	for start := time.Now(); ; {
		if done, err := call(); done || err != nil {
			return err
		}
		pause := time.Since(start) / 10
		if pause > longestPause {
			pause = longestPause
		}
		time.Sleep(pause)
	}
}
