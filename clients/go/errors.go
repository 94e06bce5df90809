package outboard

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "outboard/pb/v1"
)

// Reason says why a call failed. A newer worker may send one that has no constant here. It is an
// error itself, for use with errors.Is:
//
//	if errors.Is(err, outboard.QuotaExceeded) { ... }
type Reason string

func (r Reason) Error() string { return string(r) }

// ErrLeaseLost matches, with errors.Is, every error after which the lease and its handles are gone.
var ErrLeaseLost = errors.New("the lease is lost")

// Error is the failure of a call.
type Error struct {
	Reason Reason
	// Message is for people.
	Message string
	// Metadata holds details, such as the "step" of a batch that failed.
	Metadata map[string]string
	// RequestID finds the call in the worker's log. It is empty if no worker answered.
	RequestID string

	code  codes.Code
	cause error
}

func (e *Error) Error() string { return string(e.Reason) + ": " + e.Message }

// Is matches the error's Reason, and ErrLeaseLost if that is one of its kind.
func (e *Error) Is(target error) bool {
	return target == e.Reason || target == ErrLeaseLost && e.Reason.endsLease()
}

// Unwrap returns the context's error, if that is what ended the call.
func (e *Error) Unwrap() error { return e.cause }

// GRPCStatus lets status.Code read the canonical code.
func (e *Error) GRPCStatus() *status.Status { return status.New(e.code, e.Error()) }

// transient reports whether the same call may succeed in a moment.
func (e *Error) transient() bool {
	return e.Reason == WorkerUnavailable || e.Reason == WorkerBusy ||
		e.Metadata[pb.Default_Protocol_TransientKey] != ""
}

var errClosed = &Error{
	Reason: LeaseClosed, Message: "the client is closed; connect again", code: codes.NotFound,
}

func invalid(format string, args ...any) error {
	message := fmt.Sprintf(format, args...)
	return &Error{Reason: InvalidArgument, Message: message, code: codes.InvalidArgument}
}

func fromStatus(failure *status.Status, trailers metadata.MD, address string) *Error {
	e := &Error{Message: failure.Message(), Metadata: map[string]string{}, code: failure.Code()}
	for key, values := range trailers {
		switch {
		case key == pb.Default_Protocol_ReasonTrailer:
			e.Reason = Reason(values[0])
		case key == pb.Default_Protocol_RequestIdHeader:
			e.RequestID = values[0]
		case strings.HasPrefix(key, pb.Default_Protocol_MetadataTrailerPrefix):
			e.Metadata[strings.TrimPrefix(key, pb.Default_Protocol_MetadataTrailerPrefix)] = values[0]
		}
	}
	if e.Reason != "" {
		return e
	}
	if e.Reason = transportReason(e.code); e.Reason == WorkerUnavailable {
		e.Message = "check that it runs, and whether it expects TLS (" + e.Message + ")"
	}
	e.Message = "the worker at " + address + ": " + e.Message
	return e
}

// interruption returns the error that a call would, if the context has ended.
func interruption(ctx context.Context) error {
	if ctx.Err() == nil {
		return nil
	}
	code := status.FromContextError(ctx.Err()).Code()
	return &Error{Reason: transportReason(code), Message: ctx.Err().Error(), code: code, cause: ctx.Err()}
}
