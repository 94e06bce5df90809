"""Writes the tutorial's Caffe net, solver and pictures: ``python -m ... FOLDER``."""

import sys
from pathlib import Path

import numpy as np

from outboard.wire.tensors import Array
from outboard_examples import make_caffe_net

SIDE, WIDTHS, OLD_CLASSES = 32, (3, 16, 32, 32), 1000
INPUT = f'name: "Legacy"\ninput: "data"\ninput_shape {{ dim: [1, 3, {SIDE}, {SIDE}] }}\n'
BLOCK = """\
layer {{
  name: "conv{n}" type: "Convolution" bottom: "{bottom}" top: "conv{n}"
  convolution_param {{ num_output: {width} kernel_size: 3 stride: 2 pad: 1 bias_term: false }}
}}
layer {{
  name: "bn{n}" type: "BatchNorm" bottom: "conv{n}" top: "conv{n}"
  batch_norm_param {{ moving_average_fraction: 0.9 }}
}}
layer {{
  name: "scale{n}" type: "Scale" bottom: "conv{n}" top: "conv{n}"
  param {{ decay_mult: 0 }} param {{ decay_mult: 0 }}
  scale_param {{ bias_term: true }}
}}
layer {{ name: "relu{n}" type: "ReLU" bottom: "conv{n}" top: "conv{n}" }}
"""
HEAD = f"""\
layer {{
  name: "pool" type: "Pooling" bottom: "conv3" top: "pool"
  pooling_param {{ pool: AVE global_pooling: true }}
}}
layer {{
  name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
  param {{ lr_mult: 1 }} param {{ lr_mult: 2 decay_mult: 0 }}
  inner_product_param {{ num_output: {OLD_CLASSES} }}
}}
layer {{ name: "prob" type: "Softmax" bottom: "fc" top: "prob" }}
"""
SOLVER = """\
base_lr: 0.1
momentum: 0.9
weight_decay: 0.0005
lr_policy: "step"
stepsize: 200
gamma: 0.1
max_iter: 256
"""


def write_net(folder: Path, random: np.random.Generator) -> None:
    """It stands in for a net of yours, so its weights are random."""
    prototxt, bottom = INPUT, "data"
    blobs = {"fc": [random.normal(0, 0.1, (OLD_CLASSES, WIDTHS[-1])), np.zeros(OLD_CLASSES)]}
    for n, width in enumerate(WIDTHS[1:], 1):
        prototxt += BLOCK.format(n=n, bottom=bottom, width=width)
        bottom = f"conv{n}"
        blobs[bottom] = [random.normal(0, 0.1, (width, WIDTHS[n - 1], 3, 3))]
        blobs[f"bn{n}"] = [np.zeros(width), np.ones(width), np.ones(1)]
        blobs[f"scale{n}"] = [np.ones(width), np.zeros(width)]
    make_caffe_net.write(prototxt + HEAD, blobs, folder)


def pictures(count: int, random: np.random.Generator) -> tuple[Array, Array]:
    """Discs, squares and crosses, of any size, place and colour, on noise."""
    labels = random.integers(3, size=count)
    centres, radius = random.uniform(11, 21, (2, count, 1, 1)), random.uniform(6, 10, (count, 1, 1))
    down, across = np.abs(np.mgrid[:SIDE, :SIDE][:, None] - centres) / radius
    square = np.maximum(down, across) < 1
    shapes = [np.hypot(down, across) < 1, square, square & (np.minimum(down, across) < 0.3)]
    masks = np.choose(labels[:, None, None], shapes)[:, None]
    images = masks * random.uniform(0.5, 1, (count, 3, 1, 1))
    return (images + random.normal(0, 0.1, images.shape)).astype(np.float32), labels


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    write_net(folder, random)
    (folder / "solver.prototxt").write_text(SOLVER)
    for name, count in (("train", 1024), ("test", 256)):
        images, labels = pictures(count, random)
        np.savez(folder / f"{name}.npz", data=images, y=labels)
    np.save(folder / "samples.npy", pictures(64, random)[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
