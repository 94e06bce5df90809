import json
import subprocess
import sys

import numpy as np
import psutil
import pytest
import tensorflow as tf

from outboard.v1.device_pb2 import Card
from outboard.wire import WORKERS
from outboard_workers.core.runtime import nvidia
from outboard_workers.tensorflow.base import private_api
from tests.support import cli, fails, tool

HAS_GPU = bool(tf.config.list_physical_devices("GPU"))
CARDS = [Card(model="A", uuid="GPU-aa11"), Card(model="B", uuid="GPU-ab22")]

# Stands in for the driver's library, so that the real pynvml is called.
NVML = r"""
#include <string.h>
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetName(long card, char *name, unsigned size) { strcpy(name, "Card"); return 0; }
int nvmlDeviceGetUUID(long card, char *id, int _) { strcpy(id, "GPU-0"); id[4] += card; return 0; }
int nvmlDeviceGetCudaComputeCapability(long card, int *a, int *b) { *a = 8; *b = 9; return 0; }
int nvmlDeviceGetMemoryInfo(long card, unsigned long long *m) { m[0] = 100; m[2] = 40; return 0; }
int nvmlDeviceGetUtilizationRates(long card, unsigned *u) { u[0] = 75; return card == 1 ? 0 : 3; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = 12040; return 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(long card, unsigned *count, long *process) {
  *count = 1;
  if (!process) return 7;
  process[0] = 4242, process[1] = card * 10;
  return 0;
}
"""


def test_devices_are_tensorflows(ob):
    devices = ob.tensorflow.devices()
    assert {d.name for d in devices} == {d.name for d in tf.config.list_logical_devices()}
    assert (devices[0].type, devices[0].gpu_id, devices[0].HasField("card")) == ("CPU", -1, False)
    assert devices[0].memory_limit == ob.tflite.devices()[0].memory_limit > 1 << 30


def test_each_lease_configures_its_own_before_first_use(ob):
    with ob.new_client() as other:
        worker = ob.tensorflow
        worker.devices(), worker.tensor([1.0]), worker.ops("Add")  # None of these is a use.
        worker.configure(cpus=5, cpu_memory_limit="1G")
        devices = worker.configure(cpus=2, gpus=[])
        assert [d.name for d in devices] == ["/device:CPU:0", "/device:CPU:1"]
        assert devices[0].memory_limit == ob.tflite.devices()[0].memory_limit > 1 << 30
        assert worker.context(devices[1]).op("Neg", [1]).device == "/device:CPU:1"
        assert [d.type for d in other.tensorflow.devices()].count("CPU") == 1
        with fails("INVALID_ARGUMENT", "already used its devices"):
            worker.configure(cpus=3)


def test_thread_counts_reach_tensorflow(ob):
    def threads_with(count):
        with ob.new_client() as client:
            client.tensorflow.configure(intra_op_threads=count, inter_op_threads=count)
            client.tensorflow.op("Neg", [1])
            return psutil.Process(client.tensorflow.info().lease_pid).num_threads()

    assert threads_with(12) - threads_with(2) >= 20


def test_memory_use_peak_and_limit(ob):
    worker = ob.tensorflow
    assert worker.configure(cpu_memory_limit="16M")[0].memory_limit == 16 << 20
    with worker.op("Fill", [1 << 20], 1.0):
        assert 4 << 20 <= worker.devices()[0].memory_used < 9 << 20
    after = worker.devices()[0]
    assert after.memory_used < 1 << 20
    assert after.memory_peak >= 4 << 20


@pytest.mark.large  # TensorFlow's allocator retries for 10 s before it gives up.
def test_an_op_past_the_memory_limit_fails_alone(ob):
    ob.tensorflow.configure(cpu_memory_limit="16M")
    with fails("OUT_OF_SPACE", "Fill failed: OOM"):
        ob.tensorflow.op("Fill", [8 << 20], 1.0)
    assert ob.tensorflow.op("Fill", [2], 1.0).numpy().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("settings", "reason", "cause"),
    [
        ({"cpus": 65}, "INVALID_ARGUMENT", "at most 64"),
        ({"cpus": -1}, "INVALID_ARGUMENT", "range"),
        ({"intra_op_threads": 10**6}, "INVALID_ARGUMENT", "at most 1024"),
        ({"cpus": 2, "cpu_memory_limit": "lots"}, "INVALID_ARGUMENT", "not a size"),
        ({"cpus": 2, "gpus": {99: "1G"}}, "DEVICE_NOT_FOUND", "gpu_id 99.*/device:CPU:0"),
    ],
)
def test_a_wrong_configuration_changes_nothing(ob, settings, reason, cause):
    before = ob.tensorflow.devices()
    with fails(reason, cause):
        ob.tensorflow.configure(**settings)
    assert [d.name for d in ob.tensorflow.devices()] == [d.name for d in before]


def test_a_device_that_does_not_exist_is_never_replaced(worker, tf1):
    for name in ("GPU:99", "CPU:3", "/device:TPU:0", "abacus"):
        for use in (
            lambda name: worker.load(tf1.frozen, device=name),
            lambda name: worker.context(name).upload([1]),
            lambda name: worker.context(name).op("Neg", [1]),
            worker.stream,
        ):
            with fails("DEVICE_NOT_FOUND", "/device:CPU:0, /device:CPU:1, /device:CPU:2"):
                use(name)
    assert worker.load(tf1.frozen, device="cpu").device == "/device:CPU:0"


