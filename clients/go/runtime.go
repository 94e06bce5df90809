package outboard

import (
	"context"

	pb "outboard/pb/v1"
)

// Info returns the lease's runtime, that runtime's version, and the id of its process.
func (l *Lease) Info(ctx context.Context) (RuntimeInfo, error) {
	reply, err := pb.NewWorkerServiceClient(l).GetInfo(ctx, &pb.GetInfoRequest{})
	return decode[RuntimeInfo](reply), err
}

// Devices returns what the lease can compute on, CPUs first.
func (l *Lease) Devices(ctx context.Context) ([]Device, error) {
	reply, err := pb.NewDeviceServiceClient(l).ListDevices(ctx, &pb.ListDevicesRequest{})
	return decodeEach[Device](reply.GetDevices()), err
}

// Memory returns the lease's live handles and bytes, and its limits.
func (l *Lease) Memory(ctx context.Context) (MemoryStats, error) {
	reply, err := pb.NewHandleServiceClient(l).GetMemoryStats(ctx, &pb.GetMemoryStatsRequest{})
	return decode[MemoryStats](reply.GetStats()), err
}

// Trim returns the freed memory of the lease's process to the operating system.
func (l *Lease) Trim(ctx context.Context) (MemoryStats, error) {
	reply, err := pb.NewHandleServiceClient(l).Trim(ctx, &pb.TrimRequest{})
	return decode[MemoryStats](reply.GetStats()), err
}
