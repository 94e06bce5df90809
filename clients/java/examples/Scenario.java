import static outboard.caffe.v1.MessageServiceGrpc.getEditMessageMethod;
import static outboard.pytorch.v1.DispatchModeServiceGrpc.getGetModeReportMethod;
import static outboard.pytorch.v1.DispatchModeServiceGrpc.getPopModeMethod;
import static outboard.pytorch.v1.DispatchModeServiceGrpc.getPushModeMethod;
import static outboard.pytorch.v1.DispatchModeServiceGrpc.getStashModesMethod;
import static outboard.pytorch.v1.PyTorchServiceGrpc.getBuildModelMethod;
import static outboard.pytorch.v1.PyTorchServiceGrpc.getRunModelMethod;
import static outboard.pytorch.v1.PyTorchServiceGrpc.getSeedMethod;
import static outboard.pytorch.v1.TrainingServiceGrpc.getAssignOptionsMethod;
import static outboard.pytorch.v1.TrainingServiceGrpc.getCreateOptimizerMethod;
import static outboard.pytorch.v1.TrainingServiceGrpc.getGetOptimizerStateMethod;
import static outboard.pytorch.v1.TrainingServiceGrpc.getSetLearningRateMethod;
import static outboard.pytorch.v1.TrainingServiceGrpc.getTrainStepMethod;
import static outboard.tensorflow.v1.DeviceContextServiceGrpc.getCallOpMethod;
import static outboard.tensorflow.v1.StreamServiceGrpc.getCreateStreamMethod;
import static outboard.tensorflow.v1.StreamServiceGrpc.getRecordEventMethod;
import static outboard.tensorflow.v1.StreamServiceGrpc.getWaitEventMethod;
import static outboard.tflite.v1.PartitionServiceGrpc.getPartitionMethod;
import static outboard.v1.DeviceServiceGrpc.getListDevicesMethod;

import java.io.IOException;
import java.nio.file.Path;
import java.util.Arrays;
import outboard.Lease;
import outboard.Resource;
import outboard.Scope;
import outboard.Tensors;
import outboard.Worker;
import outboard.caffe.v1.BatchNormParameter;
import outboard.caffe.v1.EditMessageRequest;
import outboard.caffe.v1.Format;
import outboard.pytorch.v1.AssignOptionsRequest;
import outboard.pytorch.v1.BuildModelRequest;
import outboard.pytorch.v1.CreateOptimizerRequest;
import outboard.pytorch.v1.GetModeReportRequest;
import outboard.pytorch.v1.GetOptimizerStateRequest;
import outboard.pytorch.v1.GroupState;
import outboard.pytorch.v1.ModeKind;
import outboard.pytorch.v1.OpRecord;
import outboard.pytorch.v1.PopModeRequest;
import outboard.pytorch.v1.PushModeRequest;
import outboard.pytorch.v1.RunModelRequest;
import outboard.pytorch.v1.SeedRequest;
import outboard.pytorch.v1.SetLearningRateRequest;
import outboard.pytorch.v1.StashModesRequest;
import outboard.pytorch.v1.TrainStepRequest;
import outboard.tensorflow.v1.CallOpRequest;
import outboard.tensorflow.v1.CreateStreamRequest;
import outboard.tensorflow.v1.RecordEventRequest;
import outboard.tensorflow.v1.WaitEventRequest;
import outboard.tflite.v1.PartitionRequest;
import outboard.v1.ListDevicesRequest;
import outboard.v1.Tensor;

/**
 * A job for each worker. OUTBOARD_PYTORCH and its like give their addresses, and the argument is a
 * .tflite file.
 */
@SuppressWarnings("try") // A scope or a guard does its work without being named again.
public final class Scenario {
  private static final Tensor X =
      Tensors.of(new float[] {0.5f, -1, 2, 0.25f, 1.5f, 0, -0.75f, 1, -2, 0.5f, 1, -0.5f}, 3, 4);
  private static final Tensor Y = Tensors.of(new long[] {0, 2, 1});

  public static void main(String[] args) throws IOException {
    try (var worker = Worker.connect(System.getenv("OUTBOARD_PYTORCH"));
        var torch = worker.openLease();
        var model = build(torch)) {
      train(torch, model);
      stashMode(torch, model);
    }
    try (var worker = Worker.connect(System.getenv("OUTBOARD_TENSORFLOW"))) {
      waitForEvent(worker.openLease());
    }
    try (var worker = Worker.connect(System.getenv("OUTBOARD_TFLITE"))) {
      partition(worker.openLease(), Path.of(args[0]));
    }
    try (var worker = Worker.connect(System.getenv("OUTBOARD_CAFFE"))) {
      editBatchNorm(worker);
    }
  }

  private static Resource build(Lease torch) {
    torch.call(getSeedMethod(), SeedRequest.newBuilder().setSeed(7).build());
    var request = BuildModelRequest.newBuilder().addInputShape(4);
    request.addLayersBuilder().getLinearBuilder().setOutFeatures(8);
    request.addLayersBuilder().getActivationBuilder().setName("relu");
    request.addLayersBuilder().getLinearBuilder().setOutFeatures(3);
    return torch.own(torch.call(getBuildModelMethod(), request.build()).getInfo().getModel());
  }

