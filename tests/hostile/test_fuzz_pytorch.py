"""PyTorch's files: bundles and the archives in them, checkpoints, and weights."""

import io
import json
import warnings

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import outboard
from outboard.pytorch import Adam, layers, schedulers
from outboard_workers.pytorch.training import checkpoint
from tests.hostile.mutating import damaged_bytes, damaged_json, damaged_zip
from tests.hostile.packing import unzipped, zipped
from tests.hostile.searching import Target, attempted, search

X, Y = np.ones((4, 3), np.float32), np.zeros((4, 2), np.float32)


@pytest.fixture
def target(workers):
    with Target(workers, "pytorch") as pytorch:
        yield pytorch


def trainer(pytorch):
    model = pytorch.build(3, [layers.Linear(out_features=2)])
    return model, pytorch.optimizer(model, Adam(), scheduler=schedulers.StepLR(step_size=2))


@pytest.fixture
def saved(ob, tmp_path):
    """The path of a checkpoint."""
    _, optimizer = trainer(ob.pytorch)
    optimizer.train_step(X, Y, loss="mse_loss")
    optimizer.save_checkpoint(path := tmp_path / "checkpoint")
    return path


def test_models(workers, tmp_path):
    module = torch.nn.Linear(3, 2)
    outboard.pytorch.export(module, X, path := tmp_path / "bundle")
    bundle = unzipped(path.read_bytes())
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(module), script := io.BytesIO())
    export, script = unzipped(bundle["eval.pt2"]), unzipped(script.getvalue())

    def odd_archive(random):
        favourites = sorted(name for name in export if name.endswith(".json"))
        match random.randrange(4):
            case 0:
                return damaged_zip(random, bundle)
            case 1:
                return zipped({**bundle, "eval.pt2": damaged_zip(random, export, favourites)})
            case 2:
                return damaged_zip(random, export, favourites)
            case _:
                return damaged_zip(random, script)

    def exercise(pytorch, content):
        model = pytorch.load(content)
        attempted(model.state_dict)
        attempted(model.run, X)

    with Target(workers, "pytorch", native=True) as target:
        search(odd_archive, exercise, 40, target)


def test_weights(target, saved):
    whole = saved.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")

    def odd_weights(random):
        if random.random() < 0.3:
            return damaged_bytes(random, whole)
        header = json.loads(whole[8:end])
        if random.random() < 0.7:
            del header["__metadata__"]  # With its checksum.
        if random.random() < 0.3:
            entry = header[random.choice(sorted(header))]
            entry["dtype"] = random.choice(("I32", "U32", "F16", "C64", "BOOL", "F8_E4M3", "F4"))
        else:
            header = damaged_json(random, header)
        text = json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text + whole[end:]

    def exercise(pytorch, content):
        trainer(pytorch)[0].load_weights(content, strict=False)

    search(odd_weights, exercise, 120, target)


def test_checkpoints_whose_checksums_match(target, saved):
    """As another tool might write them. One that is refused changes nothing."""
    tensors = safetensors.torch.load_file(saved)
    with safetensors.safe_open(saved, "pt") as opened:
        metadata = opened.metadata()

    def odd_checkpoint(random):
        state = json.dumps(damaged_json(random, json.loads(metadata["outboard.state"])))
        signed = {"outboard.state": state, "outboard.sha256": checkpoint._digest(state, tensors)}
        return safetensors.torch.save(tensors, metadata | signed)

    def exercise(pytorch, content):
        model, optimizer = trainer(pytorch)
        before = model.state_dict()
        try:
            optimizer.load_checkpoint(content)
        except outboard.errors.InvalidCheckpointError:
            np.testing.assert_equal(model.state_dict(), before)
            raise
        optimizer.state()
        attempted(optimizer.train_step, X, Y, loss="mse_loss")
        optimizer.save_checkpoint(saved.with_name("again"))

    search(odd_checkpoint, exercise, 120, target)
