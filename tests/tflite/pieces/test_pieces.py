import json
from itertools import combinations, pairwise
from random import Random

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from outboard.errors import InvalidArgumentError
from outboard_workers.tflite.pieces.cuts import _balance
from tests.support import cli, fails
from tests.tflite.corpus import MODELS, expected, inputs_for, loadable, model_path

STATEFUL = {
    "keyword_scrambled_svdf",
    "made_hashtable",
    "made_resource_vars",
    "vad_streaming",
    "wakeword_okay_nabu_streaming",
}


def assert_same_outputs(pieces, model):
    model.reset()
    for seed in range(3):  # More than once, because some models keep state.
        inputs = inputs_for(model, seed)
        got, want = pieces.run(inputs), model.run(inputs)
        assert list(got) == list(want)
        for name, array in want.items():
            np.testing.assert_array_equal(got[name], array, strict=True)


@pytest.mark.parametrize("name", loadable(MODELS))
def test_pieces_give_the_whole_models_bits(ob, name):
    builtin = name != "selfie_segmentation_fp16"  # Only XNNPACK has its custom op.
    model, recorded = ob.tflite.load(model_path(name), builtin_kernels=builtin), expected(name)
    count = len(model.subgraphs[0].ops)
    half = Random(name).sample(range(count), count // 2)
    ways = [
        lambda: model.split(segments=1),
        lambda: model.split(segments=min(3, count)),
        lambda: model.partition(delegate="xnnpack").split(),
        lambda: model.partition(half).split(),
    ]
    for position, way in enumerate(ways):
        try:
            pieces, refusal = way(), ""
        except InvalidArgumentError as error:
            pieces, refusal = None, error.message
        if refusal:
            assert (position > 0, name in STATEFUL, "state" in refusal) == (True, True, True)
        elif recorded["xnnpack"]["allocate_error"]:
            with fails("EXECUTION_FAILED"):
                pieces.run(inputs_for(model))
        else:
            assert_same_outputs(pieces, model)


@pytest.mark.parametrize(
    "name", ["mobilenet_v1_025_uint8", "hand_landmark_lite_fp16", "made_lstm_while"]
)
def test_saved_pieces_run_in_the_stock_interpreter(ob, tmp_path, name):
    model = ob.tflite.load(model_path(name))
    paths = model.split(segments=3).save(tmp_path / "pieces")
    manifest = json.loads((tmp_path / "pieces/manifest.json").read_text())
    assert (manifest["format"], manifest["version"], len(paths)) == ("outboard.tflite.pieces", 1, 3)
    assert (
        sum(path.stat().st_size for path in paths) < 1.05 * model_path(name).stat().st_size + 2000
    )
    inputs, whole = inputs_for(model), model.inspect().tensors
    values = {port["tensor"]: inputs[port["info"]["spec"]["name"]] for port in manifest["inputs"]}
    for piece, path in zip(manifest["pieces"], paths, strict=True):
        stock = Interpreter(str(path))
        stock.allocate_tensors()
        for number, detail in zip(piece["inputs"], stock.get_input_details(), strict=True):
            assert detail["quantization_parameters"]["scales"].tolist() == whole[number].scales
            stock.set_tensor(detail["index"], values[number])
        stock.invoke()
        results = (stock.get_tensor(detail["index"]) for detail in stock.get_output_details())
        values.update(zip(piece["outputs"], results, strict=True))
    np.testing.assert_equal(
        [values[p["tensor"]] for p in manifest["outputs"]], [*model.run(inputs).values()]
    )
    assert_same_outputs(ob.tflite.load_pieces(tmp_path / "pieces"), model)


def test_cutting_at_tensors_carries_skip_connections(ob):
    model = ob.tflite.load(model_path("resnet_cifar_float"), builtin_kernels=True)
    report = model.inspect()
    inner, later = report.nodes[1].outputs[0], report.nodes[7].outputs[0]
    pieces = model.split(at=[report.tensors[later].spec.name, inner])
    assert [list(each.outputs) for each in pieces.pieces[:2]] == [
        [report.nodes[0].outputs[0], inner],
        [later],
    ]
    assert_same_outputs(pieces, model)
    assert [seconds > 0 for seconds in pieces.time(runs=2)] == [True] * 3
    for tensor, cause in (("nothing", "names no tensor"), (report.nodes[0].inputs[1], "a weight")):
        with fails("INVALID_ARGUMENT", cause):
            model.split(at=tensor)
    with fails("INVALID_ARGUMENT", "1 to 16 segments"):
        model.split(segments=17)


def test_pieces_keep_a_dynamic_batch_and_other_subgraphs_split(ob):
    model = ob.tflite.load(model_path("made_dynamic_batch"), builtin_kernels=True)
    batch = np.concatenate([*inputs_for(model).values()] * 3)
    np.testing.assert_equal(model.split(segments=4).run(batch), model.run(batch))
    model = ob.tflite.load(model_path("made_multi_signature"), builtin_kernels=True)
    name, signature = max(model.signatures.items(), key=lambda each: each[1].subgraph)
    pieces, inputs = (
        model.partition([0], subgraph=signature.subgraph).split(),
        inputs_for(signature),
    )
    np.testing.assert_equal(
        [*pieces.run(inputs).values()], [*model.run(inputs, signature=name).values()]
    )


def test_a_cut_through_state_is_refused_with_the_reason(ob):
    with fails(
        "INVALID_ARGUMENT", r"parts node 0 \(CALL_ONCE\) from node 1 \(VAR_HANDLE\).*resources"
    ):
        ob.tflite.load(model_path("made_resource_vars")).partition([0]).split()


def test_segments_are_as_even_as_can_be():
    random = Random(0)
    for _ in range(200):
        costs = [random.choice([1, 2, 9, 50]) for _ in range(random.randint(1, 8))]
        count, totals = random.randint(1, len(costs)), np.cumsum([0, *costs]).tolist()

        def worst(starts, costs=costs):
            return max(sum(costs[a:b]) for a, b in pairwise([0, *starts, len(costs)]))

        choices = list(combinations(range(1, len(costs)), count - 1))
        assert tuple(starts := _balance(totals, count)) in choices
        assert worst(starts) == min(map(worst, choices))


def test_damaged_pieces_are_refused(cli_workers, ob, tmp_path):
    shown = cli("tflite", "split", model_path("kws_int8"), tmp_path, "--segments", 2).stdout
    assert "piece_1.tflite" in shown
    manifest = tmp_path / "manifest.json"
    good = manifest.read_text()
    for old, new, cause in (
        ('"version": 1', '"version": 2', "version 2"),
        ("piece_0", "piece_1", "not the file"),
        ('"tensor": 0', '"tensor": 9', "does not connect"),
    ):
        manifest.write_text(good.replace(old, new))
        with fails("INVALID_MODEL", cause):
            ob.tflite.load_pieces(tmp_path)
