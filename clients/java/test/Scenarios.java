import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.Gson;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.UncheckedIOException;
import java.lang.reflect.InvocationTargetException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Function;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import outboard.*;

/**
 * The scenarios of tests/languages/scenarios/python.py, by the protocol of program.py beside it.
 */
@SuppressWarnings("try") // A scope, a mode or a guard does its work without being named again.
public final class Scenarios {
  private static final double[][] X = {{0.5, -1, 2, 0.25}, {1.5, 0, -0.75, 1}, {-2, 0.5, 1, -0.5}};
  private static final double[] Y = {0, 2, 1};
  private static final List<String> TEXTS =
      List.of("Where is my refund?", "the parcel is late, très late");
  private static final String CE = "cross_entropy";
  private static final Gson JSON = new Gson();
  private static final BufferedReader INPUT =
      new BufferedReader(new InputStreamReader(System.in, UTF_8));

  private final Map<?, ?> setup;
  private final Path files;
  private final Path out;
  private final String name;
  private final List<Worker> workers = new ArrayList<>();

  private Scenarios(Map<?, ?> setup) {
    this.setup = setup;
    this.files = Path.of((String) setup.get("files"));
    this.out = Path.of((String) setup.get("out"));
    this.name = (String) setup.get("name");
  }

  public static void main(String[] args) throws Exception {
    for (String line; (line = INPUT.readLine()) != null; ) {
      var stage = new Scenarios(JSON.fromJson(line, Map.class));
      try {
        var scenario = Scenarios.class.getDeclaredMethod((String) stage.setup.get("scenario"));
        print(Map.of("result", scenario.invoke(stage)));
      } catch (InvocationTargetException e) {
        e.getCause().printStackTrace();
        print(Map.of("error", e.getCause().toString()));
      } finally {
        stage.workers.forEach(Worker::close);
      }
    }
  }

  // A model on each worker.

  Object pytorch_model() throws IOException {
    var torch = lease("pytorch").pytorch();
    var model = torch.load(files.resolve("net.bundle"));
    model.save(out.resolve("copy.bundle"));
    return Map.of(
        "inputs", each(model.inputs(), i -> List.of(i.name(), lower(i.dtype()), i.shape())),
        "output", only(model.runAsync(X).join()),
        "saved", only(torch.load(out.resolve("copy.bundle")).run(X)),
        "published", only(model.publish(name).run(X)),
        "misnamed", reason(() -> model.save(out.resolve("copy.csv"))));
  }

  Object tensorflow_model() throws IOException {
    var tensorflow = lease("tensorflow").tensorflow();
    var model = tensorflow.load(files.resolve("net.onnx"));
    model.save(out.resolve("folder"));
    return Map.of(
        "output", only(model.run(X)),
        "saved", only(tensorflow.load(out.resolve("folder")).run(X)),
        "published", only(model.publish(name).run(X)));
  }

  Object tflite_model() throws IOException {
    var worker = connect("tflite");
    var model = worker.openLease().tflite().load(files.resolve("net.tflite"));
    var served = model.publish(name);
    var origin = worker.listModels(name).models().get(0).versions().get(0).provenance().get();
    return Map.of(
        "output",
        only(model.run(X)),
        "published",
        only(served.run(X)),
        "provenance",
        List.of(origin.source(), origin.author()));
  }

  Object caffe_net() throws IOException {
    var worker = connect("caffe");
    var caffe = worker.openLease().caffe();
    var net = caffe.load(files.resolve("net.prototxt"), files.resolve("net.caffemodel"));
    var edited = net.editLayer("norm", "eps", 0.5);
    Path definition = out.resolve("copy.prototxt");
    Path weights = out.resolve("copy.caffemodel");
    edited.save(definition, weights);
    return Map.of(
        "layers", each(net.layers(), layer -> List.of(layer.name(), layer.type())),
        "eps", edited.batchNorms().get("norm").eps(),
        "output", only(net.run(X)),
        "saved", only(caffe.load(definition, weights).run(X)),
        "published", only(net.publish(name).run(X)),
        "from_files", only(worker.publish(name, definition).run(X)));
  }

