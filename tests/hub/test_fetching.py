"""Downloads. No model is opened, so the files need only the right names."""

import json
import random

import grpc
import psutil
import pytest

import outboard
from outboard.v1.hub_pb2 import FetchModelRequest
from outboard_workers.hub import Hub
from tests.hub.conftest import hub_variables
from tests.hub.server import TOKEN
from tests.pytorch.tasks import tiny
from tests.support import Raw, eventually, fails, refused

NEEDED = {
    "config.json": b"{}",
    "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}]).encode(),
    "1_Pooling/config.json": b"{ }",
    "tokenizer.json": b"{  }",
    "model.safetensors": b"weights",
}
SPARE = dict.fromkeys(
    (
        *("pytorch_model.bin", "training_args.bin", "modeling_own.py", "tf_model.h5", "README.md"),
        *("model.fp16.safetensors", "onnx/model.onnx", "onnx/config.json", "data_config.json"),
    ),
    b"spare",
)
#: The client reports once for each 10 MiB.
LARGE = NEEDED | {"model.safetensors": random.Random(0).randbytes(16 << 20)}


def fetch(raw, name):
    return raw.method(FetchModelRequest)(FetchModelRequest(name=name), timeout=120)


@pytest.fixture
def raw(worker):
    with Raw(worker.address) as client:
        yield client


@pytest.fixture
def own(hub, tmp_path, monkeypatch):
    """The front's object, with an empty cache and no worker around it."""
    for variable in hub_variables(hub, tmp_path).items():
        monkeypatch.setenv(*variable)
    return Hub(enabled=True)


def test_only_what_is_needed_is_fetched_and_only_once(hub, own):
    commit = hub.push("acme/once", NEEDED | SPARE)
    snapshot = own.fetch("hf:acme/once")
    assert snapshot.source == f"hf:acme/once@{commit}"
    assert {name: path.read_bytes() for name, path in snapshot.files.items()} == NEEDED
    requests = hub.requests
    assert own.fetch(snapshot.source) == snapshot
    assert hub.requests == requests

    later = hub.push("acme/once", NEEDED | {"tokenizer.json": b"[]"})
    assert own.fetch("hf:acme/once").source == f"hf:acme/once@{later}"
    assert hub.sent_of("acme/once") == sorted([*NEEDED, "tokenizer.json"])


def test_the_cache_answers_while_the_hub_is_away(hub, own, monkeypatch):
    hub.push("acme/cached", NEEDED)
    commit = hub.push("acme/cached", NEEDED | {"config.json": b"[]"}, branch="refs/pr/1")
    own.fetch(name := "hf:acme/cached@refs/pr/1")
    hub.down = True
    assert own.fetch(name).source == f"hf:acme/cached@{commit}"
    with fails("HUB_UNAVAILABLE", "cannot get hf:acme/cached from the hub"):
        own.fetch("hf:acme/cached")

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    requests = hub.requests
    own.fetch(name).files["model.safetensors"].unlink()
    with fails("HUB_UNAVAILABLE", "not in the worker's cache, and HF_HUB_OFFLINE"):
        own.fetch(name)
    assert hub.requests == requests


@pytest.mark.large
@pytest.mark.parametrize("lacking", ["modules.json", "sentence_bert_config.json"])
def test_a_cache_that_another_program_partly_filled_is_not_used_offline(
    hub, own, tmp_path, monkeypatch, lacking
):
    files = NEEDED | {"sentence_bert_config.json": b"{   }"}
    commit = hub.push("acme/part", files)
    own.fetch("hf:acme/part").files[lacking].unlink()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with fails("HUB_UNAVAILABLE", f"only a part of hf:acme/part: {lacking} is missing"):
        own.fetch("hf:acme/part")

    # The list of files that snapshot_download leaves shows that the commit has no such file.
    listed = {name: {"size": 1, "blob_id": "0"} for name in files if name != lacking}
    tiny.write(
        tmp_path / f"hub/models--acme--part/trees/{commit}.json", format_version=1, files=listed
    )
    assert own.fetch("hf:acme/part").source == f"hf:acme/part@{commit}"


