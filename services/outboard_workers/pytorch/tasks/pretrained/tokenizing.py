"""Text to tokens, truncated as transformers and sentence-transformers do it, and padded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import normalizers

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.wire.tensors import Array
from outboard_workers.pytorch.tasks.pretrained.files import ModelFiles
from outboard_workers.pytorch.tasks.pretrained.network import LOCAL
from outboard_workers.pytorch.tasks.pretrained.sentence_config import TextOptions
from outboard_workers.pytorch.tasks.task import Budget

#: For a model whose files give no limit, since attention's cost grows with the square.
_DEFAULT_MAX_TOKENS = 8192
#: A tokenizer reads a whole text before it truncates, at some 100 bytes of memory a character. So
#: it gets the shortest of these starts that has tokens to spare.
_CUTS = (1 << 16, 1 << 19, 1 << 22)
_SPARE_TOKENS = 256
#: It also keeps what it cuts off until its call ends, so a call gets about this many characters.
_CALL_CHARACTERS = 1 << 18
_POSITION_TABLES = ("position_embeddings", "embed_positions", "wpe")

#: For each of the network's inputs, such as "input_ids", a list for each row.
Tokens = Mapping[str, Sequence[Sequence[int]]]


class Tokenizer:
    def __init__(self, files: ModelFiles, model: Any, options: TextOptions) -> None:
        native = transformers.AutoTokenizer.from_pretrained(
            files.folder, **options.tokenizer, **LOCAL
        )
        # With no files, transformers makes one that knows only its special tokens.
        wanted = {"tokenizer.json", "tokenizer.model", *native.vocab_files_names.values()}
        if native.vocab_files_names and not wanted & files.settings.keys():
            raise InvalidModelError(
                "the model has no tokenizer.json or vocabulary; save its tokenizer beside it"
            )
        self._native, self._prompt = native, options.prompt
        self._lowers = options.lower_case and not native.is_fast
        if options.lower_case and native.is_fast:
            backend = native.backend_tokenizer
            own = [backend.normalizer] if backend.normalizer is not None else []
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self.max_tokens = _max_tokens(native, model, options)
        self.pads_left: bool = native.padding_side == "left"
        # A decoder's head finds a row's last token by this.
        if getattr(model.config, "pad_token_id", None) is None:
            added = native("a")["input_ids"]
            choices = (native.pad_token_id, native.eos_token_id, native.unk_token_id, 0, 1)
            model.config.pad_token_id = next(c for c in choices if c not in (None, *added))
        self._padding = {"input_ids": max(model.config.pad_token_id, 0)}

    def prompt_tokens(self) -> int:
        """How many tokens come before the caller's text."""
        if not self._prompt:
            return 0
        ids = self._native(self._prompt)["input_ids"]
        return len(ids) - (ids[-1] in self._native.all_special_ids)

    def __call__(self, columns: Mapping[str, Array], first_row: int = 0) -> Tokens:
        """One column of texts, or two of pairs."""
        first, *second = (self._texts(name, each, first_row) for name, each in columns.items())
        rows = zip((self._prompt + text for text in first), *second, strict=True)
        tokens: dict[str, list[Sequence[int]]] = defaultdict(list)
        for part in _in_parts(map(self._shortened_pair, rows) if second else rows):
            for name, column in self._native(
                *map(list, zip(*part, strict=True)),
                truncation="longest_first",
                max_length=self.max_tokens,
                return_attention_mask=True,
            ).items():
                tokens[name] += column
        if not all(ids := tokens["input_ids"]):
            row = first_row + next(at for at, each in enumerate(ids) if not each)
            raise InvalidArgumentError(f"the text in row {row} has no tokens for this model")
        return tokens

    def pad(self, tokens: Tokens, rows: Sequence[int], left: bool = False) -> dict[str, Array]:
        width = max(len(tokens["input_ids"][row]) for row in rows)
        padded = {}
        for name, column in tokens.items():
            padded[name] = table = np.full((len(rows), width), self._padding.get(name, 0), np.int64)
            for at, row in enumerate(rows):
                start = width - len(column[row]) if left else 0
                table[at, start : start + len(column[row])] = column[row]
        return padded

    def _texts(self, name: str, column: Array, first_row: int) -> list[str]:
        texts = []
        for row, value in enumerate(column, first_row):
            try:
                text = self._shortened(value.decode())
            except UnicodeDecodeError as error:
                raise InvalidArgumentError(
                    f"row {row} of input {name!r} must be UTF-8 text: {error}"
                ) from None
            texts.append(text.lower() if self._lowers else text)
        return texts

    def _shortened(self, text: str) -> str:
        for size in _CUTS:
            if len(text) <= size:
                return text
            part = text[-size:] if self._native.truncation_side == "left" else text[:size]
            if (
                len(self._native(part, verbose=False)["input_ids"])
                > self.max_tokens + _SPARE_TOKENS
            ):
                break
        return part

    def _shortened_pair(self, pair: Sequence[str]) -> Sequence[str]:
        """A tokenizer pairs each piece that it cuts off one text with each piece of the other,
        which for two long ones takes gigabytes. The longer stays so, as it gets an odd token."""
        if min(map(len, pair)) <= self.max_tokens or not self._native.is_fast:
            return pair
        spans = self._native(
            list(pair), add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )["offset_mapping"]
        texts, longer = list(pair), int(len(spans[1]) >= len(spans[0]))
        for at, (text, span) in enumerate(zip(pair, spans, strict=True)):
            if len(span) > (kept := self.max_tokens + _SPARE_TOKENS * (1 + (at == longer))):
                from_left = self._native.truncation_side == "left"
                texts[at] = text[span[-kept][0] :] if from_left else text[: span[kept][0]]
        return texts


def _in_parts(rows: Iterable[Sequence[str]]) -> Iterator[list[Sequence[str]]]:
    part, size = [], 0
    for row in rows:
        part.append(row)
        if (size := size + sum(map(len, row))) >= _CALL_CHARACTERS:
            yield part
            part, size = [], 0
    if part:
        yield part


def by_length(lengths: Sequence[int], budget: Budget) -> Iterator[list[int]]:
    """Groups of rows of about one length, each within the budget once it is padded."""
    group: list[int] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if group:
            width = lengths[group[0]]
            padding += width - lengths[row]
            if padding > budget.padding or width * (len(group) + 1) > budget.tokens:
                yield group
                group, padding = [], 0
        group.append(row)
    yield group


def _max_tokens(tokenizer: Any, model: Any, options: TextOptions) -> int:
    positions = getattr(model.config, "max_position_embeddings", None) or -1
    limits = [options.max_tokens or tokenizer.model_max_length]
    if positions > 0 and options.within_positions and not options.max_tokens:
        limits.append(positions)
    for name, table in model.named_modules():
        if isinstance(table, torch.nn.Embedding) and name.endswith(_POSITION_TABLES):
            # RoBERTa's positions start after its padding's.
            first = 0 if table.padding_idx is None else table.padding_idx + 1
            limits += [table.num_embeddings - first, *([positions] if positions > 0 else [])]
    is_unset = min(limits) > 1 << 30  # transformers' stand-in for no limit is 1e30.
    return _DEFAULT_MAX_TOKENS if is_unset else int(min(limits))
