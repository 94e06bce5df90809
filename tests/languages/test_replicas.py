import signal
import socket
import threading
import time

import numpy as np
import pytest

from outboard.pytorch.v1 import pytorch_pb2
from outboard.v1 import publish_pb2, tensor_pb2, worker_pb2
from tests.faults.disks import namespace
from tests.faults.relay import Relay
from tests.languages.conftest import TOKEN
from tests.languages.messages import SMALL, by_value, linear_model
from tests.languages.puppet import Puppet, fails
from tests.support import Served, eventually

STATUS = worker_pb2.GetStatusRequest()


def instance(worker):
    with worker.connect() as ob:
        return ob.tflite.status().instance


@pytest.fixture(scope="session")
def single():
    """A replica with room for one lease. It advertises a name that is too long to look up."""
    flags = ["--max-leases", 1, "--advertise", f"{'pod' * 30}.invalid:7703"]
    worker = Served("tflite", *flags, token=TOKEN)
    yield worker
    worker.stop()


def test_a_full_replica_is_passed_over_a_bounded_number_of_times(puppet, served, single, relay_to):
    free, relay = served["tflite"], relay_to(single)
    with single.connect() as ob, Relay(single.address, single.address, free.address) as balancer:
        ob.tflite.info()
        assert puppet.open(balancer.address).call(STATUS).instance == instance(free)
        with fails("TOO_MANY_LEASES"):
            puppet.open(relay.address)
    assert relay.connections == 20


def test_a_forwarded_port_works_when_the_advertised_name_is_the_clusters_own(puppet, single):
    assert puppet.open(single.address).lease_pid


def test_a_drain_is_told_once_and_the_next_lease_goes_elsewhere(puppet, served, serve):
    leaving, staying = serve("tflite", "--drain-seconds", 100, token=TOKEN), served["tflite"]
    with Relay(leaving.address, leaving.address, staying.address) as balancer:
        held = puppet.open(balancer.address, ttl=3000).hold("upload", SMALL)
        assert puppet.do("drains") == []
        leaving.process.send_signal(signal.SIGTERM)
        (left,) = eventually(lambda: puppet.do("drains"))
        assert 50_000 < float(left) <= 100_000
        time.sleep(1.5)  # For another heartbeat.
        assert puppet.do("drains") == [left]
        assert puppet.tensor("read", held) == SMALL
        puppet.do("open")
        assert puppet.call(STATUS).instance == instance(staying)
        puppet.disconnect()
    assert leaving.process.wait(60) == 0  # It leaves as soon as its lease has closed.


def test_calls_with_no_lease_reach_every_replica(puppet, served, single):
    replicas = [served["tflite"], single]
    with Relay(*(each.address for each in replicas)) as balancer:
        puppet.connect(balancer.address)
        reached = {puppet.call(STATUS, "unleased").instance for _ in range(8)}
    assert reached == {instance(each) for each in replicas}


def test_a_published_model_outlives_its_lease_and_needs_none(torch):
    name, model = f"linear-{torch.language}", linear_model(torch)
    x = by_value(np.float32([[1, 2, 3, 4], [0, -1, 0.5, 2]]))
    (expected,) = torch.call(pytorch_pb2.RunModelRequest(model=model, inputs=[x])).outputs
    version = torch.call(publish_pb2.PublishRequest(model=model, name=name)).version
    torch.do("close")
    assert torch.tensor("infer", name, "", x) == torch.tensor("infer", name, version, x) == expected
    with fails("MODEL_NOT_FOUND"):
        torch.do("infer", name, version + 1, x)
    with fails("INVALID_ARGUMENT", "no datatype"):
        torch.do("infer", name, "", by_value(np.complex64([1])))
    with fails("INVALID_ARGUMENT", "by value"):
        torch.do("infer", name, "", tensor_pb2.Tensor(handle={"id": 1}))


def test_a_name_is_looked_up_again_within_the_retries(language, served, tmp_path):
    """The program has a hosts file of its own, and no name server."""
    port = int(served["tflite"].address.rpartition(":")[2])
    (hosts := tmp_path / "hosts").write_text("127.0.0.2 replicas.models.test\n")
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")
    mount = 'for f in hosts nsswitch.conf; do mount --bind "$0/$f" /etc/$f || exit; done; exec "$@"'
    prefix = [*namespace("--mount"), "sh", "-c", mount, tmp_path]
    direct = dict.fromkeys(("no_proxy", "NO_PROXY", "no_grpc_proxy"), "replicas.models.test")
    with socket.socket() as gone, Puppet(language, prefix, **direct) as puppet:
        gone.bind(("127.0.0.2", port))
        puppet.connect(f"replicas.models.test:{port}", token=TOKEN, retry_for=20_000)
        rollout = threading.Timer(3, hosts.write_text, ["127.0.0.1 replicas.models.test\n"])
        rollout.start()
        assert puppet.call(STATUS, "unleased").ready
