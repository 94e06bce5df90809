package outboard

import (
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// readAhead takes a server's responses as they come. Such a call holds its lease until it ends, so
// if it had to wait for a reader that is making another call, neither would ever finish.
type readAhead struct {
	grpc.ClientStream
	start   sync.Once
	changed *sync.Cond
	arrived []proto.Message
	end     error
}

func newReadAhead(inner grpc.ClientStream) *readAhead {
	return &readAhead{ClientStream: inner, changed: sync.NewCond(new(sync.Mutex))}
}

func (s *readAhead) RecvMsg(into any) error {
	message, ok := into.(proto.Message)
	if !ok {
		return s.ClientStream.RecvMsg(into)
	}
	s.start.Do(func() { go s.read(message.ProtoReflect().New().Interface()) })
	s.changed.L.Lock()
	defer s.changed.L.Unlock()
	for len(s.arrived) == 0 && s.end == nil {
		s.changed.Wait()
	}
	if len(s.arrived) == 0 {
		return s.end
	}
	proto.Reset(message)
	proto.Merge(message, s.arrived[0])
	s.arrived[0], s.arrived = nil, s.arrived[1:]
	return nil
}

func (s *readAhead) read(empty proto.Message) {
	for err := error(nil); err == nil; {
		message := proto.Clone(empty)
		err = s.ClientStream.RecvMsg(message)
		s.changed.L.Lock()
		if s.end = err; err == nil {
			s.arrived = append(s.arrived, message)
		}
		s.changed.L.Unlock()
		s.changed.Signal()
	}
}
