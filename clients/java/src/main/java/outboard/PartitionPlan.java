package outboard;

import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import outboard.tflite.v1.ExplainRequest;
import outboard.tflite.v1.ExplainResponse;
import outboard.tflite.v1.PartitionServiceGrpc;
import outboard.tflite.v1.Plan;
import outboard.tflite.v1.Question;
import outboard.tflite.v1.SplitRequest;

/** How a delegate divides a {@link TfLiteModel}, which must stay open while this is used. */
public final class PartitionPlan {
  /** The values of {@code tflite::NodeSubset::Type}, in their order. */
  public enum SubsetType {
    /** A working state that no plan holds. */
    UNEXPLORED,
    /** The delegate runs these nodes. */
    PARTITION,
    /** These nodes stay on the CPU. */
    NON_PARTITION
  }

  /**
   * Nodes that run together, as in {@code tflite::NodeSubset}.
   *
   * @param type Who runs them.
   * @param nodes In the order that they run.
   * @param inputTensors What they read and do not produce, weights included.
   * @param outputTensors What they produce for another subset, or as the graph's outputs.
   */
  public record NodeSubset(
      SubsetType type,
      List<Integer> nodes,
      List<Integer> inputTensors,
      List<Integer> outputTensors) {}

  /** Where the set of supported nodes came from. */
  public enum Evidence {
    /** A source that this library does not know. */
    UNSPECIFIED,
    /** The options listed the nodes or ops. */
    GIVEN,
    /** The options' rules. */
    RULES,
    /** The real delegate was applied, and took exactly these. */
    MEASURED,
    /** The real accelerator's log, which names ops and not nodes. */
    REPORTED
  }

  private final TfLiteModel model;
  private final Question question;
  private final Plan plan;

  PartitionPlan(TfLiteModel model, Question question, Plan plan) {
    this.model = model;
    this.question = question;
    this.plan = plan;
  }

  /** In the order that they run. Each node is in exactly one. */
  public List<NodeSubset> subsets() {
    return Conversions.list(
        plan.getSubsetsList(),
        subset ->
            new NodeSubset(
                SubsetType.values()[subset.getTypeValue()],
                subset.getNodesList(),
                subset.getInputTensorsList(),
                subset.getOutputTensorsList()));
  }

  /** How many of the subsets are delegated. */
  public int partitions() {
    return (int) subsets().stream().filter(each -> each.type() == SubsetType.PARTITION).count();
  }

  /** How the supported nodes were found. */
  public Evidence evidence() {
    return Conversions.find(Evidence.values(), each -> each.ordinal() == plan.getEvidenceValue());
  }

  /** What else the delegate reported, or what makes the answer uncertain. */
  public List<String> notes() {
    return List.copyOf(plan.getNotesList());
  }

  /** Why nodes stay on the CPU, what crosses each boundary, and what would help. */
  public PartitionExplanation explain() {
    return PartitionExplanation.of(explain(false).getExplanation());
  }

  /** Draws the plan as one self-contained page. */
  public void saveHtml(Path path) throws IOException {
    Outputs.format(path, "a page", List.of("html", "htm"));
    model.lease.save(explain(true).getHtml(), path);
  }

  /** A standalone model for each subset. */
  public TfLitePieces split() {
    return model.split(SplitRequest.newBuilder().setPlan(question));
  }

  private ExplainResponse explain(boolean html) {
    var request = ExplainRequest.newBuilder().setQuestion(question).setHtml(html);
    return model.lease.call(
        PartitionServiceGrpc.getExplainMethod(), request.setName(model.source).build());
  }
}
