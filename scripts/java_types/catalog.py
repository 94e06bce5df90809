"""Which messages the Java library shows, and under what names.

No name may be that of a class that protoc generates, or of a common one in the JDK: a program may
import them all with wildcards.
"""

from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    #: The message or enum, after "outboard.".
    proto: str
    doc: str
    #: Fields that are left out, at any depth. In options, the method that takes them sets these.
    skip: tuple[str, ...] = ()
    #: In options: messages whose fields are set directly.
    flatten: tuple[str, ...] = ()
    #: In records: messages that are never absent.
    always: tuple[str, ...] = ()
    #: In a family: the class that its members extend.
    base: str = ""

    @property
    def type(self) -> str:
        return f"outboard.{self.proto}"


class Form(NamedTuple):
    """One way to give a field's value."""

    parameters: str
    value: str


FAMILIES = (
    Entry(
        "Optimizers",
        "pytorch.v1.OptimizerOptions",
        "The options of each class in torch.optim, as in `Optimizers.sgd().lr(0.1)`.",
        base="Options",
    ),
    Entry(
        "LrSchedulers",
        "pytorch.v1.Scheduler",
        "The classes of torch.optim.lr_scheduler, as in `LrSchedulers.stepLR().stepSize(3)`.",
        base="Scheduler",
    ),
    Entry(
        "Layers",
        "pytorch.v1.Layer",
        "The layers of a sequential model, as in `Layers.linear(8)`.",
        base="Layer",
    ),
)

OPTIONS = (
    Entry(
        "PublishOptions",
        "v1.PublishRequest",
        "How a model is served, and what is recorded of it.",
        skip=("model", "name", "files", "pretrained"),
        flatten=("settings",),
    ),
    Entry("VerificationOptions", "v1.VerifyOptions", "How a conversion is checked."),
    Entry(
        "TorchLoadOptions",
        "pytorch.v1.LoadModelRequest",
        "How the PyTorch worker loads a model.",
        skip=("file",),
        flatten=("options", "onnx", "verify"),
    ),
    Entry("TorchBuildOptions", "pytorch.v1.ModelOptions", "Where and how a new model runs."),
    Entry("LossOptions", "pytorch.v1.Loss", "A loss with arguments."),
    Entry(
        "OptimizerSetup",
        "pytorch.v1.CreateOptimizerRequest",
        "What an optimizer trains, and what surrounds each update.",
        skip=("model", "tensors", "options"),
        flatten=("recipe",),
    ),
    Entry("FitOptions", "pytorch.v1.FitRequest", "How to train.", skip=("optimizer", "data")),
    Entry(
        "EvaluateOptions", "pytorch.v1.EvaluateRequest", "How to evaluate.", skip=("model", "data")
    ),
    Entry("DatasetOptions", "v1.DataSetOptions", "How to read a data set's file."),
    Entry(
        "JobOptions",
        "pytorch.v1.JobSpec",
        "How a job trains.",
        skip=("data",),
        flatten=("recipe", "options", "onnx"),
    ),
    Entry(
        "TensorFlowLoadOptions",
        "tensorflow.v1.LoadModelRequest",
        "How the TensorFlow worker loads a model.",
        skip=("file",),
        flatten=("verify",),
    ),
    Entry("DeviceOptions", "tensorflow.v1.ConfigureDevicesRequest", "A lease's devices."),
    Entry(
        "TfLiteConversionOptions",
        "tensorflow.v1.ConvertToTfLiteRequest",
        "How a model is converted to TFLite.",
        skip=("model",),
        flatten=("verify",),
    ),
    Entry("TfLiteLoadOptions", "tflite.v1.InterpreterOptions", "How a TFLite model runs."),
    Entry(
        "TfLiteRunOptions",
        "tflite.v1.RunModelRequest",
        "How one call to a TFLite model is made.",
        skip=("model", "inputs", "keep_outputs"),
    ),
    Entry(
        "PartitionOptions",
        "tflite.v1.Question",
        "What a delegate takes. Give one of: nodes and ops, rules, a rules file, or a delegate.",
        skip=("model", "file", "graph"),
        flatten=("support", "rules"),
    ),
    Entry(
        "CaffeLoadOptions",
        "caffe.v1.LoadNetRequest",
        "How a Caffe net is built.",
        skip=("definition", "weights"),
        flatten=("source", "state"),
    ),
    Entry(
        "CaffeOnnxOptions",
        "caffe.v1.ExportOnnxRequest",
        "How a Caffe net is converted to ONNX.",
        skip=("net",),
        flatten=("verify",),
    ),
)

