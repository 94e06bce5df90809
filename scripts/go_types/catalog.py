"""Which messages the Go library shows, and under what names."""

from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    #: The message, after "outboard.".
    proto: str
    #: The rest of a sentence that begins with the name.
    doc: str
    #: Fields that are left out. In options, the method that takes them sets these.
    skip: tuple[str, ...] = ()
    #: Messages whose fields become the struct's own.
    flatten: tuple[str, ...] = ()
    #: Lines of Go, for fields that the library reads itself.
    extra: tuple[str, ...] = ()


#: Messages that are one ``oneof``. Each choice is a struct that implements the interface.
FAMILIES = {
    "outboard.pytorch.v1.OptimizerOptions": "OptimizerOptions",
    "outboard.pytorch.v1.Scheduler": "Scheduler",
    "outboard.pytorch.v1.Layer": "Layer",
}

OPTIONS = (
    Entry(
        "PublishOptions",
        "v1.PublishRequest",
        "says how a model is served. With no settings, those of the live version carry over.",
        skip=("model", "name", "files", "pretrained"),
        flatten=("settings",),
    ),
    Entry("VerifyOptions", "v1.VerifyOptions", "says how a conversion is checked."),
    Entry(
        "TorchLoadOptions",
        "pytorch.v1.LoadModelRequest",
        "says how the PyTorch worker loads a model.",
        skip=("file",),
        flatten=("options",),
    ),
    Entry("BuildOptions", "pytorch.v1.ModelOptions", "says where and how a new model runs."),
    Entry("LossOptions", "pytorch.v1.Loss", "holds the arguments of a loss.", skip=("name",)),
    Entry(
        "OptimizerSetup",
        "pytorch.v1.CreateOptimizerRequest",
        "says what an optimizer trains, and what surrounds each update.",
        skip=("model", "tensors", "options"),
        flatten=("recipe",),
    ),
    Entry(
        "StepOptions",
        "pytorch.v1.TrainStepRequest",
        "says what one training step minimizes.",
        skip=("optimizer", "inputs", "target"),
    ),
    Entry(
        "FitOptions",
        "pytorch.v1.FitRequest",
        "says how to train on a lease.",
        skip=("optimizer", "data"),
        extra=(
            "// OnProgress gets each report. Training waits for it, so it may use the lease.",
            "// An error ends the fit there, and Fit returns it, unless it is StopFit.",
            "OnProgress func(FitProgress) error",
        ),
    ),
    Entry(
        "EvaluateOptions",
        "pytorch.v1.EvaluateRequest",
        "says how to measure a model.",
        skip=("model", "data"),
    ),
    Entry("DatasetOptions", "v1.DataSetOptions", "says how to read a data set's file."),
    Entry(
        "JobOptions",
        "pytorch.v1.JobSpec",
        "says what a job trains on, and how. Only Data is required.",
        flatten=("recipe", "options"),
        extra=(
            '// The model to start from: "hf:NAME", "hf:NAME@REVISION", a file or a folder.',
            "// A table needs none.",
            "Model string",
            "// In place of Model: a copy of this one, with its present weights.",
            "LoadedModel *TorchModel",
        ),
    ),
    Entry(
        "TensorFlowLoadOptions",
        "tensorflow.v1.LoadModelRequest",
        "says how the TensorFlow worker loads a model.",
        skip=("file",),
    ),
    Entry("DeviceOptions", "tensorflow.v1.ConfigureDevicesRequest", "describes a lease's devices."),
    Entry("StreamOptions", "tensorflow.v1.CreateStreamRequest", "describes a new stream."),
    Entry(
        "TFLiteConversionOptions",
        "tensorflow.v1.ConvertToTfLiteRequest",
        "says how a model is converted to TFLite.",
        skip=("model",),
    ),
    Entry("TFLiteLoadOptions", "tflite.v1.InterpreterOptions", "says how a TFLite model runs."),
    Entry(
        "TFLiteRunOptions",
        "tflite.v1.RunModelRequest",
        "says how one call to a TFLite model is made.",
        skip=("model", "inputs", "keep_outputs"),
    ),
    Entry(
        "PartitionOptions",
        "tflite.v1.Question",
        "says what a delegate takes. Give one of: Nodes and Ops, Rules, RulesFile, or Delegate.",
        skip=("model", "file", "graph"),
        flatten=("support",),
    ),
    Entry(
        "CaffeLoadOptions",
        "caffe.v1.LoadNetRequest",
        "says how a Caffe net is built.",
        skip=("definition", "weights"),
        flatten=("source", "state"),
        extra=(
            "// The path of a .caffemodel, matched to the layers by name. Optional.",
            "Weights string",
        ),
    ),
    Entry(
        "CaffeONNXOptions",
        "caffe.v1.ExportOnnxRequest",
        "says how a Caffe net is converted to ONNX.",
        skip=("net",),
    ),
)

