"""Each kind of fault that the searches in this folder have found, as a plain case."""

import ml_dtypes
import numpy as np
import pytest

import outboard
from tests.hostile.rpcs.scene import Scene
from tests.support import fails


@pytest.mark.parametrize(
    "path",
    ["1/" + "x" * 300, "1/" + "x/" * 1500 + "m.tflite", "9" * 100 + "/m.tflite", "٣/m.tflite"],
    ids=["long", "deep", "version past 64 bits", "version not in ASCII"],
)
def test_a_sent_file_needs_a_path_that_can_be_stored_and_found(stages, path):
    stage = stages("tflite")
    files = {f"file:{path}": {"bytes_param": stage.files["model.tflite"]}}
    with Scene(stage) as scene:
        outcome = scene.ask("RepositoryModelLoad", model_name="sent", parameters=files)
    assert outcome.reason == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("op", "arguments", "cause"),
    [
        ("_add_batch_dim", (np.ones((2, 2)), 0, 1), "storage"),
        ("_neg_view", (np.ones(2, bool),), "not implemented"),
        ("_nested_tensor_from_tensor_list", ([np.ones(2), np.ones(3)],), "nested"),
        ("gather_backward", (np.ones(1), np.ones(2), 0, np.array([100]), True), "index"),
    ],
)
def test_an_ops_result_that_cannot_be_read_is_not_kept(stages, op, arguments, cause):
    with stages("pytorch").connect() as ob:
        with fails("EXECUTION_FAILED", cause):
            ob.pytorch.op(op, *arguments)
        assert not ob.pytorch.memory().live_handles


def test_a_tensor_of_8_bit_floats_is_no_loss(stages):
    with stages("pytorch").connect() as ob, fails("EXECUTION_FAILED", "backward"):
        ob.pytorch.backward(ob.pytorch.tensor(np.ones((), ml_dtypes.float8_e4m3fnuz)))


def test_a_sparse_tensor_cannot_be_trained(stages):
    with stages("pytorch").connect() as ob, fails("INVALID_ARGUMENT", "sparse"):
        ob.pytorch.optimizer([ob.pytorch.op("to_sparse", np.ones(2))], outboard.pytorch.SGD())


@pytest.mark.parametrize(
    ("worker", "op"),
    [
        *(("tensorflow", op) for op in ("Unstage", "MapPeek", "OrderedMapUnstageNoKey")),
        ("tensorflow", "LSTMBlockCell"),
        ("pytorch", "quantized_lstm_cell"),
    ],
)
def test_an_op_that_would_hang_or_crash_is_not_offered(stages, worker, op):
    with Scene(stages(worker)) as scene:
        assert scene.ask("CallOp", name=op).reason == "UNSUPPORTED"