  Object plain_numbers() throws IOException {
    var model = lease("pytorch").pytorch().load(files.resolve("lookup.bundle"));
    var served = model.publish(name);
    double[][] fraction = {{2.5, 0}};
    return Map.of(
        "leased",
        only(model.run(new double[][] {{2, 0}})),
        "published",
        only(served.run(List.of(List.of(2, 0.0)))),
        "fraction",
        List.of(reason(() -> model.run(fraction)), reason(() -> served.run(fraction))),
        "booleans",
        only(served.run(new boolean[][] {{true, false}})),
        "ragged",
        reason(() -> served.run(new double[][] {{2, 0}, {1}})));
  }

  Object conversions() throws IOException {
    var torch = lease("pytorch").pytorch();
    torch
        .load(files.resolve("split.onnx"))
        .toOnnx(out.resolve("torch.onnx"), new VerificationOptions());
    var tensorflow = lease("tensorflow").tensorflow();
    var model = tensorflow.load(files.resolve("split.onnx"));
    var variables = tensorflow.load(files.resolve("other.onnx")).readVariables();
    model.assignVariables(variables);
    model.toTfLite(
        out.resolve("other.tflite"), new TfLiteConversionOptions().addInputShape("input", 3, 4));
    var net =
        lease("caffe").caffe().load(files.resolve("net.prototxt"), files.resolve("net.caffemodel"));
    var folded = net.deploy().foldBatchNorm();
    folded.toOnnx(out.resolve("caffe.onnx"), new CaffeOnnxOptions());
    return Map.of(
        "torch", only(torch.load(out.resolve("torch.onnx")).run(X)),
        "variables", variables.size(),
        "assigned", only(model.run(X, model.info().defaultSignature())),
        "tflite", only(lease("tflite").tflite().load(out.resolve("other.tflite")).run(X)),
        "folded", List.of(folded.layers().size(), only(folded.run(X))),
        "written", Files.isRegularFile(out.resolve("caffe.onnx")));
  }

  Object protected_files() throws IOException {
    var torch = lease("pytorch").pytorch();
    var model = torch.load(files.resolve("net.bundle"));
    var optimizer = torch.optimizer(model, Optimizers.sgd().lr(0.1));
    Path whole = out.resolve("model");
    List<Call> saves =
        List.of(
            () -> model.save(whole),
            () -> model.save(whole),
            () -> optimizer.saveCheckpoint(out.resolve("run.pt")),
            () -> optimizer.saveCheckpoint(out.resolve("run.pt")),
            () -> model.toOnnx(out.resolve("exported"), new VerificationOptions()),
            () -> model.saveWeights(whole),
            () -> optimizer.saveCheckpoint(whole),
            () -> model.save(out.resolve("exported")));
    var net =
        lease("caffe").caffe().load(files.resolve("net.prototxt"), files.resolve("net.caffemodel"));
    Path weights = out.resolve("net.caffemodel");
    boolean failed = !reason(() -> net.save(out.resolve("none/net.prototxt"), weights)).isEmpty();
    return Map.of(
        "reasons", each(saves, Scenarios::reason), "net", List.of(failed, Files.exists(weights)));
  }

  // Training on a lease.

  Object fit() throws IOException {
    var torch = lease("pytorch").pytorch();
    var model = torch.load(files.resolve("net.bundle"));
    var optimizer = torch.optimizer(model, Optimizers.adamW().lr(0.01).betas(0.8, 0.9));
    var x = Collections.nCopies(15, X).stream().flatMap(Arrays::stream).toList();
    var y = Collections.nCopies(15, Y).stream().flatMapToDouble(Arrays::stream).toArray();
    torch.seed(7);
    var first = optimizer.fit(x, y, new FitOptions().loss(CE)).get(0);
    optimizer.saveCheckpoint(out.resolve("run.ckpt"));
    var options = new FitOptions().loss(CE).epochs(2).batchSize(0).shuffle(false).validation(X, Y);
    var later = optimizer.fitAsync(x, y, options);
    var trained =
        model.evaluateAsync(X, Y, new EvaluateOptions().loss(CE)).join(); // After the fit.
    optimizer.loadCheckpoint(out.resolve("run.ckpt"));
    return Map.of(
        "first", List.of(first.batches(), first.loss()),
        "later",
            each(later.join(), e -> List.of(e.batches(), e.loss(), e.validation().get().loss())),
        "trained", List.of(trained.loss(), trained.accuracy().getAsDouble()),
        "restored", List.of(optimizer.state().steps(), model.evaluate(X, Y, CE).loss()));
  }

