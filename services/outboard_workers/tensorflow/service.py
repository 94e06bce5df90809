"""Gathers the TensorFlow worker's operations."""

import tensorflow as tf

from outboard_workers.core.runtime.context import Runtime
from outboard_workers.tensorflow.base.devices import GPUS, limit_gpus, list_devices
from outboard_workers.tensorflow.rpc import devices, models, streams  # noqa: F401


def _start() -> None:
    # Soft placement would run work meant for a GPU on the CPU, without a word.
    tf.config.set_soft_device_placement(False)
    tf.get_logger().setLevel("ERROR")  # Below that, it reports each file that it saves.
    limit_gpus()


RUNTIME = Runtime("tensorflow", tf.__version__, _start, devices=list_devices, gpus=GPUS)
