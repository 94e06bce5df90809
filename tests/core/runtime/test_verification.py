"""The check refuses wrong conversions and accepts right ones, here between plain functions."""

import math

import ml_dtypes
import numpy as np
import pytest

from outboard.v1.tensor_pb2 import TensorSpec
from outboard.v1.verification_pb2 import VerifyOptions
from outboard.wire.tensors import dtype_code
from outboard_workers.core.runtime.agreement import compare, tolerance_for
from outboard_workers.core.runtime.quantized_quality import hold_out
from outboard_workers.core.runtime.trials import Traits
from outboard_workers.core.runtime.verification import Verifier
from tests.support import fails

DIVERGED = "CONVERSION_DIVERGED"
SCORES = np.random.default_rng(0).normal(size=(40, 1, 10)).astype(np.float32)


def spec(name, dtype, *shape):
    return TensorSpec(name=name, dtype=dtype_code(np.dtype(dtype)), shape=shape)


def check(source, converted, *specs, samples=(), least=0, given=None, **traits):
    """Both functions take the inputs by name, and give one output."""
    specs = specs or [spec("x", "float32", 2, 8)]
    verifier = Verifier(VerifyOptions(tolerance=given), specs, None, tolerance=least)
    verifier.samples = list(samples)
    return verifier.check(
        lambda inputs: {"y": source(**inputs)},
        lambda inputs: {"y": converted(**inputs)},
        lambda _: (),
        Traits(**traits),
    )


def same(x):
    return x


def quantized(converted, source=same, **options):
    samples = [{"x": each} for each in SCORES]
    x = spec("x", "float32", 1, 10)
    return check(source, converted, x, samples=samples, least=math.inf, **options)


@pytest.mark.parametrize("given", [None, math.inf])
@pytest.mark.parametrize(
    ("converted", "said"),
    [
        (lambda x: x[:0], r"is float32\[0, 8\], and the source's is float32\[2, 8\]"),
        (lambda x: x[None], r"is float32\[1, 2, 8\]"),
        (lambda x: x.astype(np.float64), r"is float64\[2, 8\]"),
    ],
)
def test_another_shape_or_type_fails_at_any_tolerance(converted, said, given):
    with fails(DIVERGED, said):
        check(same, converted, given=given)


def test_outputs_that_are_empty_on_both_sides_verify_nothing():
    report = check(lambda x: x[x > 9], lambda x: x[x > 99])
    assert "every output is empty" in report.not_verified


def test_an_output_near_zero_has_an_absolute_floor():
    assert check(lambda x: x * 1e-5, lambda x: x * 1e-5 + 2e-7).difference < 1e-4
    with fails(DIVERGED, "more than rounding"):
        check(lambda x: x * 1e-3, lambda x: x * 2e-3)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_tolerance_follows_the_type(dtype):
    def rounded(x):
        return x.astype(dtype).astype(np.float32)

    tolerance = tolerance_for(["float32", np.dtype(dtype).name])
    assert 1e-4 < check(same, rounded, tolerance=tolerance).difference < tolerance
    with fails(DIVERGED, "past the tolerance 0.0001"):
        check(same, rounded)
    with fails(DIVERGED, "past the tolerance"):
        check(same, lambda x: x * 1.2, tolerance=tolerance)


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min])
def test_a_masks_fill_hides_no_error_in_the_scores_beside_it(fill):
    def masked(x):
        return np.where(np.arange(8) < 5, x, np.float32(fill))

    assert check(masked, lambda x: masked(x + 1e-6)).difference < 1e-4
    with fails(DIVERGED, "more than rounding"):
        check(masked, lambda x: masked(x * 1.2))


def test_a_map_of_labels_may_differ_only_at_near_ties():
    def labels(x):
        return x.argmax(0)

    def rounded(x):
        return labels(np.round(x * 4e3))

    pixels = spec("x", "float32", 4, 256, 256)
    report = check(labels, rounded, pixels)
    assert 0 < report.difference <= report.tolerance == pytest.approx(1e-3)
    assert "near tie" in report.warnings[0]
    with fails(DIVERGED, "differs"):
        check(labels, rounded, pixels, given=1e-4)
    with fails(DIVERGED, "differs"):
        check(labels, lambda x: labels(np.round(x * 10)), pixels)
    ids = np.arange(1 << 16)
    with fails(DIVERGED, "differs"):
        check(lambda x: ids, lambda x: ids.clip(20))


def test_a_large_index_that_is_off_by_one_is_wrong():
    ids = np.int64([2**60, 2**60 + 2])
    assert compare("", [ids], [ids + 1]).difference == 1


def test_a_source_that_magnifies_rounding_is_allowed_a_little_more():
    def steep(x):
        return np.sin(1e3 * x)

    assert check(steep, lambda x: steep(x) + 5e-4).tolerance == pytest.approx(1e-3)
    with fails(DIVERGED, "Rounding alone.*a larger tolerance"):
        check(steep, lambda x: steep(x) + 5e-4, given=1e-4)
    with fails(DIVERGED, "more than rounding explains"):
        check(steep, lambda x: steep(x) + 0.1)
    with fails(DIVERGED, "past the tolerance"):
        check(same, lambda x: x + 5e-4)


