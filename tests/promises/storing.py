"""Writes a small file of each stored format: ``python -m tests.promises.storing NEW_FOLDER``.

Run it when a format's version changes. What is in ``stored/`` is never written again.
"""

import sys
from pathlib import Path

import numpy as np

import outboard
from outboard.pytorch import AdamW, Group, schedulers

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(8, 4)).astype(np.float32), RANDOM.integers(3, size=8)


def optimizer_of(ob, model):
    return ob.pytorch.optimizer(
        model,
        AdamW(lr=0.05),
        groups=[Group("*.bias", AdamW(weight_decay=0))],
        scheduler=schedulers.ExponentialLR(gamma=0.9),
        accumulate=2,
    )


def train(optimizer, steps):
    for _ in range(steps):
        optimizer.train_step(X, Y, loss="cross_entropy")


def store_pytorch(ob, folder):
    import torch
    import torch.fx.config

    torch.manual_seed(0)
    torch.fx.config.do_not_emit_stack_traces = True  # They name the paths of a machine.
    layers = torch.nn.Linear(4, 6, bias=False), torch.nn.BatchNorm1d(6), torch.nn.Dropout(0.25)
    module = torch.nn.Sequential(*layers, torch.nn.Linear(6, 3))
    outboard.pytorch.export(module, X, folder / "model.bundle")
    model = ob.pytorch.load(folder / "model.bundle")
    train(optimizer := optimizer_of(ob, model), 5)  # It stops with gradients half accumulated.
    optimizer.save_checkpoint(folder / "checkpoint.safetensors")
    train(optimizer, 3)
    resumed = {f"resumed/{name}": array for name, array in model.state_dict().items()}
    return {"bundle": module.eval()(torch.from_numpy(X)).detach().numpy(), **resumed}


def store_onnx_bundle(ob, folder):
    from tests.pytorch.onnx_models import written

    file = written("y = Mul(x, two)", {"x": X.shape}, two=2.0)
    ob.pytorch.load(file).save(folder / "onnx.bundle")


def store_pieces(ob, folder):
    import tensorflow as tf

    first, second = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((4, 6), (6, 3)))
    function = tf.function(lambda x: tf.tanh(x @ first) @ second, autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec(X.shape, name="x"))
    content = tf.lite.TFLiteConverter.from_concrete_functions([traced], function).convert()
    ob.tflite.load(content).partition(exclude_ops=["TANH"]).split().save(folder / "pieces")
    return {"pieces": np.tanh(X @ first) @ second}


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir(parents=True)
    with outboard.local("pytorch", "tflite") as client:
        results = store_pytorch(client, target) | store_pieces(client, target)
        store_onnx_bundle(client, target)
    np.savez(target / "expected.npz", **results)
