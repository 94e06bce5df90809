"""What transformers' pipelines and sentence-transformers answer."""

import io

import numpy as np
from PIL import Image

TEXTS = [
    "Where is my refund?",
    "",
    "  hello\tTHE parcel \n",
    "late " * 700,
    "Ça coûte 12 € — 返金 🙂 [SEP] a\0b",
    "my parcel is late, and my refund is late",
    "Where is my refund!",
]


def assert_close(got, wanted):
    assert got.dtype == np.float32
    assert got.shape == np.shape(wanted)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4)


def assert_classifies(model, folder, inputs, **options):
    """As the pipeline does, which takes one row at a time."""
    import transformers

    if "image" in inputs:
        pipeline = transformers.pipeline("image-classification", str(folder))
        opened = [Image.open(io.BytesIO(each)) for each in inputs["image"]]
        rows = pipeline(opened, top_k=pipeline.model.config.num_labels)
    else:
        pipeline = transformers.pipeline("text-classification", str(folder))
        rows = pipeline(inputs["text"], top_k=None, truncation=True, **options)
    answers = model.run(inputs)
    assert list(answers) == ["label", "score", "scores"]
    assert [each.decode() for each in answers["label"]] == [row[0]["label"] for row in rows]
    assert_close(answers["score"], [row[0]["score"] for row in rows])
    assert_close(-np.sort(-answers["scores"]), [[each["score"] for each in row] for row in rows])
    labels = list(pipeline.model.config.id2label.values())
    assert [labels[at].encode() for at in answers["scores"].argmax(1)] == list(answers["label"])


def assert_embeds(model, folder, texts=TEXTS):
    from sentence_transformers import SentenceTransformer

    answers = model.run({"text": texts})
    assert list(answers) == ["embedding"]
    assert_close(answers["embedding"], SentenceTransformer(str(folder)).encode(texts, batch_size=1))


def assert_reranks(model, folder):
    from sentence_transformers import CrossEncoder

    pairs = [*zip(TEXTS, reversed(TEXTS), strict=True), (TEXTS[3], "the " * 650), ("my", TEXTS[3])]
    queries, texts = map(list, zip(*pairs, strict=True))
    answers = model.run({"query": queries, "text": texts})
    assert list(answers) == ["score"]
    assert_close(answers["score"], CrossEncoder(str(folder)).predict(pairs))
