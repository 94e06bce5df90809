"""Published models, and what a device-side assert does to each kind of process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import outboard
from outboard.pytorch import layers
from tests.cuda.conftest import CLOSE, DEVICE, ON_GPU, Asserting, rows
from tests.pytorch.conftest import exported, images
from tests.support import eventually, fails

pytestmark = pytest.mark.large
ON = str(DEVICE)
#: The stand-in gives this name to its CPU, so that it passes for a GPU.
SERVED_ON = ON if ON_GPU else "auto"


def test_a_model_is_served_where_it_was(fragile, bundle, twin):
    model, x = fragile.pytorch.load(bundle, device=ON), images()[0]
    served = model.publish("where")
    assert served.info().properties["device"] == SERVED_ON
    wanted = twin.to(DEVICE).eval()(x.to(DEVICE)).detach().cpu()
    np.testing.assert_allclose(served.run(x)["output"], wanted, **CLOSE)
    assert model.publish("where", device="cpu").info().properties["device"] == "cpu"
    assert model.publish("where").info().properties["device"] == "cpu"  # As the live version is.


def test_a_task_model_is_served_where_it_was(fragile, tmp_path):
    transformers = pytest.importorskip("transformers")
    vocabulary = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "late"])}
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(
        vocab_size=8, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    network = transformers.BertForSequenceClassification(config).eval()
    tokenizer = transformers.BertTokenizer(vocabulary)
    network.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    served = fragile.pytorch.load(tmp_path, device=ON).publish("task")
    assert served.info().properties["device"] == SERVED_ON
    texts = ["late", "late again and late"]
    wanted = network(**tokenizer(texts, padding=True, return_tensors="pt")).logits.softmax(1)
    np.testing.assert_allclose(served.run(texts)["scores"], wanted.detach(), atol=1e-4)


def test_an_index_out_of_range_fails_only_its_request(fragile):
    words = [layers.Embedding(num_embeddings=10, embedding_dim=4)]
    served = fragile.pytorch.build([2], words, device=ON).publish("words")
    with fails("EXECUTION_FAILED", "99 is out of bounds"):
        served.run(np.int64([[1, 99]]))
    assert served.is_ready()
    assert served.run(np.int64([[1, 9]]))["output"].shape == (1, 2, 4)


@pytest.fixture(scope="module")
def asserting():
    torch.manual_seed(0)
    return (net := Asserting()), exported(net, rows()[0])


def test_a_device_side_assert_restarts_the_instance(fragile, asserting):
    (net, file), x = asserting, rows(2)[0]
    model = fragile.pytorch.load(file, device=ON)
    served = model.publish("asserting", max_batch_size=4, max_wait_ms=500)
    with ThreadPoolExecutor() as threads:
        good, bad = (threads.submit(served.run, each) for each in (x, x - 1000))
        with fails("RUNTIME_CRASHED", "GPU fails every call after .*device-side assert"):
            bad.result()
        np.testing.assert_allclose(good.result()["output"], net(x).detach(), **CLOSE)
    eventually(served.is_ready, 120)
    np.testing.assert_allclose(served.run(x)["output"], net(x).detach(), **CLOSE)


def test_a_device_side_assert_ends_only_its_lease(fragile, asserting):
    x = rows()[0]
    with fragile.new_client() as other:
        ours, theirs = (each.pytorch.load(asserting[1], device=ON) for each in (fragile, other))
        with pytest.raises(outboard.errors.RuntimeCrashedError, match=r"device-side.*new lease"):
            theirs.run(x - 1000)
    assert ours.run(x)["output"].shape == (8, 3)


def test_an_error_that_only_quotes_cuda_ends_nothing(ob):
    model = ob.pytorch.build(4, [layers.Linear(out_features=1)], device=ON)
    with fails("INVALID_ARGUMENT", "CUDA error"):
        model.run({"CUDA error": rows()[0]})
    assert model.run(rows()[0])["output"].shape == (8, 1)
