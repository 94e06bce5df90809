import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import outboard
from outboard.tflite.v1 import partition_pb2
from outboard_workers.litert.formats import op_names
from tests.support import Raw, fails, refused
from tests.tflite.corpus import (
    MODELS,
    assert_recorded_partitions,
    expected,
    inputs_for,
    model_path,
    sample,
)


@pytest.mark.parametrize("name", MODELS)
def test_partitions_equal_the_native_runtimes(ob, name):
    recorded = expected(name)
    if "load_error" in recorded:
        with fails("INVALID_MODEL", "quantization"):
            ob.tflite.load(model_path(name))
        return
    model = ob.tflite.load(model_path(name))
    assert_recorded_partitions(model, recorded)
    for index, subgraph in enumerate(recorded["subgraphs"]):
        nodes = enumerate(model.inspect(index).nodes)
        assert [i for i, node in nodes if node.might_have_side_effect] == subgraph[
            "side_effect_nodes"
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
        reply = raw.call(
            partition_pb2.PartitionRequest(question={"file": file, "support": {"nodes": [1]}})
        )
        assert [(s.type, list(s.nodes)) for s in reply.plan.subsets] == [
            (2, [0]),
            (1, [1]),
            (2, [2]),
        ]
        with refused("LEASE_REQUIRED"):
            raw.call(partition_pb2.PartitionRequest(question={"model": {"id": 1}}))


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


@pytest.mark.large
def test_a_model_file_past_2_gib(ob, tmp_path):
    path, size = tmp_path / "padded.tflite", (2 << 30) + 5
    with path.open("wb") as file:
        file.write(model_path("hello_world_float").read_bytes())
        file.truncate(size)
    model = ob.tflite.load(path)
    (sine,) = model.run([[1.0]]).values()
    assert sine.item() == pytest.approx(np.sin(1), abs=0.1)
    assert ob.tflite.memory().live_bytes == size


def test_the_names_are_the_schemas():
    for ours, theirs in (
        (op_names.OPS, schema.BuiltinOperator),
        (op_names.TYPES, schema.TensorType),
    ):
        numbered = {number: name for name, number in vars(theirs).items() if name.isupper()}
        assert {number: name.upper() for number, name in ours.items()} == numbered


def test_a_fixed_shape_resizes_on_request_with_threads(ob):
    model = ob.tflite.load(model_path("hello_world_float"), threads=2)
    x = np.float32([[[0.5]], [[1.5]]])
    with fails("INVALID_ARGUMENT", "must have shape"):
        model.run(x)
    (sines,) = model.run(x, resize=True).values()
    np.testing.assert_allclose(sines.ravel(), np.sin(x).ravel(), atol=0.1)


def test_quantizing_and_dequantizing(ob):
    path = model_path("kws_int8")
    model, direct = ob.tflite.load(path), Interpreter(str(path))
    (scale, zero), (out_scale, out_zero) = (
        details[0]["quantization"]
        for details in (direct.get_input_details(), direct.get_output_details())
    )
    real = np.random.default_rng(0).normal(0, 40, (1, 49, 10, 1)).astype(np.float32)
    stored = np.clip(np.round(real / scale) + zero, -128, 127).astype(np.int8)
    assert stored.max() == 127
    (plain,), (scores,) = (
        model.run(stored).values(),
        model.run(real, quantize=True, dequantize=True).values(),
    )
    np.testing.assert_array_equal(
        scores, (plain.astype(np.float32) - out_zero) * out_scale, strict=True
    )


@pytest.mark.parametrize("name", ["made_resource_vars", "keyword_scrambled_svdf"])
def test_state_is_kept_until_it_is_reset(ob, name):
    model = ob.tflite.load(model_path(name))

    def state():
        outputs = list(model.run(inputs_for(model)).values())
        variables = (n for n, info in enumerate(model.inspect().tensors) if info.variable)
        return [array.tolist() for array in (*outputs, *map(model.read_tensor, variables))]

    first = state()
    assert state() != first
    model.reset()
    assert state() == first


def test_tensors_and_metadata_are_the_interpreters(ob):
    path = model_path("kws_int8")
    model = ob.tflite.load(path, keep_intermediates=True)
    direct = Interpreter(
        str(path),
        experimental_preserve_all_tensors=True,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    details, (x,) = direct.get_tensor_details(), inputs_for(model).values()
    direct.allocate_tensors()
    direct.set_tensor(direct.get_input_details()[0]["index"], x)
    direct.invoke()
    model.run(x)
    report = model.inspect()
    for info, detail in zip(report.tensors, details, strict=True):
        value = direct.get_tensor(detail["index"])
        assert (info.spec.name, info.size) == (detail["name"], value.nbytes)
        assert list(info.scales) == detail["quantization_parameters"]["scales"].tolist()
        np.testing.assert_array_equal(model.read_tensor(detail["index"]), value, strict=True)
    assert report.metadata["min_runtime_version"].startswith(b"1.")
    plain = ob.tflite.load(path)
    plain.run(x)
    with fails("INVALID_ARGUMENT", "keep_intermediates"):
        plain.read_tensor(report.nodes[0].outputs[0])


def test_tensors_can_be_read_after_a_run_by_signature(ob):
    model = ob.tflite.load(model_path("hello_world_float"), keep_intermediates=True)
    last = model.inspect().nodes[-1].outputs[0]
    with fails("INVALID_ARGUMENT", "until that has run"):
        model.read_tensor(last)
    (output,) = model.run([[1.0]], signature="serving_default").values()
    assert model.read_tensor(last) == output


def test_a_signature_of_another_subgraph_leaves_the_main_one_without_values(ob):
    model = ob.tflite.load(model_path("two_signatures"), keep_intermediates=True)
    name, other = next(each for each in model.signatures.items() if each[1].subgraph)
    model.run(inputs_for(other), signature=name)
    with fails("INVALID_ARGUMENT", "is in the main subgraph, and has no value until that has run"):
        model.read_tensor(model.inspect().nodes[-1].outputs[0])
