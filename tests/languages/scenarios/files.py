"""The tiny models and data that the scenarios read."""

import numpy as np
import onnx

import outboard
from outboard.pytorch import layers
from tests.pytorch.tasks import tiny

_NET = """
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 3 dim: 4 } } }
layer { name: "dense" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 2 } }
layer { name: "norm" type: "BatchNorm" bottom: "y" top: "z" }
"""  # noqa: E501


def make_files(served, folder):
    addresses = {name: each.address for name, each in served.items()}
    with outboard.connect(**addresses, token=served["pytorch"].token) as ob:
        ob.pytorch.seed(0)
        hidden = [layers.Linear(out_features=8), layers.Activation(name="tanh")]
        for name in ("net", "other"):
            model = ob.pytorch.build(4, [*hidden, layers.Linear(out_features=3)])
            model.save(folder / f"{name}.bundle")
            model.to_onnx(folder / f"{name}.onnx")
            imported = ob.tensorflow.load(folder / f"{name}.onnx", input_shapes={"input": [3, 4]})
            imported.to_tflite(folder / f"{name}.tflite")
        lookup = ob.pytorch.build(2, [layers.Embedding(num_embeddings=3, embedding_dim=2)])
        lookup.save(folder / "lookup.bundle")
        net, weights = ob.caffe.load(_NET.encode()), np.linspace(-1, 1, 8).reshape(2, 4).tolist()
        net.set_params({"dense": [weights, [0.5, 0]], "norm": [[1, -1], [2, 3], [1]]})
        net.save(folder / "net.prototxt", folder / "net.caffemodel")
    external = {"save_as_external_data": True, "location": "split.onnx.data", "size_threshold": 0}
    onnx.save(onnx.load(folder / "net.onnx"), folder / "split.onnx", **external)
    _make_data(folder)


def _make_data(folder):
    for seed, name in enumerate(["cat/0", "cat/1", "dog/0", "dog/1"]):
        (path := folder / "pets" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(tiny.picture(seed=seed))
    (folder / "pets/.DS_Store").write_text("Not a picture")
    rows = (f"{20 + n},{('gold', 'basic')[n % 2]},{('no', 'yes')[n > 20]}\n" for n in range(40))
    (folder / "churn.csv").write_text("age,plan,churned\n" + "".join(rows))
    x = np.random.default_rng(0).normal(size=(64, 4))
    np.savez(folder / "arrays.npz", x=x, y=x[:, :3].argmax(axis=1))
    tiny.embedding(folder / "embedder")
    tiny.embedding(folder / "cached/snapshots/0abc")  # As in the hub's cache.
    (folder / "cached/refs").mkdir()
    (folder / "cached/refs/main").write_text("0abc")
    tiny.text_model(folder / "encoder")
    rows = (f"where is my refund {n},billing\nthe parcel is late {n},shipping\n" for n in range(20))
    (folder / "tickets.csv").write_text("body,team\n" + "".join(rows))
