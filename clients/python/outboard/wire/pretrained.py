"""Hugging Face models: their names on the hub, and which of a folder's files they need.

The same rule picks what is downloaded, uploaded, unpacked and served.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Final, NamedTuple

from outboard.errors import InvalidArgumentError, InvalidModelError, UnsupportedError
from outboard.wire.model_suffixes import MODEL_SUFFIXES
from outboard.wire.wrong_files import HEAD_BYTES, refuse_wrong_file

HUB_PREFIX: Final = "hf:"
#: Every model has one of these at its top.
CONFIGS: Final = ("config.json", "modules.json")
#: When a model's files do not settle its task, the error's metadata may name one that it can do.
POSSIBLE_TASK: Final = "possible_task"

_PART = r"\w(?:[\w.-]{0,94}\w)?"
_HUB_NAME = re.compile(rf"hf:({_PART}(?:/{_PART})?)(?:@(\w[\w.+/-]{{0,199}}))?", re.ASCII)
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_PREPROCESSING = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|(pre)?processor_config)\.json"
    r"|(\w+_)?vocab\.(txt|json)|(merges|dict)\.txt|bpe\.codes|chat_template\.jinja"
    r"|(spiece|spm|tokenizer|sentencepiece(\.bpe)?)\.model"
)
_SETTINGS = re.compile(r"(config|modules|config_sentence_transformers|sentence_\w+_config)\.json")
_MAX_LIST_BYTES = 16 << 20


class HubName(NamedTuple):
    repository: str
    revision: str

    @staticmethod
    def parse(text: str) -> "HubName":
        if not (match := _HUB_NAME.fullmatch(text)) or ".." in text or "--" in match[1]:
            raise InvalidArgumentError(
                f"{text[:300]!r} is not a name on the hub, which is written hf:OWNER/MODEL or "
                "hf:OWNER/MODEL@REVISION"
            )
        return HubName(match[1], match[2] or "main")

    def __str__(self) -> str:
        return f"{HUB_PREFIX}{self.repository}@{self.revision}"

    @property
    def title(self) -> str:
        """For messages."""
        return str(self).removesuffix("@main")


def is_hub_name(source: object) -> bool:
    """Only text is. A Path, or "./hf:x", names a file."""
    return isinstance(source, str) and source.startswith(HUB_PREFIX)


def is_model(names: Collection[str]) -> bool:
    """Whether a folder with these files at its top is a Hugging Face model.

    Beside a model of another format, a config alone proves nothing. But a repository may have an
    ONNX copy of its weights, and a trainer leaves optimizer.pt.
    """
    if "saved_model.pb" in names or not any(each in names for each in (*CONFIGS, _ADAPTER)):
        return False
    if has_weights(names) and any(map(_PREPROCESSING.fullmatch, names)):
        return True
    suffixes = tuple(each for worker in MODEL_SUFFIXES.values() for each in worker)
    own = (name for name in names if name != "tf_model.h5")  # The same weights, for TensorFlow.
    return not any(name.lower().endswith(suffixes) for name in own)


def has_weights(names: Collection[str]) -> bool:
    """For PyTorch, in any form. Those of a model with modules may be in a folder inside."""
    return any(each in names for each in (_WEIGHTS, _INDEX, *_PICKLES, _ADAPTER, "modules.json"))


def needed(names: Collection[str], read: Callable[[str, int], bytes], what: str) -> list[str]:
    """Of all a model's paths, its settings and preprocessing, and then its safetensors weights.

    ``read`` gives at most so many bytes of a file.
    """

    def listed(name: str, entries: Callable[[Any], Iterator[str]]) -> list[str]:
        refuse_wrong_file(content := read(name, _MAX_LIST_BYTES), f"{name} of {what}")
        try:
            return sorted({str(PurePosixPath(each)) for each in entries(json.loads(content))})
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InvalidModelError(f"{name} of {what} is damaged: {error!r}") from None

    if _ADAPTER in names:  # Without it, the base model would answer in silence.
        raise UnsupportedError(
            f"{what} has a peft adapter; merge that into its model with merge_and_unload, and save "
            "the result"
        )
    if not any(each in names for each in CONFIGS):
        raise InvalidModelError(f"{what} has no config.json, so transformers cannot load it")
    folders = {"."}
    if "modules.json" in names:
        folders.update(listed("modules.json", lambda modules: (each["path"] for each in modules)))
    small = [
        name
        for name, path in ((name, PurePosixPath(name)) for name in sorted(names))
        if str(path.parent) in folders and _is_plain(path)
        if _SETTINGS.fullmatch(path.name) or _PREPROCESSING.fullmatch(path.name)
    ]
    weights: list[str] = []
    for folder in filter(_is_plain, map(PurePosixPath, sorted(folders))):
        if str(folder / _WEIGHTS) in names:
            weights.append(str(folder / _WEIGHTS))
        elif (index := str(folder / _INDEX)) in names:
            small.append(index)
            for shard in listed(index, lambda content: content["weight_map"].values()):
                if "/" in shard or not shard.endswith(".safetensors"):
                    raise InvalidModelError(f"{index} of {what} names {shard!r} as a shard")
                if str(folder / shard) not in names:
                    raise InvalidModelError(f"{what} lacks {shard}, a part of its weights")
                weights.append(str(folder / shard))
        elif pickle := next((each for each in _PICKLES if str(folder / each) in names), None):
            raise InvalidModelError(
                f"{what} has its weights only as {folder / pickle}, and pickles are never loaded, "
                "because they can run code; use a revision that has model.safetensors, or save "
                "the model again with transformers' save_pretrained"
            )
    if not weights:
        raise InvalidModelError(
            f"{what} has no {_WEIGHTS}, which is the only form of weights that is loaded"
        )
    return [*small, *weights]


def files_in(folder: Path, what: str) -> dict[str, Path]:
    """What a model on disk needs, by relative path. Raises OSError if that cannot be read."""

    def read(name: str, size: int) -> bytes:
        with (folder / name).open("rb") as file:
            return file.read(size)

    # Two levels are enough, and a clone's history or a trainer's logs may be huge.
    names = set(_names(folder))
    for inner in [name for name in names if (folder / name).is_dir()]:
        names.remove(inner)
        if os.access(folder / inner, os.R_OK):
            names.update(f"{inner}/{name}" for name in _names(folder / inner))
    files = {name: folder / name for name in needed(names, read, what)}
    for name in files:
        if (head := read(name, HEAD_BYTES)) or name.endswith((".json", ".safetensors")):
            refuse_wrong_file(head, f"{name} of {what}")
    return files


def holds_model(folder: Path) -> bool:
    return folder.is_dir() and is_model(set(_names(folder)))


def _names(folder: Path) -> Iterator[str]:
    return (path.name for path in folder.iterdir() if not path.name.startswith("."))


def _is_plain(path: PurePosixPath) -> bool:
    """It stays inside the model's folder."""
    return not path.is_absolute() and len(path.parts) <= 2 and ".." not in path.parts
