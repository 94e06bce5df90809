import json

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import outboard
from outboard.tflite.v1 import tflite_pb2
from tests.support import Raw, corpus, fails, refused, shared

MODELS = [name.rpartition("/")[2][:-7] for name in corpus("tflite/models/*.tflite")]
NATIVE_TYPES = {"kTfPartition": 1, "kTfNonPartition": 2}


def model_path(name):
    return shared(f"tflite/models/{name}.tflite")


def expected(name):
    return json.loads(shared(f"tflite/expected/{name}.json").read_text())


def sample(detail, seed=0):
    values = np.random.default_rng(seed).uniform(0, 3, detail["shape"])
    return values.astype(detail["dtype"])


@pytest.mark.parametrize("name", MODELS)
def test_partitions_equal_the_native_runtimes(ob, name):
    recorded = expected(name)
    if "load_error" in recorded:
        with fails("INVALID_MODEL", "quantization"):
            ob.tflite.load(model_path(name))
        return
    model = ob.tflite.load(model_path(name))
    assert [list(each.ops) for each in model.subgraphs] == [s["ops"] for s in recorded["subgraphs"]]
    for case in recorded["cases"]:
        plan = model.partition(case["supported"], subgraph=case["subgraph"], mode=case["mode"])
        assert [vars(subset) for subset in plan.subsets] == [
            {**subset, "type": NATIVE_TYPES[subset["type"]]} for subset in case["subsets"]
        ]


@pytest.mark.parametrize("name", MODELS)
def test_results_equal_the_interpreters(ob, name):
    recorded = expected(name)
    if "load_error" in recorded:
        with pytest.raises(ValueError, match="quantization"):
            Interpreter(str(model_path(name)))
        return
    model, direct = ob.tflite.load(model_path(name)), Interpreter(str(model_path(name)))
    details = direct.get_input_details()

    def run(seed):
        return model.run(
            {s.name: sample(d, seed) for s, d in zip(model.inputs, details, strict=True)}
        )

    if recorded["xnnpack"]["allocate_error"]:
        ops = [op for subgraph in model.subgraphs for op in subgraph.ops if "CUSTOM:" in op]
        for _ in range(2):
            with fails("EXECUTION_FAILED", ops[0].removeprefix("CUSTOM:")):
                run(0)
        return
    direct.allocate_tensors()
    for seed in range(3):  # More than once, because some models keep state.
        for detail in details:
            direct.set_tensor(detail["index"], sample(detail, seed))
        direct.invoke()
        wanted = [direct.get_tensor(each["index"]) for each in direct.get_output_details()]
        for got, want in zip(run(seed).values(), wanted, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_signatures_have_their_own_names(ob):
    path = model_path("made_multi_signature")
    model, direct = ob.tflite.load(path), Interpreter(str(path))
    assert len(model.signatures) > 1
    for name in model.signatures:
        runner = direct.get_signature_runner(name)
        inputs = {key: sample(detail) for key, detail in runner.get_input_details().items()}
        np.testing.assert_equal(model.run(inputs, signature=name), runner(**inputs))
        if model.signatures[name].subgraph == 0:
            np.testing.assert_equal([*model.run(inputs).values()], [*runner(**inputs).values()])
    with fails("INVALID_ARGUMENT", "the choices are"):
        model.run({}, signature="absent")


def test_a_dynamic_batch_resizes_and_a_fixed_size_does_not(ob):
    model = ob.tflite.load(model_path("made_dynamic_batch"))
    (spec,) = model.inputs
    assert spec.shape[0] == -1
    batch = np.random.default_rng(0).random((3, *spec.shape[1:]), np.float32)
    (together,), (alone,) = model.run(batch).values(), model.run(batch[1:2]).values()
    np.testing.assert_allclose(together[1:2], alone, rtol=1e-5)
    with fails("INVALID_ARGUMENT", r"must have shape \[any, "):
        model.run(batch[..., None])


def test_a_batch_loads_runs_and_reads_in_one_call(ob):
    path = model_path("hello_world_float")
    with ob.tflite.batch() as batch:
        model = batch.add(ob.tflite.load, path).resource(outboard.tflite.Model)
        first = batch.add(model.run_resident, [[1.0]])
        second = batch.add(model.run, first.tensor())
    (twice,) = second.result().values()
    assert twice.item() == pytest.approx(np.sin(np.sin(1)), abs=0.1)


def test_a_file_sent_by_value_partitions_with_no_lease(workers):
    file = {"content": model_path("split_concat").read_bytes()}
    with Raw(workers.addresses["tflite"]) as raw:
        reply = raw.call(tflite_pb2.PartitionRequest(file=file, nodes=[1]))
        assert [(s.type, list(s.nodes)) for s in reply.subsets] == [(2, [0]), (1, [1]), (2, [2])]
        with refused("LEASE_REQUIRED"):
            raw.call(tflite_pb2.PartitionRequest(model={"id": 1}))


def test_wrong_questions(ob):
    model = ob.tflite.load(model_path("split_concat"))
    for question in (
        {"nodes": [3]},
        {"nodes": [-1]},
        {"nodes": [2**40]},
        {"nodes": [], "subgraph": 1},
        {"nodes": [], "mode": "best"},
    ):
        with fails("INVALID_ARGUMENT"):
            model.partition(**question)
    with fails("INVALID_ARGUMENT", "is a model, not a tensor"):
        model.run({spec.name: model for spec in model.inputs})


def test_files_that_are_not_whole_models(ob, tmp_path):
    whole = model_path("kws_int8").read_bytes()
    for content in (b"", b"not a model", *(whole[:cut] for cut in (8, 100, len(whole) // 2, -1))):
        with fails("INVALID_MODEL"):
            ob.tflite.load(content)
    with fails("INVALID_MODEL", "git lfs pull"):
        ob.tflite.load(b"version https://git-lfs.github.com/spec/v1\n")
    with fails("INVALID_ARGUMENT", "No such file"):
        ob.tflite.load(tmp_path / "absent.tflite")


def test_a_model_file_past_2_gib(ob, tmp_path):
    path, size = tmp_path / "padded.tflite", (2 << 30) + 5
    with path.open("wb") as file:
        file.write(model_path("hello_world_float").read_bytes())
        file.truncate(size)
    model = ob.tflite.load(path)
    (sine,) = model.run([[1.0]]).values()
    assert sine.item() == pytest.approx(np.sin(1), abs=0.1)
    assert ob.tflite.memory().live_bytes == size
