import io

import numpy as np
import pytest
import torch
from torch import nn

import outboard


def exported(module, *example, dynamic=True, **keywords):
    """The bytes of a .pt2 file, with a dynamic first dimension."""
    shapes = [{0: torch.export.Dim.DYNAMIC} for _ in example] if dynamic else None
    program = torch.export.export(module, example, keywords, dynamic_shapes=shapes)
    torch.export.save(program, buffer := io.BytesIO())
    return buffer.getvalue()


def convnet():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(64, 3),
    )


def images(count=8, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randn(count, 1, 6, 6, generator=random), torch.randint(
        3, (count,), generator=random
    )


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """The path of an exported ``convnet``, whose weights ``twin`` has too."""
    torch.manual_seed(0)
    outboard.pytorch.export(
        convnet(), images()[0], path := tmp_path_factory.mktemp("bundle") / "net"
    )
    return path


@pytest.fixture
def twin():
    torch.manual_seed(0)
    return convnet()


def seed_both(ob, seed=1):
    ob.pytorch.seed(seed)
    torch.manual_seed(seed)


def step_in_process(module, optimizer, x, y, loss=nn.functional.cross_entropy):
    def closure():
        optimizer.zero_grad()
        (value := loss(module(x), y)).backward()
        return value

    return optimizer.step(closure).item()


def assert_same_weights(model, module):
    theirs = module.state_dict()
    np.testing.assert_equal(model.state_dict(), {name: np.asarray(v) for name, v in theirs.items()})
