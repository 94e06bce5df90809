"""What the command line reads before any worker does."""

import io
import json
from functools import cache

import numpy as np

from outboard._client.arrays import as_array
from outboard.cli import data, sniffing
from tests.hostile.mutating import damaged_bytes, damaged_json, damaged_text, damaged_zip
from tests.hostile.searching import search
from tests.support import shared

INPUTS = {"x": [[1, 2.5], [3, 4]], "words": ["a", "b"]}


@cache
def npy(dtype):
    np.save(file := io.BytesIO(), np.ones((2, 3), dtype))
    return file.getvalue()


def odd_inputs(random):
    array = npy(random.choice(("<f4", ">i8", "U2", "S2", "?", "M8[s]", "f4,i2")))
    match random.randrange(5):
        case 0:
            return damaged_bytes(random, array)
        case 1:
            end = array.index(b"\n")
            header = damaged_text(random, array[10:end]) + b"\n"
            return (
                array[:8] + len(header[:0xFFFF]).to_bytes(2, "little") + header + array[end + 1 :]
            )
        case 2:
            return damaged_zip(random, {"x.npy": array, "words.npy": npy("U2")})
        case 3:
            return damaged_text(random, json.dumps(INPUTS).encode())
        case _:
            return json.dumps(damaged_json(random, INPUTS)).encode()


def test_inputs(tmp_path):
    def read(content):
        (path := tmp_path / "inputs").write_bytes(content)
        for value in data.read_inputs([str(path)], list(INPUTS)).values():
            as_array(value)

    search(odd_inputs, read, 800)


def test_telling_what_a_file_is(tmp_path):
    names = ("tflite/models/split_concat.tflite", "caffe/quirks/lstm/weights.caffemodel")
    files = [shared(name).read_bytes() for name in (*names, "caffe/nets/lenet/net.prototxt")]

    def odd_file(random):
        if random.random() < 0.5:
            return damaged_bytes(random, random.choice(files))
        return damaged_zip(random, {"m/saved_model.pb": b"graph", "m/é": b""})

    def identify(content):
        (path := tmp_path / "model").write_bytes(content)
        sniffing.identify(path)

    search(odd_file, identify, 500)