@pytest.mark.parametrize("dtype", ["int64", "bool", "float32"])
def test_a_lost_mask_is_found(dtype):
    specs = spec("x", "float32", 1, 2), spec("attention_mask", dtype, 1, 2)
    with fails(DIVERGED, "differs"):
        check(lambda x, attention_mask: x * (attention_mask != 0), lambda x, **_: x, *specs)


@pytest.mark.parametrize(
    ("wrong", "traits"),
    [
        (lambda ids: ids.clip(0, 1), {}),
        (lambda ids: ids.clip(0, 998), {"tables": {"ids": 1000}}),
        (lambda ids: ids * (ids != 77), {"tables": {"ids": 1000}, "thresholds": {"ids": [77]}}),
    ],
)
def test_indices_reach_past_the_first_rows(wrong, traits):
    table, ids = np.arange(1000, dtype=np.float32), spec("ids", "int64", 1, 6)
    with fails(DIVERGED, "differs"):
        check(lambda ids: table[ids], lambda ids: table[wrong(ids)], ids, **traits)


@pytest.mark.parametrize(
    "condition", [lambda x: x.sum() > 0, lambda x: x.sum() < 0, lambda x: x.mean() > 500]
)
def test_both_branches_run(condition):
    traits = {"deciding": ["x"], "thresholds": {"x": [500]}}
    for known in (None, lambda inputs: {"if": condition(inputs["x"])}):
        with fails(DIVERGED, "differs"):
            check(same, lambda x: -x if condition(x) else x, conditions=known, **traits)


def test_a_branch_that_no_input_takes_is_named():
    report = check(same, same, deciding=["x"], conditions=lambda _: {"gate": np.True_})
    assert "only one branch of 'gate'" in report.warnings[0]


@pytest.mark.parametrize("samples", [(), [{"x": np.ones((2, 224, 224), np.float32)}]])
@pytest.mark.parametrize("axis", range(3))
def test_each_dynamic_axis_gets_a_second_size(axis, samples):
    x, size = spec("x", "float32", -1, -1, -1), (2, 224, 224)[axis]
    with fails(DIVERGED, "differs"):
        check(lambda x: x / x.shape[axis], lambda x: x / size, x, samples=samples)
    with fails(DIVERGED, "which the source takes, the converted model failed"):
        check(same, lambda x: x.take(range(size), axis), x, samples=samples)


def test_sizes_that_the_source_rejects_are_passed_over():
    def step(audio, state):
        assert len(audio) == state.shape[1]
        assert audio.shape[1] % 32 == 0
        return audio[:, :4] + state[0]

    specs = spec("audio", "float32", -1, -1), spec("state", "float32", 2, -1, 4)
    report = check(step, step, *specs)
    assert (report.not_verified, report.warnings) == ("", [])


def test_a_quantized_model_is_measured_by_its_answers():
    report = quantized(lambda x: np.round(x * 8) / 8)
    (output,), truth, got = report.outputs, SCORES.ravel(), np.round(SCORES.ravel() * 8) / 8
    assert output.cosine == pytest.approx(truth @ got / np.linalg.norm(truth) / np.linalg.norm(got))
    assert 0.99 < output.min_cosine < output.cosine
    assert output.top_class == np.mean(got.reshape(-1, 10).argmax(1) == SCORES[:, 0].argmax(1))


@pytest.mark.parametrize(
    ("source", "converted", "said"),
    [
        (same, lambda x: x * (x > 1.5), "cosine similarity"),
        (same, lambda x: x / 5, "80% of its norm"),
        (same, lambda x: x * np.nan, "NaN"),
        (lambda x: x + 100, lambda x: x[:, ::-1] + 100, "top class on 0%"),
    ],
)
def test_a_broken_quantization_is_refused_unless_a_tolerance_accepts_it(source, converted, said):
    with fails(DIVERGED, f"is broken.*{said}"):
        quantized(converted, source)
    assert "may give wrong answers" in quantized(converted, source, given=math.inf).warnings[0]


def test_labels_that_are_wrong_but_near_get_a_warning():
    def labels(x):
        return 900 + x.argmax(1)

    assert quantized(labels, labels).warnings == []
    assert "keeps 0% of the source's" in quantized(lambda x: labels(-x), labels).warnings[0]


def test_scores_that_round_to_zero_are_not_broken():
    assert quantized(lambda x: x * 0, lambda x: np.abs(x) * 1e-4).outputs[0].cosine == 0


@pytest.mark.parametrize(("count", "held"), [(1, 0), (2, 1), (6, 1), (100, 20)])
@pytest.mark.parametrize("one_call", [False, True])
def test_no_example_both_calibrates_and_measures(count, held, one_call):
    rows = np.arange(count)[:, None]
    samples = [{"x": each} for each in np.split(rows, 1 if one_call else count)]
    sides = hold_out(samples, [spec("x", "int64", -1, 1)])
    calibrating, measuring = ([n for each in side for n in each["x"].flat] for side in sides)
    assert (sorted(calibrating + measuring), len(measuring)) == (list(range(count)), held)


def test_rounding_is_not_ruled_out_where_no_input_can_be_moved_by_it():
    with fails(DIVERGED, "the share of rounding in that is not known.*give samples"):
        check(lambda x: x + 1.0, lambda x: x + 1.1, spec("x", "int32", 2, 8))
