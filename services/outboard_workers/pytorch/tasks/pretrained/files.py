"""Copies the files that a model needs into a private folder, which is all that transformers sees.

So it finds no code, pickle or adapter to load, whatever else the model's folder holds, and no
setting that names a kernel to fetch or a path to read.
"""

import json
import logging
import re
import tempfile
from pathlib import Path
from typing import Any, Self, TypeVar

from outboard.errors import InvalidModelError, UnsupportedError
from outboard.wire.pretrained import files_in

log = logging.getLogger(__name__)

T = TypeVar("T")

WEIGHTS = "model.safetensors"
_REMOTE_CODE = ("auto_map", "custom_pipelines")
_REDIRECTS = ("configuration_files", "transformers_weights", "fast_tokenizer_files")
_IMPLEMENTATION = re.compile(r"_?(attn|experts)_implementation(_internal)?")


class ModelFiles:
    """A context manager. ``settings`` outlasts it, and is what a saved model gets back."""

    def __init__(self, source: Path) -> None:
        found = files_in(source, "the model")
        #: Every file but the weights, by its path in the folder.
        self.settings: dict[str, bytes] = {}
        self.weights: dict[str, Path] = {}
        for name, path in found.items():
            if WEIGHTS in name or name.endswith(".safetensors"):
                self.weights[name] = path.resolve()
            else:
                self.settings[name] = path.read_bytes()
            if name.endswith("config.json"):
                self.put(name, _screened(self.json(name), name))
        #: The steps of a sentence-transformers model, starting with its transformer.
        self.modules: list[dict[str, Any]] = self.json("modules.json") or []
        for module in self.modules:
            module["path"] = "".join(parts := Path(module["path"]).parts)
            if len(parts) > 1 or module["path"].startswith((".", "/")):
                raise InvalidModelError(f"modules.json names {parts[0]!r}, which is no subfolder")
        if self.modules and (base := self.modules[0]["path"]):  # As early versions saved it.
            self.settings = {n.removeprefix(f"{base}/"): v for n, v in _last(self.settings, base)}
            self.weights = {n.removeprefix(f"{base}/"): v for n, v in _last(self.weights, base)}
            self.modules[0]["path"] = ""
            self.put("modules.json", self.modules)
        self.config: dict[str, Any] = self.json("config.json")
        self.architecture: str = next(iter(self.config.get("architectures") or ()), "")
        self.has_image_processor = "preprocessor_config.json" in self.settings or (
            "image_processor" in self.json("processor_config.json")
        )

    def __enter__(self) -> Self:
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name)
        write_settings(self.settings, self.folder)
        for name, path in self.weights.items():
            if "/" not in name:
                (self.folder / name).symlink_to(path)
        return self

    def __exit__(self, *_: object) -> None:
        self._temporary.cleanup()

    def json(self, name: str) -> Any:
        """An empty dict if there is no such file."""
        try:
            return json.loads(self.settings.get(name, b"{}"))
        except ValueError as error:
            raise InvalidModelError(f"{name} is not valid JSON: {error}") from None

    def put(self, name: str, value: Any) -> None:
        self.settings[name] = json.dumps(value, indent=2).encode()


def _last(files: dict[str, T], folder: str) -> list[tuple[str, T]]:
    """With those of the folder at the end, so that they replace others of their names."""
    return sorted(files.items(), key=lambda item: item[0].startswith(f"{folder}/"))


def write_settings(settings: dict[str, bytes], folder: Path) -> None:
    for name, content in settings.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content)


def _screened(config: Any, file: str) -> Any:
    """Without the entries that transformers would follow out of the folder."""
    if isinstance(config, list):
        return [_screened(each, file) for each in config]
    if not isinstance(config, dict):
        return config
    kept = {}
    for key, value in config.items():
        if key in ("label2id", "id2label"):  # Their keys are the user's words.
            kept[key] = value
        elif value and key in _REMOTE_CODE:
            raise UnsupportedError(
                f"{file} has {key!r}, which asks for remote code, and that is never run; use a "
                "model that transformers itself implements"
            )
        elif value and key in ("quantization_config", "compression_config"):
            raise UnsupportedError(
                f"{file} has {key!r}, and quantized weights need kernels that are not loaded; use "
                "the model's unquantized weights"
            )
        elif value and key in _REDIRECTS:
            raise UnsupportedError(f"{file} has {key!r}, which names other files; remove it")
        elif _IMPLEMENTATION.fullmatch(key) and value not in (None, "eager", "sdpa"):
            if "/" in str(value):
                raise UnsupportedError(
                    f"{file} has the {key} {value!r}, which is remote code, and that is never "
                    "run; remove the entry"
                )
            log.warning("%s asks for %r; PyTorch's own kernels give the same answers", file, value)
        elif not key.endswith("_file"):  # These are paths on the machine that saved the model.
            kept[key] = _screened(value, file)
    return kept
