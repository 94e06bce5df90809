"""What the chart renders. These need only helm."""

import json
import re

import pytest
import yaml

import outboard
from outboard import wire
from tests.deploy.programs import CHART, WORKERS, only, render, run, template
from tests.support import ROOT

CLAIM = {"persistentVolumeClaim": {"claimName": "shared"}}


def pod_of(objects, worker):
    return objects["StatefulSet", f"outboard-{worker}"]["spec"]["template"]["spec"]


def container_of(objects, worker):
    return pod_of(objects, worker)["containers"][0]


@pytest.mark.parametrize("values", sorted(path.name for path in CHART.glob("values*.yaml")))
def test_every_values_file_passes_lint(values):
    run("helm", "lint", "--strict", CHART, "--values", CHART / values)


def test_the_plain_manifests_are_current_and_hold_no_secret(tmp_path):
    run(ROOT / "scripts/render-manifests.sh", tmp_path)
    committed = {path.name: path.read_text() for path in (ROOT / "deploy/kubernetes").iterdir()}
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == committed, "run 'make manifests'"
    assert not any("kind: Secret" in text for text in committed.values())


def test_the_chart_has_the_version_and_ports_of_the_package():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == outboard.__version__
    objects = render({})
    ports = {w: objects["Service", f"outboard-{w}"]["spec"]["ports"][0]["port"] for w in WORKERS}
    assert ports == wire.WORKERS


@pytest.mark.parametrize(("http", "outside"), [(True, True), (True, False), (False, False)])
def test_http_is_served_routed_and_admitted_together(http, outside):
    external = {"enabled": True, "allowPlaintext": True} | ({"http": True} if outside else {})
    objects = render(only("caffe", http=http, external=external))
    port = wire.WORKERS["caffe"] + wire.HTTP_PORT_OFFSET
    (container,) = objects["StatefulSet", "outboard-caffe"]["spec"]["template"]["spec"][
        "containers"
    ]
    assert (f"--http-listen=0.0.0.0:{port}" in container["args"]) == http
    assert ({"name": "http", "containerPort": port} in container["ports"]) == http
    anyone, clients, _ = objects["NetworkPolicy", "outboard-caffe"]["spec"]["ingress"]
    assert "from" not in anyone
    for holder, is_open in (
        (objects["Service", "outboard-caffe"]["spec"], http),
        (clients, http),
        (objects["Service", "outboard-caffe-external"]["spec"], outside),
        (anyone, outside),
    ):
        assert (port in [each["port"] for each in holder["ports"]]) == is_open


def test_each_worker_is_set_by_itself():
    objects = render(
        {
            "defaults": {"replicas": 2, "image": {"registry": "registry.test/ml/"}},
            "workers": {
                "pytorch": {"replicas": 5, "gpu": {"enabled": True, "count": 2}},
                "tensorflow": {"enabled": False},
                "tflite": {"gpu": {"enabled": True}, "disruptionBudget": {"enabled": False}},
                "caffe": {"replicas": 0, "image": {"reference": "elsewhere.test/c@sha256:00"}},
            },
        }
    )
    assert not [name for _, name in objects if "tensorflow" in name]
    assert ("PodDisruptionBudget", "outboard-tflite") not in objects
    assert {
        worker: (
            objects["StatefulSet", f"outboard-{worker}"]["spec"]["replicas"],
            container_of(objects, worker)["image"],
            container_of(objects, worker)["resources"]["limits"].get("nvidia.com/gpu"),
        )
        for worker in ("pytorch", "tflite", "caffe")
    } == {
        "pytorch": (5, f"registry.test/ml/outboard-pytorch:{outboard.__version__}-cuda", 2),
        "tflite": (2, f"registry.test/ml/outboard-tflite:{outboard.__version__}", 1),
        "caffe": (0, "elsewhere.test/c@sha256:00", None),
    }


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"workers": {"torch": {}}}, "torch"),
        ({"workers": {"caffe": {"replica": 2}}}, "replica"),
        ({"workers": {"caffe": {"replicas": -1}}}, "replicas"),
        ({"defaults": {"gpu": {"enabled": "yes"}}}, "enabled"),
        ({"defaults": {"gpu": {"resource": "gpu"}}}, "resource"),
        ({"defaults": {"resources": {"limits": {"memory": "512m"}}}}, "memory"),
        ({"store": {"url": "/data"}}, "url"),
        ({"store": {"url": "s3://key:secret@bucket"}}, "url"),
        ({"store": {"url": "s3://bucket"}}, "needs credentials"),
        ({"store": {"url": "s3://bucket", "volume": CLAIM}}, "not both"),
        ({"store": {"secretName": "keys"}}, "need store.url"),
        ({"store": {"volume": CLAIM, "workloadIdentity": {"enabled": True}}}, "need store.url"),
        ({"store": {"workloadIdentity": {"labels": {"a": "b"}}}}, "workloadIdentity.enabled"),
        ({"hub": {"secretName": "hf"}}, "need hub.enabled"),
        ({"hub": {"enabled": True, "cacheVolume": {"configMap": {}}}}, "must be writable"),
        ({"store": {"subPath": "ml"}}, "needs store.volume"),
        ({"store": {"volume": {"emptyDir": {}}}}, "which emptyDir is not"),
        ({"tls": {"requireClientCertificate": True}}, "needs tls.secretName"),
        (only("caffe", external={"enabled": True}), "without TLS"),
        (only("caffe", http=False, external={"http": True}), "external.http needs http"),
        (
            only("caffe", external={"enabled": True, "type": "NodePort", "sourceRanges": ["::/8"]})
            | {"tls": {"secretName": "tls"}},
            "would admit anyone",
        ),
        (only("caffe", autoscaling={"enabled": True, "minReplicas": 9}), "above maxReplicas"),
        (
            only("caffe", external={"enabled": True, "type": "NodePort", "domain": "ml.test"})
            | {"tls": {"secretName": "tls"}},
            "needs external.type LoadBalancer",
        ),
    ],
)
def test_a_mistake_in_the_values_is_named(values, complaint):
    assert complaint in template(values, fails=True)


