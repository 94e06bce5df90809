"""The task that takes pictures."""

import io
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice

import numpy as np
import torch
import transformers
from PIL import Image

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.wire.tensors import Array
from outboard_workers.core.runtime import pictures
from outboard_workers.pytorch.tasks.pretrained import network
from outboard_workers.pytorch.tasks.pretrained.files import ModelFiles
from outboard_workers.pytorch.tasks.pretrained.network import Pretrained
from outboard_workers.pytorch.tasks.task import Arrays, Budget, Pass

#: What a picture counts for in a budget of tokens: about a vision transformer's patches.
_PICTURE_TOKENS = 256


class ImageClassification(Pretrained):
    batch_size = 32

    def __init__(self, files: ModelFiles, labels: Sequence[str]) -> None:
        network.read_config(files)  # Its refusals say more.
        if not files.has_image_processor:
            raise InvalidModelError(
                "the model has no preprocessor_config.json, which says how to prepare a picture"
            )
        auto = transformers.AutoModelForImageClassification
        loaded = network.load_classifier(auto, files, labels)
        head = network.classes_of(loaded.model.config)
        super().__init__("image-classification", files, loaded, ["image"], head)
        # The other backend needs torchvision, and rounds differently.
        self._processor = transformers.AutoImageProcessor.from_pretrained(
            files.folder, backend="pil", **network.LOCAL
        )

    def encode(self, inputs: Arrays) -> Arrays:
        rows = list(self._pixels(inputs))
        if len({each.shape for each in rows}) > 1:
            raise InvalidArgumentError(
                "this model does not scale pictures to one size, so a training batch's must match"
            )
        return {"pixel_values": np.stack(rows)}

    def passes(self, inputs: Arrays, budget: Budget) -> Iterator[Pass]:
        start = 0
        for _, alike in groupby(self._pixels(inputs), np.shape):
            while rows := list(islice(alike, max(budget.tokens // _PICTURE_TOKENS, 1))):
                yield Pass(slice(start, start + len(rows)), {"pixel_values": np.stack(rows)})
                start += len(rows)

    def forward(self, encoded: Mapping[str, torch.Tensor]) -> torch.Tensor:
        logits: torch.Tensor = self.model(**encoded).logits
        return logits

    def examples(self) -> Sequence[Arrays]:
        random, side = np.random.default_rng(0), getattr(self.model.config, "image_size", 224)

        def picture(width: float) -> bytes:
            coarse = Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8))
            scale = width if self._processor.do_resize else 1
            height = side if isinstance(side, int) else side[0]
            coarse.resize((int(height * scale), height)).save(file := io.BytesIO(), "PNG")
            return file.getvalue()

        widths = ([1, 1], [1.5], [0.75, 0.75, 0.75])
        return [{"image": np.array(list(map(picture, each)), object)} for each in widths]

    def _pixels(self, inputs: Arrays) -> Iterator[Array]:
        """One at a time, since a decoded picture may be a thousand times its file."""
        for row, data in enumerate(inputs["image"]):
            image = pictures.decode(data, f"the picture in row {row}")
            pixels = self._processor(images=image)["pixel_values"][0]
            yield np.asarray(pixels, np.float32)