  private static void train(Lease torch, Resource model) {
    try (var scope = Scope.open()) {
      var create = CreateOptimizerRequest.newBuilder().setModel(model.handle());
      create.getOptionsBuilder().getSgdBuilder().setLr(0.1).setMomentum(0.9);
      var sgd = torch.own(torch.call(getCreateOptimizerMethod(), create.build()).getOptimizer());
      var step = TrainStepRequest.newBuilder().setOptimizer(sgd.handle());
      step.addInputs(torch.upload(X).tensor()).setTarget(Y);
      step.getLossBuilder().setName("cross_entropy");
      Runnable twoSteps =
          () -> {
            for (int i = 0; i < 2; i++) {
              double lr = group(torch, sgd).getLr();
              print("step", lr, torch.call(getTrainStepMethod(), step.build()).getLoss());
            }
          };
      twoSteps.run();

      var clone = group(torch, sgd).getOptions().toBuilder();
      clone.getSgdBuilder().setLr(0.05).setNesterov(true);
      print("clone", clone.getSgd().getLr(), clone.getSgd().getMomentum());
      twoSteps.run(); // The clone has no effect until it is assigned.
      var assign = AssignOptionsRequest.newBuilder().setOptimizer(sgd.handle()).setOptions(clone);
      torch.call(getAssignOptionsMethod(), assign.build());
      twoSteps.run();

      var rate = SetLearningRateRequest.newBuilder().setOptimizer(sgd.handle()).setLr(0.01);
      torch.call(getSetLearningRateMethod(), rate.build());
      twoSteps.run();
    }
  }

  private static GroupState group(Lease torch, Resource optimizer) {
    var request = GetOptimizerStateRequest.newBuilder().setOptimizer(optimizer.handle()).build();
    return torch.call(getGetOptimizerStateMethod(), request).getGroups(0);
  }

  private static void stashMode(Lease torch, Resource model) {
    var run = RunModelRequest.newBuilder().setModel(model.handle()).addInputs(X).build();
    var push = PushModeRequest.newBuilder().setKind(ModeKind.MODE_KIND_TRACE).build();
    try (var trace = torch.own(torch.call(getPushModeMethod(), push).getMode().getHandle())) {
      torch.call(getRunModelMethod(), run);
      var stash = torch.call(getStashModesMethod(), StashModesRequest.getDefaultInstance());
      try (var guard = torch.own(stash.getGuard())) {
        print("stashed", stash.getModes(0).getKind());
        torch.call(getRunModelMethod(), run); // The trace does not see this one.
      }
      Tensor output = torch.fetch(torch.call(getRunModelMethod(), run).getOutputs(0));
      torch.call(getPopModeMethod(), PopModeRequest.getDefaultInstance());
      print("output", Arrays.toString(Tensors.floats(output)));

      var ask = GetModeReportRequest.newBuilder().setMode(trace.handle()).build();
      var ops = torch.call(getGetModeReportMethod(), ask).getReport().getOpsList();
      print("traced", ops.stream().map(OpRecord::getName).toList());
    }
  }

  private static void waitForEvent(Lease tensorflow) {
    var listed = tensorflow.call(getListDevicesMethod(), ListDevicesRequest.getDefaultInstance());
    listed.getDevicesList().forEach(device -> print("device", device.getName(), device.getGpuId()));

    try (var scope = Scope.open()) {
      var create = CreateStreamRequest.newBuilder().setDevice("CPU:0").build();
      var stream = tensorflow.own(tensorflow.call(getCreateStreamMethod(), create).getStream());
      var op = CallOpRequest.newBuilder().setName("Softmax").addInputs(X);
      Tensor pending =
          tensorflow.call(getCallOpMethod(), op.setStream(stream.handle()).build()).getOutputs(0);
      var record = RecordEventRequest.newBuilder().setStream(stream.handle()).build();
      var event = tensorflow.own(tensorflow.call(getRecordEventMethod(), record).getEvent());

      var wait = WaitEventRequest.newBuilder().setEvent(event.handle());
      wait.getTimeoutBuilder().setSeconds(60);
      print("event", tensorflow.call(getWaitEventMethod(), wait.build()).getDone());
      print("softmax", Arrays.toString(Tensors.floats(tensorflow.fetch(pending))));
    }
  }

  private static void partition(Lease tflite, Path model) throws IOException {
    try (var stored = tflite.uploadFile(model)) {
      var request = PartitionRequest.newBuilder();
      var question = request.getQuestionBuilder().setFile(stored.file());
      question.getSupportBuilder().setDelegate("xnnpack");
      var plan = tflite.call(getPartitionMethod(), request.build()).getPlan();
      for (var subset : plan.getSubsetsList()) {
        print("subset", subset.getTypeValue(), "nodes", subset.getNodesList());
        print("inputs", subset.getInputTensorsList(), "outputs", subset.getOutputTensorsList());
      }
    }
  }

  /** Needs no lease. */
  private static void editBatchNorm(Worker caffe) throws IOException {
    var request = EditMessageRequest.newBuilder().setFormat(Format.FORMAT_BINARY);
    request
        .getMessageBuilder()
        .setType("BatchNormParameter")
        .setText("use_global_stats: true moving_average_fraction: 0.9");
    request.addEditsBuilder().getAssignBuilder().setPath("eps").setValue("0.001");
    request.addEditsBuilder().getClearBuilder().addPaths("moving_average_fraction");
    var edited = caffe.call(getEditMessageMethod(), request.build()).getMessage();

    var message = BatchNormParameter.parseFrom(edited.getBinary());
    print("eps", message.hasEps(), message.getEps());
    print("fraction", message.hasMovingAverageFraction(), message.getMovingAverageFraction());
    print("bytes", message.getSerializedSize());
  }

  private static void print(Object... words) {
    System.out.println(String.join(" ", Arrays.stream(words).map(String::valueOf).toList()));
  }
}
