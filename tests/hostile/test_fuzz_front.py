"""What a worker's front reads for itself, where a crash would take every lease with it."""

import json

import pytest
from google.protobuf.message import DecodeError

from outboard.errors import InvalidArgumentError
from outboard.inference.v1 import inference_pb2 as pb
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.sizes import format_size, parse_size
from outboard_workers.serving.front import codec, settings, triton
from outboard_workers.serving.front.validation import Signature
from tests.hostile.mutating import damage_message, damaged_bytes, damaged_json, damaged_text
from tests.hostile.samples import SETTINGS
from tests.hostile.searching import search
from tests.serving.test_triton import CONFIG

CONTENTS = {
    "FP32": {"fp32_contents": [1, 2]},
    "INT8": {"int_contents": [1, -2]},
    "UINT64": {"uint64_contents": [1, 2]},
    "BOOL": {"bool_contents": [True, False]},
    "BYTES": {"bytes_contents": [b"a", b""]},
    "FP16": {},
}
REGION = {
    "shared_memory_region": {"string_param": "region"},
    "shared_memory_byte_size": {"int64_param": 8},
}
TRITON_CONFIG = {
    "max_batch_size": 8,
    "dynamic_batching": {"max_queue_delay_microseconds": 500},
    "instance_group": [{"count": 2, "kind": "KIND_CPU"}, {}],
    "input": [{"name": "x", "data_type": "TYPE_FP32", "dims": [2]}],
}


def odd_request(random):
    request = pb.ModelInferRequest(model_name="m", id="7", outputs=[{"name": "y"}])
    given = request.inputs.add(name="x", datatype="FP32", shape=[1, 2])
    match random.randrange(3):
        case 0:
            request.raw_input_contents.append(bytes(8))
        case 1:
            given.MergeFrom(type(given)(parameters=REGION))
        case 2:
            given.datatype = random.choice(sorted(CONTENTS))
            given.MergeFrom(type(given)(contents=CONTENTS[given.datatype]))
    if random.random() < 0.5:
        return damaged_bytes(random, request.SerializeToString(deterministic=True))
    damage_message(random, request)
    return request.SerializeToString(deterministic=True)


def test_inference_requests_read_as_protobuf_reads_them():
    signature = Signature([TensorSpec(name="x", unknown_rank=True)], [TensorSpec(name="y")])

    def read(message):
        pb.ModelStreamInferResponse.FromString(codec.stream_failure(message, "it failed"))
        try:
            want = pb.ModelInferRequest.FromString(message)
        except DecodeError:
            with pytest.raises((DecodeError, InvalidArgumentError)):
                codec.read_request(message)
            return
        got, id_field = codec.read_request(message)
        assert pb.ModelInferResponse.FromString(id_field).id == want.id
        assert got.header.model == want.model_name
        described = [(each.name, each.shape) for each in got.header.inputs]
        assert described == [(each.name, tuple(each.shape)) for each in want.inputs]
        if want.raw_input_contents:
            assert [each for each in got.elements if each is not None] == want.raw_input_contents
        signature.bind(got)

    search(odd_request, read, 1500)


def test_settings_files(tmp_path):
    def odd_settings(random):
        return damaged_text(random, SETTINGS)

    def read(content):
        (path := tmp_path / "model.toml").write_bytes(content)
        assert settings.Config().updated(settings.read(path)).settings.instances > 0

    search(odd_settings, read, 500)


def test_tritons_configs():
    def odd_config(random):
        return json.dumps(damaged_json(random, TRITON_CONFIG))

    search(odd_config, lambda config: triton.override(settings.Config(), config, "tflite"), 500)


def test_tritons_config_files(tmp_path):
    def read(content):
        (path := tmp_path / "config.pbtxt").write_bytes(content)
        triton.read(path, "pytorch").ignored.encode()

    search(lambda random: damaged_text(random, CONFIG.encode()), read, 500)


def test_sizes():
    def odd_size(random):
        sound = random.choice((b"4G", b"1.5 GiB", b"512mb", b"1048576", b"8191P"))
        return damaged_text(random, sound).decode(errors="surrogateescape")

    def read(text):
        size = parse_size(text)
        assert 0 <= size < 2**63
        assert size > 2**62 or parse_size(format_size(size)) == pytest.approx(size, rel=0.05)

    search(odd_size, read, 300)
