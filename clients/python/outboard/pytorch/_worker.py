"""The PyTorch worker, as one lease sees it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from google.protobuf.message import Message

from outboard._client.external_data import with_external_data
from outboard._client.files import FileSource
from outboard._client.operands import Operands, fetch
from outboard._client.operation import Driver, M, Steps, operation
from outboard._client.tensor import Tensor, as_dims, as_names, checked_arguments
from outboard._client.verification import verification, verify_options
from outboard._client.worker import Worker
from outboard.errors import InvalidArgumentError
from outboard.pytorch import _messages as messages
from outboard.pytorch._data_sets import DataSets
from outboard.pytorch._jobs import Jobs
from outboard.pytorch._model import Model
from outboard.pytorch._modes import KINDS, Mode, StashGuard
from outboard.pytorch._optimizer import Optimizer
from outboard.pytorch._options import OptimizerOptions
from outboard.pytorch._values import from_value, to_value
from outboard.pytorch.v1 import autograd_pb2, layers_pb2, modes_pb2, training_pb2
from outboard.pytorch.v1 import pytorch_pb2 as pb
from outboard.wire.tensors import Array


class PyTorch(Worker[M], DataSets[M], Jobs[M]):
    def __init__(self, driver: Driver) -> None:
        super().__init__(driver)
        #: The modes that are on the stack or stashed, by id.
        self._unpopped: dict[int, Mode[M]] = {}

    @operation
    def load(
        self,
        file: FileSource,
        *,
        task: str = "",
        labels: Iterable[str] = (),
        lora: int = 0,
        device: str = "cpu",
        frozen: str | Iterable[str] = (),
        autocast: Literal["bfloat16", "float16"] | None = None,
        compile: bool = False,
        method: str = "",
        outputs: str | Iterable[str] = (),
        logits: bool = False,
        classes: int | None = None,
        samples: Iterable[Any] = (),
        tolerance: float | None = None,
        verify: bool = True,
    ) -> Steps[Model[M]]:
        """Load a bundle, a torch.export file, TorchScript or ONNX, on "cpu", "cuda:N" or "auto".

        It also takes a Hugging Face model: its folder, or "hf:NAME[@REVISION]". ``task``,
        ``labels`` and ``lora`` are for such a model: what it is to do, the classes of a new head,
        and the rank of adapters to train in place of its weights.
        ``method`` is the TorchScript method to call, in place of ``forward``.
        The arguments from ``outputs`` on are for ONNX. ``outputs`` may name any values, ``logits``
        takes a final Softmax off, and ``classes`` replaces the last layer.
        """
        with checked_arguments():
            request = pb.LoadModelRequest(
                options=messages.model_options(device, frozen, autocast, compile),
                method=str(method),
                task=task,
                labels=as_names(labels),
                lora=lora,
                onnx=pb.OnnxOptions(outputs=as_names(outputs), logits=logits, classes=classes),
            )
        with Operands(self._driver) as operands, with_external_data(file) as source:
            request.file.CopyFrom(operands.file(source))
            request.verify.CopyFrom(verify_options(operands, samples, tolerance, verify))
            reply: pb.LoadModelResponse = yield request
        model: Model[M] = Model(self._driver, reply.info)
        model.new_parameters = tuple(reply.new_parameters)
        if reply.HasField("verification"):
            model.verification = verification(reply.verification)
        return model._loaded_from(file)

    @operation
    def build(
        self,
        input_shape: int | Sequence[int],
        layers: Iterable[Message],
        *,
        device: str = "cpu",
        frozen: str | Iterable[str] = (),
        autocast: Literal["bfloat16", "float16"] | None = None,
        compile: bool = False,
    ) -> Steps[Model[M]]:
        """Make a model of ``outboard.pytorch.layers``. The shape is one example's."""
        with checked_arguments():
            reply: pb.BuildModelResponse = yield pb.BuildModelRequest(
                input_shape=as_dims(input_shape),
                layers=[messages.one_of(layers_pb2.Layer, layer) for layer in layers],
                options=messages.model_options(device, frozen, autocast, compile),
            )
        return Model(self._driver, reply.info)

    @operation
    def seed(self, seed: int) -> Steps[None]:
        with checked_arguments():
            yield pb.SeedRequest(seed=seed)

    @operation
    def optimizer(
        self,
        trained: Model[M] | Mapping[str, Tensor[M]] | Sequence[Tensor[M]],
        options: OptimizerOptions,
        *,
        groups: Iterable[messages.Group] = (),
        only: str | Iterable[str] = (),
        scheduler: Message | None = None,
        scheduler_interval: Literal["step", "epoch"] | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        accumulate: int | None = None,
        recipe: training_pb2.Recipe | None = None,
    ) -> Steps[Optimizer[M]]:
        """Make an optimizer over a model's trainable parameters, or over resident tensors.

        Parameters in none of the ``groups`` form a last one. ``only`` limits training to those
        that match. With ``accumulate``, one update in that many batches uses their mean gradient.
        A ``recipe``, such as a Caffe solver's, gives what the arguments before it leave out.
        """
        with Operands(self._driver) as operands, checked_arguments():
            request = training_pb2.CreateOptimizerRequest(
                options=messages.optimizer_options(options),
                groups=messages.parameter_groups(groups),
                only=as_names(only),
                recipe=messages.recipe(
                    recipe, scheduler, scheduler_interval, clip_norm, clip_value, accumulate
                ),
            )
            if isinstance(trained, Model):
                request.model.CopyFrom(trained._handle)
            else:
                request.tensors.extend(operands.several(trained))
            reply: training_pb2.CreateOptimizerResponse = yield request
        return Optimizer(self._driver, reply.optimizer)

    @operation
    def place(
        self, value: Any, *, device: str = "cpu", requires_grad: bool = False
    ) -> Steps[Tensor[M]]:
        """Copy an array or a tensor to a device, as a tensor with no history."""
        with Operands(self._driver) as operands, checked_arguments():
            reply: autograd_pb2.PlaceTensorResponse = yield autograd_pb2.PlaceTensorRequest(
                tensor=operands.tensor(value), device=device, requires_grad=requires_grad
            )
        return Tensor(self._driver, reply.tensor)

    @operation
    def loss(self, prediction: Any, target: Any, loss: str | messages.Loss) -> Steps[Tensor[M]]:
        with Operands(self._driver) as operands, checked_arguments():
            reply: autograd_pb2.ComputeLossResponse = yield autograd_pb2.ComputeLossRequest(
                prediction=operands.tensor(prediction),
                target=operands.tensor(target),
                loss=messages.loss_message(loss, operands),
            )
        return Tensor(self._driver, reply.loss)

    @operation
    def backward(
        self,
        tensors: Tensor[M] | Sequence[Tensor[M]],
        gradients: Any = None,
        *,
        retain_graph: bool = False,
    ) -> Steps[None]:
        """Backpropagate from a scalar, from a tensor and its gradient, or from lists of both."""
        if isinstance(tensors, Tensor):
            tensors, gradients = [tensors], None if gradients is None else [gradients]
        with Operands(self._driver) as operands:
            yield autograd_pb2.BackwardRequest(
                tensors=[operands.tensor(each).handle for each in tensors],
                gradients=operands.several(() if gradients is None else gradients),
                retain_graph=retain_graph,
            )

    @operation
    def grad(self, tensor: Tensor[M]) -> Steps[Array | None]:
        """The gradient of a tensor that requires one, or None before ``backward``."""
        reply: autograd_pb2.GetGradientsResponse = yield autograd_pb2.GetGradientsRequest(
            owner=tensor._handle
        )
        return next(iter(fetch(self._driver.lease, reply.gradients)), None)

    @operation
    def op(self, name: str, /, *args: Any, **kwargs: Any) -> Steps[Any]:
        """Call an aten operator, as in ``op("sum", t, [0], dtype="float64")``."""
        with Operands(self._driver) as operands, checked_arguments():
            reply: autograd_pb2.CallOpResponse = yield autograd_pb2.CallOpRequest(
                name=name,
                args=[to_value(each, operands) for each in args],
                kwargs={key: to_value(each, operands) for key, each in kwargs.items()},
            )
        results = tuple(from_value(each, self._driver) for each in reply.results)
        return results[0] if len(results) == 1 else results or None

    @operation
    def ops(self, pattern: str = "*") -> Steps[list[autograd_pb2.Op]]:
        """The ``name`` and ``schema`` of each operator that matches, as in "add" or "*conv*"."""
        with checked_arguments():
            reply: autograd_pb2.ListOpsResponse = yield autograd_pb2.ListOpsRequest(pattern=pattern)
        return list(reply.ops)

    @operation
    def mode(
        self, kind: Literal["trace", "flops", "nan", "memory", "fake"], *, max_ops: int = 0
    ) -> Steps[Mode[M]]:
        """Push a dispatch mode. A ``with`` block, or ``pop_mode``, pops it."""
        if kind not in KINDS:
            raise InvalidArgumentError(f"there is no mode {kind!r}; use {', '.join(KINDS)}")
        with checked_arguments():
            reply: modes_pb2.PushModeResponse = yield modes_pb2.PushModeRequest(
                kind=KINDS[kind], max_ops=max_ops
            )
        return self._known(reply.mode)

    @operation
    def pop_mode(self) -> Steps[Mode[M]]:
        reply: modes_pb2.PopModeResponse = yield modes_pb2.PopModeRequest()
        return self._unpopped.pop(self._known(reply.mode).id)

    @operation
    def modes(self) -> Steps[list[Mode[M]]]:
        """The stack, from the bottom up."""
        reply: modes_pb2.ListModesResponse = yield modes_pb2.ListModesRequest()
        return [self._known(each) for each in reply.modes]

    @operation
    def current_mode(self) -> Steps[Mode[M] | None]:
        reply: modes_pb2.ListModesResponse = yield modes_pb2.ListModesRequest()
        return self._known(reply.modes[-1]) if reply.modes else None

    @operation
    def stash_mode(self) -> Steps[StashGuard[M]]:
        """Take the current mode off the stack for the length of a ``with`` block."""
        return self._stash(everything=False)

    @operation
    def stash_modes(self) -> Steps[StashGuard[M]]:
        """Like ``stash_mode``, for the whole stack."""
        return self._stash(everything=True)

    def _stash(self, everything: bool) -> Steps[StashGuard[M]]:
        reply: modes_pb2.StashModesResponse = yield modes_pb2.StashModesRequest(all=everything)
        return StashGuard(self._driver, reply.guard, [self._known(each) for each in reply.modes])

    def _known(self, mode: modes_pb2.Mode) -> Mode[M]:
        if mode.handle.id not in self._unpopped:
            self._unpopped[mode.handle.id] = Mode(self._driver, mode, self._unpopped)
        return self._unpopped[mode.handle.id]