RECORDS = (
    Entry("ScalarType", "v1.DataType", "The type of an array's elements."),
    Entry("ArraySpec", "v1.TensorSpec", "An array without its elements, such as a model's input."),
    Entry("TensorComparison", "v1.CompareTensorsResponse", "How two tensors compare, bit for bit."),
    Entry("LeaseMemory", "v1.MemoryStats", "What a lease holds.", always=("quota",)),
    Entry("RuntimeInfo", "v1.GetInfoResponse", "What does a lease's work."),
    Entry("DeviceInfo", "v1.Device", "A device, as the worker's framework sees it."),
    Entry("VerificationReport", "v1.Verification", "How far a converted model is from its source."),
    Entry("ModelList", "v1.ListModelsResponse", "The published models, as one replica sees them."),
    Entry("TorchModelInfo", "pytorch.v1.ModelInfo", "A PyTorch model, as it was loaded."),
    Entry("WeightsMatch", "pytorch.v1.ImportWeightsResponse", "The names that did not match."),
    Entry("StepReport", "pytorch.v1.TrainStepResponse", "What one training step did."),
    Entry("Evaluation", "pytorch.v1.Metrics", "A pass over a data set.", always=("choices",)),
    Entry(
        "FitProgress",
        "pytorch.v1.FitResponse",
        "Comes after each epoch, and about five times a second within one.",
        always=("choices",),
    ),
    Entry(
        "OptimizerState",
        "pytorch.v1.GetOptimizerStateResponse",
        "An optimizer's groups, and the work that it has done.",
        always=("options",),
    ),
    Entry("DatasetInfo", "v1.DataSetInfo", "A data set in the store.", always=("create_time",)),
    Entry(
        "JobInfo",
        "pytorch.v1.JobStatus",
        "All that is known of a job. After a kill, its progress goes back to the last checkpoint.",
        skip=("groups", "publish_settings", "onnx", "recipe", "options"),
        always=("spec", "submit_time"),
    ),
    Entry("DispatchKind", "pytorch.v1.ModeKind", "What a dispatch mode does."),
    Entry("DispatchReport", "pytorch.v1.ModeReport", "What a dispatch mode has seen."),
    Entry("TensorFlowModelInfo", "tensorflow.v1.LoadModelResponse", "A TensorFlow model."),
    Entry("EventState", "tensorflow.v1.EventStatus", "A snapshot of an event."),
    Entry("StreamState", "tensorflow.v1.QueryStreamResponse", "A snapshot of a stream."),
    Entry(
        "PlacementReport",
        "tensorflow.v1.ReportPlacementResponse",
        "Where the ops of one call ran.",
        always=("time",),
    ),
    Entry("TfLiteModelInfo", "tflite.v1.LoadModelResponse", "A TFLite model."),
    Entry("TfLiteGraph", "tflite.v1.InspectModelResponse", "One subgraph.", always=("spec",)),
    Entry("PartitionExplanation", "tflite.v1.Explanation", "A plan's reasons and costs."),
    Entry("PiecesManifest", "tflite.v1.Manifest", "How pieces connect.", always=("info", "spec")),
    Entry("CaffeProblem", "caffe.v1.Problem", "Something wrong with a net, or worth knowing."),
    Entry("CaffeDifference", "caffe.v1.Difference", "One way in which two nets differ."),
    Entry("CaffeFields", "caffe.v1.ReadMessageResponse", "The fields of a Caffe message."),
    Entry("CaffeFormat", "caffe.v1.Format", "A way to write a Caffe message."),
)

JAVA_NAMES = {
    **{each.type: each.name for each in (*RECORDS, *OPTIONS)},
    **{each.type: f"{each.name}.{each.base}" for each in FAMILIES},
}
RENAMED = {
    "outboard.pytorch.v1.AdamwOptions": "AdamW",
    "outboard.pytorch.v1.JobSpec.validation_data": "validation",
    "outboard.pytorch.v1.JobSpec.validation_fraction": "validation",
    "outboard.v1.VerifyOptions.skip": "skipVerification",
}
#: Messages and fields that are given as plain Java values.
FORMS = {
    "outboard.pytorch.v1.JobSpec.validation_data": [Form("Dataset data", "data.id()")],
    "google.protobuf.Duration": [Form("Duration time", "Conversions.duration(time)")],
    "outboard.v1.File": [Form("Path path", "Operands.file(path)")],
    "outboard.v1.Tensor": [Form("Object array", "Operands.tensor(array)")],
    "outboard.v1.Sample": [Form("Object inputs", "Operands.sample(inputs)")],
    "outboard.v1.Shape": [Form("long... shape", "Conversions.shape(shape)")],
    "outboard.v1.TensorSpec": [Form("String name, long... shape", "Conversions.spec(name, shape)")],
    "outboard.pytorch.v1.Tuple": [Form("double... values", "Conversions.tuple(values)")],
    "outboard.pytorch.v1.DataSet": [
        Form("Object inputs, Object target", "Operands.dataSet(inputs, target)")
    ],
    "outboard.pytorch.v1.Loss": [
        Form("String name", "new LossOptions().name(name).message"),
        Form("LossOptions loss", "loss.message"),
    ],
    "outboard.pytorch.v1.ParameterGroup": [
        Form(
            "Optimizers.Options options, String... patterns", "Conversions.group(options, patterns)"
        )
    ],
}