  // The five native concepts.

  Object optimizer_options() throws IOException {
    var torch = lease("pytorch").pytorch();
    var model = torch.load(files.resolve("net.bundle"));
    var optimizer = torch.optimizer(model, Optimizers.sgd().lr(0.1).momentum(0.9));
    List<Object> steps = new ArrayList<>();
    Runnable step =
        () -> steps.add(List.of(optimizer.getLr(), optimizer.trainStep(X, Y, CE).loss()));
    step.run();
    var options = (Optimizers.Sgd) optimizer.options();
    var clone = options.clone().lr(0.05).nesterov(true);
    step.run();
    optimizer.setOptions(clone);
    step.run();
    optimizer.setLr(0.01);
    step.run();
    step.run();
    var values = Stream.of(options.lr(), clone.lr(), clone.momentum());
    return Map.of("steps", steps, "options", values.map(OptionalDouble::getAsDouble).toList());
  }

  Object stash_guard() throws IOException {
    var torch = lease("pytorch").pytorch();
    var model = torch.load(files.resolve("net.bundle"));
    List<Object> stacks = new ArrayList<>();
    Runnable look = () -> stacks.add(each(torch.modes(), mode -> lower(mode.kind())));
    String stashed;
    List<String> ops;
    try (var flops = torch.mode(DispatchKind.FLOPS);
        var trace = torch.mode(DispatchKind.TRACE)) {
      model.run(X);
      try (var guard = torch.stashMode()) {
        stashed = lower(guard.mode().kind());
        look.run();
        model.run(X);
      }
      look.run();
      ops = each(trace.report().ops(), op -> op.name());
    }
    look.run();
    return Map.of("stashed", stashed, "stacks", stacks, "ops", ops);
  }

  Object closed_fake_mode() throws IOException {
    var torch = lease("pytorch").pytorch();
    var optimizer =
        torch.optimizer(torch.load(files.resolve("net.bundle")), Optimizers.sgd().lr(0.1));
    StepReport dry;
    try (var fake = torch.mode(DispatchKind.FAKE)) {
      dry = optimizer.trainStep(X, Y, CE);
    }
    var first = optimizer.trainStep(X, Y, CE);
    try (var scope = Scope.open()) {
      torch.mode(DispatchKind.FAKE);
    }
    var second = optimizer.trainStep(X, Y, CE);
    return Map.of(
        "updated", List.of(dry.updated(), first.updated()),
        "losses", List.of(first.loss(), second.loss()));
  }

  Object streams_and_events() {
    var tensorflow = lease("tensorflow").tensorflow();
    var devices = tensorflow.configure(new DeviceOptions().cpus(2));
    var first = tensorflow.stream("CPU:0");
    var second = tensorflow.stream("CPU:1");
    float[][] x = {{0.5f, -1, 2, 0.25f}, {1.5f, 0, -0.75f, 1}, {-2, 0.5f, 1, -0.5f}};
    var onDevice = tensorflow.context("CPU:0").upload(x);
    var product = first.callOp("MatMul", List.of(onDevice, onDevice), Map.of("transpose_b", true));
    var multiplied = first.record("multiplied");
    second.waitFor(multiplied);
    var pending = second.op("Softmax", second.copy(product.get(0), "CPU:1"));
    var last = second.record("done");
    boolean done = last.awaitAsync().join().done();
    List<String> watched = new ArrayList<>();
    tensorflow.watch(event -> watched.add(event.label()));
    return Map.of(
        "devices",
        each(devices, device -> List.of(device.name(), device.gpuId())),
        "done",
        done,
        "later",
        last.since(multiplied).toNanos() > 0,
        "watched",
        watched,
        "softmax",
        pending.read().floats());
  }

