"""JSON values to tensors and back, for every type."""

import json
import math

import numpy as np
import orjson
import pytest

from outboard.wire import tensors
from outboard_workers.serving.http import json_text
from outboard_workers.serving.http.json_tensors import Result, dumps, flatten, pack, to_json
from tests.support import fails

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]


def read(text, dtype, is_table=False):
    shape, values = flatten(json_text.parse(b'{"x": %s}' % text.encode(), ["x"])["x"], "x")
    code = tensors.dtype_named(dtype)
    return tensors.decode(code, shape, pack(values, code, "x", is_table))


def written(array, not_finite=str):
    result = Result(
        "y", tensors.dtype_code(array.dtype), array.shape, np.array(tensors.encode(array))
    )
    return dumps(to_json(result, not_finite)).decode()


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact_to_their_limits_and_refused_past_them(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for text in (f"[{low}, {high}]", f'["{low}", "{high}"]'):
        assert json.loads(written(read(text, dtype))) == [low, high]
    assert read("[3.0, 1e2]", dtype).tolist() == [3, 100]
    for wrong in (low - 1, high + 1, f'"{high + 1}"', 0.5, "NaN", "1e30", "9007199254740993.0"):
        with fails("INVALID_ARGUMENT", "cannot hold"):
            read(f"[0, {wrong}]", dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_come_back_bit_for_bit(dtype):
    kind = tensors.numpy_dtype(tensors.dtype_named(dtype))
    array = np.frombuffer(np.random.default_rng(0).bytes(4096), kind).reshape(4, -1)
    with np.errstate(invalid="ignore"):
        for not_finite in (str, orjson.Fragment):
            back = read(written(array, not_finite), dtype)
            np.testing.assert_array_equal(back.astype("float64"), array.astype("float64"))


@pytest.mark.parametrize(
    ("text", "dtype", "match"),
    [
        ("[1e39]", "float32", "cannot hold"),
        ("[70000]", "float16", "cannot hold"),
        ("[1e400]", "float64", "not JSON"),
        ("[NaN, 1e400]", "float64", "too large"),
        (f"[NaN, {10**400}]", "float64", "no type can hold"),
        ("[null]", "float32", 'send NaN as "NaN"'),
        ("[1.5, true]", "float32", "takes numbers"),
        ('["1.5"]', "float32", "takes numbers"),
        ("[true]", "int8", "takes whole numbers"),
        ("[1]", "bool", "true or false"),
        ("[1]", "string", "takes strings"),
        ('[{"b64": "a*=="}]', "string", "not base64"),
        ('[NaN, "\\ud800"]', "float32", "takes numbers"),
        ("[[1, 2], [3]]", "int8", "ragged"),
        ("[[1], 2]", "int8", "ragged"),
        ("[1, [2]]", "int8", "ragged"),
    ],
    ids=lambda each: each[:20],
)
def test_what_does_not_fit_is_refused(text, dtype, match):
    with fails("INVALID_ARGUMENT", match):
        read(text, dtype)


def test_what_is_not_finite():
    array = read('[NaN, "NaN", Infinity, "-Infinity", 0.1]', "float32")
    assert written(array) == '["NaN","NaN","Infinity","-Infinity",0.1]'
    assert written(array, orjson.Fragment) == "[NaN,NaN,Infinity,-Infinity,0.1]"


@pytest.mark.parametrize("value", [1.5, math.inf, True, 7, [], [[], []], [[[1.5]]]])
def test_scalars_and_empty_tensors(value):
    assert json.loads(written(np.array(value), orjson.Fragment)) == value


def test_bytes_that_are_not_text_are_base64():
    array = read('["é\\u0000", {"b64": "/+8="}, {"b64": "_-8"}, ""]', "string")
    assert array.tolist() == ["é\0".encode(), b"\xff\xef", b"\xff\xef", b""]
    assert json.loads(written(array)) == ["é\0", {"b64": "/+8="}, {"b64": "/+8="}, ""]


def test_a_tables_missing_values_and_categories():
    assert read('[null, 12, true, "a"]', "string", True).tolist() == [b"", b"12", b"true", b"a"]
    np.testing.assert_array_equal(read("[null, 1]", "float32", True), [np.nan, 1])


def test_brackets_in_strings_are_not_nesting():
    texts = ["[" * 100, '\\"{' * 100, "\\", "]" * 100]
    assert json_text.parse(b"\xef\xbb\xbf" + json.dumps({"x": texts}).encode(), ["x"])["x"] == texts
    with fails("INVALID_ARGUMENT", "nested"):
        json_text.parse(b'{"x": ["]]]\\\\", ' + b"[" * 63 + b"]" * 64 + b"}", ["x"])
