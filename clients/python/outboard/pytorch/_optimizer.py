"""An optimizer in the PyTorch worker."""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from outboard._client.files import FilePath, FileSource
from outboard._client.operands import Operands, batch_budget
from outboard._client.operation import M, Steps, call_back, operation, out_of_band
from outboard._client.resource import Resource
from outboard._client.tensor import checked_arguments
from outboard._client.transport import transfer
from outboard.errors import InvalidArgumentError
from outboard.pytorch._formats import check_checkpoint_name
from outboard.pytorch._messages import Loss, NamedArrays, data_set, loss_message
from outboard.pytorch._options import OptimizerOptions
from outboard.pytorch.v1 import training_pb2 as pb
from outboard.wire.methods import method_for


class Optimizer(Resource[M]):
    """``loss`` is a name such as "mse", a ``Loss``, or None for the model's own.

    ``fit`` also takes "auto", which chooses from the targets and tells it in ``choices.loss``.
    """

    @operation
    def train_step(
        self, inputs: Any, target: Any = None, *, loss: str | Loss | None = None
    ) -> Steps[pb.TrainStepResponse]:
        """Forward, loss, backward and update. If it fails, nothing has changed."""
        with Operands(self._driver) as operands:
            reply: pb.TrainStepResponse = yield self._step_request(inputs, target, loss, operands)
        return reply

    @operation
    def train_stream(
        self,
        batches: Iterable[tuple[Any, Any]],
        *,
        loss: str | Loss | None = None,
        on_step: Callable[[pb.TrainStepResponse], object] | None = None,
    ) -> Steps[list[float]]:
        """``train_step`` for each (inputs, target), sent ahead of the replies. Returns the losses.

        Batches after one that fails are not applied. If ``batches`` or ``on_step`` raises, up to
        four that were already sent may be.
        """
        yield from _outside_a_batch("train_stream")
        lease, stream_id = self._driver.lease, 1 + secrets.randbits(52)
        # Each batch is held until its reply, because it may be all that refers to a tensor.
        on_the_way: deque[tuple[Operands, object]] = deque()
        losses: list[float] = []

        def requests() -> Iterator[pb.TrainStreamRequest]:
            for index, batch in enumerate(batches):
                if not (isinstance(batch, tuple | list) and len(batch) == 2):
                    raise InvalidArgumentError(f"batch {index} is not a pair of inputs and target")
                on_the_way.append((operands := Operands(self._driver), batch))
                step = self._step_request(batch[0], batch[1], loss, operands)
                yield pb.TrainStreamRequest(step=step, stream_id=stream_id, index=index)

        def on_reply(reply: pb.TrainStreamResponse) -> None:
            on_the_way.popleft()[0].release()
            lease.collect_garbage()
            losses.append(reply.step.loss)
            if on_step:
                call_back(on_step, reply.step)

        try:
            lease.converse(method_for(pb.TrainStreamRequest), requests(), on_reply)
        finally:
            for operands, _ in on_the_way:
                operands.release()
        return losses

    @operation
    def fit(
        self,
        inputs: Any,
        target: Any = None,
        *,
        loss: str | Loss | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        drop_last: bool = False,
        validation: tuple[Any, Any] | NamedArrays | None = None,
        on_progress: Callable[[pb.FitResponse], object] | None = None,
    ) -> Steps[list[pb.FitResponse]]:
        """Train for whole epochs in one call. Returns each epoch's ``loss`` and ``validation``.

        By default that is one epoch, in shuffled batches of 32. A size of 0 means all examples.
        Training waits for ``on_progress``, which may use the lease, and stops right there if it
        raises. A deadline or a cancelled task stops it between two batches.
        """
        yield from _outside_a_batch("fit")

        def whole_epochs(messages: Iterator[bytes]) -> list[pb.FitResponse]:
            reports = map(pb.FitResponse.FromString, messages)
            return [each for each in reports if each.batches_done == each.batches]

        held_out: tuple[Any, Any] | None = (
            (validation, None) if isinstance(validation, NamedArrays) else validation
        )
        with Operands(self._driver) as operands:
            with checked_arguments():
                request = pb.FitRequest(
                    optimizer=self._handle,
                    data=data_set(inputs, target, operands),
                    loss=loss_message(loss, operands),
                    epochs=epochs,
                    batch_size=batch_size,
                    shuffle=shuffle,
                    drop_last=drop_last,
                    validation=held_out and data_set(*held_out, operands),
                )
            if on_progress:
                return (yield from self._fit_in_turns(request, on_progress))
            return self._driver.lease.read_stream(request, whole_epochs)

    @operation
    def step(self, gradients: Mapping[str, Any] | Iterable[Any] = ()) -> Steps[pb.StepResponse]:
        """Update from the gradients that ``backward`` left, or from these: by name, or a list."""
        with Operands(self._driver) as operands:
            reply: pb.StepResponse = yield pb.StepRequest(
                optimizer=self._handle, gradients=operands.several(gradients)
            )
        return reply

    @operation
    def zero_grad(self) -> Steps[None]:
        yield pb.ZeroGradRequest(optimizer=self._handle)

    @operation
    def step_scheduler(self, metric: float | None = None) -> Steps[None]:
        with checked_arguments():
            yield pb.StepSchedulerRequest(optimizer=self._handle, metric=metric)

    @operation
    def state(self) -> Steps[pb.GetOptimizerStateResponse]:
        """The ``groups``, the ``loss_scale``, and counts such as ``steps`` and ``epochs``."""
        reply: pb.GetOptimizerStateResponse = yield pb.GetOptimizerStateRequest(
            optimizer=self._handle
        )
        return reply

    @operation
    def options(self, group: int = 0) -> Steps[OptimizerOptions]:
        """A copy of a group's options, with the runtime's defaults filled in."""
        return OptimizerOptions.from_message((yield from self._group(group)).options)

    @operation
    def set_options(self, options: OptimizerOptions, group: int = 0) -> Steps[None]:
        """Replace all of a group's options, and keep the optimizer's state."""
        with checked_arguments():
            yield pb.AssignOptionsRequest(
                optimizer=self._handle, group=group, options=options.to_message()
            )

    @operation
    def get_lr(self, group: int = 0) -> Steps[float]:
        return (yield from self._group(group)).lr

    @out_of_band
    def set_lr(self, lr: float, group: int | None = None) -> Steps[None]:
        """For one group, or for all. During a fit, it takes effect at the next step."""
        with checked_arguments():
            yield pb.SetLearningRateRequest(optimizer=self._handle, lr=lr, group=group)

    @operation
    def save_checkpoint(self, path: FilePath) -> Steps[None]:
        """Write the weights, and the optimizer's, scheduler's and random state, atomically."""
        check_checkpoint_name(path)
        reply: pb.SaveCheckpointResponse = yield pb.SaveCheckpointRequest(optimizer=self._handle)
        transfer.save_file(self._driver.lease, reply.file, path)

    @operation
    def load_checkpoint(self, file: FileSource, *, keep_options: bool = False) -> Steps[None]:
        """Resume from a checkpoint of an optimizer that was made as this one was.

        The options become the checkpoint's, or with ``keep_options`` only those that this
        optimizer was not given.
        """
        with Operands(self._driver) as operands:
            yield pb.LoadCheckpointRequest(
                optimizer=self._handle, file=operands.file(file), keep_options=keep_options
            )

    def _fit_in_turns(
        self, request: pb.FitRequest, on_progress: Callable[[pb.FitResponse], object]
    ) -> Steps[list[pb.FitResponse]]:
        started: pb.StartFitResponse = yield pb.StartFitRequest(fit=request)
        epochs: list[pb.FitResponse] = []
        try:
            while True:
                reply: pb.ContinueFitResponse = yield pb.ContinueFitRequest(fit=started.fit)
                if not reply.HasField("progress"):
                    return epochs
                if reply.progress.batches_done == reply.progress.batches:
                    epochs.append(reply.progress)
                call_back(on_progress, reply.progress)
        finally:
            self._driver.lease.garbage.append(started.fit.id)

    def _group(self, number: int) -> Steps[pb.GroupState]:
        reply = yield from Optimizer.state.steps(self)
        if number not in range(len(reply.groups)):
            raise InvalidArgumentError(f"there is no group {number} among {len(reply.groups)}")
        return reply.groups[number]

    def _step_request(
        self, inputs: Any, target: Any, loss: str | Loss | None, operands: Operands
    ) -> pb.TrainStepRequest:
        with checked_arguments():
            return pb.TrainStepRequest(
                optimizer=self._handle,
                inputs=operands.inputs(inputs),
                target=operands.optional(target),
                loss=loss_message(loss, operands),
            )


def _outside_a_batch(name: str) -> Steps[None]:
    if batch_budget.get():
        raise InvalidArgumentError(f"{name} streams, so it cannot be a step of a batch")
    yield from ()
