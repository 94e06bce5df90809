"""The samples of the pages on containers and Kubernetes, run as they are printed."""

import json

import pytest
import yaml

import outboard
from tests.deploy.programs import CHART, run
from tests.manual.pages import blocks
from tests.manual.reader import Reader
from tests.support import ROOT


@pytest.fixture
def reader(monkeypatch):
    monkeypatch.chdir(ROOT)
    with Reader("the page", outboard.connect()) as made:
        yield made


def test_the_containers_pages(engine, reader, tmp_path, monkeypatch):
    compose = "".join(block.text for block in blocks("deploy-compose.md", "sh"))
    assert reader.sh(compose).count("ready") == 4
    with_gpus, launching, by_hand = (block.text for block in blocks("containers.md", "sh"))

    # This engine has no GPU, so the override is only read.
    assert "nvidia" in reader.sh(with_gpus.replace("up --wait", "config"))
    (override := tmp_path / "override.yml").write_text(blocks("containers.md", "yaml")[0].text)
    merged = run("docker", "compose", "-f", "docker-compose.yml", "-f", override, "config")
    assert "--max-leases=16" in yaml.safe_load(merged)["services"]["tflite"]["command"]

    build, up = launching.splitlines()
    reader.sh(build)
    reader.sh(up)
    assert reader.names["ob"].tflite.info().lease_pid
    reader.python(blocks("containers.md", "python")[0].text)

    # The sandbox has a base image and wheels of its own.
    build, start = by_hand.splitlines()
    reader.sh(build.replace("docker build", "docker build --build-arg BASE_IMAGE"))
    monkeypatch.setenv("OUTBOARD_TOKEN", "secret")
    container = reader.sh(start.replace("docker run", "docker run --detach")).split()[-1]
    reader.callback(run, "docker", "rm", "--force", container)
    with outboard.connect(tflite="127.0.0.1:7703", options=outboard.Options(retry_for=120)) as ob:
        assert ob.tflite.status().max_leases == 16


def test_the_kubernetes_pages(cluster, reader):
    with_helm, with_store = (block.text for block in blocks("deploy-kubernetes.md", "sh"))
    (without,) = (block.text for block in blocks("kubernetes.md", "sh"))
    reader.callback(run, "kubectl", "delete", "namespace", "ml", "--wait=false")
    reader.sh(with_helm)
    reader.callback(run, "helm", "uninstall", "outboard", "--namespace", "ml")
    reader.sh(with_store)
    found = run("kubectl", "get", "-n", "ml", "statefulset/outboard-pytorch", "-o", "json")
    assert "--store=s3://" in found
    assert json.loads(found)["spec"]["replicas"] == 3

    reader.python(blocks("deploy-kubernetes.md", "python")[0].text)
    service, namespace, port = reader.names["ob"].addresses["pytorch"].split(".")
    assert port.removeprefix("svc:") in run("kubectl", "get", "-n", namespace, "service", service)

    reader.sh(without.replace("kubectl", f"kubectl --namespace {cluster.namespace}"))
    assert len(cluster.secret("outboard-token")["token"]) == 64
    assert len(cluster.list("statefulsets")) == 4

    values, with_identity = blocks("kubernetes.md", "yaml")
    cluster.install(yaml.safe_load(with_identity.text), "--set=fullnameOverride=identity")
    assert "identity" in cluster.list("serviceaccounts")
    rendered = run("helm", "template", "outboard", CHART, "-f", "-", stdin=values.text)
    assert rendered.count("\nkind: StatefulSet") == 3
