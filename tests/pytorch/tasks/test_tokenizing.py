"""Long text gets the tokenizer's own truncation, without its memory."""

import numpy as np
import pytest

from tests.pytorch.tasks import tiny

pytestmark = pytest.mark.large


class Watched:
    """Notes the most tokens that any call of the real tokenizer held."""

    def __init__(self, native):
        self.native, self.most = native, 0

    def __getattr__(self, name):
        return getattr(self.native, name)

    def __call__(self, *columns, **options):
        found = self.native(*columns, **options)
        held = sum(len(each) for row in found.encodings for each in (row, *row.overflowing))
        self.most = max(self.most, held)
        return found


def words(count, seed):
    return " ".join(np.random.default_rng(seed).choice(tiny.WORDS, count))


def column(texts):
    return np.array([each.encode() for each in texts], object)


@pytest.fixture(params=["right", "left"])
def tokenizer(request, tmp_path):
    from outboard_workers.pytorch.tasks.pretrained import open_task

    tiny.write(tiny.reranker(tmp_path) / "tokenizer_config.json", truncation_side=request.param)
    tokenizer = open_task(tmp_path, "rerank")._tokenizer
    tokenizer._native = Watched(tokenizer._native)
    return tokenizer


def test_two_long_texts_are_truncated_as_the_tokenizer_does(tokenizer):
    counts = [(900, 900), (901, 900), (900, 901), (20, 900), (900, 40), (330, 400), (3, 3)]
    queries, texts = ([words(each[at], at) for each in counts] for at in (0, 1))
    wanted = tokenizer._native.native(queries, texts, truncation=True)
    assert tokenizer({"query": column(queries), "text": column(texts)}) == dict(wanted)


def test_memory_grows_neither_with_a_pairs_product_nor_with_the_rows(tokenizer):
    long = words(5000, 0)
    tokenizer({"query": column([long]), "text": column([long])})
    found = tokenizer({"text": column([long] * 30)})["input_ids"]
    assert found == found[:1] * 30
    assert tokenizer._native.most < 70_000
