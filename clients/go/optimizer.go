package outboard

import (
	"context"
	"errors"

	pytorchv1 "outboard/pb/pytorch/v1"
)

// OptimizerOptions picks a class of torch.optim and gives its arguments, as &SGD{LR: 0.1} does.
// Changing them has no effect on what was made from them.
type OptimizerOptions interface {
	// Clone returns a copy, of the same type, that shares nothing.
	Clone() OptimizerOptions
	// GetLR returns the rate, which is 0 while it is left to the runtime.
	GetLR() float64
	// SetLR sets the rate, even to zero.
	SetLR(lr float64)

	optimizerKind() string
}

// Scheduler is a class of torch.optim.lr_scheduler with its arguments, such as StepLR{StepSize: 3}.
type Scheduler interface{ schedulerKind() string }

// FullBatch, as FitOptions.BatchSize, makes one batch of all the examples.
const FullBatch = -1

// StopFit, returned by FitOptions.OnProgress, ends a fit early with no error.
var StopFit = errors.New("stop the fit")

// Optimizer trains a TorchModel, and keeps it alive. A step that fails changes nothing. The type
// Inputs says what inputs and targets may be; a target is nil if the model computes its own loss.
type Optimizer struct{ *Resource }

// Optimizer makes an optimizer over a model's trainable parameters.
func (p PyTorch) Optimizer(
	ctx context.Context, model *TorchModel, options OptimizerOptions,
) (*Optimizer, error) {
	return p.OptimizerWith(ctx, model, options, OptimizerSetup{})
}

// OptimizerWith is Optimizer with parameter groups, a scheduler, clipping or accumulation.
func (p PyTorch) OptimizerWith(
	ctx context.Context, model *TorchModel, options OptimizerOptions, setup OptimizerSetup,
) (*Optimizer, error) {
	request := &pytorchv1.CreateOptimizerRequest{
		Model: model.Handle(), Options: &pytorchv1.OptimizerOptions{},
	}
	if err := encode(options, request.Options); err != nil {
		return nil, err
	}
	if err := encode(setup, request); err != nil {
		return nil, err
	}
	reply, err := pytorchv1.NewTrainingServiceClient(p.lease).CreateOptimizer(ctx, request)
	if err != nil {
		return nil, err
	}
	return &Optimizer{p.lease.Own(ctx, reply.Optimizer)}, nil
}

// TrainStep runs the forward pass, the loss, the backward pass and the update.
func (o *Optimizer) TrainStep(
	ctx context.Context, inputs, target any, options StepOptions,
) (_ StepReport, err error) {
	request := &pytorchv1.TrainStepRequest{Optimizer: o.Handle()}
	if request.Inputs, request.Target, err = (Examples{inputs, target}).tensors(); err != nil {
		return StepReport{}, err
	}
	if err := encode(options, request); err != nil {
		return StepReport{}, err
	}
	reply, err := o.service().TrainStep(ctx, request)
	return decode[StepReport](reply), err
}

// Fit trains for whole epochs, and returns the last report of each, also after an error.
func (o *Optimizer) Fit(
	ctx context.Context, inputs, target any, options FitOptions,
) (epochs []FitProgress, err error) {
	request := &pytorchv1.FitRequest{Optimizer: o.Handle(), Data: &pytorchv1.DataSet{}}
	if options.BatchSize == FullBatch {
		options.BatchSize, request.BatchSize = 0, new(uint32)
	}
	if err := encode(Examples{inputs, target}, request.Data); err != nil {
		return nil, err
	}
	if err := encode(options, request); err != nil {
		return nil, err
	}
	// In numbered calls and not as one stream, so that it survives a lost connection.
	started, err := o.service().StartFit(ctx, &pytorchv1.StartFitRequest{Fit: request})
	if err != nil {
		return nil, err
	}
	defer o.lease.release(started.Fit.GetId())
	for {
		reply, err := o.service().ContinueFit(ctx, &pytorchv1.ContinueFitRequest{Fit: started.Fit})
		if reply.GetProgress() == nil {
			return epochs, err
		}
		progress := decode[FitProgress](reply.Progress)
		if progress.BatchesDone == progress.Batches {
			epochs = append(epochs, progress)
		}
		if options.OnProgress == nil {
			continue
		}
		if err := options.OnProgress(progress); errors.Is(err, StopFit) {
			return epochs, nil
		} else if err != nil {
			return epochs, err
		}
	}
}

