package outboard;

import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import outboard.v1.Handle;
import outboard.v1.PublishRequest;
import outboard.v1.Tensor;

/** A model on a lease of any worker. {@link NdArray} says what its inputs may be. */
public abstract class LoadedModel extends LeaseObject {
  // What a published version records as its source, unless the caller says.
  volatile String source = "";

  LoadedModel(Lease lease, Handle handle) {
    super(lease, handle);
  }

  /** What it takes. In a shape, -1 is a dynamic axis. */
  public abstract List<ArraySpec> inputs();

  /** What it gives. */
  public abstract List<ArraySpec> outputs();

  /** Runs it, and returns its outputs by name, in the model's order. */
  public Map<String, NdArray> run(Object inputs) {
    return lease.fetchAll(call(operands(inputs), false));
  }

  /** {@link #run}, in the background. */
  public CompletableFuture<Map<String, NdArray>> runAsync(Object inputs) {
    List<Tensor> tensors = operands(inputs);
    return lease.async(() -> lease.fetchAll(call(tensors, false)));
  }

  /** Like {@link #run}, but the outputs stay in the worker. */
  public Map<String, ResidentTensor> runResident(Object inputs) {
    return Lease.byName(call(operands(inputs), true), t -> new ResidentTensor(lease, t));
  }

  /** Stores a copy, with the present weights, as the next version of a name, and serves it. */
  public PublishedModel publish(String name) {
    return publish(name, new PublishOptions());
  }

  /** The same, with settings. With none, those of the live version carry over. */
  public PublishedModel publish(String name, PublishOptions options) {
    return PublishedModel.publish(lease, publishRequest(name, options));
  }

  /** {@link #publish(String, PublishOptions)}, in the background. */
  public CompletableFuture<PublishedModel> publishAsync(String name, PublishOptions options) {
    PublishRequest request = publishRequest(name, options);
    return lease.async(() -> PublishedModel.publish(lease, request));
  }

  List<Tensor> operands(Object inputs) {
    return Operands.inputs(inputs);
  }

  /** Makes the worker's call that runs a model. */
  abstract List<Tensor> call(List<Tensor> inputs, boolean keepOutputs);

  private PublishRequest publishRequest(String name, PublishOptions options) {
    var request = options.message.clone().setName(name).setModel(handle());
    return (request.getSource().isEmpty() ? request.setSource(source) : request).build();
  }
}