@pytest.mark.parametrize(
    ("limit", "share"),
    [("8Gi", 6 << 30), ("1.5Gi", 9 << 27), ("2G", 1_500_000_000), (1 << 32, 3 << 30)],
)
def test_each_process_can_be_capped_at_part_of_the_memory_limit(limit, share):
    objects = render(only("caffe", leaseMemoryPercent=75, resources={"limits": {"memory": limit}}))
    assert f"--max-physical-bytes={share}" in container_of(objects, "caffe")["args"]


def test_the_scratch_volume_is_requested_unless_the_user_has_named_its_resource():
    disk = "ephemeral-storage"
    workers = {
        "tensorflow": {"scratchSize": "3Gi"},
        "tflite": {"resources": {"requests": {disk: "1Gi"}}},
        "caffe": {"resources": {"limits": {disk: "2Gi"}}},
    }
    objects = render({"workers": workers})
    requests = [container_of(objects, each)["resources"]["requests"].get(disk) for each in WORKERS]
    assert requests == ["20Gi", "3Gi", "1Gi", None]


def test_the_values_for_gke_keep_to_what_autopilot_admits():
    objects = render({}, "--values", CHART / "values-gke.yaml")
    keys = set()
    for worker in WORKERS:
        pod = pod_of(objects, worker)
        keys |= {*pod.get("nodeSelector", ())}
        keys |= {*re.findall(r'"key": "(.+?)"', json.dumps(pod.get("affinity")))}
        assert container_of(objects, worker)["resources"]["requests"]["ephemeral-storage"] == "10Gi"
    assert keys == {"cloud.google.com/gke-accelerator"}


def test_a_cpu_limit_sets_the_threads_unless_the_user_has():
    own = {"name": "TF_NUM_INTRAOP_THREADS", "value": "1"}
    objects = render(only("pytorch", resources={"limits": {"cpu": 4}}, env=[own]))
    openmp, tensorflow = (e for e in container_of(objects, "pytorch")["env"] if "NUM" in e["name"])
    assert openmp["valueFrom"]["resourceFieldRef"]["resource"] == "limits.cpu"
    assert tensorflow == own


def test_a_pod_has_longer_to_stop_than_it_drains_for():
    objects = render(only("caffe", drainSeconds=600))
    container = container_of(objects, "caffe")
    assert "--drain-seconds=600" in container["args"]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert pod_of(objects, "caffe")["terminationGracePeriodSeconds"] > 600 + pause


