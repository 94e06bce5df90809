package outboard

import (
	"context"
	"crypto/sha256"
	"encoding/hex"

	pb "outboard/pb/v1"
)

// PyTorchJobs reaches the data sets and jobs in the PyTorch worker's store, which outlast this
// client and every replica.
type PyTorchJobs struct{ worker *Worker }

// PyTorch returns the PyTorch worker's data sets and jobs.
func (w *Worker) PyTorch() PyTorchJobs { return PyTorchJobs{w} }

// Dataset is examples in the store, which jobs train on.
type Dataset struct {
	DatasetInfo
	worker *Worker
}

// Dataset stores a table, a .npz file, or a folder or zip of pictures with a folder for each class.
// What was stored before is not sent again. WithProgress follows the upload.
func (p PyTorchJobs) Dataset(
	ctx context.Context, path string, options DatasetOptions,
) (*Dataset, error) {
	request := &pb.CreateDataSetRequest{Source: baseName(path), Options: &pb.DataSetOptions{}}
	if err := encode(options, request.Options); err != nil {
		return nil, err
	}
	file, remove, err := packed(ctx, path, visibleFiles)
	if err != nil {
		return nil, err
	}
	defer remove()
	info, err := p.find(ctx, file, request.Options)
	if err == nil && info == nil {
		info, err = p.create(ctx, file, request)
	}
	if err != nil {
		return nil, err
	}
	p.worker.warn(path, info.Warnings)
	return p.dataset(info), nil
}

// StoredDataset returns the data set that has an id.
func (p PyTorchJobs) StoredDataset(ctx context.Context, id string) (*Dataset, error) {
	reply, err := pb.NewDataSetServiceClient(p.worker).GetDataSet(ctx, &pb.GetDataSetRequest{Id: id})
	if err != nil {
		return nil, err
	}
	return p.dataset(reply.DataSet), nil
}

// Datasets returns them all, oldest first, without their columns and classes.
func (p PyTorchJobs) Datasets(ctx context.Context) ([]*Dataset, error) {
	reply, err := pb.NewDataSetServiceClient(p.worker).ListDataSets(ctx, &pb.ListDataSetsRequest{})
	return convertEach(reply.GetDataSets(), p.dataset), err
}

// Delete removes the data set from the store, unless a job that is queued or running has it.
func (d *Dataset) Delete(ctx context.Context) error {
	request := &pb.DeleteDataSetRequest{Id: d.ID}
	_, err := pb.NewDataSetServiceClient(d.worker).DeleteDataSet(ctx, request)
	return err
}

func (p PyTorchJobs) find(
	ctx context.Context, path string, options *pb.DataSetOptions,
) (*pb.DataSetInfo, error) {
	digest := sha256.New()
	if err := copyFile(ctx, digest, path); err != nil {
		return nil, err
	}
	request := &pb.FindDataSetRequest{Sha256: hex.EncodeToString(digest.Sum(nil)), Options: options}
	reply, err := pb.NewDataSetServiceClient(p.worker).FindDataSet(ctx, request)
	return reply.GetDataSet(), err
}

func (p PyTorchJobs) create(
	ctx context.Context, path string, request *pb.CreateDataSetRequest,
) (*pb.DataSetInfo, error) {
	lease, err := p.worker.OpenLease(ctx, LeaseOptions{})
	if err != nil {
		return nil, err
	}
	defer lease.Close()
	if request.File, err = (&outgoing{lease: lease}).file(ctx, path, true); err != nil {
		return nil, err
	}
	reply, err := pb.NewDataSetServiceClient(lease).CreateDataSet(ctx, request)
	return reply.GetDataSet(), err
}

func (p PyTorchJobs) dataset(info *pb.DataSetInfo) *Dataset {
	return &Dataset{decode[DatasetInfo](info), p.worker}
}
