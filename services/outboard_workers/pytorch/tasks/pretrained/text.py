"""The tasks that take text."""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from outboard.errors import InvalidModelError, UnsupportedError
from outboard_workers.pytorch.tasks.heads import Activation, Head, Score
from outboard_workers.pytorch.tasks.pretrained import network, pooling, sentence_config
from outboard_workers.pytorch.tasks.pretrained.files import WEIGHTS, ModelFiles
from outboard_workers.pytorch.tasks.pretrained.network import Network, Pretrained
from outboard_workers.pytorch.tasks.pretrained.sentence_config import TextOptions
from outboard_workers.pytorch.tasks.pretrained.tokenizing import Tokenizer, by_length
from outboard_workers.pytorch.tasks.task import Arrays, Budget, Pass, row_count

#: The rows that are tokenized and sorted at a time, which bounds the memory of a large request.
_WINDOW_ROWS = 4096
_SENTENCE = "Where is my refund? The parcel came back to you on 3 May, and nobody has written. "
#: Of the largest value. Rounding stays well below it.
_PADDING_TOLERANCE = 2e-5


class _Text(Pretrained):
    counts_tokens = True

    def __init__(
        self,
        name: str,
        files: ModelFiles,
        loaded: Network,
        options: TextOptions,
        head: Head,
        inputs: Sequence[str] = ("text",),
    ) -> None:
        super().__init__(name, files, loaded, inputs, head)
        self._tokenizer = Tokenizer(files, self.model, options)
        self._takes = set(inspect.signature(self.model.forward).parameters)
        self._may_pad: bool | None = None
        self.properties = {"max_tokens": str(self._tokenizer.max_tokens)}
        if options.prompts:
            self.properties["prompts"] = json.dumps(options.prompts)

    def encode(self, inputs: Arrays) -> Arrays:
        tokens = self._tokenizer(self._columns(inputs, slice(None)))
        left = self._tokenizer.pads_left and not self._may_pad
        return self._tokenizer.pad(tokens, range(row_count(inputs)), left)

    def passes(self, inputs: Arrays, budget: Budget) -> Iterator[Pass]:
        for start in range(0, row_count(inputs), _WINDOW_ROWS):
            found = self._tokenizer(
                self._columns(inputs, slice(start, start + _WINDOW_ROWS)), start
            )
            lengths = list(map(len, found["input_ids"]))
            for rows in by_length(lengths, budget if self._may_pad else budget._replace(padding=0)):
                counts = [lengths[row] for row in rows]
                yield Pass(np.add(rows, start), self._tokenizer.pad(found, rows), counts)

    def examples(self) -> Sequence[Arrays]:
        words = _SENTENCE.split()
        usual = [" ".join(words[:count]) for count in (12, 11, 11, 10, 9, 9, 8, 6)]
        longest = _SENTENCE * (min(self._tokenizer.max_tokens, 1024) // len(words) + 1)
        return [self._rows(texts) for texts in (usual, ["Yes"], [longest], [_SENTENCE * 2] * 3)]

    def _columns(self, inputs: Arrays, rows: slice) -> Arrays:
        return {spec.name: inputs[spec.name][rows] for spec in self.inputs}

    def _rows(self, texts: Sequence[str]) -> Arrays:
        column = np.array([text.encode() for text in texts], object)
        return {spec.name: column for spec in self.inputs}

    def _call(self, encoded: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        given = {name: value for name, value in encoded.items() if name in self._takes}
        outputs: Mapping[str, torch.Tensor] = self.model(**given)
        return outputs

    def _try_padding(self) -> torch.Size:
        """Some networks, such as FNet and XLNet, answer otherwise for a row that is padded. Their
        rows run only beside others of the same length. Returns the shape of a row's values."""
        tokens = self._tokenizer(self._rows(["Yes", _SENTENCE]))
        with torch.no_grad():
            alone, padded = (
                self._forward(self._tokenizer.pad(tokens, r))[0] for r in ([0], [0, 1])
            )
        self._may_pad = bool((alone - padded).abs().max() <= _PADDING_TOLERANCE * alone.abs().max())
        return alone.shape


class TextClassification(_Text):
    def __init__(self, files: ModelFiles, labels: Sequence[str]) -> None:
        _refuse_pictures(files)
        sentence_config.forget_library(files)
        auto = transformers.AutoModelForSequenceClassification
        loaded = network.load_classifier(auto, files, labels)
        head = network.classes_of(loaded.model.config)
        super().__init__("text-classification", files, loaded, TextOptions(), head)
        self._try_padding()

    def forward(self, encoded: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self._call(encoded)["logits"]


class Rerank(_Text):
    def __init__(self, files: ModelFiles) -> None:
        _refuse_pictures(files)
        options = sentence_config.text_options(files, "CrossEncoder")
        if extra := files.modules[1:]:
            kind = sentence_config.class_name(extra[0])
            raise UnsupportedError(f"a reranker with a {kind} module cannot be loaded")
        loaded = network.load_classifier(transformers.AutoModelForSequenceClassification, files, ())
        if (count := loaded.model.config.num_labels) != 1:
            raise InvalidModelError(f"a reranker gives one score, and this model gives {count}")
        head = Score(_rerank_activation(files))
        super().__init__("rerank", files, loaded, options, head, ("query", "text"))
        self.properties = {**self.properties, "activation": head.activation}
        self._try_padding()

    def forward(self, encoded: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self._call(encoded)["logits"].squeeze(-1)


class Embedding(_Text):
    def __init__(self, files: ModelFiles) -> None:
        _refuse_pictures(files)
        options = sentence_config.text_options(files, "SentenceTransformer")
        loaded = network.load_encoder(files)
        super().__init__("embedding", files, loaded, options, Head("embedding"))
        if not files.modules:
            pooling.describe_default(files, self.model.config.hidden_size)
        self._pooling = pooling.Pooling(files, self._tokenizer.prompt_tokens()).eval()
        self.module.add_module("pooling", self._pooling)
        self.outputs[0].shape.extend(self._try_padding())

    def forward(self, encoded: Mapping[str, torch.Tensor]) -> torch.Tensor:
        states = self._call(encoded)["last_hidden_state"]
        embeddings: torch.Tensor = self._pooling(states, encoded["attention_mask"])
        return embeddings

    def head_parameters(self) -> list[str]:
        return [name for name, _ in self._pooling.named_parameters("pooling")]

    def save(self, folder: Path) -> None:
        self._save(
            folder, {n: v for n, v in self.weights().items() if not n.startswith("pooling.")}
        )
        for path, layer in zip(self._pooling.paths, self._pooling.layers, strict=True):
            if state := layer.state_dict():
                save_file(state, folder / path / WEIGHTS)


def _refuse_pictures(files: ModelFiles) -> None:
    if files.has_image_processor and not any("tokenizer" in name for name in files.settings):
        raise InvalidModelError("this model takes pictures, and the task takes text")


def _rerank_activation(files: ModelFiles) -> Activation:
    """From the first of the places where sentence-transformers has kept it."""
    path = (
        files.json(sentence_config.LIBRARY_CONFIG).get("activation_fn")
        or (files.config.get("sentence_transformers") or {}).get("activation_fn")
        or files.config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    if isinstance(activation := pooling.activation_named(path), torch.nn.Sigmoid):
        return "sigmoid"
    if isinstance(activation, torch.nn.Identity):
        return "none"
    raise UnsupportedError(f"a reranker's activation is Sigmoid or Identity, and not {path!r}")
