"""Several real replicas behind one address, and what SIGTERM does to one of them."""

import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import outboard
from outboard.pytorch import SGD, layers
from outboard.v1 import lease_pb2
from tests.faults.relay import Relay
from tests.network import free_port, issue_certificate
from tests.support import Raw, eventually, fails, refused, shared


def replicas(serve, worker, count, *flags):
    def start(port):
        address = f"127.0.0.1:{port}"
        return serve(worker, "--listen", address, "--advertise", address, *flags, token="sesame")

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(start, [free_port() for _ in range(count)]))


def health(address, service=""):
    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


def test_leases_spread_and_stay_and_published_models_balance_under_tls(serve, tmp_path):
    # The certificate has the balancer's name, and not the address that a replica advertises.
    cert, key = issue_certificate(tmp_path, "service", host="localhost")
    (models := tmp_path / "models").mkdir()
    shutil.copy(shared("tflite/models/hello_world_float.tflite"), models / "sine.tflite")
    flags = ("--tls-cert", cert, "--tls-key", key, "--models", models, "--max-leases", 2)
    workers = replicas(serve, "tflite", 3, *flags)
    access = {"token": "sesame", "tls": outboard.Tls(ca=cert)}
    with Relay(*(each.address for each in workers)) as balancer, ExitStack() as stack:
        first = outboard.connect(tflite=f"localhost:{balancer.port}", **access)
        clients = [stack.enter_context(first.new_client()) for _ in range(6)]
        tensors = [client.tflite.tensor([number]) for number, client in enumerate(clients)]
        homes = Counter(client.tflite.status().front_pid for client in clients)
        assert homes == {worker.process.pid: 2 for worker in workers}
        assert [tensor.numpy().item() for tensor in tensors] == list(range(6))

        with first.new_client() as late, fails("TOO_MANY_LEASES"):
            late.tflite.info()
        freed = clients[1].tflite.status().front_pid
        clients[1].close()
        with first.new_client() as late:  # It passes over the two that are full.
            late.tflite.info()
            assert late.tflite.status().front_pid == freed

        for _ in range(12):
            stack.enter_context(first).tflite.published("sine").run(np.ones((1, 1), "float32"))
        for client in (clients[0], clients[2], clients[4]):
            assert client.tflite.published("sine").statistics()[0].inference_count >= 3
    assert not any("No match found for server name" in worker.log for worker in workers)


def test_a_name_with_several_addresses_spreads_leases_too(serve):
    workers = replicas(serve, "tflite", 2)
    name = "ipv4:" + ",".join(each.address for each in workers)
    homes = set()
    for _ in range(40):
        with outboard.connect(tflite=name, token="sesame") as ob:
            homes.add(ob.tflite.status().front_pid)
    assert homes == {worker.process.pid for worker in workers}


def test_a_forwarded_port_works_when_the_advertised_name_is_the_clusters_own(serve):
    # A label this long is refused before any lookup is sent.
    worker = serve("tflite", "--advertise", f"{'pod' * 30}.invalid:7703")
    with worker.connect() as ob:
        assert ob.tflite.tensor([3]).numpy() == [3]


@pytest.mark.large
def test_a_draining_worker_serves_its_leases_until_the_deadline(serve):
    worker = serve("tflite", "--drain-seconds", 5, "--health-listen", "127.0.0.1:0")
    probes = worker.logged(r"health checks are at (\S+)")
    assert (health(probes), health(probes, "liveness")) == ("SERVING", "SERVING")
    with worker.connect(retry_for=0) as ob, Raw(worker.address) as newcomer:
        tensor = ob.tflite.tensor([1, 2])
        assert ob.tflite.draining is None
        worker.process.terminate()
        assert 0 < eventually(lambda: ob.tflite.draining) < 5
        assert (health(probes), health(probes, "liveness")) == ("NOT_SERVING", "SERVING")
        assert not ob.tflite.status().ready
        with refused("DRAINING"):
            newcomer.call(lease_pb2.OpenLeaseRequest())
        assert tensor.numpy().tolist() == [1, 2]
        assert worker.process.wait() == 0


@pytest.mark.parametrize("cut_short_by", ["the last lease closing", "a second signal"])
def test_a_drain_can_end_early(serve, cut_short_by):
    worker = serve("tflite", "--drain-seconds", 1000)
    with worker.connect(retry_for=0) as ob:
        ob.tflite.info()
        worker.process.terminate()
        worker.logged("(draining 1 leases)")
        worker.process.terminate() if cut_short_by == "a second signal" else ob.close()
        assert worker.process.wait(60) == 0


@pytest.mark.large
def test_a_training_run_moves_off_a_draining_replica_with_identical_weights(serve, ob, tmp_path):
    random = np.random.default_rng(0)
    batches = [
        (random.normal(size=(8, 5)).astype("f"), random.integers(3, size=8)) for _ in range(9)
    ]

    def begin(client):
        client.pytorch.seed(0)
        model = client.pytorch.build(
            [5],
            [layers.Linear(out_features=16), layers.Dropout(p=0.5), layers.Linear(out_features=3)],
        )
        return model, client.pytorch.optimizer(model, SGD(lr=0.1, momentum=0.9))

    def train(optimizer, some):
        for x, y in some:
            optimizer.train_step(x, y, loss="cross_entropy")

    undisturbed, optimizer = begin(ob)
    train(optimizer, batches)

    workers = replicas(serve, "pytorch", 2, "--drain-seconds", 20)
    warned = threading.Event()
    options = outboard.Options(on_drain=lambda *_: warned.set())
    with Relay(*(each.address for each in workers)) as balancer:
        address = balancer.address
        with outboard.connect(pytorch=address, token="sesame", options=options) as before:
            _, optimizer = begin(before)
            train(optimizer, batches[:3])
            pid = before.pytorch.status().front_pid
            (leaving,) = (worker.process for worker in workers if worker.process.pid == pid)
            leaving.terminate()
            assert warned.wait(20)
            train(optimizer, batches[3:5])
            optimizer.save_checkpoint(tmp_path / "run")
            # The balancer still offers the draining replica, as a real one does for a moment.
            after, other = before.new_client(), before.new_client()
            for client in (after, other):
                client.pytorch.info()
                assert client.pytorch.status().front_pid != pid
        assert leaving.wait(60) == 0
        with after, other:
            moved, optimizer = begin(after)
            optimizer.load_checkpoint(tmp_path / "run")
            train(optimizer, batches[5:])
            np.testing.assert_equal(moved.state_dict(), undisturbed.state_dict())