RESULTS = (
    Entry("ArraySpec", "v1.TensorSpec", "is an array without its elements, such as an input."),
    Entry("Comparison", "v1.CompareTensorsResponse", "says how two tensors compare, bit for bit."),
    Entry("MemoryStats", "v1.MemoryStats", "is a snapshot of what a lease holds."),
    Entry("RuntimeInfo", "v1.GetInfoResponse", "says what does a lease's work."),
    Entry("Device", "v1.Device", "is a device, as the worker's framework sees it."),
    Entry("Verification", "v1.Verification", "says how far a converted model is from its source."),
    Entry("ModelList", "v1.ListModelsResponse", "holds the published models, as a replica sees."),
    Entry("TorchModelInfo", "pytorch.v1.ModelInfo", "describes a PyTorch model as it was loaded."),
    Entry("WeightsMatch", "pytorch.v1.ImportWeightsResponse", "has the names that did not match."),
    Entry("StepReport", "pytorch.v1.TrainStepResponse", "says what one training step did."),
    Entry("Metrics", "pytorch.v1.Metrics", "sums up a pass over some examples."),
    Entry(
        "FitProgress",
        "pytorch.v1.FitResponse",
        "comes after each epoch, and about five times a second within one.",
    ),
    Entry(
        "OptimizerState",
        "pytorch.v1.GetOptimizerStateResponse",
        "has an optimizer's groups, and the work that it has done.",
    ),
    Entry("DatasetInfo", "v1.DataSetInfo", "describes a data set in the store."),
    Entry(
        "JobSpec",
        "pytorch.v1.JobSpec",
        "is a job's request, with the worker's choices filled in.",
        skip=("groups", "publish_settings", "onnx", "recipe", "options"),
    ),
    Entry(
        "JobStatus",
        "pytorch.v1.JobStatus",
        "is all that is known of a job. After a kill, it goes back to the last checkpoint.",
    ),
    Entry("ModeReport", "pytorch.v1.ModeReport", "is what a dispatch mode has seen."),
    Entry("TensorFlowModelInfo", "tensorflow.v1.LoadModelResponse", "describes a loaded model."),
    Entry("EventStatus", "tensorflow.v1.EventStatus", "is a snapshot of an event."),
    Entry("StreamStatus", "tensorflow.v1.QueryStreamResponse", "is a snapshot of a stream."),
    Entry("Placement", "tensorflow.v1.ReportPlacementResponse", "says where a call's ops ran."),
    Entry("TFLiteModelInfo", "tflite.v1.LoadModelResponse", "describes a loaded model."),
    Entry("TFLiteGraph", "tflite.v1.InspectModelResponse", "describes one subgraph."),
    Entry("PlanInfo", "tflite.v1.Plan", "says how a delegate divides a model."),
    Entry("Explanation", "tflite.v1.Explanation", "gives a plan's reasons and costs."),
    Entry("Manifest", "tflite.v1.Manifest", "says how pieces connect."),
    Entry("CaffeProblem", "caffe.v1.Problem", "is something wrong with a net, or worth knowing."),
    Entry("CaffeDifference", "caffe.v1.Difference", "is one way in which two nets differ."),
    Entry("CaffeFields", "caffe.v1.ReadMessageResponse", "has the fields of a Caffe message."),
)
#: Enums that methods take, and no struct has.
ENUMS = ("outboard.pytorch.v1.ModeKind",)

