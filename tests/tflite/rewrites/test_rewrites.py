"""Each rewrite, alone, gives what the stock kernel gives, on nodes of many shapes and types."""

import os
from contextlib import suppress

import numpy as np
import pytest

from outboard_workers.litert.formats import packing
from outboard_workers.litert.runner import Runner
from outboard_workers.tflite.rewrites.builder import Builder, Inapplicable, Surroundings
from outboard_workers.tflite.rewrites.catalog import REWRITES
from tests.tflite.rewrites.cases import CASES, Drawn

MANY = 400 if os.getenv("OUTBOARD_SOAK") else 40


def assert_equivalent(rewrite, seed):
    """Raises Inapplicable if the rewrite does not fit what was drawn."""
    draw, exact = CASES[rewrite.name]
    draw(net := Drawn(seed))
    model = net.model()
    source, graph = packing.pack(model), model.subgraphs[0]
    node = next(each for each in reversed(graph.nodes) if each.op in rewrite.ops)
    rewrite.apply(builder := Builder(node, Surroundings(model, graph)))
    graph.replace({node: builder.nodes})
    result, inputs = packing.pack(model), net.sample(times=3)
    wanted = Runner(source, xnnpack=False).run(inputs)
    for xnnpack in (False, True):
        for name, got in Runner(result, xnnpack=xnnpack).run(inputs).items():
            assert (got.shape, got.dtype) == (wanted[name].shape, wanted[name].dtype)
            if exact:
                np.testing.assert_array_equal(got, wanted[name])
            elif got.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted[name], rtol=2e-5, atol=2e-5, equal_nan=False)
            else:
                assert np.abs(got.astype(int) - wanted[name]).max() <= 1


@pytest.mark.parametrize("rewrite", REWRITES, ids=lambda each: each.name)
@pytest.mark.parametrize("examples", [3, pytest.param(MANY, marks=pytest.mark.large)])
def test_a_rewrite_matches_the_stock_kernel(rewrite, examples):
    fitted = 0
    for seed in range(20 * examples):
        print("seed", seed)
        with suppress(Inapplicable):
            assert_equivalent(rewrite, seed)
            fitted += 1
        if fitted == examples:
            break
    assert fitted == examples


def test_every_case_is_for_a_rewrite():
    assert CASES.keys() == {each.name for each in REWRITES}
