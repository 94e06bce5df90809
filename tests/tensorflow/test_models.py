import io
import os
import shutil
import signal
import zipfile

import numpy as np
import psutil
import pytest
import tensorflow as tf

import outboard
from tests.support import eventually, fails, is_gone


class Everything(tf.Module):
    def __init__(self):
        self.weights = tf.Variable(np.random.default_rng(0).random((3, 2), np.float32))
        self.total = tf.Variable([0.0, 0.0])

    @tf.function(input_signature=[tf.TensorSpec([None, 3]), tf.TensorSpec([])])
    def dense(self, x, bias):
        return {"y": tf.nn.softmax(x @ self.weights + bias), "rows": tf.shape(x)[0]}

    @tf.function(input_signature=[tf.TensorSpec(None, tf.string)])
    def twice(self, text):
        return {"text": text + text}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.bfloat16)])
    def pick(self, x):
        return {"third": x[2]}

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def remember(self, x):
        before = tf.identity(self.total) + 0
        self.total.assign(x)
        return {"before": before}

    @tf.function(input_signature=[tf.TensorSpec([])])
    def forever(self, x):
        return {"x": tf.while_loop(lambda x: x < 2, lambda x: [tf.sin(x)], [x])[0]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("models") / "everything", Everything()
    signatures = {name: getattr(module, name) for name in ("twice", "pick", "remember", "forever")}
    tf.saved_model.save(module, str(folder), {"serving_default": module.dense, **signatures})
    return folder


def test_devices_are_tensorflows(ob):
    devices = ob.tensorflow.devices()
    assert {d.name for d in devices} == {d.name for d in tf.config.list_logical_devices()}
    assert (devices[0].type, devices[0].gpu_id) == ("CPU", -1)


def test_a_device_that_does_not_exist_is_never_replaced(ob, saved):
    for name in ("GPU:99", "CPU:1", "/device:TPU:0", "abacus"):
        with fails("DEVICE_NOT_FOUND", "/device:CPU:0"):
            ob.tensorflow.load(saved, device=name)
    assert ob.tensorflow.load(saved, device="cpu").device == "/device:CPU:0"


def test_results_equal_tensorflows(ob, saved):
    model = ob.tensorflow.load(saved, device=ob.tensorflow.devices()[0])
    inputs = {"x": np.random.default_rng(1).random((5, 3), np.float32), "bias": np.float32(2)}
    direct = tf.saved_model.load(str(saved))
    wanted = direct.signatures["serving_default"](**{k: tf.constant(v) for k, v in inputs.items()})
    got = model.run(inputs)
    assert list(got) == ["rows", "y"]
    for name, value in wanted.items():
        np.testing.assert_array_equal(got[name], value.numpy(), strict=True)
    assert model.signatures["serving_default"].inputs[1] == outboard.Spec("x", "float32", (-1, 3))


def test_strings_bfloat16_and_resident_tensors(ob, saved):
    model = ob.tensorflow.load(saved)
    assert model.run(b"a\0", signature="twice")["text"].item() == b"a\0a\0"
    resident = model.run_resident([["x", "\0"]], signature="twice")
    assert model.run(resident, signature="twice")["text"].tolist() == [[b"xxxx", b"\0" * 4]]
    third = model.run([1, 2, 3.5], signature="pick")["third"]
    assert (third.dtype.name, third.item()) == ("bfloat16", 3.5)


def test_a_variable_does_not_follow_the_tensor_that_it_was_set_from(ob, saved):
    model, tensor = ob.tensorflow.load(saved), ob.tensorflow.tensor(np.float32([1, 2]))
    model.run(tensor, signature="remember")
    tensor.zero()
    assert model.run(tensor, signature="remember")["before"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"x": [[1, 2, 3]]}, "no tensor is given for 'bias'"),
        ({"x": [[1, 2, 3]], "bias": 1, "z": 1}, "no input 'z'"),
        ({"x": [[1, 2]], "bias": 1}, r"must have shape \[any, 3\], not \[1, 2\]"),
        ({"x": np.ones((1, 3)), "bias": 1}, "'x' must be float32, not float64"),
    ],
)
def test_wrong_inputs_are_named(ob, saved, inputs, cause):
    with fails("INVALID_ARGUMENT", cause):
        ob.tensorflow.load(saved).run(inputs)


def test_a_failing_op_is_named(ob, saved):
    with fails("EXECUTION_FAILED", "out of bounds"):
        ob.tensorflow.load(saved).run([1], signature="pick")


def test_archives(ob, saved, tmp_path):
    nested = shutil.make_archive(tmp_path / "nested", "zip", saved.parent)
    assert "twice" in ob.tensorflow.load(nested).signatures
    with fails("INVALID_MODEL", "zip or tar archive"):
        ob.tensorflow.load(b"something else")
    with fails("INVALID_MODEL", "no saved_model.pb"):
        ob.tensorflow.load(saved / "variables")
    shutil.copytree(saved, tmp_path / "hollow", ignore=shutil.ignore_patterns("variables"))
    with fails("INVALID_MODEL"):
        ob.tensorflow.load(tmp_path / "hollow")


def test_an_archive_cannot_escape_or_expand_past_the_quota(workers, tmp_path):
    def archive(name, content):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as members:
            members.writestr(name, content)
        return buffer.getvalue()

    with workers.new_client(outboard.Options(max_bytes="1M")) as ob:
        with fails("QUOTA_EXCEEDED"):
            ob.tensorflow.load(archive("saved_model.pb", bytes(20 << 20)))
        with fails("INVALID_MODEL"):
            ob.tensorflow.load(archive("../" * 9 + str(tmp_path / "escaped"), b"!"))
    assert not list(tmp_path.iterdir())


def test_an_endless_loop_is_killed_with_its_lease_or_its_worker(serve, saved):
    worker = serve("tensorflow", "--call-grace", 2)

    def start_looping(ob):
        model, pid = ob.tensorflow.load(saved), ob.tensorflow.info().lease_pid
        with fails("DEADLINE_EXCEEDED"), outboard.deadline(0.5):
            model.run(1, signature="forever")
        assert psutil.pid_exists(pid)
        return pid

    with worker.connect() as first, worker.connect(retry_for=0) as second:
        start_looping(first)
        with fails("RUNTIME_UNRESPONSIVE"):
            first.tensorflow.info()
        pid = start_looping(second)
        os.kill(worker.process.pid, signal.SIGKILL)
        eventually(lambda: is_gone(pid))
