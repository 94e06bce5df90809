import java.io.IOException;
import java.nio.file.DirectoryNotEmptyException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.*;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletionException;
import java.util.stream.Stream;
import outboard.*;

/** What only Java has, for test_java_idioms.py. Each line of its output is a name and a result. */
public final class Idioms {
  private static final float[][] X = {{0.5f, -1, 2, 0.25f}, {1.5f, 0, -0.75f, 1}};
  private static final int[] Y = {0, 2};

  public static void main(String[] args) throws IOException {
    arrays();
    try (var worker = Worker.connect(System.getenv("OUTBOARD_PYTORCH"))) {
      futures(worker, Path.of(args[0]));
      options(worker.openLease().pytorch(), Path.of(args[0]));
    }
    try (var worker = Worker.connect(System.getenv("OUTBOARD_TFLITE"))) {
      folders(worker.openLease().tflite(), Path.of(args[0]), Path.of(args[1]));
    }
  }

  private static void arrays() {
    show("nested", () -> NdArray.of(new int[2][3][4]));
    show("scalar", () -> NdArray.of(1.5f));
    show("lists of rows", () -> NdArray.of(List.of(new long[] {1, 2}, List.of(3L, 4L))));
    show("widened", () -> Arrays.toString(NdArray.of(List.of(1, 2.5f, 1L << 40)).doubles()));
    show("mixed rows", () -> Arrays.toString(NdArray.of(List.of(Y, new long[] {3, 4})).longs()));
    show("pictures", () -> NdArray.of(List.of(new byte[] {1, 2}, new byte[0])));
    show("no texts", () -> NdArray.of(new String[0]));
    show("rows", () -> Arrays.deepToString(NdArray.of(X).reshape(4, 2).floatRows()));
    show("too deep", () -> NdArray.of(List.of(1, List.of(2))));
    show("too shallow", () -> NdArray.of(List.of(List.of(2), 1)));
    show("text and number", () -> NdArray.of(List.of("a", 1)));
    show("null", () -> NdArray.of(Arrays.asList(1, null)));
    show("other class", () -> NdArray.of(Path.of("x")));
    show("wrong shape", () -> NdArray.of(Y, 3));
  }

  private static void futures(Worker worker, Path files) throws IOException {
    var torch = worker.openLease().pytorch();
    var model = torch.load(files.resolve("net.bundle").toString());
    var optimizer = torch.optimizer(model, Optimizers.sgd().lr(0.1));
    var loss = new LossOptions().name("cross_entropy");
    var steps = Stream.generate(() -> optimizer.trainStepAsync(X, Y, loss)).limit(5).toList();
    show("in order", () -> steps.stream().map(each -> each.join().steps()).toList());
    show("callback", () -> model.runAsync(X).thenApply(r -> model.runAsync(X).join()).join());

    var endless = new FitOptions().loss(loss).epochs(Integer.MAX_VALUE);
    var fit = optimizer.fitAsync(X, Y, endless);
    while (optimizer.state().epochs() == 0) {
      Thread.onSpinWait();
    }
    fit.cancel(true);
    show("after a cancelled fit", () -> model.runAsync(X).join());
    show("listener", () -> optimizer.fit(X, Y, endless, now -> now.epoch() < 2).size());
    show("missing", () -> worker.published("no such model").runAsync(X).join());
  }

  private static void options(PyTorch torch, Path files) throws IOException {
    var model = torch.load(files.resolve("net.bundle"));
    var setup =
        new OptimizerSetup()
            .addGroup(Optimizers.sgd().lr(1), "*.bias")
            .scheduler(LrSchedulers.multiStepLR().milestones(1, 5).gamma(0.5));
    var optimizer = torch.optimizer(model, Optimizers.sgd().lr(0.5), setup);
    optimizer.trainStep(X, Y, "cross_entropy");
    optimizer.stepScheduler();
    show("rates", () -> optimizer.state().groups().stream().map(each -> each.lr()).toList());
    show("negative", () -> new FitOptions().epochs(-1));
    show("exact type", () -> model.run(NdArray.of(new double[2][4])));
    show("built", () -> torch.build(new long[] {4}, Layers.linear(3), Layers.dropout()).run(X));
  }

  private static void folders(TfLite tflite, Path files, Path out) throws IOException {
    var pieces = tflite.load(files.resolve("net.tflite")).split(2);
    pieces.save(out.resolve("pieces.zip"));
    show("archive", () -> tflite.loadPieces(out.resolve("pieces.zip")).manifest().pieces().size());
    Path kept = Files.createDirectory(out.resolve("full")).resolve("notes.txt");
    Files.writeString(kept, "mine");
    try {
      pieces.save(kept.getParent());
    } catch (DirectoryNotEmptyException e) {
      show("full folder", () -> Files.readString(kept));
    }
  }

  private static void show(String name, Callable<?> result) {
    try {
      System.out.println(name + ": " + result.call());
    } catch (Exception e) {
      var cause = e instanceof CompletionException ? e.getCause() : e;
      System.out.println(name + ": " + (cause instanceof OutboardException o ? o.reason() : cause));
    }
  }
}
