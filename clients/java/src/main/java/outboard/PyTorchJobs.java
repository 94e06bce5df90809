package outboard;

import static outboard.pytorch.v1.JobServiceGrpc.getListJobsMethod;
import static outboard.pytorch.v1.JobServiceGrpc.getSubmitJobMethod;
import static outboard.v1.DataSetServiceGrpc.getGetDataSetMethod;
import static outboard.v1.DataSetServiceGrpc.getListDataSetsMethod;

import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import outboard.pytorch.v1.ListJobsRequest;
import outboard.pytorch.v1.SubmitJobRequest;
import outboard.pytorch.v1.SubmitJobResponse;
import outboard.v1.GetDataSetRequest;
import outboard.v1.ListDataSetsRequest;

/**
 * The data sets and jobs in the PyTorch worker's store, which outlast this client and every
 * replica. Submitting the same name and request again gives the same job; another request is
 * refused.
 */
public final class PyTorchJobs {
  private final Worker worker;

  PyTorchJobs(Worker worker) {
    this.worker = worker;
  }

  /** Stores a table, a .npz file, or a folder or zip of pictures with a folder for each class. */
  public Dataset dataset(Path path) throws IOException {
    return dataset(path, new DatasetOptions());
  }

  /** The same, with options. A file that was stored before is not sent again. */
  public Dataset dataset(Path path, DatasetOptions options) throws IOException {
    return dataset(path, options, worker.endpoint.progress);
  }

  /** The same, with a listener for this upload. */
  public Dataset dataset(Path path, DatasetOptions options, TransferProgress progress)
      throws IOException {
    return Dataset.store(worker, path, options.message.build(), progress);
  }

  /** {@link #dataset(Path, DatasetOptions)}, in the background. */
  public CompletableFuture<Dataset> datasetAsync(Path path, DatasetOptions options) {
    return Background.start(() -> dataset(path, options));
  }

  /** The data set that has an id. */
  public Dataset storedDataset(String id) {
    var request = GetDataSetRequest.newBuilder().setId(id).build();
    return new Dataset(worker, worker.call(getGetDataSetMethod(), request).getDataSet());
  }

  /** All of them, oldest first, without their columns and classes. */
  public List<Dataset> datasets() {
    var reply = worker.call(getListDataSetsMethod(), ListDataSetsRequest.getDefaultInstance());
    return Conversions.list(reply.getDataSetsList(), info -> new Dataset(worker, info));
  }

  /** Queues a job on a table, which needs no model. */
  public Job submit(String name, Dataset data, JobOptions options) {
    return submitted(worker.call(getSubmitJobMethod(), request(name, data, options).build()));
  }

  /** Queues a job that tunes "hf:NAME" or "hf:NAME@REVISION" from the hub. Other text is a path. */
  public Job submit(String name, String model, Dataset data, JobOptions options)
      throws IOException {
    if (!ModelFiles.isHubName(model)) {
      return submit(name, Path.of(model), data, options);
    }
    var request = request(name, data, options).setPretrained(model).build();
    if (worker.endpoint.progress == TransferProgress.NONE) {
      return submitted(worker.call(getSubmitJobMethod(), request));
    }
    try (var lease = worker.openLease()) { // So that the replica that downloads it gets the job.
      try {
        worker.fetchModel(lease.session.connection, model);
      } catch (OutboardException e) {
        // The submission tells what matters, and a repeated one needs no hub.
      }
      return submitted(lease.call(getSubmitJobMethod(), request));
    }
  }

  /** Queues a job that trains a model from a file or a folder. */
  public Job submit(String name, Path model, Dataset data, JobOptions options) throws IOException {
    try (var lease = worker.openLease();
        var files = lease.spill()) {
      var request = request(name, data, options).setFile(files.add(model)).build();
      return submitted(lease.call(getSubmitJobMethod(), request));
    }
  }

  /** Queues a job that trains a copy of a lease's model. */
  public Job submit(String name, TorchModel model, Dataset data, JobOptions options) {
    var request = request(name, data, options).setHandle(model.handle()).build();
    return submitted(model.lease.call(getSubmitJobMethod(), request));
  }

  /** {@link #submit(String, Dataset, JobOptions)}, in the background. */
  public CompletableFuture<Job> submitAsync(String name, Dataset data, JobOptions options) {
    return Background.start(() -> submit(name, data, options));
  }

  /** {@link #submit(String, String, Dataset, JobOptions)}, in the background. */
  public CompletableFuture<Job> submitAsync(
      String name, String model, Dataset data, JobOptions options) {
    return Background.start(() -> submit(name, model, data, options));
  }

  /** {@link #submit(String, Path, Dataset, JobOptions)}, in the background. */
  public CompletableFuture<Job> submitAsync(
      String name, Path model, Dataset data, JobOptions options) {
    return Background.start(() -> submit(name, model, data, options));
  }

  /** The job of a name, whoever submitted it. Makes no call. */
  public Job job(String name) {
    return new Job(worker, name);
  }

  /** Every job, oldest first, without its history. */
  public List<JobInfo> jobs() {
    return jobs("");
  }

  /** Those whose names start with a prefix. */
  public List<JobInfo> jobs(String prefix) {
    var request = ListJobsRequest.newBuilder().setPrefix(prefix).build();
    return Conversions.list(worker.call(getListJobsMethod(), request).getJobsList(), JobInfo::of);
  }

  private static SubmitJobRequest.Builder request(String name, Dataset data, JobOptions options) {
    var spec = options.message.clone().setData(data.id());
    return SubmitJobRequest.newBuilder().setName(name).setSpec(spec);
  }

  private Job submitted(SubmitJobResponse reply) {
    String name = reply.getStatus().getName();
    Warnings.log("the job " + name, reply.getStatus().getWarningsList());
    return job(name);
  }
}
