"""The registry of operations, and the front's internal calls in it."""

import pytest

from outboard.v1 import batch_pb2
from outboard_workers.core.runtime.operations import operation, serialized_operation
from outboard_workers.core.runtime.rpc import batch  # noqa: F401 - it registers
from outboard_workers.core.spec import INTERNAL_CALLS
from tests.core.test_contract import grpcurl
from tests.support import ROOT, refused


def test_a_request_is_served_by_one_operation():
    def again(request: batch_pb2.RunBatchRequest, context): ...

    for register in (operation, serialized_operation(batch_pb2.RunBatchRequest)):
        with pytest.raises(LookupError, match="two operations serve"):
            register(again)


@pytest.mark.parametrize("call", INTERNAL_CALLS.values(), ids=lambda call: call.name)
def test_no_client_can_make_an_internal_call(raw, call):
    with refused("UNSUPPORTED", "no such method"):
        raw.call(call.request())
    with refused("INVALID_ARGUMENT", "not a request that this worker takes"):
        raw.call(batch_pb2.RunBatchRequest(steps=[{"type_url": call.type_url}]))


def test_internal_calls_are_in_nothing_public(workers):
    listed = grpcurl(workers.addresses["tflite"], "list")
    assert "LeaseService" in listed
    assert "InternalCall" not in listed
    public = ("protos", "docs/reference", "clients/python", "clients/go")
    for path in (path for folder in public for path in (ROOT / folder).rglob("*.*")):
        assert not (path.is_file() and b"outboard_workers.internal" in path.read_bytes()), path
