package outboard

import (
	"errors"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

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

// passing reports whether the same call may succeed in a moment.
func (e *Error) passing() bool {
	return e.Reason == WorkerUnavailable || e.Reason == WorkerBusy ||
		e.Reason == ModelNotReady && e.Metadata["passing"] != ""
}

var errClosed = &Error{
	Reason: LeaseClosed, Message: "the client is closed; connect again", code: codes.NotFound,
}

func invalid(format string, args ...any) error {
	message := fmt.Sprintf(format, args...)
	return &Error{Reason: InvalidArgument, Message: message, code: codes.InvalidArgument}
}

// transportReasons name the failures that come from gRPC itself, and so carry no reason.
var transportReasons = map[codes.Code]Reason{
	codes.Canceled:          Cancelled,
	codes.DeadlineExceeded:  DeadlineExceeded,
	codes.ResourceExhausted: LimitExceeded,
	codes.Unauthenticated:   Unauthenticated,
	codes.Unavailable:       WorkerUnavailable,
	codes.Unimplemented:     Unsupported,
}

func fromStatus(failure *status.Status, trailers metadata.MD, address string) *Error {
	e := &Error{Message: failure.Message(), Metadata: map[string]string{}, code: failure.Code()}
	for key, values := range trailers {
		switch {
		case key == reasonTrailer:
			e.Reason = Reason(values[0])
		case key == requestIDHeader:
			e.RequestID = values[0]
		case strings.HasPrefix(key, metadataTrailerPrefix):
			e.Metadata[strings.TrimPrefix(key, metadataTrailerPrefix)] = values[0]
		}
	}
	if e.Reason != "" {
		return e
	}
	if e.Reason = transportReasons[e.code]; e.Reason == "" {
		e.Reason = Internal
	}
	if e.Reason == WorkerUnavailable {
		e.Message = "check that it runs, and whether it expects TLS (" + e.Message + ")"
	}
	e.Message = "the worker at " + address + ": " + e.Message
	return e
}
