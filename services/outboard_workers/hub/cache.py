"""Finds a model in the hub's cache with no network, and records what that will need.

Other programs share the cache, and each downloads only what it reads. transformers takes an
embedding model without its modules.json, for one, and what is left loads and pools otherwise.
"""

import json
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, errors, get_cached_repo_tree, try_to_load_from_cache

from outboard.errors import HubUnavailableError, InvalidModelError
from outboard.wire import pretrained
from outboard.wire.pretrained import HubName

# A model that lacks one of these loads, and gives other answers.
_MODULES, _TOKENIZER = "modules.json", "tokenizer_config.json"
_WITH_MODULES = ("sentence_bert_config.json", "config_sentence_transformers.json")


def find(name: HubName) -> tuple[str, dict[str, Path]] | None:
    """The commit that the cache last had, and its files."""
    for config in pretrained.CONFIGS:
        found = try_to_load_from_cache(name.repository, config, revision=name.revision)
        if not isinstance(found, str):
            continue
        snapshot = Path(found).parent
        with suppress(InvalidModelError, OSError):  # Its weights are not there.
            files = pretrained.files_in(snapshot, name.title)
            for file in _decisive(files):
                if file not in files and _may_exist(name.repository, snapshot.name, file):
                    raise HubUnavailableError(
                        f"the worker cannot ask the hub, and its cache may have only a part of "
                        f"{name.title}: {file} is missing, which would change the answers; load "
                        f"the model once online, or run 'hf download {name.repository}'"
                    )
            return snapshot.name, files
    return None


def record(snapshot: Path, revision: str, present: Collection[str]) -> None:
    """A branch's commit, and the files that the commit lacks, where the hub's client keeps them."""
    home, commit = snapshot.parents[1], snapshot.name
    with suppress(OSError):  # A cache that is read-only still serves what it has.
        for file in {_MODULES, _TOKENIZER, *_WITH_MODULES}.difference(present):
            (absent := home / ".no_exist" / commit).mkdir(parents=True, exist_ok=True)
            (absent / file).touch()
        if revision != commit:
            (reference := home / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=constants.HF_HUB_CACHE) as folder:
                (written := Path(folder, "reference")).write_text(commit)
                written.replace(reference)


def _decisive(files: dict[str, Path]) -> Iterator[str]:
    if any(name.endswith("processor_config.json") for name in files):
        return
    yield _TOKENIZER
    if _MODULES in files:
        yield from _WITH_MODULES
    elif not _has_classes(files["config.json"]):
        yield _MODULES


def _has_classes(path: Path) -> bool:
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # The loader explains it.
        config = json.loads(path.read_bytes())
        is_classifier = config["architectures"][0].endswith("ForSequenceClassification")
        return bool(is_classifier and len(config.get("id2label") or ()) != 1)
    return False


def _may_exist(repository: str, commit: str, file: str) -> bool:
    with suppress(errors.CachedRepoTreeNotFoundError):
        return file in {each.path for each in get_cached_repo_tree(repository, revision=commit)}
    return try_to_load_from_cache(repository, file, revision=commit) is None
