"""Triton's repositories and configs, as they are."""

import json
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from outboard.errors import InvalidArgumentError
from outboard.inference.v1 import inference_pb2 as pb
from outboard_workers.serving.front import triton
from outboard_workers.serving.front.settings import Config
from tests.serving.conftest import states
from tests.support import Raw, fails

CONFIG = """# Scales a difference.
name: "scaled"
platform: "pytorch_libtorch"
max_batch_size: 8
input [
  { name: "INPUT__1", data_type: TYPE_FP32, dims: [ 2 ] },
  { name: "INPUT__0" data_type: TYPE_FP32 dims: 2 format: FORMAT_NHWC }
]
output { name: 'OUTPUT__0'; data_type: TYPE_FP32; dims: [2] }
version_policy: { specific: { versions: [1, 2] } }
instance_group [ { count: 2 kind: KIND_CPU } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 500 }
model_warmup [ { name: "zeros" inputs < key: "x" value { zero_data: true } > } ]
parameters: { key: "INFERENCE_MODE" value: { string_value: "true" } }
"""
IGNORED = (
    "input.format, dynamic_batching.preferred_batch_size, model_warmup, parameters.INFERENCE_MODE"
)


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, a, b):
        return (a - b) * self.factor


def test_a_repository_is_served_as_its_configs_say(serve, shelf):
    shelf.put("scaled/config.pbtxt", CONFIG.encode())
    for version in (1, 2, 3):
        (folder := shelf.folder / f"scaled/{version}").mkdir()
        with warnings.catch_warnings(action="ignore"):
            torch.jit.save(torch.jit.script(Scaled(version)), folder / "model.pt")
    shelf.put("scripted/config.pbtxt", b'backend: "python"')
    shelf.put("scripted/1/weights.pt", b"")
    shelf.put("pipeline/config.pbtxt", b'platform: "ensemble" ensemble_scheduling { step [] }')
    shelf.put("theirs/config.pbtxt", b'platform: "tensorflow_savedmodel"')
    shelf.put("theirs/1/model.savedmodel/saved_model.pb", b"")
    worker = serve("pytorch", "--models", shelf.folder)
    with worker.connect() as ob, Raw(worker.address) as raw:
        note = f"config.pbtxt sets what is not offered: {IGNORED}"
        lacks = "config.pbtxt asks for the backend '{}', which is not offered".format
        assert states(ob.pytorch) == {
            ("scaled", "1"): ("READY", note),
            ("scaled", "2"): ("READY", note),
            ("scripted", ""): ("UNAVAILABLE", lacks("python")),
            ("pipeline", ""): ("UNAVAILABLE", lacks("ensemble")),
        }
        model = ob.pytorch.published("scaled")
        inputs = {"INPUT__1": np.float32([[1, 2]]), "INPUT__0": np.float32([[10, 10]])}
        assert model.run(inputs, "OUTPUT__0")["OUTPUT__0"].tolist() == [[18, 16]]
        config = raw.call(pb.ModelConfigRequest(name="scaled")).config
        assert (config.max_batch_size, config.instance_group[0].count) == (8, 2)
        assert config.dynamic_batching.max_queue_delay_microseconds == 500

        def load(**changes):
            text = {"string_param": json.dumps(changes)}
            raw.call(
                pb.RepositoryModelLoadRequest(model_name="scaled", parameters={"config": text})
            )

        with pytest.raises(Exception, match="cuda:99"):
            load(instance_group=[{"kind": "KIND_GPU", "gpus": [99]}])
        assert model.info().versions == (1, 2)
        assert states(ob.pytorch)["scaled", "2"] == ("READY", note)
        ports = [{"name": name, "data_type": "TYPE_FP32", "dims": [2]} for name in "ab"]
        load(max_batch_size=4, input=ports, version_policy={"latest": {"num_versions": 1}})
        assert model.info().versions == (3,)
        config = raw.call(pb.ModelConfigRequest(name="scaled")).config
        assert (config.max_batch_size, config.HasField("dynamic_batching")) == (4, False)
        with fails("MODEL_NOT_READY", "python"):
            ob.pytorch.published("scripted").run(inputs)


def test_text_and_json_say_the_same(tmp_path):
    (path := tmp_path / "config.pbtxt").write_text(
        'version_policy { all {} } instance_group { kind: KIND_GPU gpus: 1 } input { name: "t" '
        "data_type: TYPE_STRING dims: -1 } "
        "sequence_batching { max_sequence_idle_microseconds: 500000 }"
        'parameters { key: "TF_SIGNATURE_DEF" value { string_value: "embed" } }',
        "utf-16",
    )
    values = {
        "versionPolicy": {"all": {}},
        "instance_group": [{"kind": "KIND_GPU", "gpus": [1], "passive": False, "profile": []}],
        "input": [{"name": "t", "data_type": "TYPE_STRING", "dims": ["-1"]}],
        "sequence_batching": {"max_sequence_idle_microseconds": 500_000},
        "parameters": {"TF_SIGNATURE_DEF": {"string_value": "embed"}},
    }
    config = triton.read(path, "tensorflow")
    assert config == triton.override(Config(), json.dumps(values), "tensorflow")
    given = config.settings
    assert (given.versions, given.device, given.signature) == (64, "gpu:1", "embed")
    assert (given.sequence_idle_seconds, given.inputs["t"].shape, config.ignored) == (0.5, [-1], "")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('name: "a"\ninput [ { name: }', "2:17"),
        ("version_policy { latest {", "Expected identifier"),
        ("max_batch_size: many", "max_batch_size"),
        ("max_batch_size: 1 max_batch_size: 2", "max_batch_size"),
        ("instance_group { kind: KIND_TPU }", "KIND_TPU"),
        ("instance_group { count: 1000 }", "instances must be"),
        ("a {" * 5000, "recursion"),
    ],
    ids=range(7),
)
def test_a_wrong_config_names_its_cause(tmp_path, text, cause):
    (path := tmp_path / "config.pbtxt").write_text(text)
    with pytest.raises(InvalidArgumentError, match=f"config.pbtxt cannot be used: .*{cause}"):
        triton.read(path, "pytorch")
