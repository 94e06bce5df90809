"""Which of a folder's files are a Hugging Face model's, as people really have them."""

import io
import json
import zipfile

import pytest

from outboard._client.files import open_seekable
from outboard._client.model_files import gather
from outboard_workers.core.common import pretrained
from outboard_workers.pytorch import SPEC
from outboard_workers.serving.front import discovery
from outboard_workers.tflite import SPEC as TFLITE
from tests.hub.test_fetching import NEEDED, SPARE
from tests.support import fails

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90\n"
INDEX = "model.safetensors.index.json"
SHARDS = {"a.safetensors": b"a", "b.safetensors": b"b"}
SHARDED = {
    "config.json": b"{}",
    INDEX: json.dumps({"weight_map": dict(zip("xy", SHARDS, strict=True))}).encode(),
    **SHARDS,
}
CLONE = SPARE | {
    **dict.fromkeys((".git/lfs/objects/00", "checkpoint-5/config.json", "optimizer.pt"), b"x"),
    **dict.fromkeys(("rust_model.ot", "model.onnx", "64.tflite"), POINTER),
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def uploaded(folder):
    with open_seekable(folder) as file, zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def unpacked(files, folder):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    (folder / "sent.zip").write_bytes(packed.getvalue())
    with pretrained.opened(folder / "sent.zip") as model:
        paths = filter(type(model).is_file, model.rglob("*"))
        return {path.relative_to(model).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize(("needed", "spare"), [(NEEDED, CLONE), (SHARDED, SPARE)])
def test_every_way_in_takes_the_same_files(tmp_path, needed, spare):
    folder = write(tmp_path / "models" / "net", spare | needed)
    assert uploaded(folder) == needed
    files = gather(folder)
    assert (files.workers, set(files.paths)) == (("pytorch",), {f"model/{n}" for n in needed})
    found = discovery.scan(folder.parent, SPEC)["net"].versions[1]
    assert {path for path, *_ in found.fingerprint} == set(needed)
    assert unpacked(spare | needed, tmp_path) == needed
    wrapped = {f"net/{name}": content for name, content in (spare | needed).items()}
    assert unpacked(wrapped | {"__MACOSX/net/._config.json": b"x"}, tmp_path) == needed


def test_a_model_in_the_cache_is_read_through_its_links(tmp_path):
    home = write(tmp_path / "models--acme--net", {"refs/main": b"abc"})
    for number, (name, content) in enumerate(NEEDED.items()):
        write(home, {f"blobs/{number}": content})
        (link := home / "snapshots" / "abc" / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(home / "blobs" / str(number))
    assert uploaded(home) == uploaded(home / "snapshots" / "abc") == NEEDED
    (home / "blobs" / "4").unlink()
    with fails("INVALID_ARGUMENT", "cannot read .*model.safetensors"):
        uploaded(home)


@pytest.mark.parametrize(
    ("files", "reason", "message"),
    [
        (NEEDED | {"model.safetensors": POINTER}, "INVALID_MODEL", "safetensors .* 'git lfs pull'"),
        (NEEDED | {"tokenizer.json": POINTER}, "INVALID_MODEL", "tokenizer.json .* 'git lfs pull'"),
        (NEEDED | {"modules.json": b"[1]"}, "INVALID_MODEL", "modules.json .* is damaged"),
        (NEEDED | {"1_Pooling/pytorch_model.bin": b"x"}, "INVALID_MODEL", "pickles are never"),
        ({"config.json": b"{}", **SPARE}, "INVALID_MODEL", "pickles are never"),
        (dict(list(SHARDED.items())[:-1]), "INVALID_MODEL", "lacks b.safetensors"),
        (SHARDED | {INDEX: b'{"weight_map": {"x": "a.bin"}}'}, "INVALID_MODEL", "as a shard"),
        ({"adapter_config.json": b"{}"}, "UNSUPPORTED", "merge_and_unload"),
    ],
)
def test_what_is_wrong_with_a_folder_is_named(tmp_path, files, reason, message):
    folder = write(tmp_path / "models" / "net", files)
    with fails(reason, message):
        uploaded(folder)
    with fails(reason, message) as caught:
        unpacked(files, tmp_path)
    assert discovery.scan(folder.parent, SPEC)["net"].versions[1] == caught.value.message


@pytest.mark.parametrize("model", ["model.onnx", "onnx/model.onnx"])
def test_a_config_beside_another_kind_of_model_changes_nothing(tmp_path, model):
    files = {"config.json": b"{}", "tokenizer.json": b"{}", model: b"graph"}
    assert uploaded(write(tmp_path / "net", files)) == files
    found = discovery.scan(tmp_path, SPEC)["net"].versions[1]
    assert "model.onnx" in {path for path, *_ in found.fingerprint}


def test_a_bundle_is_not_passed_over_for_the_model_that_it_was_tuned_from(tmp_path):
    names = ("config.json", "tokenizer.json", "model.safetensors", "tuned.bundle")
    write(tmp_path / "net", dict.fromkeys(names, b"{}"))
    problem = discovery.scan(tmp_path, SPEC)["net"].versions[1]
    assert "both a Hugging Face model and tuned.bundle" in problem


def test_only_a_settings_file_that_names_a_model_is_one_and_only_for_pytorch(tmp_path):
    write(tmp_path, {"a.toml": b'\xef\xbb\xbfmodel = "hf:a/b"', "b.toml": b'# model = "hf:a/b"'})
    assert list(discovery.scan(tmp_path, SPEC)) == ["a"]
    assert not discovery.scan(tmp_path, TFLITE)
