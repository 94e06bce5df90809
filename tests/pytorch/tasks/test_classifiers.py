"""Classifiers on a lease: their answers, their bad inputs, and their training."""

import io
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from outboard.pytorch import SGD, AdamW, NamedArrays
from outboard_workers.core.runtime.pictures import MAX_ASPECT, MAX_PIXELS
from tests.pytorch.tasks import tiny
from tests.pytorch.tasks.oracles import TEXTS, assert_classifies, assert_close
from tests.support import fails

X = {"text": ["where is my refund", "the parcel is late", "hello", "my refund"]}
Y = ["billing", "shipping", "other", "billing"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return tiny.classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    steady = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return tiny.text_model(tmp_path_factory.mktemp("base"), "BertForMaskedLM", **steady)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return tiny.image_classifier(tmp_path_factory.mktemp("vit"))


def unpacked(model, folder):
    model.save(folder / "saved.bundle")
    with zipfile.ZipFile(folder / "saved.bundle") as archive:
        archive.extractall(folder)
    return folder / "model"


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"problem_type": "multi_label_classification"},
        {"problem_type": "regression"},
        {"labels": ["toxic"]},
    ],
    ids=str,
)
def test_text_gets_the_pipelines_answers(pt, tmp_path, config):
    model = pt.load(tiny.classifier(tmp_path, **config), task="text-classification")
    assert model.labels == tuple(config.get("labels", tiny.LABELS))
    assert_classifies(model, tmp_path, {"text": TEXTS})


def test_pictures_of_every_kind_get_the_pipelines_answers(pt, vit):
    (exif := Image.Exif())[0x0112] = 6
    pictures = [
        *(tiny.picture("PNG", mode) for mode in ("RGB", "L", "P", "RGBA", "LA", "1")),
        *(tiny.picture("JPEG", mode) for mode in ("RGB", "L", "CMYK")),
        *(tiny.picture("WEBP", mode) for mode in ("RGB", "RGBA")),
        *(tiny.picture(kind, exif=exif) for kind in ("JPEG", "PNG", "WEBP")),
        *(tiny.picture(size=size) for size in ((1, 1), (3, 3), (40, 3), (3, 40))),
        tiny.picture("PNG", "P", transparency=3),
        tiny.picture("JPEG", progressive=True),
    ]
    model = pt.load(vit)
    assert model.task == "image-classification"
    assert_classifies(model, vit, {"image": pictures})
    upright, turned = model.run({"image": [pictures[0], pictures[12]]})["scores"]
    assert np.abs(upright - turned).max() > 1e-3


