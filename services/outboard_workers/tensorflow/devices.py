"""TensorFlow's logical devices, by name."""

import tensorflow as tf

from outboard.errors import DeviceNotFoundError
from outboard.tensorflow.v1.tensorflow_pb2 import Device


def list_devices() -> list[Device]:
    devices = []
    for device in tf.config.list_logical_devices():
        index = tf.DeviceSpec.from_string(device.name).device_index
        gpu_id = index if device.device_type == "GPU" else -1
        devices.append(Device(name=device.name, type=device.device_type, gpu_id=gpu_id))
    return sorted(devices, key=lambda device: device.type != "CPU")


def find_device(name: str) -> Device:
    """Takes "/device:GPU:0", "/gpu:0", "GPU:0" or "GPU". An empty name is the first CPU."""
    short = (name or "CPU").upper().rpartition("/")[2].removeprefix("DEVICE:")
    devices = list_devices()
    for device in devices:
        if device.name.removeprefix("/device:") in (short, f"{short}:0"):
            return device
    raise DeviceNotFoundError(
        f"there is no device {name!r}; this worker has {', '.join(d.name for d in devices)}"
    )
