"""TFLite's files: models, their control edges, rules, and the manifests of pieces."""

import json
import tomllib
from functools import cache

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from outboard_workers.litert.formats.control_edges import METADATA_NAME
from tests.hostile.mutating import (
    EDGES,
    damaged_bytes,
    damaged_json,
    damaged_text,
    damaged_zip,
)
from tests.hostile.packing import packed
from tests.hostile.samples import RULES
from tests.hostile.searching import Target, attempted, search
from tests.support import shared
from tests.tflite.corpus import inputs_for, model_path

SMALL_FILE = 5000


@pytest.fixture
def target(workers):
    with Target(workers, "tflite") as tflite:
        yield tflite


@cache
def models():
    paths = sorted(shared("tflite/models").glob("*.tflite"))
    return [path.read_bytes() for path in paths if path.stat().st_size < SMALL_FILE]


def odd_flatbuffer(random):
    return damaged_bytes(random, random.choice(models()))


def odd_model(random):
    """A sound flatbuffer whose numbers and lists are wrong."""
    model = schema.ModelT.InitFromPackedBuf(random.choice(models()), 0)
    for _ in range(random.randint(1, 3)):
        tables = _tables(model)
        table = random.choice(tables[random.choice(sorted(tables))])
        name, value = random.choice(sorted(vars(table).items()))
        if isinstance(value, np.ndarray) and value.size and random.random() < 0.7:
            value = value.copy()
            number = random.choice(EDGES) if random.random() < 0.2 else random.randint(-1, 9)
            value[random.randrange(value.size)] = np.int64(number).astype(value.dtype)
        elif isinstance(value, list | np.ndarray | bytes):
            value = random.choice((None, value[:0], value[1:], value[::-1]))
        elif isinstance(value, bool):
            value = not value
        elif isinstance(value, int):
            value = random.choice((0, 1, 1, 2, 3, 13, 99))
        setattr(table, name, value)
    return packed(model)


def _tables(table, found=None):
    """By type, so that the few of a rare type are chosen as often as the many tensors."""
    found = {} if found is None else found
    if fields := getattr(table, "__dict__", None):
        kind = "options" if "Options" in type(table).__name__ else type(table).__name__
        found.setdefault(kind, []).append(table)
        for value in fields.values():
            for inner in value if isinstance(value, list) else [value]:
                _tables(inner, found)
    return found


def odd_control_edges(random):
    model = schema.ModelT.InitFromPackedBuf(model_path("made_control_edges").read_bytes(), 0)
    (entry,) = (each for each in model.metadata if each.name == METADATA_NAME.encode())
    buffer = model.buffers[entry.buffer]
    buffer.data = np.frombuffer(damaged_bytes(random, buffer.data.tobytes()), np.uint8)
    return packed(model)


def odd_rules(random):
    if random.random() < 0.5:
        return damaged_text(random, RULES)
    return json.dumps(damaged_json(random, tomllib.loads(RULES.decode()))).encode()


@pytest.mark.parametrize(("make", "rounds"), [(odd_flatbuffer, 120), (odd_model, 60)])
def test_models(workers, tmp_path, make, rounds):
    def exercise(tflite, content):
        model = tflite.load(content)
        attempted(model.quantize, tmp_path / "small.tflite", mode="dynamic", verify=False)
        for index, subgraph in enumerate(model.subgraphs):
            attempted(model.inspect, index)
            attempted(model.partition, rules=RULES, subgraph=index)
            if plan := attempted(model.partition, range(0, len(subgraph.ops), 2), subgraph=index):
                attempted(plan.save_html, tmp_path / "plan.html")
                attempted(plan.split)
        attempted(model.split, segments=2)
        attempted(model.split, at=[1])

    with Target(workers, "tflite", native=True) as target:
        search(make, exercise, rounds, target)


def test_control_edges(target):
    search(odd_control_edges, lambda tflite, file: tflite.load(file).partition([1, 3]), 40, target)


def test_rules(target):
    def exercise(tflite, rules):
        tflite.load(model_path("split_concat")).partition(rules=rules).explain()

    search(odd_rules, exercise, 150, target)


def test_pieces(ob, target, tmp_path):
    model = ob.tflite.load(model_path("made_branchy"))
    model.split(segments=3).save(tmp_path)
    members = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def odd_pieces(random):
        return damaged_zip(random, members, favourites=["manifest.json"])

    def exercise(tflite, archive):
        pieces = tflite.load_pieces(archive)
        attempted(pieces.run, inputs_for(model), quantize=True, dequantize=True)
        attempted(pieces.time, runs=1)
        pieces.save(tmp_path / "again")

    search(odd_pieces, exercise, 120, target)
