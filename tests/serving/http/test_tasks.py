"""Text and pictures over HTTP. The same models, called over gRPC, give the expected answers."""

import base64
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.pytorch.tasks import tiny
from tests.serving.http.client import HttpWorker, tensor
from tests.support import installed

pytestmark = pytest.mark.large

TEXTS = ["where is my refund", "hello", "the parcel is late"]
#: A token for each word, and two more.
TOKENS = 6 + 3 + 6


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    served = HttpWorker("pytorch")
    makers = {"embed": tiny.embedding, "rank": tiny.reranker, "see": tiny.image_classifier}
    with served.connect() as ob:
        for name, make in makers.items():
            ob.pytorch.load(make(folder / name)).publish(name, engine="eager")
        served.run = lambda name, **inputs: ob.pytorch.published(name).run(inputs)
        yield served
    served.stop()


def test_embeddings(worker):
    expected = worker.run("embed", text=TEXTS)["embedding"]
    reply = worker.call("/v1/embeddings", {"model": "embed@1", "input": TEXTS, "dimensions": 16})
    np.testing.assert_array_equal(
        np.float32([each["embedding"] for each in reply["data"]]), expected
    )
    assert reply["usage"] == {"prompt_tokens": TOKENS, "total_tokens": TOKENS}
    many = worker.call("/v1/embeddings", {"model": "embed", "input": TEXTS * 1000})["data"]
    assert [each["index"] for each in many] == [*range(3000)]
    np.testing.assert_allclose(many[-1]["embedding"], expected[-1], atol=1e-5)


def relevance(worker):
    """The model gives logits."""
    return 1 / (1 + np.exp(-worker.run("rank", query=["refund"] * 3, text=TEXTS)["score"]))


def test_rerank(worker):
    scores = relevance(worker)
    documents = [{"text": TEXTS[0], "id": [7]}, *({"text": each} for each in TEXTS[1:])]
    body = {"model": "rank", "query": "refund", "documents": [documents[0], *TEXTS[1:]]}
    assert worker.call("/v1/rerank", body | {"return_documents": True})["results"] == [
        {"index": at, "relevance_score": pytest.approx(scores[at]), "document": documents[at]}
        for at in np.argsort(-scores)
    ]
    defaults = {"max_tokens_per_doc": 4000, "max_chunks_per_doc": 1, "rank_fields": ["text"]}
    assert len(worker.call("/v1/rerank", body | defaults | {"top_n": 2})["results"]) == 2
    for change in ({"max_tokens_per_doc": 8}, {"max_chunks_per_doc": 2}, {"rank_fields": ["id"]}):
        worker.refuses("/v1/rerank", body | change, *change, "UNSUPPORTED")
    worker.refuses("/v1/rerank", body | {"documents": [{"title": "a"}]}, "with the key 'text'")


def test_a_relevance_that_is_already_a_sigmoid_is_kept(worker, tmp_path):
    with worker.connect() as ob:
        model = ob.pytorch.publish("odds", tiny.reranker(tmp_path, "torch.nn.Sigmoid"))
        try:
            body = {"model": "odds", "query": "refund", "documents": TEXTS}
            results = worker.call("/v1/rerank", body)["results"]
        finally:
            model.remove()
    found = [each["relevance_score"] for each in results]
    np.testing.assert_allclose(found, np.sort(relevance(worker))[::-1], atol=1e-6)


@pytest.mark.parametrize(
    ("change", "match", "reason"),
    [
        ({"dimensions": 8}, "gives 16 dimensions", "INVALID_ARGUMENT"),
        ({"input": []}, "empty", "INVALID_ARGUMENT"),
        ({"input": [[1, 2]]}, "token ids", "UNSUPPORTED"),
        ({"model": "rank"}, "has the task 'rerank'", "INVALID_ARGUMENT"),
        ({"encoding_format": "int8"}, "'float' or 'base64'", "INVALID_ARGUMENT"),
    ],
)
def test_what_cannot_be_honoured_is_refused(worker, change, match, reason):
    worker.refuses("/v1/embeddings", {"model": "embed", "input": "a", **change}, match, reason)


def test_pictures_in_both_protocols(worker):
    pictures = [tiny.picture(), tiny.picture("JPEG", seed=1)]
    labels = [each.decode() for each in np.asarray(worker.run("see", image=pictures)["label"], "S")]
    encoded = [{"b64": base64.b64encode(each).decode()} for each in pictures]
    rows = worker.call("/v1/models/see:predict", {"instances": encoded})["predictions"]
    assert [row["label"] for row in rows] == labels
    body = {"inputs": [tensor(encoded, name="image")], "outputs": [{"name": "label"}]}
    assert worker.call("/v2/models/see/infer", body)["outputs"][0]["data"] == labels
    assert worker.call("/v1/models/see:predict", {"instances": ["not a picture"]}, 400)


def test_openais_and_coheres_clients_work_unmodified(worker):
    script = Path(__file__).parent / "scenarios/with_openai.py"
    expected = {
        "texts": TEXTS,
        "tokens": TOKENS,
        "embeddings": worker.run("embed", text=TEXTS)["embedding"].tolist(),
        "scores": relevance(worker).tolist(),
    }
    command = [installed("inference-clients/bin/python"), script, worker.url, json.dumps(expected)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_table_rows_with_missing_values(worker, tmp_path):
    lines = (f"{20 + n % 50},{('gold', 'free')[n % 2]},{('no', 'yes')[n % 2]}" for n in range(200))
    (file := tmp_path / "churn.csv").write_text("\n".join(["age,plan,churned", *lines]))
    with worker.connect() as ob:
        data = ob.pytorch.dataset(file, label="churned")
        ob.pytorch.submit("churn-1", data=data, publish="churn", epochs=2).wait()
        try:
            expected = worker.run(
                "churn", age=np.float32([41, np.nan, 30]), plan=["gold", "free", ""]
            )
            rows = [{"age": 41, "plan": "gold"}, {"age": None, "plan": "free"}, {"age": 30}]
            reply = worker.call("/v1/models/churn:predict", {"instances": rows})["predictions"]
            columns = [tensor([row.get(name) for row in rows], name=name) for name in rows[0]]
            body = {"inputs": columns, "outputs": [{"name": "scores"}]}
            (output,) = worker.call("/v2/models/churn/infer", body)["outputs"]
        finally:
            ob.pytorch.published("churn").remove()
    np.testing.assert_allclose([row["scores"] for row in reply], expected["scores"], rtol=1e-6)
    np.testing.assert_allclose(output["data"], expected["scores"].ravel(), rtol=1e-6)
