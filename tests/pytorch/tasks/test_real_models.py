"""Models from the hub, against transformers' pipelines and sentence-transformers."""

from importlib.resources import files

import pytest
from huggingface_hub import snapshot_download

from tests.pytorch.tasks import tiny
from tests.pytorch.tasks.oracles import TEXTS, assert_classifies, assert_embeds, assert_reranks
from tests.support import lacking

pytestmark = pytest.mark.large


def downloaded(name):
    try:
        return snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    except OSError:
        return lacking(f"{name}, from the hub,")


def test_embeddings(pt):
    folder = downloaded("sentence-transformers/all-MiniLM-L6-v2")
    with pt.load(folder) as model:
        assert_embeds(model, folder)
        served = model.publish("minilm", engine="onnxruntime")
    assert_embeds(served, folder)
    served.remove()


def test_reranking(pt):
    with pt.load(folder := downloaded("cross-encoder/ms-marco-MiniLM-L6-v2")) as model:
        assert_reranks(model, folder)


def test_text_classification(pt):
    folder = downloaded("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    with pt.load(folder) as model:
        assert_classifies(model, folder, {"text": TEXTS})


def test_image_classification(pt):
    photographs = [
        (files("skimage.data") / name).read_bytes() for name in ("astronaut.png", "coins.png")
    ]
    pictures = [*photographs, tiny.picture("JPEG", "CMYK"), tiny.picture("WEBP", "RGBA", (9, 500))]
    with pt.load(folder := downloaded("microsoft/resnet-50")) as model:
        assert_classifies(model, folder, {"image": pictures})
