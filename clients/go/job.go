package outboard

import (
	"context"
	"errors"
	"io"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	pytorchv1 "outboard/pb/pytorch/v1"
	pb "outboard/pb/v1"
)

// Job is a training job's name. Any replica answers for it, and it goes on whatever this client
// does.
type Job struct {
	worker *Worker
	name   string
}

// Submit queues a job, and returns once that is durable. The same name and options again give the
// same job, in whatever state it is. Other options under that name fail with AlreadyExists.
func (p PyTorchJobs) Submit(ctx context.Context, name string, options JobOptions) (*Job, error) {
	request := &pytorchv1.SubmitJobRequest{Name: name, Spec: &pytorchv1.JobSpec{}}
	if err := encode(options, request.Spec); err != nil {
		return nil, err
	}
	var through grpc.ClientConnInterface = p.worker
	switch loaded := options.LoadedModel; {
	case loaded != nil && options.Model != "":
		return nil, invalid("give Model or LoadedModel, not both")
	case loaded != nil:
		through, request.Model = loaded.lease, &pytorchv1.SubmitJobRequest_Handle{Handle: loaded.Handle()}
	case isHubName(options.Model):
		request.Model = &pytorchv1.SubmitJobRequest_Pretrained{Pretrained: options.Model}
		if ctx.Value(progressKey{}) == nil {
			break
		}
		lease, err := p.worker.OpenLease(ctx, LeaseOptions{}) // The replica that downloads gets the job.
		if err != nil {
			return nil, err
		}
		defer lease.Close()
		// The submission tells what matters, and a repeated one needs no hub.
		_, _ = lease.fetchModel(ctx, options.Model)
		through = lease
	case options.Model != "":
		lease, err := p.worker.OpenLease(ctx, LeaseOptions{})
		if err != nil {
			return nil, err
		}
		defer lease.Close()
		file, err := (&outgoing{lease: lease}).model(ctx, options.Model)
		if err != nil {
			return nil, err
		}
		through, request.Model = lease, &pytorchv1.SubmitJobRequest_File{File: file}
	}
	reply, err := pytorchv1.NewJobServiceClient(through).SubmitJob(ctx, request)
	if err != nil {
		return nil, err
	}
	p.worker.warn("the job "+name, reply.Status.GetWarnings())
	return p.Job(name), nil
}

// Job names a job, whoever submitted it. It makes no call.
func (p PyTorchJobs) Job(name string) *Job { return &Job{p.worker, name} }

// Jobs returns those whose names start with a prefix, oldest first, without their histories.
func (p PyTorchJobs) Jobs(ctx context.Context, prefix string) ([]JobStatus, error) {
	request := &pytorchv1.ListJobsRequest{Prefix: prefix}
	reply, err := pytorchv1.NewJobServiceClient(p.worker).ListJobs(ctx, request)
	return decodeEach[JobStatus](reply.GetJobs()), err
}

// Ended reports whether the job's state is final.
func (s JobStatus) Ended() bool {
	return s.State == JobSucceeded || s.State == JobFailed || s.State == JobCancelled
}

// Err returns an *Error if the job has failed or was cancelled, and else nil.
func (s JobStatus) Err() error {
	switch {
	case s.State == JobCancelled:
		return &Error{Reason: Cancelled, Message: "the job " + s.Name + " was cancelled", code: codes.Canceled}
	case s.State == JobFailed && s.Error != nil:
		message := "the job " + s.Name + " failed: " + s.Error.Message
		return &Error{Reason: Reason(s.Error.Reason), Message: message, code: codes.Aborted}
	case s.State == JobFailed:
		return &Error{Reason: Internal, Message: "the job " + s.Name + " failed", code: codes.Aborted}
	}
	return nil
}

// Name returns what the job was submitted as.
func (j *Job) Name() string { return j.name }

// Status returns its state, progress and results so far.
func (j *Job) Status(ctx context.Context) (JobStatus, error) {
	return statusIn(j.service().GetJob(ctx, &pytorchv1.GetJobRequest{Name: j.name}))
}

