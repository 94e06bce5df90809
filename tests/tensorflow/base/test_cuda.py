import numpy as np
import pytest
import tensorflow as tf

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="there is no GPU"),
]


def test_a_card_is_described_and_split(ob):
    _, first, second = ob.tensorflow.configure(gpus={0: ["256M", "512M"]})
    assert [(d.name, d.gpu_id, d.memory_limit) for d in (first, second)] == [
        ("/device:GPU:0", 0, 256 << 20),
        ("/device:GPU:1", 0, 512 << 20),
    ]
    assert first.card.uuid.startswith(("GPU-", "MIG-"))
    assert float(first.card.compute_capability) >= 3.5
    with ob.tensorflow.context(second).upload(np.zeros(1 << 20, np.float32)):
        assert ob.tensorflow.devices()[2].memory_used >= 4 << 20


def test_two_leases_share_a_card(ob):
    with ob.new_client() as other:
        before = ob.tensorflow.devices()[1].card
        tensors = [each.tensorflow.context("GPU:0").op("Neg", [1.0]) for each in (ob, other)]
        assert [tensor.numpy() for tensor in tensors] == [-1, -1]
        taken = ob.tensorflow.devices()[1].card.memory_used - before.memory_used
        assert taken < before.memory_total / 2


def test_a_model_runs_on_a_stream_of_the_gpu(ob, convnet):
    model, stream = ob.tensorflow.load(convnet.saved, device="GPU:0"), ob.tensorflow.stream("GPU:0")
    start = stream.record()
    logits = stream.download(stream.run(model, stream.upload(convnet.x))["output_0"])
    (end := stream.record()).wait()
    assert end.seconds_since(start) > 0
    np.testing.assert_allclose(logits.numpy(), convnet.y, atol=1e-2)
    report = model.placement(convnet.x)
    assert {op.device for op in report.ops if "Conv" in op.op} == {"/device:GPU:0"}
    assert any(copy.destination == "/device:GPU:0" for copy in report.copies)