#: Types and fields whose own names would collide, or mislead.
RENAMED = {
    "outboard.pytorch.v1.AdamwOptions": "AdamW",
    "outboard.pytorch.v1.AsgdOptions": "ASGD",
    "outboard.pytorch.v1.LbfgsOptions": "LBFGS",
    "outboard.pytorch.v1.NadamOptions": "NAdam",
    "outboard.pytorch.v1.RadamOptions": "RAdam",
    "outboard.pytorch.v1.RmspropOptions": "RMSprop",
    "outboard.pytorch.v1.SgdOptions": "SGD",
    "outboard.pytorch.v1.OnnxOptions": "ONNXOptions",
    "outboard.pytorch.v1.JobSpec.validation_fraction": "Validation",
    "outboard.v1.DataSetKind": "DatasetKind",
    "outboard.v1.DataSetColumn": "DatasetColumn",
    "outboard.v1.DataSetClass": "DatasetClass",
    "outboard.tensorflow.v1.GpuConfiguration": "GPUConfiguration",
    "outboard.tensorflow.v1.Signature": "TensorFlowSignature",
    "outboard.tensorflow.v1.Failure": "StreamFailure",
    "outboard.tflite.v1.Signature": "TFLiteSignature",
    "outboard.tflite.v1.CpuNode": "CPUNode",
    "outboard.tflite.v1.NodeSubset.Type": "SubsetType",
    "outboard.caffe.v1.Format": "CaffeFormat",
}
#: What an enum's constants begin with, where that is not its name.
PREFIXES = {
    "DataType": "Type",
    "DatasetKind": "Dataset",
    "JobState": "Job",
    "ModeKind": "Mode",
    "SubsetType": "Subset",
    "VersionState": "Version",
    "CaffeFormat": "Caffe",
}
#: Words that are not simply capitalized.
_SPELLINGS = "LR ID CPU CPUs GPU GPUs XLA ONNX UUID PID JSON SHA256 LoRA DType DTypes NaN AMSGrad"
WORDS = {word.lower(): word for word in _SPELLINGS.split()}

#: Messages and fields that options give as plain Go values, which mapping.go converts.
GIVEN_AS = {
    "outboard.v1.File": "string",
    "outboard.v1.Tensor": "any",
    "outboard.v1.Sample": "any",
    "outboard.v1.TensorSpec": "ArraySpec",
    "outboard.pytorch.v1.DataSet": "Examples",
    "outboard.pytorch.v1.JobSpec.data": "*Dataset",
    "outboard.pytorch.v1.JobSpec.validation_data": "*Dataset",
}
#: The same, in both directions.
SHOWN_AS = {
    "google.protobuf.Duration": "time.Duration",
    "google.protobuf.Timestamp": "time.Time",
    "outboard.v1.Shape": "[]int64",
    "outboard.tflite.v1.Rules": "[]Rule",
    "outboard.pytorch.v1.Tuple": "[]float64",
}

#: An optional field is a pointer, so that its zero can be said. These are plain values, because
#: their zero is the default or makes no sense. So are strings.
PLAIN = frozenset(
    """
    lr momentum dampening lr_decay eps nesterov amsgrad maximize capturable differentiable centered
    decoupled_weight_decay max_iter max_eval history_size ns_steps initial_accumulator_value
    step_size gamma t_max t_0 t_mult eta_min start_factor total_iters max_lr total_steps
    div_factor final_div_factor three_phase step_size_up step_size_down cooldown min_lr
    stride padding dilation groups sparse clip_norm clip_value classes level
    epochs batch_size lora replicas shards threads published_version log_target label_smoothing
    min_version max_version min_rank quota choices spec info
    """.split()  # noqa: SIM905
)
#: But not here, where zero is a value, and the default is another.
NOT_PLAIN = frozenset(
    f"outboard.pytorch.v1.{each}"
    for each in (
        "MuonOptions.momentum",
        "MuonOptions.nesterov",
        "BatchNorm.momentum",
        "Multipliers.lr",
        "JobStatus.lr",
    )
)
#: Comments, where the field's Go form differs from the proto's.
DOCS = {
    "outboard.pytorch.v1.FitRequest.batch_size": "Default: 32. FullBatch: all the examples.",
    "outboard.pytorch.v1.JobSpec.data": "The data set to train on.",
    "outboard.pytorch.v1.JobSpec.validation_data": "In place of Validation: another data set.",
    "outboard.tflite.v1.Support.rules_file": "The path of the same, as TOML or JSON.",
}
