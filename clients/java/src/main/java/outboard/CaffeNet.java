package outboard;

import static outboard.caffe.v1.CaffeServiceGrpc.*;

import java.io.IOException;
import java.nio.file.Path;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import outboard.caffe.v1.*;
import outboard.v1.Handle;
import outboard.v1.Tensor;

/** A net in the Caffe worker. What changes its definition returns a new net. */
public final class CaffeNet extends LoadedModel {
  /**
   * One layer.
   *
   * @param name Its name.
   * @param type Such as "Convolution".
   * @param bottoms The blobs that it reads.
   * @param tops The blobs that it writes.
   * @param paramShapes The shape of each learned blob.
   * @param flops The arithmetic of one pass, with a multiply-add as two.
   */
  public record Layer(
      String name,
      String type,
      List<String> bottoms,
      List<String> tops,
      List<List<Long>> paramShapes,
      long flops) {}

  /**
   * What a BatchNorm layer really applies, with every default resolved for the net's phase.
   *
   * @param useGlobalStats Whether it applies the stored statistics.
   * @param movingAverageFraction What is left of them after each training step.
   * @param eps What is added to the variance.
   * @param mean The stored mean, divided by the scale factor. Empty with no weights.
   * @param variance The stored variance, likewise.
   */
  public record BatchNorm(
      boolean useGlobalStats,
      float movingAverageFraction,
      float eps,
      Optional<NdArray> mean,
      Optional<NdArray> variance) {}

  private volatile Net net;

  CaffeNet(Lease lease, Handle handle, Net net) {
    super(lease, handle);
    this.net = net;
  }

  /** The name in the file. */
  public String name() {
    return net.getName();
  }

  /** In order. */
  public List<Layer> layers() {
    return Conversions.list(
        net.getLayersList(),
        layer ->
            new Layer(
                layer.getDefinition().getName(),
                layer.getDefinition().getType(),
                List.copyOf(layer.getDefinition().getBottomList()),
                List.copyOf(layer.getDefinition().getTopList()),
                Conversions.list(layer.getParamShapesList(), shape -> shape.getDimsList()),
                layer.getFlops()));
  }

  /** Every blob, in the order first written. */
  public List<ArraySpec> blobs() {
    return Conversions.list(net.getBlobsList(), ArraySpec::of);
  }

  @Override
  public List<ArraySpec> inputs() {
    return blobs(net.getInputsList());
  }

  @Override
  public List<ArraySpec> outputs() {
    return blobs(net.getOutputsList());
  }

  /** Its warnings, and what keeps parts of it from running. */
  public List<CaffeProblem> problems() {
    return Conversions.list(net.getProblemsList(), CaffeProblem::of);
  }

  /** The numbers in all learned blobs. */
  public long parameterCount() {
    return net.getParameterCount();
  }

  /** One forward pass, which returns any blobs. */
  public Map<String, NdArray> run(Object inputs, List<String> blobs) {
    var request = RunNetRequest.newBuilder().addAllOutputs(blobs);
    return lease.fetchAll(call(request.addAllInputs(Operands.inputs(inputs))));
  }

  /** Zeroes the state of its recurrent layers. */
  public void reset() {
    lease.call(getResetNetMethod(), ResetNetRequest.newBuilder().setNet(handle()).build());
  }

  /** A layer's learned blobs, as stored. */
  public List<NdArray> params(String layer) {
    var request = GetParamsRequest.newBuilder().setNet(handle()).setLayer(layer).build();
    return lease.fetchEach(lease.call(getGetParamsMethod(), request).getParamsList());
  }

  /** Replaces all the learned blobs of a layer. */
  public void setParams(String layer, List<?> blobs) {
    var request = SetParamsRequest.newBuilder().setNet(handle());
    var params = request.addLayersBuilder().setLayer(layer);
    blobs.forEach(blob -> params.addParams(Operands.tensor(blob)));
    net = lease.call(getSetParamsMethod(), request.build()).getNet();
  }

  /** Its BatchNorm layers by name, in order. */
  public Map<String, BatchNorm> batchNorms() {
    var request = GetBatchNormsRequest.newBuilder().setNet(handle()).build();
    Map<String, BatchNorm> found = new LinkedHashMap<>();
    for (var each : lease.call(getGetBatchNormsMethod(), request).getBatchNormsList()) {
      var arrays =
          lease.fetchEach(
              List.of(each.getMean(), each.getVariance(), each.getScale(), each.getBias()));
      found.put(
          each.getLayer(),
          new BatchNorm(
              each.getUseGlobalStats(),
              each.getMovingAverageFraction(),
              each.getEps(),
              each.hasMean() ? Optional.of(arrays.get(0)) : Optional.empty(),
              each.hasVariance() ? Optional.of(arrays.get(1)) : Optional.empty()));
    }
    return Collections.unmodifiableMap(found);
  }

