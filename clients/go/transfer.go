package outboard

import (
	"bytes"
	"context"
	"hash/crc32"
	"io"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	pb "outboard/pb/v1"
)

const chunkBytes = uint64(pb.Default_Protocol_ChunkBytes)

type progressKey struct{}

// WithProgress reports the bytes of each file or large tensor that calls made with the context
// send or receive, and those of a download from the hub. After a lost connection, a count may
// start again.
func WithProgress(ctx context.Context, report func(done, total int64)) context.Context {
	return context.WithValue(ctx, progressKey{}, report)
}

func progressOf(ctx context.Context) func(done, total int64) {
	if report, _ := ctx.Value(progressKey{}).(func(done, total int64)); report != nil {
		return report
	}
	return func(int64, int64) {}
}

// Upload makes a resident tensor from one by value, of any size.
func (l *Lease) Upload(ctx context.Context, tensor *pb.Tensor) (*Resource, error) {
	handle, err := l.uploadTensor(ctx, tensor)
	if err != nil {
		return nil, err
	}
	return l.Own(ctx, handle), nil
}

// UploadFile stores a file in the lease, without holding it in memory.
func (l *Lease) UploadFile(ctx context.Context, path string) (*Resource, error) {
	file, size, err := openRegular(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	handle, err := l.upload(ctx, &pb.TransferHeader{Size: uint64(size)}, file)
	if err != nil {
		return nil, err
	}
	return l.Own(ctx, handle), nil
}

// Read returns a resident tensor by value.
func (r *Resource) Read(ctx context.Context) (*pb.Tensor, error) {
	var spec *pb.TensorSpec
	var data *bytes.Buffer
	err := r.lease.download(ctx, r.Handle(), func(header *pb.TransferHeader) (io.Writer, error) {
		if spec = header.Tensor; spec == nil {
			return nil, invalid("handle %d is a file, not a tensor", r.id)
		}
		data = bytes.NewBuffer(make([]byte, 0, header.Size))
		return data, nil
	})
	if err != nil {
		return nil, err
	}
	return &pb.Tensor{Dtype: spec.Dtype, Shape: spec.Shape, Data: data.Bytes()}, nil
}

// Fetch returns a response's tensor by value. One that came by handle is downloaded and released.
func (l *Lease) Fetch(ctx context.Context, tensor *pb.Tensor) (*pb.Tensor, error) {
	if tensor.GetHandle() == nil {
		return tensor, nil
	}
	resident := l.Own(ctx, tensor.Handle)
	defer resident.Release()
	fetched, err := resident.Read(ctx)
	if err != nil {
		return nil, err
	}
	fetched.Name = tensor.Name
	return fetched, nil
}

// Save writes a response's file, whole or not at all, and releases it if it came by handle.
func (l *Lease) Save(ctx context.Context, file *pb.File, path string) error {
	defer l.Own(ctx, file.GetHandle()).Release()
	return replaceFile(path, func(partial *os.File) error { return l.write(ctx, file, partial) })
}

func (l *Lease) write(ctx context.Context, file *pb.File, partial *os.File) error {
	if file.GetHandle() == nil {
		_, err := partial.Write(file.GetContent())
		return err
	}
	return l.download(ctx, file.GetHandle(), func(*pb.TransferHeader) (io.Writer, error) {
		_, err := partial.Seek(0, io.SeekStart)
		return partial, err
	})
}

func (l *Lease) uploadTensor(ctx context.Context, tensor *pb.Tensor) (*pb.Handle, error) {
	spec := &pb.TensorSpec{Dtype: tensor.GetDtype(), Shape: tensor.GetShape()}
	header := &pb.TransferHeader{Size: uint64(len(tensor.GetData())), Tensor: spec}
	return l.upload(ctx, header, bytes.NewReader(tensor.GetData()))
}

func (l *Lease) upload(
	ctx context.Context, header *pb.TransferHeader, source io.ReaderAt,
) (*pb.Handle, error) {
	if err := l.collect(ctx); err != nil {
		return nil, err
	}
	var reply *pb.UploadResponse
	attempt := func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		call, err := pb.NewTransferServiceClient(direct{l}).Upload(ctx)
		if err != nil {
			return err
		}
		// io.EOF means that the worker has answered early, with a refusal or an earlier reply.
		if err := sendParts(ctx, call, header, source); err != nil && err != io.EOF {
			return err
		}
		reply, err = call.CloseAndRecv()
		return err
	}
	err := l.numbered(ctx, func(ctx context.Context) error {
		return l.conn.retrying(ctx, (*Error).transient, func() error { return attempt(ctx) })
	})
	return reply.GetHandle(), err
}

func sendParts(
	ctx context.Context, call grpc.ClientStream, header *pb.TransferHeader, source io.ReaderAt,
) error {
	if err := call.SendMsg(&pb.UploadRequest{Part: &pb.UploadRequest_Header{Header: header}}); err != nil {
		return err
	}
	var checksum uint32
	for sent := uint64(0); sent < header.Size; sent += chunkBytes {
		size := header.Size - sent
		if size > chunkBytes {
			size = chunkBytes
		}
		chunk := make([]byte, size)
		if n, err := source.ReadAt(chunk, int64(sent)); n < len(chunk) {
			return invalid("cannot read the whole file: %v", err)
		}
		checksum = crc32.Update(checksum, crc32.IEEETable, chunk)
		if err := call.SendMsg(&pb.UploadRequest{Part: &pb.UploadRequest_Chunk{Chunk: chunk}}); err != nil {
			return err
		}
		progressOf(ctx)(int64(sent+size), int64(header.Size))
	}
	return call.SendMsg(&pb.UploadRequest{Part: &pb.UploadRequest_Crc32{Crc32: checksum}})
}

// download calls begin afresh for each attempt.
func (l *Lease) download(
	ctx context.Context, handle *pb.Handle, begin func(*pb.TransferHeader) (io.Writer, error),
) error {
	if err := l.collect(ctx); err != nil {
		return err
	}
	return l.conn.retrying(ctx, (*Error).transient, func() error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		request := &pb.DownloadRequest{Handle: handle}
		call, err := pb.NewTransferServiceClient(direct{l}).Download(ctx, request)
		if err != nil {
			return err
		}
		return receiveParts(ctx, call, begin)
	})
}

func receiveParts(
	ctx context.Context, call grpc.ClientStream, begin func(*pb.TransferHeader) (io.Writer, error),
) error {
	sink, checksum, intact := io.Discard, crc32.NewIEEE(), false
	var done, total int64
	for {
		message := &pb.DownloadResponse{}
		err := call.RecvMsg(message)
		switch part := message.GetPart().(type) {
		case *pb.DownloadResponse_Header:
			total = int64(part.Header.Size)
			sink, err = begin(part.Header)
		case *pb.DownloadResponse_Chunk:
			_, err = io.MultiWriter(sink, checksum).Write(part.Chunk)
			done += int64(len(part.Chunk))
			progressOf(ctx)(done, total)
		case *pb.DownloadResponse_Crc32:
			intact = part.Crc32 == checksum.Sum32()
		}
		switch {
		case err == io.EOF && intact:
			return nil
		case err == io.EOF:
			message := "the bytes changed on the way; download them again"
			return &Error{Reason: ChecksumMismatch, Message: message, code: codes.DataLoss}
		case err != nil:
			return err
		}
	}
}
