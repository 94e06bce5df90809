"""Task models, published: batching, engines, and what each process imports."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import outboard
from outboard_workers.pytorch.tasks.task import Budget
from tests.pytorch.tasks import tiny
from tests.pytorch.tasks.oracles import TEXTS, assert_classifies, assert_close, assert_embeds
from tests.support import fails

pytestmark = pytest.mark.large


@pytest.fixture
def publish(pt):
    published = []

    def publish(model, **settings):
        published.append(model.publish(f"task-{len(published)}", **settings))
        return published[-1]

    yield publish
    for each in published:
        pt.published(each.name).remove()


def test_rows_are_grouped_by_length_within_the_budget():
    from outboard_workers.pytorch.tasks.pretrained.tokenizing import by_length

    lengths = [5, 60, 6, 30, 5, 29, 200, 28]
    assert list(by_length(lengths, Budget(64, 10))) == [[6], [1], [3, 5], [7], [2, 0, 4]]
    assert list(by_length(lengths, Budget(1000, 0))) == [[6], [1], [3], [5], [7], [2], [0, 4]]


def test_requests_are_joined_by_default_and_a_bad_one_fails_alone(pt, publish, tmp_path):
    model = pt.load(tiny.image_classifier(tmp_path / "vit"))
    shutil.rmtree(tmp_path / "vit")
    served = publish(model, max_wait_ms=50)
    assert json.loads(served.info().properties["labels"]) == ["cat", "dog", "bird"]
    pictures = [tiny.picture("JPEG", size=(900, 700), seed=seed) for seed in range(48)]
    wanted = model.run({"image": pictures})["scores"]

    def call(at):
        if at % 8 == 7:
            with fails("INVALID_ARGUMENT", "the picture in row 1 is damaged"):
                served.run({"image": [pictures[at], pictures[at][:-500]]})
        else:
            assert_close(served.run({"image": [pictures[at]]})["scores"], wanted[at : at + 1])

    with ThreadPoolExecutor(16) as callers:
        list(callers.map(call, range(len(pictures))))
    (counts,) = served.statistics()
    assert counts.execution_count < counts.inference_count == 42


def test_onnxruntime_gives_the_same_embeddings_and_counts_tokens(pt, publish, tmp_path):
    tiny.embedding(tmp_path, ["cls", "max", "mean", "weightedmean", "lasttoken"])
    served = publish(pt.load(tmp_path), engine="onnxruntime", max_batch_tokens=40)
    info = served.info()
    assert {"engine": "onnxruntime", "task": "embedding"}.items() < info.properties.items()
    assert [each.name for each in info.outputs] == ["embedding"]
    assert_embeds(served, tmp_path)
    assert list(served.run({"text": TEXTS[:4]}, ["tokens"])["tokens"]) == [7, 2, 5, 32]


def test_auto_serves_a_classifier_on_the_faster_engine(pt, publish, tmp_path):
    served = publish(pt.load(tiny.classifier(tmp_path)), engine="auto")
    assert served.info().properties["engine_reason"].startswith("it is faster")
    assert_classifies(served, tmp_path, {"text": TEXTS})


def test_other_models_refuse_these_settings(pt, bundle):
    for settings in ({"task": "embedding"}, {"max_batch_tokens": 8}):
        with pytest.raises(outboard.OutboardError, match="are for models that take text"):
            pt.load(bundle).publish("no-task", **settings)


def test_only_a_lease_that_loads_one_imports_transformers(ob, pt, bundle, tmp_path):
    def has_imported(worker):
        maps = Path(f"/proc/{worker.info().lease_pid}/maps").read_text()
        return "/tokenizers/" in maps or "/PIL/" in maps

    pt.load(tiny.classifier(tmp_path))
    ob.pytorch.load(bundle)
    assert has_imported(pt)
    assert not has_imported(ob.pytorch)