// Wait returns the job's last status once it has ended, also if it failed: see JobStatus.Err. If
// the context ends first, the job goes on.
func (j *Job) Wait(ctx context.Context) (JobStatus, error) {
	return j.Watch(ctx, func(JobStatus) error { return nil })
}

// Watch is Wait with a call for each change of status, whose error ends the watch. If a replica
// dies, another takes over.
func (j *Job) Watch(ctx context.Context, onStatus func(JobStatus) error) (last JobStatus, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var refusal error
	attempt := func() error {
		heard := false
		call, err := j.service().WatchJob(ctx, &pytorchv1.WatchJobRequest{Name: j.name})
		err = receiveEach(call, err, func(reply *pytorchv1.WatchJobResponse) error {
			heard, last = true, decode[JobStatus](reply.Status)
			refusal = onStatus(last)
			return refusal
		})
		// A replica or a proxy that stops may end a stream with any status. One that lasts, or the
		// caller's own giving up, ends the next attempt too.
		if refusal != nil || last.Ended() || heard && !errors.Is(err, JobNotFound) {
			return nil // After any news, the time allowed for retries starts again.
		}
		return err
	}
	for {
		if err := j.worker.endpoint.retrying(ctx, passesForJobs, attempt); err != nil {
			return last, err
		}
		if refusal != nil || last.Ended() {
			return last, refusal
		}
		time.Sleep(millis(pb.Default_ClientPolicy_MinRetryPauseMs))
	}
}

// SetLR sets the rate of every parameter group, from one of the next steps on.
func (j *Job) SetLR(ctx context.Context, lr float64) (JobStatus, error) {
	request := &pytorchv1.SetJobLearningRateRequest{Name: j.name, Lr: lr}
	return statusIn(j.service().SetJobLearningRate(ctx, request))
}

// Stop asks the job to end early, and to keep and publish its result so far. It does not wait.
func (j *Job) Stop(ctx context.Context) (JobStatus, error) {
	return statusIn(j.service().StopJob(ctx, &pytorchv1.StopJobRequest{Name: j.name}))
}

// Cancel ends the job at once, with no result.
func (j *Job) Cancel(ctx context.Context) (JobStatus, error) {
	return statusIn(j.service().CancelJob(ctx, &pytorchv1.CancelJobRequest{Name: j.name}))
}

// Delete removes a job that has ended, with its result, and frees its name. What it published stays.
func (j *Job) Delete(ctx context.Context) error {
	_, err := j.service().DeleteJob(ctx, &pytorchv1.DeleteJobRequest{Name: j.name})
	return err
}

// Save writes the trained model as a bundle, whole or not at all.
func (j *Job) Save(ctx context.Context, path string) error {
	return j.download(ctx, path, "a job's whole model", "bundle")
}

// SaveWeights writes its weights as a safetensors file.
func (j *Job) SaveWeights(ctx context.Context, path string) error {
	return j.download(ctx, path, "weights alone", "safetensors")
}

func (j *Job) download(ctx context.Context, path, what, format string) error {
	if _, err := torchFormat(path, what, format); err != nil {
		return err
	}
	request := &pytorchv1.DownloadJobResultRequest{Name: j.name, Format: format}
	return replaceFile(path, func(partial *os.File) error {
		return j.worker.endpoint.retrying(ctx, passesForJobs, func() error {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			call, err := j.service().DownloadJobResult(ctx, request)
			if err != nil {
				return err
			}
			// Its messages have the wire form of Download's.
			return receiveParts(ctx, call, func(*pb.TransferHeader) (io.Writer, error) {
				_, err := partial.Seek(0, io.SeekStart)
				return partial, err
			})
		})
	})
}

func (j *Job) service() pytorchv1.JobServiceClient { return pytorchv1.NewJobServiceClient(j.worker) }

// passesForJobs reports whether another replica, or this one in a moment, may answer for a job.
func passesForJobs(failure *Error) bool {
	return failure.transient() || failure.Reason == Draining || failure.Reason == StoreUnavailable
}

func statusIn(reply interface{ GetStatus() *pytorchv1.JobStatus }, err error) (JobStatus, error) {
	return decode[JobStatus](reply.GetStatus()), err
}
