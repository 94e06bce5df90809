"""Gathers the TensorFlow worker's operations."""

import tensorflow as tf

from outboard_workers.core.runtime.context import Runtime
from outboard_workers.tensorflow import devices
from outboard_workers.tensorflow.services import contexts, models, streams  # noqa: F401


def _start() -> None:
    # Soft placement would run work meant for a GPU on the CPU, without a word.
    tf.config.set_soft_device_placement(False)
    tf.get_logger().setLevel("ERROR")  # Below that, it reports each file that it saves.


RUNTIME = Runtime("tensorflow", tf.__version__, _start, devices=devices.list_devices)
