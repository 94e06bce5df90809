"""Task models' bundles of every version open. ``stored/tasks`` has a folder for each.

``python -m tests.promises.test_tasks`` writes the present version's.
"""

import json
import tempfile
from pathlib import Path

import pytest

import outboard
from outboard_workers.pytorch.tasks import bundles
from tests.pytorch.tasks import tiny

STORED = Path(__file__).parent / "stored/tasks"
TEXTS = ["where is my refund", "Hello!"]
#: How each is made, its inputs, and the output that is compared.
MODELS = {
    "embedding": (tiny.embedding, {"text": TEXTS}, "embedding"),
    "text-classification": (tiny.classifier, {"text": TEXTS}, "scores"),
    "image-classification": (tiny.image_classifier, {"image": [tiny.picture()]}, "scores"),
    "rerank": (tiny.reranker, {"query": TEXTS, "text": TEXTS[::-1]}, "score"),
}


def test_the_version_that_is_written_today_is_stored():
    assert (STORED / str(bundles.VERSION)).is_dir()


@pytest.mark.large
@pytest.mark.parametrize("folder", sorted(STORED.glob("*")), ids=lambda folder: folder.name)
def test_each_task_gives_its_answers(ob, folder):
    expected = json.loads((folder / "expected.json").read_text())
    for task, (_, inputs, output) in MODELS.items():
        model = ob.pytorch.load(folder / f"{task}.bundle")
        assert (model.task, list(model.labels)) == (task, expected[task]["labels"])
        assert model.run(inputs)[output].ravel() == pytest.approx(expected[task][output], abs=1e-4)


if __name__ == "__main__":
    (target := STORED / str(bundles.VERSION)).mkdir(parents=True)
    answers = {}
    with outboard.local("pytorch") as client, tempfile.TemporaryDirectory() as scratch:
        for name, (make, given, compared) in MODELS.items():
            made = client.pytorch.load(make(Path(scratch, name)))
            made.save(target / f"{name}.bundle")
            values = made.run(given)[compared].ravel().tolist()
            answers[name] = {"labels": made.labels, compared: values}
    (target / "expected.json").write_text(json.dumps(answers) + "\n")
