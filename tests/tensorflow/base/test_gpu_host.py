"""What would differ on a host with a GPU, with stand-ins for TensorFlow's list of them."""

import zipfile

import keras
import pytest
import tensorflow as tf

from outboard.errors import InvalidArgumentError
from outboard.tensorflow.v1.devices_pb2 import ConfigureDevicesRequest
from outboard.v1.device_pb2 import Card
from outboard_workers.tensorflow.base import devices
from outboard_workers.tensorflow.formats import keras as keras_files
from outboard_workers.tensorflow.model import signature_export


@pytest.mark.large
def test_recurrent_layers_are_traced_and_verified_for_the_cpu(tmp_path, monkeypatch):
    both_ways = keras.layers.Bidirectional(keras.layers.LSTM(2, return_sequences=True))
    inner = keras.Sequential([keras.Input((3, 4)), keras.layers.GRU(2)])
    keras.Sequential([keras.Input((3, 2), 1), both_ways, inner]).save(tmp_path / "net.keras")
    with zipfile.ZipFile(tmp_path / "net.keras") as archive:
        archive.extractall(tmp_path / "unpacked")
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    keras_files.export(tmp_path / "unpacked", saved := tmp_path / "saved", lambda _: None)
    assert b"CudnnRNN" not in (saved / "saved_model.pb").read_bytes()

    configs, session = [], tf.compat.v1.Session
    monkeypatch.setattr(
        tf.compat.v1, "Session", lambda config: configs.append(config) or session(config=config)
    )
    with signature_export.opened(saved, "serving_default"):
        assert dict(configs[0].device_count)["GPU"] == 0


def test_a_lease_stays_within_the_workers_limit(monkeypatch):
    def limits(*gpus):
        return devices._gpu_limits(ConfigureDevicesRequest(gpus=gpus))

    monkeypatch.setattr(devices, "_cards", lambda: [Card(memory_total=1000 << 20), Card()])
    assert limits() == {0: [900], 1: []}
    monkeypatch.setenv("OUTBOARD_MAX_GPU_BYTES", str(500 << 20))
    assert limits() == {0: [500], 1: [500]}
    assert limits({"gpu_id": 1, "memory_limits": ["200M", "300M"]}) == {1: [200, 300]}
    with pytest.raises(InvalidArgumentError, match="500M that --max-gpu-bytes allows"):
        limits({"gpu_id": 0, "memory_limits": ["300M", "300M"]})


def test_tf32_is_off_only_while_results_are_compared():
    with devices.GPUS.full_precision():
        assert not tf.config.experimental.tensor_float_32_execution_enabled()
    assert tf.config.experimental.tensor_float_32_execution_enabled()
