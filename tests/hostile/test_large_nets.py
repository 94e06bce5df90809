"""Up to the limits, work on a Caffe net grows with its size, and not with the square of it."""

import pytest

from tests.caffe.nets import inputs, layer
from tests.hostile.limits import LIMITS
from tests.hostile.searching import Target

COUNT = LIMITS["Layers in a net"].value // 4
X = inputs(x=(1, 2))


@pytest.fixture
def caffe(workers):
    with Target(workers, "caffe") as target, target.capped() as leased:
        yield leased


def test_a_mistake_in_every_layer(caffe):
    text = X + "".join(
        layer("ReLU", "", f"typo{n}>blob{n}", extra=f"f{n}: 1") for n in range(COUNT)
    )
    assert len(caffe.check(text.encode())) == 2 * COUNT


def test_many_branches_at_once(caffe, tmp_path):
    starts = (layer("ReLU", "", f"x>a{n}") for n in range(COUNT))
    ends = (layer("ReLU", "", f"a{n}>b{n}") for n in range(COUNT))
    net = caffe.load("".join([X, *starts, *ends]).encode())
    net.draw(tmp_path / "net.svg")
    assert len(net.deploy().outputs) == COUNT


def test_many_inputs(caffe, tmp_path):
    names = [f"x{n}" for n in range(COUNT // 2)]
    text = inputs(**dict.fromkeys(names, (1, 2))) + layer("Eltwise", "", f"{' '.join(names)}>y")
    caffe.load(text.encode()).to_onnx(tmp_path / "net.onnx")
    assert (tmp_path / "net.onnx").stat().st_size


def test_many_unknown_fields(caffe):
    fields = " ".join(f"field{n}: 1" for n in range(5 * COUNT))
    assert len(caffe.diff(X.encode(), (X + fields).encode())) == 5 * COUNT
