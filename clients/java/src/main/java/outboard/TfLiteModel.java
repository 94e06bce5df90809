package outboard;

import java.util.List;
import outboard.tflite.v1.*;

/** A model in the TFLite worker. Its inputs and outputs are its main subgraph's. */
public final class TfLiteModel extends InterpretedModel {
  private final TfLiteModelInfo info;

  TfLiteModel(Lease lease, LoadModelResponse loaded) {
    super(lease, loaded.getModel());
    this.info = TfLiteModelInfo.of(loaded);
  }

  /** Its subgraphs and signatures. */
  public TfLiteModelInfo info() {
    return info;
  }

  @Override
  public List<ArraySpec> inputs() {
    return info.subgraphs().get(0).inputs();
  }

  @Override
  public List<ArraySpec> outputs() {
    return info.subgraphs().get(0).outputs();
  }

  /** The subsets that the runtime makes for a real delegate, such as "xnnpack" or "gpu". */
  public PartitionPlan partition(String delegate) {
    return partition(new PartitionOptions().delegate(delegate));
  }

  /** The same, for a delegate that the options describe. */
  public PartitionPlan partition(PartitionOptions options) {
    var request = PartitionRequest.newBuilder();
    request.setQuestion(options.message.clone().setModel(handle()));
    var reply = lease.call(PartitionServiceGrpc.getPartitionMethod(), request.build());
    return new PartitionPlan(this, request.getQuestion(), reply.getPlan());
  }

  /** Cuts it at tensors, which are given by name or by number. */
  public TfLitePieces splitAt(String... tensors) {
    return split(
        SplitRequest.newBuilder().setCuts(Cuts.newBuilder().addAllTensors(List.of(tensors))));
  }

  /** Cuts it into balanced segments. */
  public TfLitePieces split(int segments) {
    return split(SplitRequest.newBuilder().setSegments(Conversions.unsigned(segments)));
  }

  /** A subgraph's tensors and nodes, and the model's metadata. */
  public TfLiteGraph inspect(int subgraph) {
    var request = InspectModelRequest.newBuilder().setModel(handle()).setSubgraph(subgraph);
    return TfLiteGraph.of(lease.call(TfLiteServiceGrpc.getInspectModelMethod(), request.build()));
  }

  /** A constant or a variable, or with keepIntermediates, any tensor of the last run. */
  public NdArray readTensor(int number) {
    var request = ReadModelTensorRequest.newBuilder().setModel(handle()).setTensor(number);
    var reply = lease.call(TfLiteServiceGrpc.getReadModelTensorMethod(), request.build());
    return new NdArray(lease.fetch(reply.getTensor()));
  }

  TfLitePieces split(SplitRequest.Builder request) {
    var reply =
        lease.call(PartitionServiceGrpc.getSplitMethod(), request.setModel(handle()).build());
    return new TfLitePieces(lease, reply.getPieces(), reply.getManifest());
  }
}
