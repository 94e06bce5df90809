package outboard;

import static outboard.pytorch.v1.JobServiceGrpc.*;

import io.grpc.Deadline;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.EnumSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.function.Consumer;
import outboard.pytorch.v1.*;
import outboard.v1.DownloadResponse;

/** A training job's name. Any replica answers for it, and it goes on whatever this client does. */
public final class Job {
  private static final Set<JobInfo.JobState> ENDED =
      EnumSet.of(JobInfo.JobState.SUCCEEDED, JobInfo.JobState.FAILED, JobInfo.JobState.CANCELLED);
  private static final Set<Reason> PASSING = EnumSet.of(Reason.DRAINING, Reason.STORE_UNAVAILABLE);

  private final Worker worker;
  private final String name;

  Job(Worker worker, String name) {
    this.worker = worker;
    this.name = name;
  }

  /** What it was submitted as. */
  public String name() {
    return name;
  }

  /** Its state, progress and results so far. */
  public JobInfo status() {
    var request = GetJobRequest.newBuilder().setName(name).build();
    return JobInfo.of(worker.call(getGetJobMethod(), request).getStatus());
  }

  /** Waits until it has ended, and returns its last status, also if it failed or was cancelled. */
  public JobInfo await() {
    return watch(status -> {});
  }

  /** The same, but after a timeout it throws DEADLINE_EXCEEDED, and the job goes on. */
  public JobInfo await(Duration timeout) {
    return watch(status -> {}, Endpoint.after(timeout));
  }

  /** {@link #await()}, in the background. Cancelling the future leaves the job running. */
  public CompletableFuture<JobInfo> awaitAsync() {
    return Background.start(this::await);
  }

  /** Like {@link #await()}, with each change of status. If its replica dies, another takes over. */
  public JobInfo watch(Consumer<JobInfo> listener) {
    return watch(listener, CallTimeout.DEADLINE.get());
  }

  /** Sets the rate of every parameter group, from one of the next steps on. */
  public JobInfo setLr(double lr) {
    var request = SetJobLearningRateRequest.newBuilder().setName(name).setLr(lr).build();
    return JobInfo.of(worker.call(getSetJobLearningRateMethod(), request).getStatus());
  }

  /** Asks it to end early, and to keep and publish its result so far. Does not wait for that. */
  public JobInfo stop() {
    var request = StopJobRequest.newBuilder().setName(name).build();
    return JobInfo.of(worker.call(getStopJobMethod(), request).getStatus());
  }

  /** Ends it at once, with no result. */
  public JobInfo cancel() {
    var request = CancelJobRequest.newBuilder().setName(name).build();
    return JobInfo.of(worker.call(getCancelJobMethod(), request).getStatus());
  }

  /** Removes a job that has ended, with its result, and frees its name. What it published stays. */
  public void delete() {
    worker.call(getDeleteJobMethod(), DeleteJobRequest.newBuilder().setName(name).build());
  }

  /** Writes the trained model, as a bundle. */
  public void save(Path path) throws IOException {
    download(path, TorchFormats.choose(path, "a job's whole model", List.of("bundle")));
  }

  /** Writes its weights, as a safetensors file. */
  public void saveWeights(Path path) throws IOException {
    download(path, TorchFormats.choose(path, "weights alone", List.of("safetensors")));
  }

  @Override
  public String toString() {
    return "Job " + name;
  }

  private JobInfo watch(Consumer<JobInfo> listener, Deadline deadline) {
    var request = WatchJobRequest.newBuilder().setName(name).build();
    Connection connection = worker.next(false);
    var backoff = connection.new Backoff(deadline, true);
    class Reader implements Consumer<WatchJobResponse> {
      JobInfo last;
      boolean heard;
      boolean inListener;

      @Override
      public void accept(WatchJobResponse reply) {
        last = JobInfo.of(reply.getStatus());
        heard = inListener = true;
        listener.accept(last);
        inListener = false;
      }
    }
    var reader = new Reader();
    while (reader.last == null || !ENDED.contains(reader.last.state())) {
      try {
        reader.heard = false;
        connection.read(getWatchJobMethod(), request, Map.of(), deadline, reader);
      } catch (OutboardException e) {
        if (reader.inListener || e.reason() == Reason.JOB_NOT_FOUND) {
          throw e;
        } else if (reader.heard) {
          // A replica or a proxy that stops may end a stream with any status. One that lasts, or
          // the caller's own giving up, ends the next attempt too.
          backoff.reset();
          Connection.sleep(Connection.POLICY.getMinRetryPauseMs());
        } else {
          Connection.sleep(PASSING.contains(e.reason()) ? backoff.next(e) : backoff.after(e));
        }
      }
    }
    return reader.last;
  }

  private void download(Path path, String format) throws IOException {
    var request = DownloadJobResultRequest.newBuilder().setName(name).setFormat(format).build();
    Connection connection = worker.next(false);
    Deadline deadline = worker.endpoint.deadline();
    try {
      Outputs.replace(
          path,
          partial -> {
            Transfer.Opener<?> attempt =
                () -> {
                  try (var output = Files.newOutputStream(partial)) {
                    var receiver = new Transfer.Receiver(output);
                    var method = getDownloadJobResultMethod();
                    connection.read(
                        method, request, Map.of(), deadline, r -> receiver.take(part(r)));
                    return receiver.finish();
                  }
                };
            connection.retrying(deadline, attempt::unchecked);
          });
    } catch (UncheckedIOException e) {
      throw e.getCause();
    }
  }

  private static DownloadResponse part(DownloadJobResultResponse reply) {
    var part = DownloadResponse.newBuilder();
    return switch (reply.getPartCase()) {
      case HEADER -> part.setHeader(reply.getHeader()).build();
      case CRC32 -> part.setCrc32(reply.getCrc32()).build();
      default -> part.setChunk(reply.getChunk()).build();
    };
  }
}