  Object node_subsets() throws IOException {
    var tflite = lease("tflite").tflite();
    var model = tflite.load(files.resolve("net.tflite"));
    var plan = model.partition(new PartitionOptions().ops("FULLY_CONNECTED"));
    plan.split().save(out.resolve("pieces"));
    var pieces = tflite.loadPieces(out.resolve("pieces"));
    var delegated = PartitionPlan.SubsetType.PARTITION;
    return Map.of(
        "subsets",
        each(
            plan.subsets(),
            s -> List.of(s.type() == delegated, s.nodes(), s.inputTensors(), s.outputTensors())),
        "on_cpu",
        each(plan.explain().cpuNodes(), node -> node.op()),
        "pieces",
        pieces.manifest().pieces().size(),
        "cut",
        model.splitAt("" + plan.subsets().get(0).outputTensors().get(0)).manifest().pieces().size(),
        "output",
        only(pieces.run(X)));
  }

  Object caffe_message() {
    var caffe = lease("caffe").caffe();
    String type = "BatchNormParameter";
    var original = caffe.message(type, "use_global_stats: true moving_average_fraction: 0.9");
    var edited = original.copy();
    edited.set("eps", 0.001);
    edited.clear("moving_average_fraction");
    var state = edited.read();
    original.swap(edited, "eps");
    edited.mergeFrom(caffe.message(type, "moving_average_fraction: 0.5"));
    return Map.of(
        "fields", each(state.fields(), f -> List.of(f.name(), f.present(), f.value())),
        "byte_size", state.byteSize(),
        "original", new String(original.serialize(CaffeFormat.TEXT), UTF_8),
        "edited", HexFormat.of().formatHex(edited.serialize(CaffeFormat.BINARY)));
  }

  // Published models.

  Object versions() throws IOException {
    var worker = connect("tflite");
    var first = worker.publish(name, files.resolve("net.tflite"));
    var second = worker.publish(name, files.resolve("other.tflite"));
    var served = worker.published(name);
    Map<String, Object> result = new HashMap<>();
    result.put("numbers", List.of(first.version().getAsLong(), second.version().getAsLong()));
    result.put("newest", only(served.run(X)));
    result.put("rolled_back", served.rollback());
    result.put("live", only(served.run(X)));
    result.put("named", only(worker.published(name, 2).run(X)));
    var listed = worker.listModels(name).models().get(0);
    var numbers = each(listed.versions(), version -> version.version());
    result.put("listed", List.of(listed.liveVersion().getAsLong(), numbers));
    result.put("removed", served.remove());
    result.put("gone", reason(() -> served.run(X)));
    return result;
  }

  Object sequence() {
    var served = connect("pytorch").published("sum");
    boolean[][] steps = {{true, false}, {false, false}, {false, true}, {true, true}};
    return each(
        List.of(steps),
        s -> only(served.run(List.of(1), new PublishedModel.Step(name, s[0], s[1]))));
  }

  Object replica_dies() {
    var served = connect("tflite").published("net");
    var outputs = new ArrayList<>(Stream.generate(() -> served.run(X)).limit(8).toList());
    ask("check that both answered", 0);
    ask("kill one", 0);
    var together = Stream.generate(() -> served.runAsync(X)).limit(4).toList();
    outputs.addAll(Stream.generate(() -> served.run(X)).limit(4).toList());
    outputs.addAll(each(together, CompletableFuture::join));
    return each(outputs, Scenarios::only);
  }

