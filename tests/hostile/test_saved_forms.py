"""Each kind of text file reads the same, however an editor or a shell has saved it."""

import json
import tomllib

import pytest

from outboard.cli import data
from outboard.pytorch import layers
from outboard.wire.tokens import read_token
from outboard_workers.core.front.auth import Access
from outboard_workers.core.settings import Settings
from outboard_workers.serving.front import settings
from tests.caffe.nets import inputs, layer
from tests.hostile.packing import packed
from tests.hostile.samples import RULES, SETTINGS, chain_of_nodes
from tests.support import fails

FORMS = {
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "stray space": lambda text: ("\n" + text.replace("\n", " \t\n") + "\n\n").encode(),
}
NET = inputs(x=(1, 2)) + layer("Scale", "bias_term: true", "x>é")


@pytest.fixture(scope="module")
def ob(workers):
    with workers.new_client() as client:
        yield client


@pytest.fixture(params=FORMS)
def saved(request, tmp_path):
    def save(text, name="file"):
        (tmp_path / name).write_bytes(FORMS[request.param](text))
        return tmp_path / name

    return save


def test_nets_and_solvers(ob, saved):
    for text in (NET, ob.caffe.open(NET.encode()).serialize("json").decode()):
        assert ob.caffe.load(saved(text)).blob_shapes == {"x": (1, 2), "é": (1, 2)}
    solver = 'base_lr: 0.01\nlr_policy: "fixed"\n'
    assert ob.caffe.open(saved(solver)).read().text == solver


def test_rules(ob, saved):
    model, text = ob.tflite.load(packed(chain_of_nodes(2))), RULES.decode().replace("ADD", "NEG")
    for each in (text, json.dumps(tomllib.loads(text), indent=1)):
        (subset,) = model.partition(rules=saved(each)).subsets
        assert (subset.type, subset.nodes) == (1, [0, 1])


def test_manifests(ob, saved, tmp_path):
    pieces = ob.tflite.load(packed(chain_of_nodes(2))).split(segments=2)
    pieces.save(tmp_path)
    saved((tmp_path / "manifest.json").read_text(), "manifest.json")
    assert ob.tflite.load_pieces(tmp_path).manifest == pieces.manifest


def test_settings(saved):
    read = settings.read(saved(SETTINGS.decode()))
    assert (read.instances, read.max_wait_ms, read.device) == (2, 1.5, "cpu")


def test_inputs(saved):
    assert data.read_data(str(saved('{"é": [\n1, 2.5\n]}\n'))) == {"é": [1, 2.5]}


def test_tokens(saved):
    assert read_token(saved("secret\n")) == "secret"
    entry = '[[tokens]]\nname = "é"\ntoken = "secret"\nrole = "user"\nprefix = "é-"\n'
    identity = Access(Settings(tokens=saved(entry))).look_up("Bearer secret")
    assert (identity.name, str(identity.role), identity.prefix) == ("é", "user", "é-")


@pytest.mark.parametrize(
    ("content", "place"),
    [
        (b'# caf\xe9\ndevice = "caf\xe9"', "line 2: the byte 0xe9"),
        (b'device = "#caf\xe9"', "device"),
    ],
)
def test_a_bad_byte_in_a_setting_is_refused_with_its_place(tmp_path, content, place):
    (tmp_path / "file").write_bytes(content)
    with fails("INVALID_ARGUMENT", place):
        settings.read(tmp_path / "file")


def test_a_bad_byte_in_other_values_is_refused_with_its_place(ob, tmp_path):
    (path := tmp_path / "file").write_bytes(b'\n["caf\xe9"]')
    for read in (read_token, lambda path: data.read_data(str(path))):
        with fails("INVALID_ARGUMENT", "line 2: the byte 0xe9"):
            read(path)
    path.write_bytes(b'[[ops]] # caf\xe9\nop = "CUSTOM:caf\xe9"')
    with fails("INVALID_ARGUMENT", "line 2: the byte 0xe9"):
        ob.tflite.load(packed(chain_of_nodes(1))).partition(rules=path)
    for name, place in ((b"caf\xe9", "line 2: the byte 0xe9"), (b"#caf\xe9", "2:")):
        with fails("INVALID_MODEL", f"wrong at {place}"):
            ob.tensorflow.load(b'node { # caf\xe9\nname: "%s" op: "NoOp" }' % name)


def test_numbers_in_quotes_are_not_guessed(ob):
    with fails("INVALID_ARGUMENT", "string"):
        ob.tflite.load(packed(chain_of_nodes(1))).run(data.read_data('["1"]'))


def test_a_device_in_capitals(ob):
    ob.tflite.load(packed(chain_of_nodes(1))).publish("capitals", device="CPU")
    assert ob.tflite.published("capitals").is_ready()
    ob.tflite.published("capitals").unload()
    assert ob.pytorch.build(1, [layers.Flatten()], device="CPU").run([[-1]]).popitem()[1] == -1