def blank(width, height):
    Image.new("1", (width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def test_a_bad_picture_is_named(pt, vit):
    model = pt.load(vit)
    for picture, reason, match in [
        (b"", "INVALID_ARGUMENT", "is not a JPEG, PNG or WebP"),
        (tiny.picture("GIF"), "INVALID_ARGUMENT", "is not a JPEG, PNG or WebP"),
        *((tiny.picture(k)[:-30], "INVALID_ARGUMENT", "damaged") for k in ("JPEG", "PNG", "WEBP")),
        (flipped(tiny.picture(), -18), "INVALID_ARGUMENT", "is damaged"),
        (blank(8192, MAX_PIXELS // 8192 + 1), "LIMIT_EXCEEDED", "is 8192 by 8193"),
        (blank(14000, 14000), "LIMIT_EXCEEDED", "has more than 67,108,864 pixels"),
        (blank(1, MAX_ASPECT + 1), "LIMIT_EXCEEDED", "one side is over"),
    ]:
        with fails(reason, f"the picture in row 1 .*{match}"):
            model.run({"image": [tiny.picture(), picture]})


def test_bad_text_is_named(pt, classifier):
    model = pt.load(classifier)
    with fails("INVALID_ARGUMENT", "row 5000 of input 'text' must be UTF-8"):
        model.run({"text": [b"a"] * 5000 + [b"\xff"]})
    with fails("INVALID_ARGUMENT", "no rows"):
        model.run({"text": np.array([], object)})
    with fails("INVALID_ARGUMENT", "must be string"):
        model.run({"text": np.zeros(2, np.float32)})


def test_a_huge_text_is_read_only_as_far_as_its_tokens_reach(pt, classifier):
    start = "where is my late parcel " * 20
    texts = [start, start * 40_000, " " * 100_000 + start * 1000]
    first, *others = pt.load(classifier).run({"text": texts})["scores"]
    assert_close(np.array(others), [first, first])


@pytest.mark.parametrize("target", [Y, [0, 1, 2, 0]], ids=["names", "indices"])
def test_a_step_is_that_of_transformers(pt, classifier, target):
    import transformers

    twin = transformers.AutoModelForSequenceClassification.from_pretrained(classifier).train()
    encoded = transformers.AutoTokenizer.from_pretrained(classifier)(
        X["text"], padding=True, return_tensors="pt"
    )
    model = pt.load(classifier)
    optimizer = pt.optimizer(model, SGD(lr=0.1))
    pt.seed(3)
    torch.manual_seed(3)
    (loss := twin(**encoded, labels=torch.tensor([0, 1, 2, 0])).loss).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert optimizer.train_step(X, target).loss == pytest.approx(loss.item())
    for name, value in model.state_dict().items():
        np.testing.assert_allclose(value, twin.state_dict()[name], atol=1e-6)
    with fails("INVALID_ARGUMENT", "no label 'Billing'; its labels are 'billing', 'shipping'"):
        optimizer.train_step(X, ["Billing"] * 4)


def test_forward_gives_the_logits_and_modes_see_the_network(pt, classifier):
    (model := pt.load(classifier)).eval()
    pt.backward(pt.loss(model.forward(X)["logits"], [0, 1, 2, 0], "cross_entropy"))
    assert model.gradients()["classifier.weight"].any()
    wanted = model.run(X)["scores"]
    with pt.mode("nan"):
        assert_close(model.run(X)["scores"], wanted)
    with pt.mode("fake"), fails("UNSUPPORTED", "no dry run"):
        model.run(X)


def test_a_new_head_answers_only_once_it_is_trained(pt, base, tmp_path):
    with fails("INVALID_MODEL", "BertForMaskedLM, has no trained head"):
        pt.load(base, task="text-classification")
    model = pt.load(base, labels=tiny.LABELS)
    assert {"classifier.weight", "bert.pooler.dense.weight"} < set(model.new_parameters)
    model.save(tmp_path / "new.bundle")
    for untrained in (model, pt.load(tmp_path / "new.bundle")):
        with fails("INVALID_MODEL", "is new, so its answers would be random"):
            untrained.run(X)
        with fails("INVALID_MODEL", "is new, so its answers would be random"):
            untrained.publish("untrained")
    list(pt.optimizer(model, AdamW(lr=0.02)).fit(NamedArrays({**X, "label": Y}), epochs=40))
    assert model.evaluate(X, Y).accuracy == 1
    assert list(model.run(X)["label"]) == [each.encode() for each in Y]
    assert_classifies(model, unpacked(model, tmp_path), X)
    assert_classifies(pt.load(tmp_path / "saved.bundle"), tmp_path / "model", X)


def test_a_new_head_follows_the_seed_and_replaces_one_of_its_size(pt, classifier):
    def head(seed):
        pt.seed(seed)
        return pt.load(classifier, labels=["a", "b", "c"]).state_dict()["classifier.weight"]

    np.testing.assert_array_equal(head(1), head(1))
    assert not np.array_equal(head(1), head(2))


def test_the_same_labels_keep_their_head(pt, classifier):
    reordered = pt.load(classifier, labels=tiny.LABELS[::-1])
    assert not reordered.new_parameters
    assert_close(reordered.run(X)["scores"], pt.load(classifier).run(X)["scores"][:, ::-1])
    for labels, match in ((["a"], "two labels or more"), (["a", "b", "a"], "'a' is given twice")):
        with fails("INVALID_ARGUMENT", match):
            pt.load(classifier, labels=labels)


def test_a_multi_label_head_trains_on_names_or_rows(pt, tmp_path):
    model = pt.load(tiny.classifier(tmp_path, problem_type="multi_label_classification"))
    rows, scores = np.eye(3, dtype=np.float32)[[0, 1, 2, 0]], model.run(X)["scores"]
    loss = -np.log(np.where(rows, scores, 1 - scores)).mean()
    assert model.evaluate(X, Y).loss == model.evaluate(X, rows).loss == pytest.approx(loss, 1e-5)


def test_a_checkpoint_resumes_with_the_same_bits(pt, vit, tmp_path):
    pictures = {"image": [tiny.picture(seed=seed) for seed in range(4)]}

    def train(optimizer):
        list(optimizer.fit(pictures, ["up", "down", "up", "down"], epochs=2, batch_size=3))

    first, second = (pt.load(vit, labels=["up", "down"]) for _ in range(2))
    train(optimizer := pt.optimizer(first, AdamW(lr=0.01)))
    optimizer.save_checkpoint(tmp_path / "at.safetensors")
    train(optimizer)
    (optimizer := pt.optimizer(second, AdamW(lr=0.01))).load_checkpoint(tmp_path / "at.safetensors")
    train(optimizer)
    np.testing.assert_equal(first.run(pictures), second.run(pictures))


@pytest.mark.large
@pytest.mark.parametrize("kind", ["bert", "gpt2", "resnet"])
def test_adapters_train_alone_and_are_merged_when_saved(pt, tmp_path, kind):
    inputs, folder = X, tmp_path / "base"
    if kind == "resnet":
        inputs = {"image": [tiny.picture(seed=seed) for seed in range(4)]}
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
        tiny.image_classifier(folder, architecture="ResNetForImageClassification", **sizes)
    else:
        tiny.text_model(folder, {"bert": "BertModel", "gpt2": "GPT2LMHeadModel"}[kind])
    with fails("INVALID_ARGUMENT", "a rank of at most 1024"):
        pt.load(folder, labels=tiny.LABELS, lora=1025)
    model = pt.load(folder, labels=tiny.LABELS, lora=2)
    trained = {each.name for each in model.parameters} - set(model.frozen)
    assert {name for name in trained if "lora_" not in name} == set(model.new_parameters)
    before = model.state_dict()
    list(pt.optimizer(model, AdamW(lr=0.02)).fit(inputs, Y, epochs=5))
    after = model.state_dict()
    assert all(np.array_equal(before[name], after[name]) for name in model.frozen)
    assert all(after[name].any() for name in trained if "lora_B" in name)
    assert_classifies(model, unpacked(model, tmp_path), inputs)
    assert not any("lora" in each.name for each in pt.load(tmp_path / "saved.bundle").parameters)
    np.testing.assert_equal(model.state_dict(), after)


def test_what_a_task_model_cannot_do_is_refused(pt, classifier, bundle, tmp_path):
    with fails("UNSUPPORTED", "cannot hold a task model's preprocessing"):
        pt.load(classifier).to_onnx(tmp_path / "a.onnx")
    with fails("UNSUPPORTED", "not compiled"):
        pt.load(classifier, compile=True)
    with fails("INVALID_ARGUMENT", "no task 'summary'; the choices are 'embedding'"):
        pt.load(classifier, task="summary")
    with fails("INVALID_ARGUMENT", "for a Hugging Face model's folder"):
        pt.load(bundle, task="embedding")