  Object tasks() throws IOException {
    var worker = connect("pytorch");
    var eager = new PublishOptions().engine("eager");
    var embedder = worker.publish(name, files.resolve("embedder"), eager);
    var cat = Files.readAllBytes(files.resolve("pets/cat/0.png"));
    var dog = Files.readAllBytes(files.resolve("pets/dog/0.png"));
    var result =
        Map.of(
            "embed",
            NdArray.of(embedder.embed(TEXTS)).floats(),
            "classify",
            answers(worker.published("classifier").classify(TEXTS)),
            "rerank",
            worker.published("reranker").rerank("my refund", TEXTS),
            "pictures",
            answers(worker.published("pictures").classifyAsync(List.of(cat, dog)).join()),
            "wrong_task",
            reason(() -> embedder.classify(TEXTS)),
            "no_table",
            reason(() -> embedder.run(Map.of("text", Arrays.asList("a", null)))));
    embedder.remove();
    return result;
  }

  Object hub() throws IOException {
    List<Boolean> reports = new ArrayList<>();
    var worker =
        connect("pytorch", new Options().progress((done, total) -> reports.add(done == total)));
    var data =
        worker
            .pytorch()
            .dataset(files.resolve("tickets.csv"), new DatasetOptions().text("body").label("team"));
    var torch = worker.openLease().pytorch();
    var cached = only(torch.load(files.resolve("cached")).run(TEXTS));
    reports.clear();
    var loaded = only(torch.load("hf:loaded/" + name).run(TEXTS));
    boolean first = reports.get(reports.size() - 1);
    reports.clear();
    worker
        .pytorch()
        .submit(name, "hf:tuned/" + name, data, new JobOptions().task("text-classification"))
        .cancel();
    return Map.of(
        "cached",
        cached,
        "loaded",
        loaded,
        "reported",
        List.of(first, reports.get(reports.size() - 1)));
  }

  // Data sets and jobs.

  Object picture_data_set() throws IOException {
    var torch = connect("pytorch").pytorch();
    List<Boolean> reports = new ArrayList<>();
    TransferProgress note = (done, total) -> reports.add(done == total);
    var data = torch.dataset(files.resolve("pets"), new DatasetOptions(), note);
    boolean sent = reports.get(reports.size() - 1);
    reports.clear();
    var again = torch.dataset(files.resolve("pets"), new DatasetOptions(), note);
    data.delete();
    var classes = data.info().classes().stream();
    return Map.of(
        "id", data.id(),
        "rows", data.info().rows(),
        "classes", classes.collect(Collectors.toMap(each -> each.name(), each -> each.rows())),
        "sent", sent,
        "same", again.id().equals(data.id()),
        "sent_again", !reports.isEmpty(),
        "deleted", reason(() -> torch.storedDataset(data.id())));
  }

  Object table_job() throws IOException {
    var worker = connect("pytorch");
    var torch = worker.pytorch();
    var data = torch.dataset(files.resolve("churn.csv"), new DatasetOptions().label("churned"));
    var options = new JobOptions().epochs(2).batchSize(8).validation(0.25).seed(1).threads(1);
    options.optimizer(Optimizers.adamW().lr(0.01)).publish(name);
    torch.submit(name, data, options);
    var status = torch.job(name).awaitAsync().join();
    torch.submit(name, data, options).save(out.resolve("tuned.bundle"));
    var saved = worker.openLease().pytorch().load(out.resolve("tuned.bundle"));
    var rows =
        Map.of("age", Arrays.asList(25, null, 60), "plan", new String[] {"gold", "basic", null});
    var noPlan = Map.of("age", List.of(1), "plan", new String[] {null});
    long version = status.publishedVersion().getAsLong();
    return Map.of(
        "status",
        List.of(lower(status.state()), status.step(), version),
        "losses",
        each(status.history(), epoch -> epoch.loss()),
        "accuracy",
        status.validation().get().accuracy().getAsDouble(),
        "listed",
        each(torch.jobs(name), JobInfo::name).equals(List.of(name)),
        "another",
        reason(() -> torch.submit(name, data, new JobOptions().epochs(3))),
        "published",
        answers(worker.published(name).classify(rows)),
        "no_plan",
        answers(worker.published(name).classifyAsync(noPlan).join()),
        "misnamed",
        reason(() -> torch.job(name).save(out.resolve("tuned.safetensors"))),
        "saved",
        saved.run(rows).get("scores").floats());
  }