def test_the_autoscaler_owns_the_replicas_and_each_has_a_way_in():
    external = {"enabled": True, "domain": "ml.test", "allowPlaintext": True}
    objects = render(only("caffe", autoscaling={"enabled": True}, external=external))
    assert "replicas" not in objects["StatefulSet", "outboard-caffe"]["spec"]
    assert objects["HorizontalPodAutoscaler", "outboard-caffe"]["spec"]["maxReplicas"] == 4
    assert [name for _, name in objects if name.endswith("-external")] == [
        f"outboard-caffe{ordinal}-external" for ordinal in ("", "-0", "-1", "-2", "-3")
    ]


def test_the_network_policy_admits_only_what_is_listed():
    def policy(**values):
        return render(only("caffe") | values)["NetworkPolicy", "outboard-caffe"]["spec"]

    usual = policy()
    assert [(rule["ports"][0]["port"], rule["from"]) for rule in usual["ingress"]] == [
        (7704, [{"podSelector": {}}]),
        (7720, [{"namespaceSelector": {}}]),
    ]
    assert "Egress" in usual["policyTypes"]
    assert "egress" not in usual
    assert "ingress" not in policy(networkPolicy={"clients": [], "scrapers": []})
    for endpoint, port in (("http://collector:4317", 4317), ("https://traces.test/v1", 443)):
        (rule,) = policy(tracing={"endpoint": endpoint})["egress"]
        assert {each["port"] for each in rule["ports"]} == {53, port}


def test_the_replicas_of_a_job_reach_each_other_and_nobody_else_reaches_their_ports():
    values = {"store": {"volume": CLAIM}, "jobs": {"slots": 1}, "networkPolicy": {"clients": []}}
    objects = render(values)
    policy = objects["NetworkPolicy", "outboard-pytorch"]["spec"]
    own_pods, any_port = [{"podSelector": policy["podSelector"]}], [{"protocol": "TCP"}]
    assert policy["egress"] == [{"to": own_pods, "ports": any_port}]
    assert [rule for rule in policy["ingress"] if "port" not in rule["ports"][0]] == [
        {"from": own_pods, "ports": any_port}
    ]
    flags = dict(each.partition("=")[::2] for each in container_of(objects, "pytorch")["args"])
    assert (flags["--job-slots"], flags["--advertise"]) == ("1", f"{flags['--job-host']}:7701")
    assert "--job" not in str(container_of(objects, "caffe"))


def egress_of(objects, worker="caffe"):
    """Each destination and port that the policy opens, other than DNS."""
    rules = objects["NetworkPolicy", f"outboard-{worker}"]["spec"]["egress"]
    opened = {
        (peer["ipBlock"]["cidr"] if peer else "any", each["port"])
        for rule in rules
        for peer in rule.get("to", [None])
        for each in rule["ports"]
    }
    opened.remove(("any", 53))
    return opened


def test_only_the_pytorch_worker_reaches_the_hub_and_only_when_told():
    objects = render({})
    assert "--hub" not in container_of(objects, "pytorch")["args"]
    assert "egress" not in objects["NetworkPolicy", "outboard-pytorch"]["spec"]

    objects = render({"hub": {"enabled": True, "secretName": "hf"}})
    container = container_of(objects, "pytorch")
    variables = {each.pop("name"): each for each in container["env"]}
    assert "--hub" in container["args"]
    assert variables["HF_TOKEN"] == {"valueFrom": {"secretKeyRef": {"name": "hf", "key": "token"}}}
    assert variables["HF_HOME"]["value"].startswith("/tmp/")
    assert egress_of(objects, "pytorch") == {("any", 443)}
    assert "HF_" not in str(container_of(objects, "caffe"))
    assert "egress" not in objects["NetworkPolicy", "outboard-caffe"]["spec"]

    peers = [{"ipBlock": {"cidr": "192.0.2.0/24"}}]
    mirror = {"endpoint": "http://mirror.test:8090", "peers": peers, "cacheVolume": CLAIM}
    objects = render({"hub": {"enabled": True, **mirror}})
    pod, container = pod_of(objects, "pytorch"), container_of(objects, "pytorch")
    variables = {each["name"]: each.get("value") for each in container["env"]}
    assert variables["HF_ENDPOINT"] == mirror["endpoint"]
    assert {"name": "hub-cache", "mountPath": variables["HF_HOME"]} in container["volumeMounts"]
    assert {"name": "hub-cache", **CLAIM} in pod["volumes"]
    assert pod["securityContext"]["fsGroup"] == pod["securityContext"]["runAsGroup"]
    assert egress_of(objects, "pytorch") == {("192.0.2.0/24", 8090)}


