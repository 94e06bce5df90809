package outboard

import (
	"bytes"
	"context"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"

	pb "outboard/pb/v1"
)

const inlineBytes = int(pb.Default_Protocol_InlineBytes)

// spill returns a copy of a large request that names uploads in place of what does not fit.
func (l *Lease) spill(ctx context.Context, request any) (_ any, uploads []uint64, err error) {
	message, ok := request.(proto.Message)
	if !ok || proto.Size(message) <= inlineBytes {
		return request, nil, nil
	}
	left := inlineBytes
	fits := func(content []byte) bool {
		if len(content) > left {
			return false
		}
		left -= len(content)
		return true
	}
	message = proto.Clone(message)
	err = protorange.Range(message.ProtoReflect(), func(path protopath.Values) (err error) {
		part, ok := path.Index(-1).Value.Interface().(interface{ Interface() proto.Message })
		if !ok {
			return nil
		}
		var handle *pb.Handle
		switch part := part.Interface().(type) {
		case *pb.Tensor:
			if !fits(part.Data) {
				handle, err = l.uploadTensor(ctx, part)
				part.Data, part.Handle = nil, handle
			}
		case *pb.File:
			if content := part.GetContent(); !fits(content) {
				header := &pb.TransferHeader{Size: uint64(len(content))}
				handle, err = l.upload(ctx, header, bytes.NewReader(content))
				part.Source = &pb.File_Handle{Handle: handle}
			}
		}
		if handle != nil {
			uploads = append(uploads, handle.GetId())
		}
		return err
	})
	return message, uploads, err
}
