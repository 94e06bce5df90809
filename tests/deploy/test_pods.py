"""The chart's pods, run in the real images: three replicas behind one Service, with TLS."""

import json
import shutil
from contextlib import ExitStack, closing

import numpy as np
import pytest

import outboard
from tests.deploy.node import Proxy
from tests.deploy.programs import only
from tests.network import issue_certificate
from tests.store.conftest import answer, times
from tests.support import eventually, fails
from tests.tflite.corpus import model_path

SERVICE = "outboard-tflite"


@pytest.fixture
def deploy(cluster, node, tmp_path):
    """Starts the replicas with a certificate for one name. Returns what opens a client of it."""

    def deploy(name, replicas=3, outside=False, auth=None, store=None, **values):
        certificate, key = issue_certificate(tmp_path, "tls", name)
        files = {"tls.crt": certificate, "tls.key": key, "ca.crt": certificate}
        cluster.create("Secret", "tls", stringData={n: p.read_text() for n, p in files.items()})
        tls = {"secretName": "tls", "requireClientCertificate": True}
        shared = {"tls": tls, "auth": auth or {}, "store": store or {}}
        cluster.install(only("tflite", replicas=replicas, **values) | shared)
        node.run_pods(replicas)
        node.connect_network(outside)
        access = {
            "token": cluster.secret("outboard-token")["token"],
            "tls": outboard.Tls(certificate, certificate, key),
            "options": outboard.Options(retry_for=30),
        }
        return lambda **changes: (
            clients.enter_context(
                outboard.connect(tflite=f"{name}:7703", **access | changes)
            ).tflite
        )

    with ExitStack() as clients:
        yield deploy


def open_leases(connect, count):
    """A tensor in each of that many leases, which must have spread over the three replicas."""
    workers = [connect() for _ in range(count)]
    tensors = [worker.tensor(np.array(number)) for number, worker in enumerate(workers)]
    assert len({worker.status().instance for worker in workers}) == 3
    return tensors


def read(tensors):
    return [tensor.numpy().item() for tensor in tensors]


def test_leases_spread_keep_to_their_pods_and_outlast_a_drain(cluster, node, deploy):
    connect = deploy(f"{SERVICE}.{cluster.namespace}.svc", drainSeconds=600)
    tensors = open_leases(connect, 6)
    node.break_connections()
    assert read(reversed(tensors)) == [5, 4, 3, 2, 1, 0]
    with fails("UNAUTHENTICATED"):
        connect(token="guess").info()

    leaving = node.pods[f"{SERVICE}-0"]
    cluster.kubectl("delete", "pod", f"{SERVICE}-0", "--wait=false")
    leaving.terminate()
    eventually(lambda: not leaving.passes("readinessProbe"))
    assert leaving.passes("livenessProbe")
    eventually(lambda: len(node.endpoints(SERVICE)) == 2)
    assert len(node.endpoints(f"{SERVICE}-pods")) == 3
    assert len({connect().status().instance for _ in range(4)}) == 2
    assert read(tensors) == list(range(6))
    (notice,) = (line for line in leaving.container.logs().splitlines() if b"draining 2" in line)
    assert "600 s" in json.loads(notice)["message"]


def test_clients_outside_follow_a_name_for_each_replica(node, deploy):
    connect = deploy(
        f"{SERVICE}.ml.test", outside=True, external={"enabled": True, "domain": "ml.test"}
    )
    tensors = open_leases(connect, 3)
    node.break_connections()
    assert read(reversed(tensors)) == [2, 1, 0]


def test_clients_outside_can_do_with_one_address(cluster, node, deploy):
    connect = deploy("ml.test", outside=True, external={"enabled": True})
    node.name_hosts(
        [(cluster.get("service", f"{SERVICE}-external")["spec"]["clusterIP"], "ml.test")]
    )
    assert read(open_leases(connect, 3)) == [0, 1, 2]


def test_a_forwarded_port_is_enough_for_one_replica(node, deploy):
    connect = deploy("localhost", replicas=1, outside=True)
    pod = node.pods[f"{SERVICE}-0"]
    with closing(Proxy(("127.0.0.1", 7703), lambda: [(pod.address, 7703)])):
        assert read([connect().tensor(np.array(7))]) == [7]


def test_calls_to_a_published_model_reach_every_replica(cluster, node, deploy, tmp_path):
    (folder := tmp_path / "claim/lite").mkdir(parents=True)
    shutil.copyfile(model_path("hello_world_float"), folder / "sine.tflite")
    node.add_claim("models", folder.parent)
    cluster.create("Secret", "inference", stringData={"token": "only-inference"})
    connect = deploy(
        f"{SERVICE}-models.{cluster.namespace}.svc",
        auth={"inferenceSecretName": "inference"},
        models={"volume": {"persistentVolumeClaim": {"claimName": "models"}}, "subPath": "lite"},
    )
    worker = connect(token="only-inference")

    def every_replica_has_answered():
        (sine,) = worker.published("sine").run(np.float32([[1.5]])).values()
        assert sine.item() == pytest.approx(np.sin(1.5), abs=0.05)
        return all(pod.count("outboard_model_requests_total") for pod in node.pods.values())

    eventually(every_replica_has_answered, 60)
    with fails("PERMISSION_DENIED"):
        worker.info()


@pytest.mark.parametrize("kind", ["bucket", "volume"])
def test_what_one_replica_publishes_all_serve(cluster, node, deploy, tmp_path, request, kind):
    if kind == "bucket":
        keys = dict(request.getfixturevalue("bucket_variables"))
        plain = {name: keys.pop(name) for name in ("AWS_ENDPOINT_URL", "AWS_REGION")}
        cluster.create("Secret", "bucket", stringData=keys)
        store = {"url": "s3://models/pods", "env": plain, "secretName": "bucket"}
    else:
        (folder := tmp_path / "claim").mkdir()
        node.add_claim("store", folder, "ReadWriteMany")
        store = {"volume": {"persistentVolumeClaim": {"claimName": "store"}}}
    connect = deploy(f"{SERVICE}-models.{cluster.namespace}.svc", replicas=2, store=store)
    worker = connect()
    assert worker.load(times(7)).publish("m").version == 1

    def every_replica_has_answered():
        assert answer(worker.published("m")) == 7
        return all(pod.count("outboard_model_requests_total") for pod in node.pods.values())

    eventually(every_replica_has_answered, 60)


def test_the_pod_ends_a_greedy_lease_before_the_kernel_has_to(cluster, node, deploy):
    """Where the kernel does it, Kubernetes has it kill every process of the container."""
    resources = {"requests": {"memory": "1Gi"}, "limits": {"memory": "1Gi"}}
    connect = deploy(f"{SERVICE}.{cluster.namespace}.svc", replicas=1, resources=resources)
    with fails("QUOTA_EXCEEDED"):
        connect().zeros((1 << 30,), "uint8")
    with fails("MEMORY_LIMIT_EXCEEDED"):
        worker = connect()
        (hoard := worker.zeros((760 << 20,), "uint8")).fill(1)
        eventually(lambda: not hoard.view(0, 1).numpy())
