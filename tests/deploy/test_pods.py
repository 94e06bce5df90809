"""The chart's pods, run in the real images: three replicas behind one Service, with TLS."""

import json
import shutil
from contextlib import ExitStack, closing

import numpy as np
import pytest

import outboard
from tests.core.front.test_budget import hold, is_whole
from tests.deploy.node import Proxy
from tests.deploy.programs import kernel_kills, only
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
    for path in (folder.parent, folder, folder / "sine.tflite"):
        path.chmod(0o700)  # Root's alone, as a pod that fills a new volume may leave it.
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


def test_a_change_to_the_tokens_secret_reaches_a_running_pod(cluster, node, deploy):
    def tokens(*names):
        entry = '[[tokens]]\nname = "{0}"\ntoken = "{0}-{1}"\nrole = "user"\nprefix = "{0}-"\n'
        return {"tokens.toml": "".join(entry.format(name, "x" * 32) for name in names)}

    cluster.create("Secret", "teams", stringData=tokens("search"))
    connect = deploy(
        f"{SERVICE}.{cluster.namespace}.svc", replicas=1, auth={"tokensSecretName": "teams"}
    )
    search, ads = (connect(token=f"{name}-{'x' * 32}") for name in ("search", "ads"))
    assert search.info().lease_pid
    with fails("UNAUTHENTICATED"):
        ads.info()

    patch = json.dumps({"stringData": tokens("ads")})
    cluster.kubectl("patch", "secret", "teams", "--patch", patch)
    node.sync_secrets()
    eventually(lambda: not node.pods[f"{SERVICE}-0"].count("outboard_leases"))
    with fails("UNAUTHENTICATED"):
        connect(token=f"search-{'x' * 32}").info()
    assert ads.info().lease_pid
    assert connect().info().lease_pid


def test_two_leases_cannot_take_a_pod_to_its_memory_limit(cluster, node, deploy):
    """There, Kubernetes would have the kernel kill every process of the container."""
    resources = {"requests": {"memory": "1Gi"}, "limits": {"memory": "1Gi"}}
    connect = deploy(f"{SERVICE}.{cluster.namespace}.svc", replicas=1, resources=resources)
    with fails("QUOTA_EXCEEDED", "768.0 MiB"):
        connect().zeros((1 << 30,), "uint8")
    first = hold(connect(), 550)
    assert is_whole(hold(connect(), 500))
    with fails("MEMORY_LIMIT_EXCEEDED", "the container's limit is 1.0 GiB"):
        is_whole(first)
    assert kernel_kills(node.pods[f"{SERVICE}-0"].container) == 0
