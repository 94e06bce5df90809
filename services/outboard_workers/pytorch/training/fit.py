"""Epochs of training as an object of a lease."""

import math
import time
from collections.abc import Iterator

from outboard.errors import InvalidArgumentError, NotFiniteError
from outboard.pytorch.v1 import training_pb2 as pb
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.pytorch.training.datasets import DataSet
from outboard_workers.pytorch.training.loop import Loop, naming_the_validation_set
from outboard_workers.pytorch.training.optimizer import Optimizer

_PROGRESS_SECONDS = 0.2
_DEFAULTS = pb.FitRequest(epochs=1, batch_size=32, shuffle=True)


class Fit(LeaseObject):
    """It trains only while its next report is being asked for."""

    noun = "a fit"

    def __init__(self, optimizer: Optimizer, request: pb.FitRequest, context: Context) -> None:
        for name in ("epochs", "batch_size", "shuffle"):
            if not request.HasField(name):
                setattr(request, name, getattr(_DEFAULTS, name))
        self._request, self._context = request, context
        model, size = optimizer.model, request.batch_size
        data, validation = DataSet(model, request.data, request.loss, size, context), None
        if request.HasField("validation"):
            with naming_the_validation_set():
                validation = DataSet(model, request.validation, request.loss, size, context)
        loop = self._loop = Loop(
            optimizer,
            data,
            validation,
            request.loss,
            context,
            shuffle=request.shuffle,
            drop_last=request.drop_last,
        )
        data.check_sizes({data.batch_size, loop.examples % data.batch_size})
        if loop.validation:  # Evaluated once, so that no mistake in it costs an epoch.
            with naming_the_validation_set():
                loss = loop.validation.run(context).metrics.loss
                if not math.isfinite(loss) and (cause := loop.validation.data.non_finite_input()):
                    raise NotFiniteError(f"the loss is {loss}, and {cause}")
        self.parents = [optimizer, *{*data.resident, *(validation.resident if validation else ())}]
        self._reports = self._run()
        self._failed = False

    def nbytes(self) -> int:
        return self._request.ByteSize()

    def advance(self) -> pb.FitResponse | None:
        """Train until the next report. None after the last."""
        if self._failed:
            raise InvalidArgumentError("this fit has failed; start another")
        self._failed = True
        report = next(self._reports, None)
        self._failed = False
        return report

    def close(self) -> None:
        self._reports = iter(())  # It refers back to this object.

    def _run(self) -> Iterator[pb.FitResponse]:
        loop, context = self._loop, self._context
        report_at = time.monotonic() + _PROGRESS_SECONDS
        while loop.epoch < self._request.epochs:
            context.check_cancelled()
            rate = loop.optimizer.group(0)["lr"]
            loop.step()
            is_last = loop.done == loop.batches
            if not is_last and time.monotonic() < report_at and not context.pause_wanted:
                continue
            report = pb.FitResponse(
                epoch=loop.epoch,
                batches_done=loop.done,
                batches=loop.batches,
                loss=loop.loss.value,
                lr=rate,
                choices=loop.data.choices,
            )
            if is_last and (measures := loop.end_epoch()):
                report.validation.CopyFrom(measures.metrics)
            yield report
            report_at = time.monotonic() + _PROGRESS_SECONDS
