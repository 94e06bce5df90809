"""Many operations in one call."""

from collections.abc import Callable, Coroutine
from typing import Any, Generic, ParamSpec, TypeVar, overload

from google.protobuf.message import Message

from outboard._client.operands import InlineBudget, batch_budget
from outboard._client.operation import Async, Block, Blocking, Driver, M, Steps, operation
from outboard._client.resource import Resource, ResourceT
from outboard._client.tensor import Tensor
from outboard.errors import InvalidArgumentError, OutboardError
from outboard.v1 import batch_pb2, handle_pb2, tensor_pb2
from outboard.wire.methods import method_for

P = ParamSpec("P")
R = TypeVar("R")

_NO_RESULT: Any = object()


class Step(Generic[R, M]):
    """One operation of a batch: its result afterwards, and its handles for later steps."""

    __slots__ = ("_driver", "_promised", "_result", "_steps")

    def __init__(self, driver: Driver, steps: Steps[R]) -> None:
        self._driver = driver
        self._steps = steps
        self._result: R = _NO_RESULT
        self._promised: list[handle_pb2.Handle] = []

    def result(self) -> R:
        if self._result is _NO_RESULT:
            raise InvalidArgumentError("a step has a result only after its batch has succeeded")
        return self._result

    def tensor(self, index: int = 0) -> Tensor[M]:
        """Stands for a resident tensor that this step will make, in later steps of the batch."""
        return self._promise(Tensor(self._driver, tensor_pb2.Tensor()), index)

    def resource(self, kind: type[ResourceT], index: int = 0) -> ResourceT:
        """Like ``tensor``, for a model or another object. It has operations but no attributes."""
        stand_in = kind.__new__(kind)
        Resource.__init__(stand_in, self._driver, handle_pb2.Handle())
        return self._promise(stand_in, index)

    def _promise(self, stand_in: ResourceT, index: int) -> ResourceT:
        stand_in._handle.from_step.index = index
        self._promised.append(stand_in._handle)
        return stand_in


class Batch(Block[M]):
    """Collects operations, and runs them in one call when its block ends::

        with ob.pytorch.batch() as batch:
            made = batch.add(ob.pytorch.tensor, x)
            outputs = batch.add(model.run, made.tensor())
        outputs.result()

    The first step that fails raises its error, with its position in ``metadata["step"]``.
    What earlier steps changed stays changed, but the objects that they made are released.
    """

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver)
        self._added: list[Step[Any, M]] = []

    @overload
    def add(
        self: "Batch[Blocking]", call: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Step[R, Blocking]: ...
    @overload
    def add(
        self: "Batch[Async]",
        call: Callable[P, Coroutine[Any, Any, R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Step[R, Async]: ...
    def add(self, call: Any, /, *args: Any, **kwargs: Any) -> Step[Any, Any]:
        """Queue ``call(*args, **kwargs)``. Arrays among the arguments are read when it is sent."""
        function = getattr(call, "__func__", None)
        if not isinstance(function, operation) or call.__self__._driver is not self._driver:
            raise InvalidArgumentError(f"{call!r} is not an operation of this batch's lease")
        step: Step[Any, M] = Step(self._driver, function.steps(call.__self__, *args, **kwargs))
        self._added.append(step)
        return step

    def _finish(self, failed: bool) -> Steps[None]:
        added, self._added = self._added, []
        try:
            if not failed:
                yield from self._run(added)
        finally:
            for step in added:
                step._steps.close()
                for handle in step._promised:
                    handle.Clear()  # In another batch it would name that batch's step.

    def _run(self, added: list[Step[Any, M]]) -> Steps[None]:
        request = batch_pb2.RunBatchRequest()
        sent: list[tuple[Step[Any, M], type[Message]]] = []
        token = batch_budget.set(InlineBudget())
        try:
            for step in added:
                # An operation may finish without a request, so the worker counts steps differently.
                if (message := _advance(step, None)) is not None:
                    for handle in step._promised:
                        handle.from_step.step = len(sent)
                    method = method_for(type(message))
                    request.steps.add(type_url=method.type_url, value=message.SerializeToString())
                    sent.append((step, method.response))
                else:
                    for handle in step._promised:
                        handle.Clear()
        finally:
            batch_budget.reset(token)
        try:
            reply: batch_pb2.RunBatchResponse = yield request
        except OutboardError as error:
            if "step" in error.metadata:
                error.metadata["step"] = str(added.index(sent[int(error.metadata["step"])][0]))
            raise
        for (step, response), result in zip(sent, reply.results, strict=True):
            follow_up = _advance(step, response.FromString(result.value))
            assert follow_up is None, "an operation makes one call"


def _advance(step: Step[Any, Any], reply: Message | None) -> Message | None:
    """The step's next request, or None when it has its result."""
    try:
        return step._steps.send(reply)
    except StopIteration as finished:
        step._result = finished.value
        return None
