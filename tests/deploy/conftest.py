"""Most of these tests need the sandbox that ``make test-deploy`` runs them in."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import docker
import pytest

from tests.deploy.cluster import Cluster
from tests.deploy.node import Node, Proxy
from tests.deploy.programs import run
from tests.store.conftest import SeaweedFs
from tests.support import eventually, lacking

BUILD_SECONDS = 1500
#: The sandbox's address, to its containers.
BRIDGE = "172.17.0.1"


def pytest_collection_modifyitems(items):
    """Tests that need the images go last, so that the others run during the build."""
    needy = [item for item in items if "images" in item.fixturenames]
    for item in needy:
        item.add_marker(pytest.mark.timeout(BUILD_SECONDS))
    items.sort(key=needy.__contains__)


@pytest.fixture(scope="session")
def sandbox():
    """Keeps the tests away from a developer's own engine and cluster."""
    if not os.getenv("DEPLOY_SANDBOX"):
        lacking("the sandbox of 'make test-deploy'")


@pytest.fixture(scope="session", autouse=True)
def _build(request):
    needed = any("images" in item.fixturenames for item in request.session.items)
    if not (needed and os.getenv("DEPLOY_SANDBOX")):
        yield None
        return
    with ThreadPoolExecutor() as background:
        yield background.submit(_build_images, dict(os.environ))  # Which tests change meanwhile.


def _build_images(env):
    # The stages up to this one come first, or each of the four parallel builds would repeat them.
    shared_stage = ("--target=for-caffe", "--build-arg=BASE_IMAGE", "--build-arg=WORKER=caffe")
    run("docker", "build", "--file=deploy/docker/Dockerfile", *shared_stage, ".", env=env)
    run("docker", "compose", "build", env=env)


@pytest.fixture(scope="session")
def images(sandbox, _build):
    _build.result()


@pytest.fixture(scope="session")
def engine(images):
    with closing(docker.from_env(timeout=180)) as client:
        yield client


@pytest.fixture
def cluster(sandbox):
    with closing(Cluster()) as made:
        yield made


@pytest.fixture
def node(cluster, engine, tmp_path):
    with Node(cluster, engine, tmp_path) as made:
        yield made


@pytest.fixture(scope="session")
def bucket_variables(engine, tmp_path_factory):
    """Those with which a container reaches s3://models, on a server of the sandbox's own."""
    server = SeaweedFs(tmp_path_factory.mktemp("seaweedfs"))
    try:
        eventually(server.is_ready, 120)
        port = urlsplit(server.env["AWS_ENDPOINT_URL"]).port
        with closing(Proxy((BRIDGE, port), lambda: [("127.0.0.1", port)])):
            yield server.env | {"AWS_ENDPOINT_URL": f"http://{BRIDGE}:{port}"}
    finally:
        server.process.kill()
        server.process.wait()