  Object stopped_job() throws IOException {
    var torch = connect("pytorch").pytorch();
    var data = torch.dataset(files.resolve("arrays.npz"));
    var options = new JobOptions().optimizer(Optimizers.sgd().lr(0.1)).epochs(10_000_000).loss(CE);
    var job = torch.submit(name, files.resolve("net.bundle"), data, options);
    var cutAt = new AtomicLong();
    var status =
        job.watch(
            now -> {
              if (cutAt.get() == 0 && now.step() > 0) {
                cutAt.set(now.step());
                ask("cut the connections", 0);
              } else if (now.step() > cutAt.get()) {
                job.stop();
              }
            });
    job.delete();
    return Map.of(
        "status", List.of(lower(status.state()), status.stopped()),
        "deleted", reason(job::status));
  }

  // Faults.

  Object interrupted_watch() {
    List<String> states = new ArrayList<>();
    connect("pytorch").pytorch().job(name).watch(status -> states.add(lower(status.state())));
    return states;
  }

  Object restart() throws IOException {
    var worker = connect("tflite");
    Path file = files.resolve("net.tflite");
    var model = worker.openLease().tflite().load(file);
    var served = model.publish(name);
    ask("restart", 0);
    return Map.of(
        "published", only(served.runAsync(X).join()),
        "old_lease", reason(() -> model.run(X)),
        "new_lease", only(worker.openLease().tflite().load(file).run(X)));
  }

  Object lost_reply() throws IOException {
    var torch = lease("pytorch").pytorch();
    var model = torch.load(files.resolve("net.bundle"));
    var optimizer = torch.optimizer(model, Optimizers.sgd().lr(0.1));
    ask("lose a reply", 0);
    var step = optimizer.trainStep(X, Y, CE);
    ask("lose a reply", 0);
    long version = model.publish(name).version().getAsLong();
    return Map.of("loss", step.loss(), "steps", optimizer.state().steps(), "version", version);
  }

  Object timed_out_call() throws IOException {
    var lease = lease("tflite");
    int pid = lease.info().leasePid();
    ask("freeze", pid);
    String failure;
    try (var timeout = CallTimeout.after(Duration.ofMillis(300))) {
      failure = reason(() -> lease.tflite().load(files.resolve("net.tflite")));
    }
    ask("thaw", pid);
    return Map.of("reason", failure, "handles", lease.memory().liveHandles());
  }

  Object long_call() throws IOException {
    var lease = connect("tflite", new Options().retryFor(Duration.ZERO)).openLease();
    var model = lease.tflite().load(files.resolve("net.tflite"));
    ask("freeze for a while", lease.info().leasePid());
    return only(model.run(X));
  }

  private Worker connect(String worker) {
    return connect(worker, new Options());
  }

  private Worker connect(String worker, Options options) {
    workers.add(Worker.connect((String) setup.get(worker), options));
    return workers.get(workers.size() - 1);
  }

  private Lease lease(String worker) {
    return connect(worker).openLease();
  }

  private static List<?> answers(List<Prediction> classified) {
    return each(classified, answer -> List.of(answer.label(), answer.score(), answer.scores()));
  }

  private static void ask(String action, int pid) {
    print(Map.of("ask", action, "pid", pid));
    try {
      INPUT.readLine();
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }

  private static void print(Object answer) {
    System.out.println(JSON.toJson(answer));
  }

  private static float[] only(Map<String, NdArray> outputs) {
    return outputs.values().iterator().next().floats();
  }

  private static <A, B> List<B> each(List<A> values, Function<A, B> convert) {
    return values.stream().map(convert).toList();
  }

  private static String lower(Enum<?> constant) {
    return constant.name().toLowerCase(Locale.ROOT);
  }

  private interface Call {
    void call() throws IOException;
  }

  /** Why the call fails, or "" if it does not. */
  private static String reason(Call call) {
    try {
      call.call();
      return "";
    } catch (OutboardException e) {
      return e.reasonName();
    } catch (Exception e) {
      return e.toString();
    }
  }
}
