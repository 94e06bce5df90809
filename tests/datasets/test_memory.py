"""A data set that is larger than a process's memory."""

import numpy as np
import pytest

import outboard

pytestmark = pytest.mark.large

CAP = 600 << 20


def write_table(path):
    """Long cells make it large, and quick to train on."""
    path = path.with_suffix(".csv")
    with path.open("w") as file:
        file.write("x,remark,label\n")
        for row in range(CAP // 8000 + 1000):
            file.write(f"{row % 100},{'ab'[row % 3 == 0] * 8000},{row % 100 < 50}\n")
    return path


def write_arrays(path):
    y = np.arange(CAP // 16_000 + 1000) % 2
    np.savez(path, x=np.broadcast_to(np.float32(y - 0.5)[:, None], (len(y), 4000)), y=y)
    return path.with_suffix(".npz")


@pytest.fixture(scope="module")
def capped():
    limits = {"OUTBOARD_MAX_PHYSICAL_BYTES": str(CAP), "OUTBOARD_MAX_BYTES": "100M"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in limits.items():
            patch.setenv(name, value)
        with outboard.local("pytorch") as ob:
            yield ob.pytorch


@pytest.mark.parametrize("write", [write_table, write_arrays])
def test_it_uploads_and_trains(capped, tmp_path, write):
    path, model = write(tmp_path / "data"), None
    assert path.stat().st_size > capped.memory().quota.max_physical_bytes == CAP
    data = capped.dataset(path)
    path.unlink()
    assert data.info.size_bytes > CAP
    if data.kind == "arrays":
        with capped.build(4000, [outboard.pytorch.layers.Linear(out_features=2)]) as net:
            net.save(model := tmp_path / "net.bundle")
    job = capped.submit(
        data.kind, data=data, model=model, epochs=1, batch_size=256, validation=0.05
    )
    status = job.wait()
    assert (status.state, status.validation.accuracy > 0.95) == ("succeeded", True), status
    data.delete()
