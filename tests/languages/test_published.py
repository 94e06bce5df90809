"""A retry repeats neither a change to the store nor a step of a model with state."""

import itertools
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import grpc
import numpy as np
import pytest

import outboard
from outboard.errors import WorkerUnavailableError
from outboard.inference.v1.inference_pb2 import ModelInferRequest
from outboard.v1.publish_pb2 import RemoveModelRequest, RollBackModelRequest
from outboard.v1.worker_pb2 import GetStatusRequest, GetStatusResponse
from outboard.wire.methods import method_for
from tests.faults.relay import Relay
from tests.languages.conftest import TOKEN
from tests.languages.puppet import Failure
from tests.serving.test_state import Total, scripted
from tests.store.conftest import times
from tests.support import eventually


@pytest.fixture
def versions(served):
    """The name of a model with versions 1 to 3, of which only the live one is loaded."""
    name = uuid.uuid4().hex
    with served["tflite"].connect() as ob:
        model = ob.tflite.load(times(1))
        for _ in range(3):
            model.publish(name, versions=1)
    return name


@pytest.fixture(scope="session")
def total(served):
    """The name of a model that answers 100 plus the sum of its sequence's inputs."""
    with served["pytorch"].connect() as ob:
        return ob.pytorch.load(scripted(Total())).publish("total").name


def add_one(call, name, start=False):
    request = ModelInferRequest(
        model_name=name,
        inputs=[{"name": "x", "datatype": "FP32", "shape": [1]}],
        raw_input_contents=[np.float32(1).tobytes()],
        parameters={"sequence_id": {"uint64_param": 7}, "sequence_start": {"bool_param": start}},
    )
    return np.frombuffer(call(request).raw_output_contents[0], np.float32).item()


def check_changes(call, relay, name):
    relay.lose_reply()
    assert call(RollBackModelRequest(name=name)).version == 2
    assert call(RollBackModelRequest(name=name, request_id="mine")).version == 1
    assert call(RollBackModelRequest(name=name, request_id="mine")).version == 1
    for version in (3, 2):
        relay.lose_reply()
        assert call(RemoveModelRequest(name=name, version=version)).versions == [version]
    assert relay.faults == 3


def check_sequence(call, relay, name):
    assert add_one(call, name, start=True) == 101
    relay.lose_reply()
    with pytest.raises((Failure, outboard.OutboardError)) as caught:
        add_one(call, name)
    assert caught.value.reason == "WORKER_UNAVAILABLE"

    def reconnected():
        with suppress(Failure, WorkerUnavailableError):  # gRPC may write to the cut connection.
            return add_one(call, name)

    assert eventually(reconnected) == 103


@pytest.mark.parametrize("command", ["call", "unleased"])
def test_a_change_whose_reply_is_lost_is_applied_once(puppet, relay, versions, command):
    check_changes(partial(puppet.call, command=command), relay, versions)


@pytest.mark.parametrize("command", ["call", "unleased"])
def test_a_step_whose_reply_is_lost_is_not_sent_again(puppet, relay_to, served, total, command):
    relay = relay_to(served["pytorch"])
    check_sequence(partial(puppet.open(relay.address).call, command=command), relay, total)
    puppet.disconnect()


@pytest.fixture
def stopping():
    """The address of a server that cancels its first call, as gRPC does while a worker stops."""
    calls = itertools.count()

    def get_status(_, context):
        if not next(calls):
            context.abort(grpc.StatusCode.CANCELLED, "CANCELLED")
        return GetStatusResponse(instance="another").SerializeToString()

    method = method_for(GetStatusRequest)
    handlers = {method.name: grpc.unary_unary_rpc_method_handler(get_status)}
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(
            threads, [grpc.method_handlers_generic_handler(method.service, handlers)]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"127.0.0.1:{port}"
        server.stop(0).wait()


def test_a_call_that_a_stopping_worker_cancels_is_sent_again(puppet, stopping):
    assert puppet.connect(stopping).call(GetStatusRequest(), "unleased").instance == "another"


def test_python_sends_such_a_call_again_too(stopping):
    with outboard.connect(tflite=stopping) as ob:
        assert ob.tflite.status().instance == "another"


def test_a_sequence_keeps_to_one_replica(puppet, served, total):
    with Relay(served["pytorch"].address, served["tflite"].address) as balancer:
        call = partial(puppet.connect(balancer.address).call, command="unleased")
        assert [add_one(call, total, start=not i) for i in range(8)] == [*range(101, 109)]


def test_python_follows_the_same_rules(relay_to, served, versions, total):
    light, torch = relay_to(served["tflite"]), relay_to(served["pytorch"])
    with outboard.connect(tflite=light.address, pytorch=torch.address, token=TOKEN) as ob:
        ob.tflite.info()  # So that the reply that is lost is not the lease's.
        check_changes(ob.tflite.call, light, versions)
        check_sequence(ob.pytorch.call, torch, total)


def test_a_retry_that_arrives_during_its_rollback_gets_the_same_answer(served, versions):
    def roll_back(_):
        with served["tflite"].connect() as ob:
            return ob.tflite.call(RollBackModelRequest(name=versions, request_id="same")).version

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(roll_back, range(4))) == [2] * 4
