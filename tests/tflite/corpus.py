"""The public models, and what the native runtime does with them."""

import json

import numpy as np

from tests.support import corpus, shared

MODELS = [name.rpartition("/")[2][:-7] for name in corpus("tflite/models/*.tflite")]
NATIVE_TYPES = {"kTfPartition": 1, "kTfNonPartition": 2}


def model_path(name):
    return shared(f"tflite/models/{name}.tflite")


def expected(name):
    return json.loads(shared(f"tflite/expected/{name}.json").read_text())


def sample(detail, seed=0):
    values = np.random.default_rng(seed).uniform(0, 3, detail["shape"])
    return values.astype(detail["dtype"])


def inputs_for(model, seed=0):
    details = {
        s.name: {
            "shape": np.abs(s.shape or ()).astype(int),
            "dtype": s.dtype.replace("string", "S"),
        }
        for s in model.inputs
    }
    return {name: sample(detail, seed) for name, detail in details.items()}


def assert_recorded_partitions(model, recorded):
    assert [list(each.ops) for each in model.subgraphs] == [s["ops"] for s in recorded["subgraphs"]]
    for case in recorded["cases"]:
        plan = model.partition(case["supported"], subgraph=case["subgraph"], mode=case["mode"])
        assert [vars(subset) for subset in plan.subsets] == [
            {**subset, "type": NATIVE_TYPES[subset["type"]]} for subset in case["subsets"]
        ]


def loadable(names):
    return [name for name in names if name != "person_detect_int8"]  # A TFLite Micro model.