  /** A new net with the same weights, in which a field of the layers of a type has a new value. */
  public CaffeNet editLayersOfType(String type, String path, Object value) {
    return edit(CaffeMessage.assignment(path, value).addLayerTypes(type));
  }

  /** The same, for the layer of a name. */
  public CaffeNet editLayer(String name, String path, Object value) {
    return edit(CaffeMessage.assignment(path, value).addLayers(name));
  }

  /** A new net, with BatchNorm and Scale layers folded into those before them, and verified. */
  public CaffeNet foldBatchNorm() {
    var request = FoldBatchNormRequest.newBuilder().setNet(handle()).build();
    var reply = lease.call(getFoldBatchNormMethod(), request);
    Warnings.verified(reply.getVerification());
    return new CaffeNet(lease, reply.getHandle(), reply.getNet());
  }

  /** A new net with no data layers or losses. What was changed or assumed is logged. */
  public CaffeNet deploy() {
    var request = DeriveDeployNetRequest.newBuilder().setNet(handle()).build();
    var reply = lease.call(getDeriveDeployNetMethod(), request);
    Warnings.log("a deploy net", reply.getNotesList());
    return new CaffeNet(lease, reply.getHandle(), reply.getNet());
  }

  /** The ways in which another net's definition and weights differ from this one's. */
  public List<CaffeDifference> diff(CaffeNet other) {
    var request = DiffNetsRequest.newBuilder();
    request.getFirstBuilder().setHandle(handle());
    request.getSecondBuilder().setHandle(other.handle());
    var reply = lease.call(getDiffNetsMethod(), request.build());
    return Conversions.list(reply.getDifferencesList(), CaffeDifference::of);
  }

  /** Writes files that Caffe reads: both, or neither. With null weights, the definition alone. */
  public void save(Path definition, Path weights) throws IOException {
    var request = ExportNetRequest.newBuilder().setNet(handle()).setWeights(weights != null);
    request.setFormatValue(CaffeMessage.formatFor(definition, "").number);
    if (weights != null) {
      Outputs.format(weights, "a net's weights", List.of("caffemodel", "binaryproto", "pb"));
      if (weights.toAbsolutePath().normalize().equals(definition.toAbsolutePath().normalize())) {
        throw OutboardException.invalid("two outputs name the same file, " + weights);
      }
    }
    var reply = lease.call(getExportNetMethod(), request.build());
    var handles = List.of(reply.getDefinition().getHandle(), reply.getWeights().getHandle());
    try {
      Outputs.replace(
          definition,
          partial -> {
            lease.transfer().save(reply.getDefinition(), partial);
            if (weights != null) {
              lease.transfer().save(reply.getWeights(), weights);
            }
          });
    } finally {
      handles.forEach(handle -> lease.own(handle).close());
    }
  }

  /** Writes it as ONNX, if that agrees with the net. */
  public VerificationReport toOnnx(Path path, CaffeOnnxOptions options) throws IOException {
    Outputs.format(path, "an ONNX model", List.of("onnx"));
    var reply = lease.call(getExportOnnxMethod(), options.message.clone().setNet(handle()).build());
    lease.save(reply.getModel(), path);
    return Warnings.verified(reply.getVerification());
  }

  /** Writes a picture of it, as SVG. */
  public void draw(Path path) throws IOException {
    Outputs.format(path, "a picture", List.of("svg"));
    var request = DrawNetRequest.newBuilder().setNet(handle()).build();
    lease.save(lease.call(getDrawNetMethod(), request).getSvg(), path);
  }

  @Override
  List<Tensor> call(List<Tensor> inputs, boolean keepOutputs) {
    return call(RunNetRequest.newBuilder().addAllInputs(inputs).setKeepOutputs(keepOutputs));
  }

  private List<Tensor> call(RunNetRequest.Builder request) {
    return lease.call(getRunNetMethod(), request.setNet(handle()).build()).getOutputsList();
  }

  private CaffeNet edit(Edit.Builder edit) {
    var request = EditNetRequest.newBuilder().setNet(handle()).addEdits(edit).build();
    var reply = lease.call(getEditNetMethod(), request);
    return new CaffeNet(lease, reply.getHandle(), reply.getNet());
  }

  private List<ArraySpec> blobs(List<String> names) {
    List<ArraySpec> all = blobs();
    return names.stream().flatMap(name -> all.stream().filter(b -> b.name().equals(name))).toList();
  }
}
