"""A worker to be hostile to: with each role's token, a published model, and a memory cap."""

import io
import os
import secrets
import shutil
import zipfile
from pathlib import Path
from types import MappingProxyType

import numpy as np
import onnx.parser

from outboard import wire
from outboard_examples import make_caffe_net
from tests.hostile.rpcs import scripts
from tests.hostile.rpcs.scene import Scene
from tests.support import Raw, Served, shared
from tests.teams import write_tokens

OWNER_TOKEN, INFERENCE_TOKEN, USER_TOKEN = "sesame", "barley", "millet"
_LIMITS = ("--max-bytes", "256M", "--max-physical-bytes", "1500M", "--call-grace", "60")


class Stage(Served):
    headers = MappingProxyType({"authorization": f"Bearer {OWNER_TOKEN}"})

    def __init__(self, worker, folder, *flags):
        (published := folder / "models" / scripts.PUBLISHED / "1").mkdir(parents=True)
        #: By name. Those in the folder make up the published model.
        self.files = _MAKERS[worker](published)
        self.published = {path.name: path.read_bytes() for path in published.iterdir()}
        self.files |= self.published
        if worker in ("pytorch", "tensorflow"):
            self.files["model.onnx"] = _onnx()
        keys = (f"{prefix}test-{secrets.token_hex(8)}" for prefix in (wire.UPLOAD_KEY_PREFIX, ""))
        self.upload_memory, self.region = (Path(wire.SHARED_MEMORY_FOLDER, key) for key in keys)
        write_tokens(folder / "tokens.toml", team={"token": USER_TOKEN})
        super().__init__(
            worker,
            *("--tokens", folder / "tokens.toml"),
            *("--models", folder / "models", "--models-poll", 0, "--shared-memory", "--hub"),
            *_LIMITS,
            *flags,
            token=OWNER_TOKEN,
            env={"OUTBOARD_INFERENCE_TOKEN": INFERENCE_TOKEN, **_offline_hub(folder / "hub")},
        )
        for path in (self.upload_memory, self.region):
            path.write_bytes(bytes(1 << 16))
        self._log_read = 0

    def caller(self, **headers):
        """With the token, and no lease."""
        return Raw(self.address, **self.headers, **headers)

    def scene(self, script=scripts.everything):
        scene = Scene(self)
        script(scene, self)
        return scene

    def news(self):
        """What the worker has logged since this was last called."""
        with Path(self._log.name).open(errors="replace") as log:
            log.seek(self._log_read)
            news, self._log_read = log.read(), log.seek(0, os.SEEK_CUR)
        return news

    def stop(self):
        super().stop()
        self.upload_memory.unlink()
        self.region.unlink()


def _offline_hub(cache):
    """So that no changed name leaves this machine."""
    (snapshot := cache / "models--acme--net" / "snapshots" / scripts.COMMIT).mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):
        (snapshot / name).write_text("{}")
    # As the hub's client records that a model has no such file.
    (absent := snapshot.parent.with_name(".no_exist") / scripts.COMMIT).mkdir(parents=True)
    for name in ("modules.json", "tokenizer_config.json"):
        (absent / name).touch()
    return {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cache)}


def _pytorch(folder):
    import torch

    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU(), torch.nn.Linear(3, 3))
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(module, (torch.zeros(2, 4),), dynamic_shapes=batch)
    torch.export.save(program, folder / "model.pt2")
    return {}


def _tensorflow(folder):
    import tensorflow as tf

    module = tf.Module()
    module.w = tf.Variable(tf.ones([4, 3]), name="w")
    function = tf.function(lambda x: {"y": tf.nn.relu(x @ module.w)}, autograph=False)
    signature = function.get_concrete_function(tf.TensorSpec([None, 4], name="x"))
    tf.saved_model.save(module, str(saved := folder / "saved"), signature)
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as members:
        for path in sorted(saved.rglob("*")):
            members.write(path, path.relative_to(saved))
    shutil.rmtree(saved)
    (folder / "model.zip").write_bytes(archive.getvalue())
    with tf.Graph().as_default() as graph:
        tf.identity(tf.compat.v1.placeholder(tf.float32, [None, 4], "x") * 2, "y")
    return {"frozen.pb": graph.as_graph_def().SerializeToString()}


def _onnx():
    weights = onnx.numpy_helper.from_array(np.ones((4, 3), np.float32), "w")
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[N, 4] x) => (float[N, 3] y) { scores = MatMul(x, w)  y = Softmax(scores) }
    """)
    model.graph.initializer.append(weights)
    return model.SerializeToString()


def _tflite(folder):
    def model(name):
        return shared(f"tflite/models/{name}.tflite").read_bytes()

    (folder / "model.tflite").write_bytes(model("hello_world_float"))
    names = ("made_dynamic_batch", "made_multi_signature", "made_cond_if", "micro_speech_int8")
    return {name: model(name) for name in names}


def _caffe(folder):
    make_caffe_net.main(folder)
    return {}


_MAKERS = {"pytorch": _pytorch, "tensorflow": _tensorflow, "tflite": _tflite, "caffe": _caffe}
