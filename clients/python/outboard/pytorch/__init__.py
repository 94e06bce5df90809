"""The client of the PyTorch worker."""

from dataclasses import asdict, dataclass
from typing import Any

from outboard._client.arrays import specs
from outboard._client.files import FileSource
from outboard._client.operands import Operands, fetch_named
from outboard._client.operation import Driver, M, Steps, operation
from outboard._client.resource import Resource
from outboard._client.tensor import Tensor, checked_arguments
from outboard._client.worker import Runnable, Worker
from outboard.pytorch.v1 import pytorch_pb2 as pb
from outboard.wire.tensors import Array

__all__ = ["SGD", "Model", "Optimizer", "PyTorch"]


@dataclass(kw_only=True)
class SGD:
    """The arguments of ``torch.optim.SGD``. ``None`` means the runtime's default."""

    lr: float | None = None
    momentum: float | None = None
    dampening: float | None = None
    weight_decay: float | None = None
    nesterov: bool | None = None
    maximize: bool | None = None


class Model(Runnable[M]):
    def __init__(self, driver: Driver, loaded: pb.LoadModelResponse) -> None:
        super().__init__(driver, loaded.model)
        self.inputs = specs(loaded.inputs)
        self.outputs = specs(loaded.outputs)
        self.parameters = specs(loaded.parameters)

    @operation
    def run(self, inputs: Any) -> Steps[dict[str, Array]]:
        """Run on an array, or a dict of arrays by input name. Returns the outputs by name."""
        return self._run(pb.RunModelRequest, inputs)

    @operation
    def run_resident(self, inputs: Any) -> Steps[dict[str, Tensor[M]]]:
        """Like ``run``, but the outputs stay in the worker."""
        return self._run_resident(pb.RunModelRequest, inputs)

    @operation
    def state_dict(self) -> Steps[dict[str, Array]]:
        reply: pb.GetStateDictResponse = yield pb.GetStateDictRequest(model=self._handle)
        return fetch_named(self._driver.lease, reply.tensors)


class Optimizer(Resource[M]):
    @operation
    def train_step(self, inputs: Any, target: Any, *, loss: str) -> Steps[pb.TrainStepResponse]:
        """Forward, loss, backward and one update. ``loss`` is named as in torch.nn.functional."""
        with Operands(self._driver) as operands, checked_arguments():
            reply: pb.TrainStepResponse = yield pb.TrainStepRequest(
                optimizer=self._handle,
                inputs=operands.inputs(inputs),
                target=operands.tensor(target),
                loss=pb.Loss(name=loss),
            )
        return reply

    @operation
    def get_lr(self) -> Steps[float]:
        reply: pb.GetLearningRateResponse = yield pb.GetLearningRateRequest(optimizer=self._handle)
        return reply.lr

    @operation
    def set_lr(self, lr: float) -> Steps[None]:
        with checked_arguments():
            yield pb.SetLearningRateRequest(optimizer=self._handle, lr=lr)


class PyTorch(Worker[M]):
    @operation
    def load(self, file: FileSource) -> Steps[Model[M]]:
        """Load a file written by ``torch.export.save``."""
        with Operands(self._driver) as operands:
            reply: pb.LoadModelResponse = yield pb.LoadModelRequest(file=operands.file(file))
        return Model(self._driver, reply)

    @operation
    def optimizer(self, model: Model[M], options: SGD) -> Steps[Optimizer[M]]:
        with checked_arguments():
            reply: pb.CreateOptimizerResponse = yield pb.CreateOptimizerRequest(
                model=model._handle,
                options=pb.OptimizerOptions(sgd=pb.SgdOptions(**asdict(options))),
            )
        return Optimizer(self._driver, reply.optimizer)
