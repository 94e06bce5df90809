package outboard;

import static outboard.pytorch.v1.TrainingServiceGrpc.*;

import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.function.Predicate;
import outboard.pytorch.v1.*;
import outboard.v1.Handle;

/**
 * Trains a {@link TorchModel}, and keeps it alive. A step that fails changes nothing. {@link
 * NdArray} says what inputs and targets may be; a target is null if the model computes its own
 * loss.
 */
public final class Optimizer extends LeaseObject {
  Optimizer(Lease lease, Handle handle) {
    super(lease, handle);
  }

  /** The forward pass, the loss, the backward pass and the update. A loss is "mse", for one. */
  public StepReport trainStep(Object inputs, Object target, String loss) {
    return trainStep(inputs, target, new LossOptions().name(loss));
  }

  /** The same, for a loss with arguments. */
  public StepReport trainStep(Object inputs, Object target, LossOptions loss) {
    return trainStep(stepRequest(inputs, target, loss));
  }

  /** {@link #trainStep(Object, Object, LossOptions)}, in the background. */
  public CompletableFuture<StepReport> trainStepAsync(
      Object inputs, Object target, LossOptions loss) {
    TrainStepRequest request = stepRequest(inputs, target, loss);
    return lease.async(() -> trainStep(request));
  }

  /** Trains for whole epochs, and returns the last report of each. */
  public List<FitProgress> fit(Object inputs, Object target, FitOptions options) {
    return fit(inputs, target, options, progress -> true);
  }

  /**
   * The same, with a listener that says whether to go on. Training waits for it, so it may use the
   * lease: to change the rate, or to save the best epoch.
   */
  public List<FitProgress> fit(
      Object inputs, Object target, FitOptions options, Predicate<FitProgress> listener) {
    return fit(fitRequest(inputs, target, options), listener);
  }

  /** {@link #fit(Object, Object, FitOptions)}, in the background. Cancel it to stop. */
  public CompletableFuture<List<FitProgress>> fitAsync(
      Object inputs, Object target, FitOptions options) {
    StartFitRequest request = fitRequest(inputs, target, options);
    return lease.async(() -> fit(request, progress -> true));
  }

  /** Its groups, and the counts of steps, batches and epochs. */
  public OptimizerState state() {
    var request = GetOptimizerStateRequest.newBuilder().setOptimizer(handle()).build();
    return OptimizerState.of(lease.call(getGetOptimizerStateMethod(), request));
  }

  /** A copy of the first group's options, with the runtime's defaults filled in. */
  public Optimizers.Options options() {
    return options(0);
  }

  /** The same, for any group. */
  public Optimizers.Options options(int group) {
    var groups = state().groups();
    if (group < 0 || group >= groups.size()) {
      throw OutboardException.invalid("there is no group " + group + " among " + groups.size());
    }
    return groups.get(group).options();
  }

  /** Replaces all of the first group's options, and keeps the optimizer's state. */
  public void setOptions(Optimizers.Options options) {
    setOptions(options, 0);
  }

  /** The same, for any group. */
  public void setOptions(Optimizers.Options options, int group) {
    var request = AssignOptionsRequest.newBuilder().setOptimizer(handle()).setGroup(group);
    lease.call(getAssignOptionsMethod(), request.setOptions(options.message).build());
  }

  /** The rate of the first group's next update. */
  public double getLr() {
    return state().groups().get(0).lr();
  }

  /** Sets the rate of every group. During a fit, it takes effect at the next step. */
  public void setLr(double lr) {
    setLr(SetLearningRateRequest.newBuilder().setLr(lr));
  }

  /** The same, for one group. */
  public void setLr(double lr, int group) {
    setLr(SetLearningRateRequest.newBuilder().setLr(lr).setGroup(group));
  }

  /** Advances the scheduler once. */
  public void stepScheduler() {
    stepScheduler(StepSchedulerRequest.newBuilder());
  }

  /** The same, with the metric that ReduceLROnPlateau needs. */
  public void stepScheduler(double metric) {
    stepScheduler(StepSchedulerRequest.newBuilder().setMetric(metric));
  }

  /** Writes the weights, and the optimizer's, scheduler's and random state, whole or not at all. */
  public void saveCheckpoint(Path path) throws IOException {
    TorchFormats.checkCheckpointName(path);
    var request = SaveCheckpointRequest.newBuilder().setOptimizer(handle()).build();
    lease.save(lease.call(getSaveCheckpointMethod(), request).getFile(), path);
  }

  /** Resumes, bit for bit, from a checkpoint of an optimizer that was made as this one was. */
  public void loadCheckpoint(Path path) throws IOException {
    loadCheckpoint(path, false);
  }

  /** The same, but the options that this optimizer was given may keep their values. */
  public void loadCheckpoint(Path path, boolean keepOptions) throws IOException {
    try (var files = lease.spill()) {
      var request = LoadCheckpointRequest.newBuilder().setOptimizer(handle());
      request.setFile(files.add(path)).setKeepOptions(keepOptions);
      lease.call(getLoadCheckpointMethod(), request.build());
    }
  }

  private TrainStepRequest stepRequest(Object inputs, Object target, LossOptions loss) {
    var request = TrainStepRequest.newBuilder().setOptimizer(handle()).setLoss(loss.message);
    request.addAllInputs(Operands.inputs(inputs));
    return (target == null ? request : request.setTarget(Operands.tensor(target))).build();
  }

  private StepReport trainStep(TrainStepRequest request) {
    return StepReport.of(lease.call(getTrainStepMethod(), request));
  }

  private StartFitRequest fitRequest(Object inputs, Object target, FitOptions options) {
    var fit = options.message.clone().setOptimizer(handle());
    return StartFitRequest.newBuilder()
        .setFit(fit.setData(Operands.dataSet(inputs, target)))
        .build();
  }

  /** In numbered calls and not as one stream, so that it survives a lost connection. */
  private List<FitProgress> fit(StartFitRequest request, Predicate<FitProgress> listener) {
    List<FitProgress> epochs = new ArrayList<>();
    try (var fit = lease.own(lease.call(getStartFitMethod(), request).getFit())) {
      var next = ContinueFitRequest.newBuilder().setFit(fit.handle()).build();
      for (ContinueFitResponse reply;
          (reply = lease.call(getContinueFitMethod(), next)).hasProgress(); ) {
        var progress = FitProgress.of(reply.getProgress());
        if (progress.batchesDone() == progress.batches()) {
          epochs.add(progress);
        }
        if (!listener.test(progress)) {
          break;
        }
      }
    }
    return List.copyOf(epochs);
  }

  private void setLr(SetLearningRateRequest.Builder request) {
    lease.call(getSetLearningRateMethod(), request.setOptimizer(handle()).build());
  }

  private void stepScheduler(StepSchedulerRequest.Builder request) {
    lease.call(getStepSchedulerMethod(), request.setOptimizer(handle()).build());
  }
}
