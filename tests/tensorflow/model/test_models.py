import os
import signal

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

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def split(self, text):
        words = tf.strings.split(text)
        return {"ragged": words, "sparse": words.to_sparse()}

    @tf.function(input_signature=[tf.TensorSpec([]), tf.TensorSpec([])])
    def scale(self, x, by=tf.constant(10.0)):  # noqa: B008
        return {"y": x * by}


class Regression(tf.Module):
    def __init__(self):
        self.weights = tf.Variable(tf.zeros([3, 1]), name="weights")
        self.steps = tf.Variable(0, dtype=tf.int64, name="steps")

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def predict(self, x):
        return {"y": x @ self.weights}

    @tf.function(input_signature=[tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1])])
    def train(self, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x @ self.weights - y))
        self.weights.assign_sub(0.1 * tape.gradient(loss, self.weights))
        self.steps.assign_add(1)
        return {"loss": loss}


X = np.random.default_rng(2).normal(size=(8, 3)).astype(np.float32)
BATCH = {"x": X, "y": X @ np.float32([[1], [-2], [3]])}


@pytest.fixture(scope="module")
def saved(save):
    return save(Everything(), "dense", "twice", "pick", "remember", "forever", "split", "scale")


@pytest.fixture(scope="module")
def trainable(save):
    return save(Regression(), "predict", "train")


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


@pytest.mark.parametrize("form", ["run", "run_resident"])
def test_a_failing_op_is_named(ob, saved, form):
    with fails("EXECUTION_FAILED", "StridedSlice at node .*out of bounds") as caught:
        getattr(ob.tensorflow.load(saved), form)([1], signature="pick")
    assert caught.value.metadata["op"] == "StridedSlice"


def test_composite_outputs_and_optional_inputs(ob, saved):
    model = ob.tensorflow.load(saved)
    parts = model.run(["a b", "c"], signature="split")
    assert parts["ragged/0"].tolist() == parts["sparse/values"].tolist() == [b"a", b"b", b"c"]
    assert parts["ragged/1"].tolist() == [0, 2, 3]
    assert parts["sparse/indices"].tolist() == [[0, 0], [0, 1], [1, 0]]
    assert model.signatures["scale"].optional_inputs == ("by",)
    assert model.run(2, signature="scale")["y"] == 20
    assert model.run({"x": 2, "by": 3}, signature="scale")["y"] == 6


def test_inputs_and_outputs_stay_on_the_device(worker, trainable):
    model = worker.load(trainable, device="CPU:2")
    model.assign_variables({"weights": [[1], [2], [3]]})
    y = model.run_resident(worker.context("CPU:2").upload(X))["y"]
    assert y.device == worker.op("Neg", y).device == "/device:CPU:2"
    np.testing.assert_allclose(y.numpy(), X @ [[1], [2], [3]], rtol=1e-6)


def test_xla_compiles_the_model_with_its_variables(ob, saved, trainable):
    model, direct = ob.tensorflow.load(trainable, xla=True), Regression()
    for _ in range(2):
        loss = model.run(BATCH, signature="train")["loss"]
        np.testing.assert_allclose(loss, direct.train(**BATCH)["loss"], rtol=1e-5)
    with fails("EXECUTION_FAILED", "XLA"):  # It has no string ops, which shows that it is in use.
        ob.tensorflow.load(saved, xla=True).run("a", signature="twice")


def test_training_equals_tensorflows_and_its_weights_are_saved(ob, trainable, tmp_path):
    model, untouched = ob.tensorflow.load(trainable), ob.tensorflow.load(trainable)
    direct, stream = Regression(), ob.tensorflow.stream()
    assert sorted(model.variables, key=str) == [
        outboard.Spec("steps", "int64", ()),
        outboard.Spec("weights", "float32", (3, 1)),
    ]
    for step in range(6):
        if step % 2:
            loss = model.run(BATCH, signature="train")["loss"]
        else:
            loss = stream.run(model, BATCH, signature="train")["loss"].numpy()
        assert loss == direct.train(**BATCH)["loss"]
        np.testing.assert_array_equal(model.run(X)["y"], direct.predict(X)["y"])
    assert model.read_variables()["steps"] == 6
    assert not untouched.run(X)["y"].any()

    model.save(tmp_path / "trained")
    model.save(tmp_path / "trained.zip")
    reloaded = tf.saved_model.load(str(tmp_path / "trained"))
    np.testing.assert_array_equal(reloaded.weights, direct.weights)
    again = ob.tensorflow.load(tmp_path / "trained.zip")
    assert again.run(BATCH, signature="train")["loss"] == direct.train(**BATCH)["loss"]
    with fails("INVALID_ARGUMENT", "exists"):
        model.save(tmp_path / "trained")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"weights": np.ones(3, np.float32)}, r"has shape \(3, 1\), not \(3,\)"),
        ({"weights": np.ones((3, 1))}, "must be float32"),
        ({"bias": 1}, "no variable 'bias'"),
    ],
)
def test_an_assignment_that_does_not_fit_changes_nothing(ob, trainable, values, cause):
    model = ob.tensorflow.load(trainable)
    with fails("INVALID_ARGUMENT", cause):
        model.assign_variables({"steps": 7, **values})
    assert model.read_variables("steps") == {"steps": 0}


def test_releasing_a_model_frees_its_variables_and_its_copies(ob, save, tmp_path):
    module = Regression()
    module.weights = tf.Variable(tf.ones([3, 1 << 19]))
    model = ob.tensorflow.load(save(module, "predict"))
    model.placement()
    model.to_tflite(tmp_path / "model.tflite")
    assert ob.tensorflow.devices()[0].memory_used >= 4 << 20
    model.release()
    assert ob.tensorflow.devices()[0].memory_used < 1 << 20


def test_a_published_model_has_its_trained_weights(ob, trainable):
    model, direct = ob.tensorflow.load(trainable), Regression()
    model.run(BATCH, signature="train")
    direct.train(**BATCH)
    served = model.publish("regression")
    model.release()
    np.testing.assert_array_equal(served.run(X)["y"], direct.predict(X)["y"])


@pytest.mark.large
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