// State returns the groups, and the counts of steps, batches and epochs.
func (o *Optimizer) State(ctx context.Context) (OptimizerState, error) {
	request := &pytorchv1.GetOptimizerStateRequest{Optimizer: o.Handle()}
	reply, err := o.service().GetOptimizerState(ctx, request)
	return decode[OptimizerState](reply), err
}

// Options returns a copy of the first group's options, with the runtime's defaults filled in.
// State has those of every group.
func (o *Optimizer) Options(ctx context.Context) (OptimizerOptions, error) {
	state, err := o.State(ctx)
	if err != nil {
		return nil, err
	}
	return state.Groups[0].Options, nil
}

// SetOptions replaces all of the first group's options, and keeps the optimizer's state.
func (o *Optimizer) SetOptions(ctx context.Context, options OptimizerOptions) error {
	return o.SetGroupOptions(ctx, 0, options)
}

// SetGroupOptions is SetOptions for any group.
func (o *Optimizer) SetGroupOptions(ctx context.Context, group int, options OptimizerOptions) error {
	request := &pytorchv1.AssignOptionsRequest{
		Optimizer: o.Handle(), Group: int32(group), Options: &pytorchv1.OptimizerOptions{},
	}
	err := encode(options, request.Options)
	if err == nil {
		_, err = o.service().AssignOptions(ctx, request)
	}
	return err
}

// GetLR returns the rate of the first group's next update.
func (o *Optimizer) GetLR(ctx context.Context) (float64, error) {
	state, err := o.State(ctx)
	if err != nil {
		return 0, err
	}
	return state.Groups[0].LR, nil
}

// SetLR sets the rate of every group. During a fit, it takes effect at the next step.
func (o *Optimizer) SetLR(ctx context.Context, lr float64) error {
	request := &pytorchv1.SetLearningRateRequest{Optimizer: o.Handle(), Lr: lr}
	_, err := o.service().SetLearningRate(ctx, request)
	return err
}

// SetGroupLR is SetLR for one group.
func (o *Optimizer) SetGroupLR(ctx context.Context, group int, lr float64) error {
	number := int32(group)
	request := &pytorchv1.SetLearningRateRequest{Optimizer: o.Handle(), Lr: lr, Group: &number}
	_, err := o.service().SetLearningRate(ctx, request)
	return err
}

// StepScheduler advances the scheduler once. The metric is nil, except for ReduceLROnPlateau.
func (o *Optimizer) StepScheduler(ctx context.Context, metric *float64) error {
	request := &pytorchv1.StepSchedulerRequest{Optimizer: o.Handle(), Metric: metric}
	_, err := o.service().StepScheduler(ctx, request)
	return err
}

// SaveCheckpoint writes the weights, and the optimizer's, scheduler's and random state, whole or
// not at all.
func (o *Optimizer) SaveCheckpoint(ctx context.Context, path string) error {
	if err := checkCheckpointName(path); err != nil {
		return err
	}
	request := &pytorchv1.SaveCheckpointRequest{Optimizer: o.Handle()}
	reply, err := o.service().SaveCheckpoint(ctx, request)
	if err != nil {
		return err
	}
	return o.lease.Save(ctx, reply.File, path)
}

// CheckpointOptions says how a checkpoint is loaded.
type CheckpointOptions struct {
	// KeepOptions keeps the options that the optimizer was given, in place of the checkpoint's.
	KeepOptions bool
}

// LoadCheckpoint resumes, bit for bit, from a checkpoint of an optimizer that was made as this was.
func (o *Optimizer) LoadCheckpoint(
	ctx context.Context, path string, options CheckpointOptions,
) (err error) {
	request := &pytorchv1.LoadCheckpointRequest{Optimizer: o.Handle(), KeepOptions: options.KeepOptions}
	files := outgoing{lease: o.lease}
	defer files.close()
	if request.File, err = files.file(ctx, path, false); err == nil {
		_, err = o.service().LoadCheckpoint(ctx, request)
	}
	return err
}

func (o *Optimizer) service() pytorchv1.TrainingServiceClient {
	return pytorchv1.NewTrainingServiceClient(o.lease)
}
