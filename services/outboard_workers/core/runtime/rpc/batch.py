"""BatchService."""

from functools import cache

from outboard.errors import InvalidArgumentError, LimitExceededError, OutboardError
from outboard.v1 import batch_pb2 as pb
from outboard.wire.methods import Method, type_url
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import as_outboard_error, invoke, operation
from outboard_workers.core.spec import FRONT_REQUESTS, WorkerSpec

MAX_STEPS = 100_000  # Limit: Steps in a batch (LIMIT_EXCEEDED)


@operation
def run_batch(request: pb.RunBatchRequest, context: Context) -> pb.RunBatchResponse:
    if len(request.steps) > MAX_STEPS:
        raise LimitExceededError(f"a batch has at most {MAX_STEPS} steps; split this one")
    known = _batchable(context.spec.name)
    # All are looked up first, so that a misspelt step changes nothing.
    methods = []
    for position, step in enumerate(request.steps):
        name = step.type_url.rpartition("/")[2]
        if name not in known:
            problem = f"{name!r} is not a request that this worker takes in a batch"
            raise _at_step(position, InvalidArgumentError(problem))
        methods.append(known[name])

    response = pb.RunBatchResponse()
    issued = context.handles.issued_in_call
    context.handles.issued_by_step = issued_by_step = []
    for position, step in enumerate(request.steps):
        (method, result_type), already = methods[position], len(issued)
        try:
            context.check_cancelled()
            response.results.add(type_url=result_type, value=invoke(method, step.value, context))
        except Exception as error:
            raise _at_step(position, as_outboard_error(error)) from None
        issued_by_step.append(issued[already:])
    return response


@cache
def _batchable(worker: str) -> dict[str, tuple[Method, str]]:
    """Each method and its response's type URL, by the name of its request."""
    return {
        method.request.DESCRIPTOR.full_name: (
            method,
            type_url(method.response.DESCRIPTOR.full_name),
        )
        for method in WorkerSpec.named(worker).methods
        if not (method.client_streaming or method.server_streaming)
        and method.request not in (*FRONT_REQUESTS, pb.RunBatchRequest)
    }


def _at_step(position: int, error: OutboardError) -> OutboardError:
    metadata = {**error.metadata, "step": str(position)}
    return error.from_reason(error.reason, f"step {position}: {error.message}", metadata)