def test_a_cache_that_cannot_be_written_is_named(hub, own, tmp_path):
    hub.push("acme/homeless", NEEDED)
    (tmp_path / "hub").touch()
    with fails("OUT_OF_SPACE", "set HF_HUB_CACHE"):
        own.fetch("hf:acme/homeless")


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "reason", "message"),
    [
        ("hf:acme/mispelt", "MODEL_NOT_FOUND", "no model hf:acme/mispelt; check its spelling"),
        ("hf:acme/gated@v9", "MODEL_NOT_FOUND", "no branch, tag or commit 'v9'"),
        ("hf:acme/gated", "PERMISSION_DENIED", "is gated; accept its terms"),
        ("hf:acme/pickled", "INVALID_MODEL", "only as pytorch_model.bin, and pickles are never"),
        *(
            (name, "INVALID_ARGUMENT", "is not a name on the hub")
            for name in ("acme/x", "hf:", "hf:a/b/c", "hf:../x", "hf:a/b@", "hf:a/b@x/../y")
        ),
    ],
)
def test_a_failure_names_its_cause(hub, raw, name, reason, message):
    hub.push("acme/gated", NEEDED)
    hub.gated["acme/gated"] = "another account's"
    hub.push("acme/pickled", {"config.json": b"{}", **SPARE})
    with refused(reason, message):
        list(fetch(raw, name))
    assert hub.sent_of("acme/pickled") == []


@pytest.mark.large
def test_the_token_reaches_the_hub_and_no_runtime_process(hub, worker, raw, pytorch):
    hub.push("acme/granted", NEEDED)
    hub.gated["acme/granted"] = TOKEN
    assert list(fetch(raw, "hf:acme/granted"))
    environment = psutil.Process(pytorch.info().lease_pid).environ()
    assert not [
        n for n, value in environment.items() if TOKEN in value or str(worker.home) in value
    ]
    assert environment["HF_HUB_OFFLINE"] == "1"
    assert TOKEN not in worker.log


@pytest.mark.large
def test_callers_share_a_download_which_stops_with_the_last(hub, worker, raw):
    commit = hub.push("acme/large", LARGE)
    hub.flowing.clear()
    calls = [fetch(raw, "hf:acme/large") for _ in range(2)]
    for call in calls:
        report = next(each for each in call if each.done_bytes > 1 << 20)
        assert report.source == f"hf:acme/large@{commit}"
        assert report.done_bytes < report.total_bytes
    front = psutil.Process(worker.process.pid)

    calls[0].cancel()
    hub.flowing.set()
    *_, last = calls[1]
    assert last.done_bytes == last.total_bytes >= 16 << 20
    assert hub.sent_of("acme/large").count("model.safetensors") == 1

    hub.push("acme/dropped", LARGE)
    hub.flowing.clear()
    call = fetch(raw, "hf:acme/dropped")
    next(each for each in call if each.done_bytes > 1 << 20)
    (download,) = (p for p in front.children() if "outboard_workers.hub.download" in p.cmdline())
    call.cancel()
    eventually(lambda: not download.is_running())
    assert call.code() is grpc.StatusCode.CANCELLED
    assert not list(worker.home.rglob("*.incomplete"))


def test_a_worker_without_the_flag_asks_nothing_of_the_hub(hub, own):
    requests = hub.requests
    with fails("PERMISSION_DENIED", "start the PyTorch worker with --hub"):
        Hub(enabled=False).fetch("hf:acme/once")
    assert hub.requests == requests


@pytest.mark.large
@pytest.mark.usefixtures("own")
def test_a_clients_own_worker_reaches_the_hub():
    with outboard.local("pytorch") as ob, fails("MODEL_NOT_FOUND", "hf:acme/mispelt"):
        ob.pytorch.load("hf:acme/mispelt")


def test_only_the_pytorch_worker_takes_a_name(ob):
    with fails("INVALID_ARGUMENT", "only the PyTorch worker's models can"):
        ob.tflite.load("hf:acme/once")
    with fails("INVALID_ARGUMENT", "only the PyTorch worker publishes"):
        ob.tflite.publish("never", "hf:acme/once")
