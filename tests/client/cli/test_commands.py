import json
import shutil

import numpy as np
import pytest

from outboard_examples import tour
from tests.support import cli


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    tour.make_models(folder)
    np.save(folder / "disc.npy", tour.disc())
    return folder


def as_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


@pytest.mark.large
def test_the_demo(cli_workers):
    report = cli("demo").stdout
    for sign in ("Learning rate", "0.02", "/device:CPU:0", "delegate", "moving_average_fraction"):
        assert sign in report


@pytest.mark.parametrize(
    ("name", "worker", "shown"),
    [
        ("classifier.pt2", "pytorch", "any x 2"),
        ("edges", "tensorflow", "serving_default"),
        ("edges.tflite", "tflite", "CONV_2D"),
        ("deploy.prototxt", "caffe", "1e-05 (default)"),
        ("weights.caffemodel", "caffe", "bn2"),
    ],
)
def test_inspect_picks_the_worker_from_the_content(
    cli_workers, examples, tmp_path, name, worker, shown
):
    disguised = tmp_path / "model.bin"
    (shutil.copytree if name == "edges" else shutil.copy)(examples / name, disguised)
    assert as_json("inspect", disguised)["worker"] == worker
    assert shown in cli("inspect", disguised).stdout


def test_run_takes_inputs_in_every_form(cli_workers, ob, examples, tmp_path):
    points = np.float32([[0, 1], [2, 3]])
    wanted = ob.pytorch.load(examples / "classifier.pt2").run(points)["logits"].tolist()
    np.save(tmp_path / "x=1.npy", points)
    np.savez(tmp_path / "named.npz", points=points)
    (tmp_path / "x.json").write_text(json.dumps({"points": points.tolist()}), "utf-8-sig")
    for given in ("x=1.npy", "points=x=1.npy", "named.npz", "x.json", "[[0, 1], [2, 3]]"):
        report = as_json("run", examples / "classifier.pt2", given, cwd=tmp_path)
        assert report == {"outputs": {"logits": wanted}}


def test_run_saves_outputs(cli_workers, examples, tmp_path):
    results = []
    for model in ("edges/saved_model.pb", "edges.tflite"):
        shown = cli(
            "run", examples / model, examples / "disc.npy", "-o", tmp_path / "out.npz"
        ).stdout
        assert "1 x 11 x 27" in shown
        results.extend(np.load(tmp_path / "out.npz").values())
    np.testing.assert_allclose(*results, atol=1e-4)
    assert [path.name for path in tmp_path.iterdir()] == ["out.npz"]


@pytest.mark.large
def test_a_command_starts_its_own_worker(examples):
    plan = as_json("tflite", "partition", examples / "edges.tflite", "--nodes", "0,2-3")
    assert [(s["type"], s["nodes"]) for s in plan["subsets"][:3]] == [
        (1, [0]),
        (2, [1]),
        (1, [2, 3]),
    ]
    assert set(plan["subsets"][0]) == {"type", "nodes", "input_tensors", "output_tensors"}
    net = as_json("caffe", "inspect", examples / "deploy.prototxt", "--input-shape", "data=2,3,8,8")
    assert net["blobs"]["pool1"] == [2, 4, 4, 4]
    assert net["layers"][6]["batch_norm_param"] == {"use_global_stats": True, "eps": 0.001}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inspect", "absent"], "No such file"),
        (["inspect", "disc.npy"], "is not a PyTorch model"),
        (["inspect", "edges/variables"], "no saved_model.pb"),
        (["run", "classifier.pt2"], "no tensor is given for 'points'"),
        (["run", "classifier.pt2", "disc.npy"], "must have shape [any, 2]"),
        (["run", "classifier.pt2", "deploy.prototxt"], "not .npy, .npz or JSON"),
        (["run", "classifier.pt2", "[[1, 2]]", "[[1, 2]]"], "too many inputs"),
        (["run", "classifier.pt2", "[[1, 2]]", "-o", "absent/out.npz"], "cannot write"),
        (["run", "edges", "disc.npy", "--device", "GPU:7"], "DEVICE_NOT_FOUND"),
        (["tflite", "partition", "edges.tflite", "--nodes", "99"], "no node 99"),
        (["token"], "outboard up"),
    ],
)
def test_an_error_is_one_line(cli_workers, examples, arguments, cause):
    done = cli(*arguments, status=1, cwd=examples)
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert cause in line
    assert not done.stdout


def test_names_from_a_file_stay_text(cli_workers, tmp_path):
    (tmp_path / "net").write_text('name: "[/b]" input: "[red]\\033[2J" input_shape { dim: 1 }')
    shown = cli("inspect", tmp_path / "net").stdout
    assert "[/b]" in shown
    assert "[red]\\x1b[2J" in shown
