import numpy as np
import pytest
import torch

from outboard.pytorch import AdamW
from tests.pytorch.conftest import images, seed_both, step_in_process

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.mark.parametrize("fused", [False, True])
def test_training_and_resuming_on_a_gpu(ob, workers, bundle, twin, tmp_path, fused):
    def make(client):
        model = client.pytorch.load(bundle, device="cuda:0")
        return client.pytorch.optimizer(model, AdamW(fused=fused))

    remote, direct = make(ob), torch.optim.AdamW(twin.cuda().parameters(), fused=fused)
    seed_both(ob)
    with workers.new_client() as other:
        for step in range(10):
            if step == 5:
                remote.save_checkpoint(tmp_path / "checkpoint")
                (remote := make(other)).load_checkpoint(tmp_path / "checkpoint")
            x, y = images(seed=step)
            loss = step_in_process(twin, direct, x.cuda(), y.cuda())
            assert remote.train_step(x, y, loss="cross_entropy").loss == pytest.approx(
                loss, rel=1e-3
            )


def test_resident_tensors_on_a_gpu(ob):
    tensor = ob.pytorch.place(np.arange(4, dtype=np.float32), device="cuda:0")
    tensor.view(2).fill(7)
    assert ob.pytorch.op("add", tensor, tensor).numpy().tolist() == [0, 2, 14, 14]


def test_modes_see_a_backward_pass_on_a_gpu(ob, bundle):
    model = ob.pytorch.load(bundle, device="cuda:0", autocast="bfloat16")
    with ob.pytorch.mode("trace") as trace:
        ob.pytorch.optimizer(model, AdamW()).train_step(*images(), loss="cross_entropy")
    assert any(op.phase == "backward" and op.module == "0" for op in trace.report().ops)
