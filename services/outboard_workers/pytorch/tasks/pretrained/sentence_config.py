"""What sentence-transformers' files say about the text that goes into a model."""

import re
from dataclasses import dataclass, field
from typing import Any

from outboard.errors import InvalidModelError, UnsupportedError
from outboard_workers.pytorch.tasks.pretrained.files import ModelFiles

LIBRARY_CONFIG = "config_sentence_transformers.json"
_TRANSFORMER_CONFIG = re.compile(r"sentence_[\w-]+_config\.json")
#: By the library's type of model: its transformer's task, and what that gives.
_KINDS = {
    "SentenceTransformer": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "CrossEncoder": ("sequence-classification", "logits", "scores"),
}
_TOKENIZER_OPTIONS = {
    *("model_max_length", "padding_side", "truncation_side"),
    *("do_lower_case", "add_bos_token", "add_eos_token", "add_prefix_space"),
}
#: These change nothing that the library's plain ``encode`` or ``predict`` gives in float32.
_WITHOUT_EFFECT = {
    *("unpad_inputs", "query_length", "document_length", "query_expansion"),
    *("trust_remote_code", "use_fast", "dtype", "torch_dtype", "attn_implementation"),
}


@dataclass
class TextOptions:
    #: None: the tokenizer's own limit.
    max_tokens: int | None = None
    #: sentence-transformers also keeps to the config's positions, and the pipelines do not.
    within_positions: bool = False
    lower_case: bool = False
    #: It goes before each text, or each query.
    prompt: str = ""
    prompts: dict[str, str] = field(default_factory=dict)
    tokenizer: dict[str, Any] = field(default_factory=dict)


def library_model_type(files: ModelFiles) -> str:
    """Empty if sentence-transformers did not save the model."""
    if not files.modules:
        return ""
    if (kind := files.json(LIBRARY_CONFIG).get("model_type", "SentenceTransformer")) not in _KINDS:
        raise UnsupportedError(f"the model is a {kind}, for which there is no task")
    return str(kind)


def class_name(module: dict[str, Any]) -> str:
    if not (path := str(module["type"])).startswith("sentence_transformers."):
        raise UnsupportedError(f"modules.json names {path!r}, and remote code is never run")
    return path.rpartition(".")[2]


def forget_library(files: ModelFiles) -> None:
    """For a model that gets another task than these files describe."""
    files.modules = []
    for name in list(files.settings):
        is_ours = name in ("modules.json", LIBRARY_CONFIG) or _TRANSFORMER_CONFIG.fullmatch(name)
        if is_ours or "/" in name:
            del files.settings[name]


def text_options(files: ModelFiles, kind: str) -> TextOptions:
    """As the library's class ``kind`` would read them."""
    if library_model_type(files) != kind:
        forget_library(files)
        if "chat_template.jinja" in files.settings or (
            files.json("tokenizer_config.json").get("chat_template")
        ):
            raise UnsupportedError(
                "the model's text goes through a chat template, which is not run"
            )
        return TextOptions(within_positions=True)
    if (first := class_name(files.modules[0])) != "Transformer":
        raise UnsupportedError(f"the model starts with a {first} module, and not a Transformer")
    name = min(filter(_TRANSFORMER_CONFIG.fullmatch, files.settings), default="")
    options = _transformer_options(files.json(name), name, kind)
    library = files.json(LIBRARY_CONFIG)
    options.prompts = {key: text for key, text in (library.get("prompts") or {}).items() if text}
    if default := library.get("default_prompt_name"):
        if default not in library.get("prompts", ()):
            raise InvalidModelError(f"{LIBRARY_CONFIG} lacks its default prompt, {default!r}")
        options.prompt = options.prompts.get(default, "")
    return options


def _transformer_options(config: dict[str, Any], file: str, kind: str) -> TextOptions:
    task, gives, output = _KINDS[kind]
    usual = {
        "transformer_task": task,
        "modality_config": {"text": {"method": "forward", "method_output_name": gives}},
        "module_output_name": output,
    }
    options = TextOptions(config.pop("max_seq_length", None), within_positions=True)
    options.lower_case = bool(config.pop("do_lower_case", False))
    for key, value in config.items():
        if key in ("tokenizer_args", "processor_kwargs"):
            options.tokenizer = {k: v for k, v in value.items() if k in _TOKENIZER_OPTIONS}
            value = {k: v for k, v in value.items() if k not in _TOKENIZER_OPTIONS}
        if key.endswith(("_args", "_kwargs")) and value:
            value = {k: v for k, v in value.items() if k not in _WITHOUT_EFFECT}
        if value and value != usual.get(key) and key not in _WITHOUT_EFFECT:
            raise UnsupportedError(f"{file} sets {key} to {value!r}, which cannot be honoured")
    options.max_tokens = options.tokenizer.get("model_max_length", options.max_tokens)
    return options
