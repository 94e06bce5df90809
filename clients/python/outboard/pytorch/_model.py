"""A model in the PyTorch worker."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from outboard._client.arrays import as_columns, specs
from outboard._client.files import FilePath, FileSource
from outboard._client.operands import Operands, fetch_named
from outboard._client.operation import Driver, M, Steps, operation
from outboard._client.tensor import Tensor, as_names, checked_arguments
from outboard._client.transport import transfer
from outboard._client.verification import Verification, verification, verify_options
from outboard._client.worker import Runnable
from outboard.pytorch import _messages as messages
from outboard.pytorch._formats import output_format
from outboard.pytorch.v1 import autograd_pb2, training_pb2
from outboard.pytorch.v1 import pytorch_pb2 as pb
from outboard.wire.tensors import Array

_MODE_NAMES: dict[int, Literal["train", "eval"]] = {
    pb.MODEL_MODE_TRAIN: "train",
    pb.MODEL_MODE_EVAL: "eval",
}


class Model(Runnable[M]):
    """Until ``train`` or ``eval`` is called, it trains in train mode and infers in eval mode."""

    def __init__(self, driver: Driver, info: pb.ModelInfo) -> None:
        super().__init__(driver, info.model)
        self.inputs = specs(info.inputs)
        self.outputs = specs(info.outputs)
        self.parameters = specs(info.parameters)
        #: The names of the parameters that were frozen when it was loaded.
        self.frozen = tuple(info.frozen)
        #: The suffixes that ``save`` takes, starting with its own.
        self.formats = tuple(info.formats)
        self.modes = tuple(_MODE_NAMES[mode] for mode in info.modes)
        self.device = info.device
        #: The outputs of an ONNX model that a Softmax makes.
        self.probabilities = tuple(info.probabilities)
        #: Such as "embedding". Empty for a model that takes and gives tensors.
        self.task = info.task
        #: A classifier's labels, in the order of its output "scores".
        self.labels = tuple(info.labels)
        #: Where a task model's files first came from, such as "hf:NAME@COMMIT".
        self.source = info.source
        #: For an ONNX model: how far it was from onnxruntime when it was loaded.
        self.verification: Verification | None = None
        #: The parameters of the last layer that ``classes`` or ``labels`` made.
        self.new_parameters: tuple[str, ...] = ()

    @operation
    def run(self, inputs: Any) -> Steps[dict[str, Array]]:
        """Run on an array, or a dict of arrays by input name. Returns the outputs by name."""
        is_table = self.task.startswith("table")
        return self._run(pb.RunModelRequest, as_columns(inputs) if is_table else inputs)

    @operation
    def run_resident(self, inputs: Any) -> Steps[dict[str, Tensor[M]]]:
        """Like ``run``, but the outputs stay in the worker."""
        return self._run_resident(pb.RunModelRequest, inputs)

    @operation
    def forward(self, inputs: Any) -> Steps[dict[str, Tensor[M]]]:
        """Like ``run_resident``, but the outputs can be passed to ``backward``."""
        with Operands(self._driver) as operands:
            reply: autograd_pb2.ForwardResponse = yield autograd_pb2.ForwardRequest(
                model=self._handle, inputs=operands.inputs(inputs)
            )
        return {output.name: Tensor(self._driver, output) for output in reply.outputs}

    @operation
    def gradients(self) -> Steps[dict[str, Array]]:
        """By parameter name, for those that have one."""
        reply: autograd_pb2.GetGradientsResponse = yield autograd_pb2.GetGradientsRequest(
            owner=self._handle
        )
        return fetch_named(self._driver.lease, reply.gradients)

    @operation
    def evaluate(
        self,
        inputs: Any,
        target: Any = None,
        *,
        loss: str | messages.Loss | None = None,
        batch_size: int = 0,
    ) -> Steps[training_pb2.Metrics]:
        """The ``loss`` over a data set, and the ``accuracy`` if the targets are classes."""
        with Operands(self._driver) as operands, checked_arguments():
            reply: training_pb2.EvaluateResponse = yield training_pb2.EvaluateRequest(
                model=self._handle,
                data=messages.data_set(inputs, target, operands),
                loss=messages.loss_message(loss, operands),
                batch_size=batch_size,
            )
        return reply.metrics

    @operation
    def train(self) -> Steps[None]:
        """Use train mode for every call."""
        yield pb.SetModelModeRequest(model=self._handle, mode=pb.MODEL_MODE_TRAIN)

    @operation
    def eval(self) -> Steps[None]:
        """Use eval mode for every call, training too."""
        yield pb.SetModelModeRequest(model=self._handle, mode=pb.MODEL_MODE_EVAL)

    @operation
    def auto_mode(self) -> Steps[None]:
        """Undo ``train`` or ``eval``."""
        yield pb.SetModelModeRequest(model=self._handle)

    @operation
    def freeze(self, patterns: str | Iterable[str]) -> Steps[list[str]]:
        """Stop training the parameters that match, as in "encoder.*". Returns the trainable."""
        return self._freeze(patterns, unfreeze=False)

    @operation
    def unfreeze(self, patterns: str | Iterable[str]) -> Steps[list[str]]:
        """An optimizer that was made while they were frozen still leaves them alone."""
        return self._freeze(patterns, unfreeze=True)

    @operation
    def state_dict(self) -> Steps[dict[str, Array]]:
        reply: pb.GetStateDictResponse = yield pb.GetStateDictRequest(model=self._handle)
        return fetch_named(self._driver.lease, reply.tensors)

    @operation
    def load_state_dict(
        self, state: Mapping[str, Any], *, strict: bool = True
    ) -> Steps[pb.ImportWeightsResponse]:
        """All or nothing. Without ``strict``, the reply lists ``missing`` and ``unexpected``."""
        with Operands(self._driver) as operands:
            reply: pb.ImportWeightsResponse = yield pb.ImportWeightsRequest(
                model=self._handle, tensors=operands.inputs(state), partial=not strict
            )
        return reply

    def save_format(self, path: FilePath) -> str:
        """Which of ``formats`` ``save`` would write. It raises what that would, with no call."""
        return output_format(path, self.formats, "this model")

    @operation
    def save(self, path: FilePath) -> Steps[None]:
        """Write the model as it is now, in the format that the name's suffix says."""
        reply: pb.SaveModelResponse = yield pb.SaveModelRequest(
            model=self._handle, format=self.save_format(path)
        )
        transfer.save_file(self._driver.lease, reply.file, path)

    @operation
    def save_weights(self, path: FilePath) -> Steps[None]:
        """Write the state dict as a safetensors file. ``save`` writes the whole model."""
        output_format(path, ["safetensors"], "weights alone")
        reply: pb.ExportWeightsResponse = yield pb.ExportWeightsRequest(model=self._handle)
        transfer.save_file(self._driver.lease, reply.file, path)

    @operation
    def to_onnx(
        self,
        path: FilePath,
        *,
        samples: Iterable[Any] = (),
        tolerance: float | None = None,
        verify: bool = True,
    ) -> Steps[Verification]:
        """Write its eval mode, if onnxruntime agrees with it. TorchScript needs a sample."""
        output_format(path, ["onnx"], "an ONNX model")
        with Operands(self._driver) as operands:
            reply: pb.ExportToOnnxResponse = yield pb.ExportToOnnxRequest(
                model=self._handle, verify=verify_options(operands, samples, tolerance, verify)
            )
        transfer.save_file(self._driver.lease, reply.file, path)
        return verification(reply.verification)

    @operation
    def load_weights(
        self, file: FileSource, *, strict: bool = True
    ) -> Steps[pb.ImportWeightsResponse]:
        """Like ``load_state_dict``, from a safetensors file or a checkpoint."""
        with Operands(self._driver) as operands:
            reply: pb.ImportWeightsResponse = yield pb.ImportWeightsRequest(
                model=self._handle, file=operands.file(file), partial=not strict
            )
        return reply

    def _freeze(self, patterns: str | Iterable[str], unfreeze: bool) -> Steps[list[str]]:
        with checked_arguments():
            reply: pb.FreezeParametersResponse = yield pb.FreezeParametersRequest(
                model=self._handle, patterns=as_names(patterns), unfreeze=unfreeze
            )
        return list(reply.trainable)
