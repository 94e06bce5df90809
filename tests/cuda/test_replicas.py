"""A job's members on one GPU. On the CPU, tests/faults/jobs has more of this."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.cuda.conftest import DEVICE, needs_gpu
from tests.jobs.cluster import Cluster, training_on
from tests.jobs.training import ENDLESS, ROWS, Training, weights_of

pytestmark = [pytest.mark.cuda, needs_gpu, pytest.mark.filterwarnings("ignore:the job ")]
#: An epoch is one step, so a job that was stopped can be repeated.
RECIPE = {"shards": 4, "batch_size": ROWS, "checkpoint_seconds": 3600}


@pytest.fixture
def cluster(tmp_path):
    with Cluster(SimpleNamespace(location=tmp_path / "store", env={})) as cluster:
        yield cluster


def start(cluster, environments):
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda env: cluster.start(env=env), environments))


@pytest.mark.parametrize("backend", ["NCCL", "gloo"])
def test_members_die_and_freeze_and_the_weights_are_one_replicas(cluster, tmp_path, backend):
    """NCCL takes members with different host ids for different machines, and links them by TCP."""
    hosts = [{"NCCL_HOSTID": f"host-{n}"} if backend == "NCCL" else {} for n in range(3)]
    replicas, training = start(cluster, hosts), Training(tmp_path)
    recipe = RECIPE | {"device": str(DEVICE), "validation": 0.0}
    training.submit(cluster.client, "three", replicas=3, epochs=ENDLESS, **recipe)
    first, *others = training_on(replicas, "three")
    assert f"members by {backend}" in first.log
    first.kill()
    second, third = training_on(others, "three")
    with second.frozen():
        training_on([third], "three")
    training_on(others, "three")
    (job := third.client.job("three")).stop()
    status = job.wait()
    assert status.state == "succeeded", status.error
    calm = training.submit(third.client, "one", epochs=status.step, **recipe)
    assert calm.wait().state == "succeeded"
    assert weights_of(job) == weights_of(calm)


def test_a_member_with_no_gpu_joins_one_that_has(cluster, tmp_path):
    replicas = start(cluster, [{}, {"CUDA_VISIBLE_DEVICES": ""}])
    recipe = RECIPE | {"device": "auto", "epochs": ENDLESS, "validation": 0.2, "patience": 0}
    job = Training(tmp_path).submit(cluster.client, "mixed", replicas=2, **recipe)
    training_on(replicas, "mixed")
    job.stop()
    status = job.wait()
    assert status.state == "succeeded", status.error
    assert status.validation.accuracy > 0.6
