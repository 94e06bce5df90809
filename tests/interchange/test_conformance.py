"""ONNX's own node tests: a seeded sample, and all of them in a soak.

A case must give its expected outputs, or be refused for something that the manual lists.
"""

import random
import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import outboard
from outboard_workers.interchange.decompositions import DECOMPOSITIONS
from tests.support import ROOT, SEED, SOAK

pytestmark = pytest.mark.large

PAGE = (ROOT / "docs/reference/onnx-ops.md").read_text(encoding="utf-8")
SAMPLE = {"pytorch": 200, "tensorflow": 100, "tflite": 25}
#: What is expected of these is one generator's random numbers.
RANDOM = re.compile(r"bernoulli|random|training_dropout(?!_zero_ratio)")
#: The words of a refusal for each use that the manual lists.
LISTED_USES = re.compile(
    r"ai\.onnx\.(ml|preview\.training)\.|of (sequence|optional) type|\bstring\b|\bu?int[24]\b"
    r"|float[468]_|on uint64|AveragePool with dilations|reduction=mean"
)


def ops_under(heading):
    """The names in the last column of that section's first table."""
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = re.search(r"(?:^\|.*\n)+", section, re.M)[0].splitlines()[2:]
    return {name for row in rows for name in row.split("|")[-2].replace(",", " ").split()}


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    state = np.random.get_state()  # Making the cases seeds NumPy's global generator.
    with warnings.catch_warnings(action="ignore"):
        found = [case for case in collect_testcases() if not RANDOM.search(case.name)]
    np.random.set_state(state)
    return sorted(found, key=lambda case: case.name)


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def prepared(case, constants):
    """The cases feed axes and shapes as inputs, where an exporter writes ``constants``."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    given = zip(model.graph.input, case.data_sets[0][0], strict=False)
    feeds = {value.name: as_array(each) for value, each in given}
    for value in list(model.graph.input)[1:] if constants else ():
        if isinstance(feeds.get(value.name), np.ndarray | np.generic):
            array = np.asarray(feeds.pop(value.name))
            model.graph.initializer.append(numpy_helper.from_array(array, value.name))
            model.graph.input.remove(value)
    return model.SerializeToString(), feeds


def results(ob, route, model, feeds, folder):
    """Without the importers' own check, which would hide a wrong translation as a refusal."""
    importer = ob.pytorch if route == "pytorch" else ob.tensorflow
    with importer.load(model, verify=False) as loaded:
        if route != "tflite":
            return loaded.run(feeds)
        loaded.to_tflite(folder / "case.tflite")
    with ob.tflite.load(folder / "case.tflite") as lite:
        return lite.run(feeds)


def is_close(got, wanted, case):
    if got.shape != wanted.shape or (got.dtype != wanted.dtype and not wanted.dtype.hasobject):
        return False
    if wanted.dtype.hasobject:
        return got.ravel().tolist() == [text.encode() for text in wanted.ravel()]
    if wanted.dtype.kind in "biu":
        return np.array_equal(got, wanted)
    rounding = {"float16": 4e-3, "bfloat16": 3e-2}.get(wanted.dtype.name, 4e-6)
    got, wanted = got.astype(float), wanted.astype(float)
    floor = rounding * min(np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 1)
    return np.allclose(got, wanted, max(case.rtol, rounding), max(case.atol, floor), equal_nan=True)


def outcome(ob, route, case, folder, constants=False):
    """``right``, ``refused``, or what went wrong."""
    try:
        with warnings.catch_warnings(action="ignore"):
            got = results(ob, route, *prepared(case, constants), folder)
    except outboard.OutboardError as error:
        unsupported, message = error.reason == "UNSUPPORTED", str(error)
        if unsupported and route != "pytorch" and not constants:
            return outcome(ob, route, case, folder, constants=True)
        named = set(error.metadata.get("ops", "").split(","))
        if unsupported and (named & ops_under("Not supported") or LISTED_USES.search(message)):
            return "refused"
        # TFLite has fewer ops and types, and its kernels lose infinities, which the check finds.
        is_loud = unsupported or error.reason in ("CONVERSION_DIVERGED", "EXECUTION_FAILED")
        return "refused" if route == "tflite" and is_loud else f"{error.reason}: {message}"
    for output, wanted in zip(case.model.graph.output, case.data_sets[0][1], strict=False):
        if not is_close(np.asarray(got[output.name]), np.asarray(as_array(wanted)), case):
            return f"{output.name} is wrong"
    return "right"


@pytest.mark.timeout(3600 if SOAK else 600)
@pytest.mark.parametrize("route", SAMPLE)
def test_each_case_is_right_or_refused_as_the_manual_says(ob, route, cases, tmp_path):
    chosen = cases if SOAK else random.Random(SEED).sample(cases, SAMPLE[route])
    outcomes = {case.name: outcome(ob, route, case, tmp_path) for case in chosen}
    assert not {name: each for name, each in outcomes.items() if each not in ("right", "refused")}
    counts = Counter(outcomes.values())
    print(route, dict(counts))
    assert counts["right"] > len(chosen) * (0.4 if route == "tflite" else 0.75)


def test_the_manual_lists_every_op_on_its_side():
    from outboard_workers.interchange.quantized import REWRITES
    from outboard_workers.pytorch.onnx.ops import OPS
    from outboard_workers.tensorflow.onnx.ops import TRANSLATIONS

    schemas = [each for each in onnx.defs.get_all_schemas() if not each.domain]
    names = {each.name for each in schemas}
    functions = {s.name for s in schemas if s.has_function or s.has_context_dependent_function}
    # Reading the file removes these. Bernoulli's function draws random numbers.
    shared = {
        "Constant",
        "Scatter",
        "Upsample",
        "ConvInteger",
        "MatMulInteger",
        *REWRITES,
        *DECOMPOSITIONS,
        *functions,
    } - {"Bernoulli"}
    for registry in (OPS, TRANSLATIONS):
        supported = names & {*shared, *registry.translations}
        assert ops_under("Supported") == supported
        assert ops_under("Not supported") == names - supported
