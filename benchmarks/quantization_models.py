"""The models that quantization is measured on, and real inputs for them.

Each has two sets of inputs, from different photographs or sentences: one to calibrate on, and one
to judge by.
"""

import re
import warnings
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.nn import functional

from outboard.wire.tensors import Array

MINILM, TOKENS = "Xenova/all-MiniLM-L6-v2", 48
_SKIMAGE, _SKLEARN = files("skimage") / "data", files("sklearn") / "datasets/images"
CALIBRATION_PHOTOS = (
    _SKLEARN / "china.jpg",
    *(_SKIMAGE / name for name in ("coffee.png", "camera.png", "rocket.jpg", "coins.png")),
)
TEST_PHOTOS = (
    _SKLEARN / "flower.jpg",
    *(_SKIMAGE / name for name in ("astronaut.png", "chelsea.png", "motorcycle_left.png")),
)


class MobileNetV3(torch.nn.Module):
    """timm's mobilenetv3_small_100, which would otherwise bring torchvision with it."""

    def __init__(self) -> None:
        super().__init__()
        path = hf_hub_download("timm/mobilenetv3_small_100.lamb_in1k", "model.safetensors")
        self.weights = load_file(path)

    def forward(self, x: Any) -> Any:
        weights = self.weights
        x = functional.hardswish(self._conv(x, "conv_stem", "bn1", stride=2))
        x = functional.relu(self._conv(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1", stride=2))
        x = self._conv(self._excite(x, "blocks.0.0"), "blocks.0.0.conv_pw", "blocks.0.0.bn2")
        for stage, count in enumerate((2, 3, 2, 3), 1):
            act = functional.relu if stage == 1 else functional.hardswish
            for index in range(count):
                name, stride = f"blocks.{stage}.{index}", 1 if index or stage == 3 else 2
                y = act(self._conv(x, f"{name}.conv_pw", f"{name}.bn1"))
                y = act(self._conv(y, f"{name}.conv_dw", f"{name}.bn2", stride))
                y = self._excite(y, name) if stage > 1 else y
                y = self._conv(y, f"{name}.conv_pwl", f"{name}.bn3")
                x = x + y if index else y
        x = functional.hardswish(self._conv(x, "blocks.5.0.conv", "blocks.5.0.bn1"))
        x = functional.hardswish(self._conv(functional.adaptive_avg_pool2d(x, 1), "conv_head"))
        return functional.linear(
            x.flatten(1), weights["classifier.weight"], weights["classifier.bias"]
        )

    def _conv(self, x: Any, name: str, norm: str = "", stride: int = 1) -> Any:
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        groups = len(weight) if name.endswith("dw") else 1
        x = functional.conv2d(x, weight, bias, stride, int(weight.shape[-1]) // 2, groups=groups)
        if not norm:
            return x
        parts = ("running_mean", "running_var", "weight", "bias")
        mean, variance, scale, shift = (self.weights[f"{norm}.{part}"] for part in parts)
        return functional.batch_norm(x, mean, variance, scale, shift)

    def _excite(self, x: Any, block: str) -> Any:
        gate = functional.relu(self._conv(x.mean((2, 3), keepdim=True), f"{block}.se.conv_reduce"))
        return x * functional.hardsigmoid(self._conv(gate, f"{block}.se.conv_expand"))


def write_mobilenet(path: Path) -> None:
    example = (torch.zeros(1, 3, 224, 224),)
    with warnings.catch_warnings(action="ignore"):  # Of sizes that the trace takes as constants.
        torch.onnx.export(MobileNetV3().eval(), example, path, input_names=["x"], dynamo=False)


def crops(photos: Sequence[Any], count: int, side: int) -> Array:
    """Seeded square crops, as NCHW RGB from 0 to 255."""
    random, images = np.random.default_rng(0), [Image.open(each).convert("RGB") for each in photos]
    made = []
    for index in range(count):
        image = images[index % len(images)]
        size = int(min(image.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(whole - size + 1)) for whole in image.size)
        made.append(image.crop((left, top, left + size, top + size)).resize((side, side)))
    return np.array([*map(np.asarray, made)], np.float32).transpose(0, 3, 1, 2).copy()


def imagenet_crops(photos: Sequence[Any], count: int) -> Array:
    mean, deviation = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))
    return np.asarray((crops(photos, count, 224) / 255 - mean) / deviation, np.float32)


def yolox_crops(photos: Sequence[Any], count: int) -> Array:
    return np.ascontiguousarray(crops(photos, count, 416)[:, ::-1])


def sentences(count: int, held_out: bool) -> dict[str, Array]:
    """Sentences of Python's reference manual, tokenized and padded."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,200}\.", text)))[held_out::2]
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    encoded = tokenizer.encode_batch(found[:: len(found) // count][:count])
    return {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
        "token_type_ids": np.array([each.type_ids for each in encoded]),
    }
