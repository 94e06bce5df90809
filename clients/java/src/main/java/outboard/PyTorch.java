package outboard;

import static outboard.pytorch.v1.DispatchModeServiceGrpc.*;
import static outboard.pytorch.v1.PyTorchServiceGrpc.*;

import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import outboard.pytorch.v1.*;
import outboard.v1.File;

/** The PyTorch worker, as one lease sees it. */
public final class PyTorch {
  private final Lease lease;
  // Replies name a mode by the handle that it was made with, which must have one owner.
  private final Map<Long, DispatchMode> modes = new ConcurrentHashMap<>();

  PyTorch(Lease lease) {
    this.lease = lease;
  }

  /** Loads a bundle, a torch.export file, TorchScript, ONNX, or a Hugging Face model's folder. */
  public TorchModel load(Path path) throws IOException {
    return load(path, new TorchLoadOptions());
  }

  /** The same, with options. */
  public TorchModel load(Path path, TorchLoadOptions options) throws IOException {
    try (var files = lease.spill()) {
      return ModelFiles.loadedFrom(load(files.add(path), options), path);
    }
  }

  /** Loads "hf:NAME" or "hf:NAME@REVISION" from the Hugging Face Hub. Other text is a path. */
  public TorchModel load(String source) throws IOException {
    return load(source, new TorchLoadOptions());
  }

  /** The same, with options, such as its task. */
  public TorchModel load(String source, TorchLoadOptions options) throws IOException {
    if (!ModelFiles.isHubName(source)) {
      return load(Path.of(source), options);
    }
    String pinned = lease.worker.fetchModel(lease.session.connection, source);
    TorchModel model = load(File.newBuilder().setHub(pinned).build(), options);
    model.source = source;
    return model;
  }

  /** {@link #load(Path, TorchLoadOptions)}, in the background. */
  public CompletableFuture<TorchModel> loadAsync(Path path, TorchLoadOptions options) {
    return lease.async(() -> load(path, options));
  }

  /** {@link #load(String, TorchLoadOptions)}, in the background. */
  public CompletableFuture<TorchModel> loadAsync(String source, TorchLoadOptions options) {
    return lease.async(() -> load(source, options));
  }

  /** Makes a sequential model. The shape is one example's. */
  public TorchModel build(long[] inputShape, Layers.Layer... layers) {
    return build(inputShape, List.of(layers), new TorchBuildOptions());
  }

  /** The same, with options. */
  public TorchModel build(long[] inputShape, List<Layers.Layer> layers, TorchBuildOptions options) {
    var request = BuildModelRequest.newBuilder().addAllInputShape(Conversions.dims(inputShape));
    layers.forEach(layer -> request.addLayers(layer.message));
    var reply = lease.call(getBuildModelMethod(), request.setOptions(options.message).build());
    return new TorchModel(lease, reply.getInfo());
  }

  /** Is torch.manual_seed for this lease, which otherwise starts from a random seed. */
  public void seed(long seed) {
    lease.call(getSeedMethod(), SeedRequest.newBuilder().setSeed(seed).build());
  }

  /** Makes an optimizer over a model's trainable parameters. */
  public Optimizer optimizer(TorchModel model, Optimizers.Options options) {
    return optimizer(model, options, new OptimizerSetup());
  }

  /** The same, with parameter groups, a scheduler, clipping or accumulation. */
  public Optimizer optimizer(TorchModel model, Optimizers.Options options, OptimizerSetup setup) {
    var request = setup.message.clone().setModel(model.handle()).setOptions(options.message);
    var reply = lease.call(TrainingServiceGrpc.getCreateOptimizerMethod(), request.build());
    return new Optimizer(lease, reply.getOptimizer());
  }

  /** Pushes a dispatch mode, which stays on the stack until it is closed or popped. */
  public DispatchMode mode(DispatchKind kind) {
    return mode(kind, 0);
  }

  /** The same, for a trace of at most this many operators, in place of 10,000. */
  public DispatchMode mode(DispatchKind kind, int maxOps) {
    var request = PushModeRequest.newBuilder().setKindValue(kind.number);
    request.setMaxOps(Conversions.unsigned(maxOps));
    modes.values().removeIf(mode -> mode.referenceCount() == 0);
    return known(lease.call(getPushModeMethod(), request.build()).getMode());
  }

  /** Takes the current mode off the stack. Its report can be read until it is closed. */
  public DispatchMode popMode() {
    return known(lease.call(getPopModeMethod(), PopModeRequest.getDefaultInstance()).getMode());
  }

  /** The stack, whose last mode is the current one. */
  public List<DispatchMode> modes() {
    var reply = lease.call(getListModesMethod(), ListModesRequest.getDefaultInstance());
    return Conversions.list(reply.getModesList(), this::known);
  }

  /** Takes the current mode off the stack until the guard is closed. */
  public StashGuard stashMode() {
    return stash(false);
  }

  /** The same, for the whole stack. */
  public StashGuard stashModes() {
    return stash(true);
  }

  private TorchModel load(File file, TorchLoadOptions options) {
    var reply = lease.call(getLoadModelMethod(), options.message.clone().setFile(file).build());
    Warnings.verified(reply.getVerification());
    return new TorchModel(lease, reply.getInfo());
  }

  private StashGuard stash(boolean all) {
    var reply =
        lease.call(getStashModesMethod(), StashModesRequest.newBuilder().setAll(all).build());
    return new StashGuard(
        lease, reply.getGuard(), Conversions.list(reply.getModesList(), this::known));
  }

  private DispatchMode known(Mode mode) {
    return modes.computeIfAbsent(mode.getHandle().getId(), id -> new DispatchMode(lease, mode));
  }
}