def test_a_graph_that_pins_a_missing_device_is_refused_unless_cleared(ob, tmp_path):
    with tf.Graph().as_default() as graph, tf.device("/job:trainer/task:3/device:GPU:99"):
        tf.negative(tf.compat.v1.placeholder(tf.float32), "y")
    pinned = graph.as_graph_def().SerializeToString()
    with fails("DEVICE_NOT_FOUND", "GPU:99.*/device:CPU:0.*clear_devices"):
        ob.tensorflow.load(pinned)
    ob.tensorflow.load(pinned, clear_devices=True).save(tmp_path / "cleared")
    assert ob.tensorflow.load(tmp_path / "cleared").run(2)["y"] == -2


@pytest.mark.parametrize("dtype", ["float32", "int32", "bool", "complex64", "bfloat16", object])
def test_the_default_context_copies_between_host_and_devices(worker, dtype):
    array = np.array([[b"a\0", b""]] if dtype is object else [[1, 0]], dtype)
    first, second = worker.context("CPU:1"), worker.context("CPU:2")
    there = first.upload(array)
    moved = first.copy(there, second.device)
    there.zero()
    assert (there.device, moved.device, moved.shape) == ("/device:CPU:1", "/device:CPU:2", (1, 2))
    np.testing.assert_array_equal(second.download(moved), array, strict=True)


def test_a_devices_tensor_has_views_and_can_be_overwritten(worker):
    whole = worker.context("CPU:1").upload(np.arange(6, dtype=np.int32))
    middle = whole.view(1, 5, (2, 2))
    middle.view(2).copy_from([8, 9])
    assert whole.numpy().tolist() == [0, 1, 2, 8, 9, 5]
    whole.fill(7)
    assert worker.op("Neg", middle).numpy().tolist() == [[-7, -7], [-7, -7]]


def test_private_interfaces_are_where_they_were():
    double = tf.function(lambda x: [x * 2]).get_concrete_function(tf.TensorSpec([]))
    (result,) = private_api.flat_call(double)(
        [private_api.host_tensor(np.array(2, "f"), tf.float32)]
    )
    assert result == 4
    assert private_api.execute("Neg", "CPU:0", [result], {"T": tf.float32}, 1) == [-4]
    assert private_api.devices_are_in_use()
    assert private_api.op_definition("MatMul").input_arg[0].name == "a"
    with (
        tf.Graph().as_default(),
        tf.compat.v1.Session(config=private_api.session_config()) as session,
    ):
        y = -(x := tf.compat.v1.placeholder(tf.float32))
        assert private_api.inline_callable(session, [x.name], [y.name])(np.array(2, "f")) == [-2]


@pytest.mark.parametrize(
    ("variable", "models"),
    [
        (None, "AB"),
        ("1,0", "BA"),
        ("GPU-ab, 0", "BA"),
        ("0,-1,1", "A"),
        ("1,7,0", "B"),
        *((hides_all, "") for hides_all in ("", "-1", "none", "GPU-a", "0,0")),
    ],
)
def test_cuda_visible_devices_numbers_the_cards(variable, models):
    assert "".join(card.model for card in nvidia.visible(CARDS, variable)) == models


def test_nvml_describes_the_cards_and_each_cause_is_told(tmp_path):
    (tmp_path / "nvml.c").write_text(NVML)
    build = [tool("cc"), "-shared", "-fPIC", "-o", "libnvidia-ml.so.1", "nvml.c"]
    subprocess.run(build, cwd=tmp_path, check=True)
    script = """if True:
        import json, os
        from outboard_workers.core.common import gpu_memory
        from outboard_workers.core.runtime import nvidia
        assert gpu_memory.by_pid() == {4242: 30}
        assert "CUDA 12.4, and this build needs CUDA 13; upgrade the driver to 580" in (
            nvidia.too_old_for("13.0")
        )
        assert not nvidia.too_old_for("12.8")
        cards = [" ".join(str(card).split()) for card in nvidia.survey().cards]
        unusable = nvidia.why_no_gpu("X", built_with_cuda=True)
        os.environ["CUDA_VISIBLE_DEVICES"] = "2"
        print(json.dumps([cards, unusable, nvidia.why_no_gpu("X", built_with_cuda=False)]))"""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", str(tmp_path))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        cards, unusable, hidden = json.loads(
            subprocess.check_output([sys.executable, "-c", script])
        )
    common, memory = 'model: "Card" compute_capability: "8.9"', "memory_total: 100 memory_used: 40"
    assert cards == [
        f'{common} uuid: "GPU-1" utilization: 75 {memory}',
        f'{common} uuid: "GPU-2" {memory}',
    ]
    assert "the driver sees Card, but X cannot use it" in unusable[0]
    assert hidden == ["this X is a CPU build", "CUDA_VISIBLE_DEVICES='2' hides every card"]


def test_a_variable_that_hides_the_cards_is_blamed(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert "CUDA_VISIBLE_DEVICES='-1' hides every card" in nvidia.why_no_gpu("X", True)


@pytest.mark.usefixtures("cli_workers")
def test_the_command_shows_every_workers_devices():
    reports = json.loads(cli("devices", "--json").stdout)["workers"]
    assert list(reports) == list(WORKERS)
    for report in reports.values():
        assert (report["devices"][0]["type"], report["devices"][0]["gpu_id"]) == ("CPU", -1)
        assert bool(report["why_no_gpu"]) == (report["devices"][-1]["type"] == "CPU")
    shown = cli("devices", "tensorflow").stdout
    assert "/device:CPU:0" in shown
    assert ("tensorflow sees no GPU: " in shown) != HAS_GPU