def test_a_bucket_with_a_secret():
    store = {"url": "s3://bucket/a: b", "secretName": "keys"}
    objects = render({"store": store})
    for worker in WORKERS:
        container = container_of(objects, worker)
        assert f"--store={store['url']}" in container["args"]
        assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]
        assert ("Service", f"outboard-{worker}-models") in objects
    assert "serviceAccountName" not in pod_of(objects, "caffe")
    assert egress_of(objects) == {("any", 443)}

    own_server = {"AWS_ENDPOINT_URL": "http://s3.storage:8333", "AWS_REGION": "here"}
    peers = [{"ipBlock": {"cidr": "192.0.2.0/24"}}]
    objects = render({"store": store | {"env": own_server, "peers": peers}})
    variables = {each["name"]: each.get("value") for each in container_of(objects, "caffe")["env"]}
    assert variables.items() >= own_server.items()
    assert egress_of(objects) == {("192.0.2.0/24", 8333)}


@pytest.mark.parametrize(
    ("url", "annotations", "labels", "agents"),
    [
        ("s3://b", {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/ml"}, {}, set()),
        ("s3://b", {}, {}, {("169.254.170.23/32", 80)}),
        ("gs://b", {}, {}, {("169.254.169.254/32", 80), ("169.254.169.252/32", 988)}),
        (
            "az://b",
            {"azure.workload.identity/client-id": "1"},
            {"azure.workload.identity/use": "true"},
            set(),
        ),
    ],
)
def test_a_bucket_with_workload_identity(url, annotations, labels, agents):
    identity = {"enabled": True, "annotations": annotations, "labels": {"team": "ml"}}
    objects = render(
        {
            "store": {"url": url, "workloadIdentity": identity},
            "workers": {"tflite": {"serviceAccountName": "own"}},
        }
    )
    account = objects["ServiceAccount", "outboard"]["metadata"]
    assert account.get("annotations", {}) == annotations
    pod = objects["StatefulSet", "outboard-caffe"]["spec"]["template"]
    for metadata in (account, pod["metadata"]):
        extra = {k: v for k, v in metadata["labels"].items() if not k.startswith("app.kubernetes")}
        assert extra == {"team": "ml", **labels}
    assert pod["spec"]["serviceAccountName"] == "outboard"
    assert pod_of(objects, "tflite")["serviceAccountName"] == "own"
    assert egress_of(objects) == {("any", 443), *agents}


def test_a_shared_volume_is_writable_and_needs_no_network():
    objects = render({"store": {"volume": CLAIM, "subPath": "ml"}})
    pod, container = pod_of(objects, "caffe"), container_of(objects, "caffe")
    assert {"name": "store", **CLAIM} in pod["volumes"]
    (mount,) = (each for each in container["volumeMounts"] if each["name"] == "store")
    assert (mount["subPath"], mount.get("readOnly")) == ("ml", None)
    assert f"--store={mount['mountPath']}" in container["args"]
    assert pod["securityContext"]["fsGroup"] == pod["securityContext"]["runAsGroup"]
    assert "egress" not in objects["NetworkPolicy", "outboard-caffe"]["spec"]


def test_the_service_monitor_finds_each_pod_once_and_the_dashboard_and_alerts_are_whole():
    objects = render(
        {name: {"enabled": True} for name in ("serviceMonitor", "dashboard", "alerts")}
    )
    rules = yaml.safe_load((CHART / "alerts.yaml").read_text())
    assert objects["PrometheusRule", "outboard"]["spec"] == rules
    monitor = objects["ServiceMonitor", "outboard"]["spec"]
    assert {
        name
        for (kind, name), each in objects.items()
        if kind == "Service"
        and monitor["selector"]["matchLabels"].items() <= each["metadata"]["labels"].items()
        and monitor["endpoints"][0]["port"] in [port["name"] for port in each["spec"]["ports"]]
    } == {f"outboard-{worker}-pods" for worker in WORKERS}
    shipped = objects["ConfigMap", "outboard-dashboard"]["data"]["outboard.json"]
    assert json.loads(shipped) == json.loads((CHART / "dashboard.json").read_text())
