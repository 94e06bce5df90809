"""Hugging Face models, through transformers. Importing this package imports that."""

from collections.abc import Callable, Sequence
from pathlib import Path

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.wire.pretrained import POSSIBLE_TASK
from outboard_workers.core.common.inputs import choose, listing
from outboard_workers.pytorch.tasks.pretrained.files import ModelFiles
from outboard_workers.pytorch.tasks.pretrained.images import ImageClassification
from outboard_workers.pytorch.tasks.pretrained.network import Pretrained, read_config
from outboard_workers.pytorch.tasks.pretrained.sentence_config import library_model_type
from outboard_workers.pytorch.tasks.pretrained.text import Embedding, Rerank, TextClassification

_CLASSIFIERS: dict[str, Callable[[ModelFiles, Sequence[str]], Pretrained]] = {
    "text-classification": TextClassification,
    "image-classification": ImageClassification,
}
_OTHERS: dict[str, Callable[[ModelFiles], Pretrained]] = {"embedding": Embedding, "rerank": Rerank}
_NAMES = dict.fromkeys(sorted([*_CLASSIFIERS, *_OTHERS]))


def open_task(folder: Path, name: str, labels: Sequence[str] = (), lora: int = 0) -> Pretrained:
    """With no ``name``, the task that the files settle. Nothing reads the folder afterwards."""
    if name:
        choose(_NAMES, name, "task")
    with ModelFiles(folder) as files:
        name = name or _inferred(files, bool(labels))
        if labels and name in _OTHERS:
            raise InvalidArgumentError(f"labels are for classification, and the task is {name}")
        task = _OTHERS[name](files) if name in _OTHERS else _CLASSIFIERS[name](files, labels)
    if lora:
        task.add_adapters(lora)
    return task


def _inferred(files: ModelFiles, has_labels: bool) -> str:
    if has_labels:
        return "image-classification" if files.has_image_processor else "text-classification"
    kind, config = library_model_type(files), files.config
    if kind == "SentenceTransformer":
        return "embedding"
    if "ForImageClassification" in files.architecture:
        return "image-classification"
    if files.architecture.endswith("ForSequenceClassification"):
        if (len(config.get("id2label") or ()) or config.get("num_labels")) != 1:
            return "text-classification"
        if kind or config.keys() & {
            "sbert_ce_default_activation_function",
            "sentence_transformers",
        }:
            return "rerank"
        raise InvalidModelError(
            "the model gives one score, and its files do not say whether that is for a text or "
            "for a pair; name the task, 'text-classification' or 'rerank'",
            {POSSIBLE_TASK: "text-classification"},
        )
    read_config(files)  # No task would help a model that this refuses.
    raise InvalidModelError(
        f"the files of this {files.architecture or 'model'} do not settle its task; name one of "
        f"{listing(_NAMES)}",
        {} if files.has_image_processor else {POSSIBLE_TASK: "embedding"},
    )
