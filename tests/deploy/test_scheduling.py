"""The chart and the plain manifests against a real API server, controllers and scheduler."""

import json
from collections import Counter

import pytest

from tests.deploy.cluster import GPU_TAINT
from tests.deploy.programs import CHART, only, template
from tests.support import ROOT, eventually

GPU = {"gpu": {"enabled": True}}
SPLIT = {"pytorch-0": "gpu", "tensorflow-0": "gpu", "tflite-0": "cpu", "caffe-0": "cpu"}
EVERYTHING = {
    "defaults": {
        "gpu": {"enabled": True, "runtimeClassName": "nvidia", "nodeSelector": {"a": "b"}},
        "image": {"pullSecrets": ["registry"]},
        "resources": {"limits": {"cpu": 2}},
        "models": {"volume": {"persistentVolumeClaim": {"claimName": "m"}}, "subPath": "m"},
        "external": {"enabled": True, "domain": "ml.test", "sourceRanges": ["10.0.0.0/8"]},
        "autoscaling": {"enabled": True, "maxReplicas": 11},
        "disruptionBudget": {"maxUnavailable": "25%"},
        "flags": ["--max-leases=4"],
        "podLabels": {"team": "ml"},
        "podAnnotations": {"note": "a: b\n{{ c }}"},
        "priorityClassName": "high",
        "serviceAccountName": "worker",
    },
    "auth": {"inferenceSecretName": "inference", "tokensSecretName": "teams"},
    "tls": {"secretName": "tls", "requireClientCertificate": True},
    "tracing": {"endpoint": "http://collector:4317"},
    "dashboard": {"enabled": True},
}


def test_gpu_workers_bind_to_gpu_nodes_and_the_others_stay_off(cluster):
    """Even off an empty GPU node with no taint, which the scheduler would otherwise prefer."""
    cluster.add_node("cpu")
    cluster.add_gpu_node("tainted")
    cluster.add_gpu_node("untainted", labels={"nvidia.com/gpu.present": "true"}, taints=())
    workers = {"pytorch": GPU, "tensorflow": GPU, "tflite": {"replicas": 4}}
    cluster.install({"workers": workers})
    placed = cluster.placement(7)
    assert {placed.pop("pytorch-0"), placed.pop("tensorflow-0")} == {"tainted", "untainted"}
    assert set(placed.values()) == {"cpu"}


def test_a_gpu_worker_waits_until_a_gpu_is_free(cluster):
    cluster.add_node("cpu")
    cluster.add_gpu_node("first")
    cluster.install(only("pytorch", replicas=2, **GPU))
    waiting, bound = sorted(cluster.placement(1, waiting=1).values())
    assert bound == "first"
    assert "Insufficient nvidia.com/gpu" in waiting
    cluster.add_gpu_node("second")
    assert set(cluster.placement(2).values()) == {"first", "second"}


def test_a_pod_waits_for_a_node_with_room_for_its_scratch_volume(cluster):
    cluster.add_node("small", resources={"ephemeral-storage": "30Gi"})
    cluster.install(only("caffe", replicas=2))
    waiting, bound = sorted(cluster.placement(1, waiting=1).values())
    assert bound == "small"
    assert "Insufficient ephemeral-storage" in waiting


def test_a_mig_slice_a_node_selector_and_a_runtime_class(cluster):
    mig = "nvidia.com/mig-1g.10gb"
    cluster.create("RuntimeClass", "nvidia", api="node.k8s.io/v1", handler="nvidia")
    cluster.add_gpu_node("whole", gpus=8, labels={"pool": "ours"})
    cluster.add_node("theirs", {"pool": "theirs"}, [GPU_TAINT], {mig: "7"})
    cluster.add_node("ours", {"pool": "ours"}, [GPU_TAINT], {mig: "7"})
    gpu = {"resource": mig, "nodeSelector": {"pool": "ours"}, "runtimeClassName": "nvidia"}
    cluster.install(only("pytorch", replicas=3, gpu={"enabled": True, **gpu}))
    assert set(cluster.placement(3).values()) == {"ours"}
    assert cluster.get("pod", "outboard-pytorch-0")["spec"]["runtimeClassName"] == "nvidia"


def test_a_users_affinity_holds_and_replicas_spread(cluster):
    for name in ("a", "b", "c"):
        cluster.add_node(name, {"zone": name})
    cluster.add_gpu_node("gpu", labels={"zone": "b", "nvidia.com/gpu.present": "true"}, taints=())
    terms = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [z]}]} for z in "ab"]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    cluster.install(only("caffe", replicas=2, affinity={"nodeAffinity": required}))
    assert Counter(cluster.placement(2).values()) == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("cloud", "labels", "taint"),
    [
        ("gke", {"cloud.google.com/gke-accelerator": "nvidia-l4"}, GPU_TAINT),
        ("eks", {"karpenter.k8s.aws/instance-gpu-name": "l4"}, GPU_TAINT),
        (
            "aks",
            {"kubernetes.azure.com/accelerator": "nvidia"},
            {"key": "sku", "value": "gpu", "effect": "NoSchedule"},
        ),
    ],
)
def test_the_values_for_each_cloud(cluster, cloud, labels, taint):
    cluster.add_node("cpu")
    cluster.add_gpu_node("gpu", gpus=2, labels=labels, taints=[taint])
    cluster.install({}, "--values", CHART / f"values-{cloud}.yaml")
    assert cluster.placement(4) == SPLIT


@pytest.mark.parametrize(
    ("name", "expected"),
    [("outboard.yaml", dict.fromkeys(SPLIT, "cpu")), ("outboard-gpu.yaml", SPLIT)],
)
def test_the_plain_manifests(cluster, name, expected):
    cluster.add_node("cpu")
    cluster.add_gpu_node("gpu", gpus=2)
    cluster.kubectl("apply", "--warnings-as-errors", "-f", ROOT / "deploy/kubernetes" / name)
    assert cluster.placement(4) == expected


def test_every_option_at_once_is_valid_and_passes_the_restricted_level(cluster):
    def apply(values, **options):
        manifests = template(
            values, release="a-release-with-the-longest-name-that-helm-will-accept"
        )
        flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
        return cluster.kubectl("apply", *flags, "-f", "-", stdin=manifests, **options)

    assert "-tensorflow-10-external created" in apply(EVERYTHING)
    as_root = only("caffe", podSecurityContext={"runAsUser": 0})
    assert 'violate PodSecurity "restricted' in apply(as_root, fails=True)


def test_the_token_is_random_and_lasts_through_an_upgrade(cluster):
    def install():
        cluster.install(only("caffe"))
        return cluster.secret("outboard-token")["token"]

    first = install()
    assert len(first) >= 32
    assert install() == first
    cluster.kubectl("delete", "secret", "outboard-token")
    assert install() != first


def test_the_disruption_budget_lets_one_replica_go_at_a_time(cluster):
    def evict(pod, **options):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{cluster.namespace}/pods/{pod}/eviction"
        body = json.dumps(eviction)
        return cluster.kubectl("create", "--raw", path, "-f", "-", stdin=body, **options)

    def budget():
        return cluster.get("pdb", "outboard-caffe")["status"]

    cluster.add_node("cpu")
    cluster.install(only("caffe", replicas=3))
    for pod in cluster.placement(3):
        cluster.report(f"outboard-{pod}", ready=True)
    eventually(lambda: budget()["disruptionsAllowed"] == 1, 60)
    evict("outboard-caffe-0")
    assert "disruption budget" in evict("outboard-caffe-1", fails=True)
