"""A model's files reach a runtime process, from the hub or from a folder, and give its answers."""

import asyncio
import io
import json
import shutil
import zipfile

import numpy as np
import pytest

import outboard
from outboard.v1.publish_pb2 import PublishRequest
from outboard.v1.transfer_pb2 import File
from tests.hub.server import files_of
from tests.hub.test_fetching import SPARE
from tests.pytorch.tasks import tiny
from tests.support import Raw, cli, eventually, fails, refused

pytestmark = pytest.mark.large

TEXTS = ["where is my refund", "the parcel is late"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.embedding(tmp_path_factory.mktemp("embedder"), hidden_size=16, vocab_size=50_000)


@pytest.fixture(scope="module")
def wanted(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(TEXTS)


@pytest.fixture
def source(hub, folder):
    return f"hf:acme/embedder@{hub.push('acme/embedder', files_of(folder) | SPARE)}"


@pytest.fixture
def command(worker, monkeypatch):
    monkeypatch.setenv("OUTBOARD_PYTORCH", worker.address)
    return cli


def check(model, wanted):
    np.testing.assert_allclose(model.run({"text": TEXTS})["embedding"], wanted, atol=1e-5)


def test_on_a_lease(pytorch, source, folder, wanted, tmp_path):
    reports = []
    with outboard.transfer_progress(lambda *report: reports.append(report)):
        check(model := pytorch.load("hf:acme/embedder"), wanted)
    assert model.source == source
    assert reports[-1][0] == reports[-1][1] > (folder / "model.safetensors").stat().st_size
    with pytorch.batch() as batch:
        step = batch.add(pytorch.load, "hf:acme/embedder")
    check(step.result(), wanted)

    # As another language sends it: everything, inside the folder's own name.
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as members:
        for name, content in (files_of(folder) | SPARE).items():
            members.writestr(f"embedder/{name}", content)
    check(pytorch.load(archive.getvalue()), wanted)

    shutil.copytree(folder, clone := tmp_path / "clone")
    (clone / "pytorch_model.bin").write_bytes(bytes(64 << 20))
    with outboard.transfer_progress(lambda *report: reports.append(report)):
        check(uploaded := pytorch.load(clone), wanted)
    assert reports[-1][1] < 8 << 20
    assert not uploaded.source


def test_an_asyncio_caller_can_cancel_a_download(hub, worker, folder):
    hub.push("acme/slow", files_of(folder) | {"model.safetensors": bytes(16 << 20)})
    hub.flowing.clear()

    async def load():
        async with outboard.aio.connect(pytorch=worker.address) as client:
            loading = asyncio.create_task(client.pytorch.load("hf:acme/slow"))
            await asyncio.to_thread(eventually, lambda: list(worker.home.rglob("*.incomplete")))
            assert await client.pytorch.memory()  # The lease is not held meanwhile.
            loading.cancel()
            await asyncio.to_thread(eventually, lambda: not list(worker.home.rglob("*.incomplete")))

    asyncio.run(load())


def test_a_version_has_its_weights_once_and_needs_no_hub(
    hub, worker, serve, source, folder, wanted, command
):
    name = ("hf:acme/embedder", "--set", "engine=onnxruntime")
    assert (
        f"embedder version 1 on pytorch, from {source}"
        in command("models", "publish", *name).stdout
    )
    hub.down = True
    with serve("pytorch", "--store", worker.store).connect() as client:
        (version,) = client.pytorch.list_models("embedder").models[0].versions
        assert version.hub_source == version.provenance.hub_source == source
        weights = (folder / "model.safetensors").stat().st_size
        assert weights < version.provenance.size_bytes < 1.2 * weights
        check(served := client.pytorch.published("embedder"), wanted)
        assert served.info().properties["engine"] == "onnxruntime"
        with fails("PERMISSION_DENIED", "--hub"):
            client.pytorch.load(source)
    assert f"is from {source}" in command("models", "list", "embedder").stdout
    called = json.loads(command("models", "call", "embedder", *TEXTS, "--json").stdout)
    np.testing.assert_allclose(called["outputs"]["embedding"], wanted, atol=1e-4)


def test_publishing_an_archive(worker, pytorch, folder, wanted, tmp_path):
    content = (tmp_path / shutil.make_archive(tmp_path / "all", "zip", folder)).read_bytes()
    with Raw(worker.address).open() as raw:
        raw.call(PublishRequest(name="zipped", pretrained=File(content=content)), timeout=120)
        check(pytorch.published("zipped"), wanted)
        pytorch.published("zipped").remove()
        for reason, message, fields in (
            ("INVALID_MODEL", "not a zip archive", {"pretrained": {"content": content[:-30]}}),
            ("HANDLE_UNKNOWN", "", {"pretrained": {"handle": pytorch.zeros(1)._handle}}),
            ("INVALID_ARGUMENT", "goes in 'pretrained'", {"files": {"a.pt2": {"hub": "hf:a/b"}}}),
            ("INVALID_ARGUMENT", "send one", {"pretrained": {"hub": "hf:a/b"}, "model": {"id": 1}}),
        ):
            with refused(reason, message):
                raw.call(PublishRequest(name="zipped", **fields))


def test_the_models_folder(worker, pytorch, source, folder, wanted):
    (worker.models / "named.toml").write_text('model = "hf:acme/embedder"\ntask = "embedding"\n')
    (named := pytorch.published("named")).load()
    check(named, wanted)
    assert pytorch.list_models("named").models[0].versions[0].hub_source == source

    shutil.copytree(folder, worker.models / "named" / "1")
    (worker.models / "named" / "1" / "optimizer.pt").write_bytes(b"\x80")
    with fails("INVALID_ARGUMENT", "with no files of that name"):
        named.load()
    (worker.models / "named.toml").unlink()
    named.load()
    check(named, wanted)
    assert "source" not in named.info().properties

    (worker.models / "typo.toml").write_text('model = "hf:acme/embeder"')
    with fails("MODEL_NOT_FOUND", "check its spelling"):
        pytorch.published("typo").load()
    for name in ("named", "typo"):
        pytorch.published(name).unload()


def test_commands_take_pictures_and_names(hub, command, tmp_path):
    commit = hub.push("acme/pets", files_of(tiny.image_classifier(tmp_path / "pets")))
    shown = command("inspect", "hf:acme/pets")
    assert "Downloading hf:acme/pets: 100%" in shown.stderr
    for line in ("image-classification", f"hf:acme/pets@{commit}", "cat, dog, bird"):
        assert line in shown.stdout
    (picture := tmp_path / "one.png").write_bytes(tiny.picture())
    *_, name, label, score = command("run", tmp_path / "pets", picture).stdout.split()
    assert name.endswith("one.png")
    assert label in ("cat", "dog", "bird")
    assert 1 / 3 <= float(score) <= 1


def test_a_plain_encoder_is_inspected_with_no_task(command, tmp_path):
    shown = command("inspect", tiny.text_model(tmp_path))
    assert "Task: embedding" in shown.stdout
    assert "do not settle its task" in shown.stderr
