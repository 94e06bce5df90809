"""Saves an edge finder as a SavedModel and as a .tflite file: ``python -m ... FOLDER``."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

SOBEL = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]], np.float32)


def main(folder: Path) -> None:
    model = tf.Module()
    model.filters = tf.Variable(np.stack([SOBEL, SOBEL.T], axis=-1)[:, :, None, :])

    def find_edges(image: Any) -> dict[str, Any]:
        slopes = tf.nn.conv2d(image, model.filters, strides=1, padding="VALID")
        strength = tf.sqrt(tf.reduce_sum(tf.square(slopes), axis=-1))
        return {"edges": strength / tf.reduce_max(strength)}

    image = tf.TensorSpec([1, None, None, 1], tf.float32, name="image")
    signature = tf.function(find_edges, autograph=False).get_concrete_function(image)
    saved = str(folder / "edges")
    tf.saved_model.save(model, saved, signatures=signature)
    (folder / "edges.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model(saved).convert())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
