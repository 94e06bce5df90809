"""The Open Inference Protocol on one PyTorch worker: raw calls, and other projects' clients."""

import os
import secrets
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from google.protobuf.message import DecodeError
from torch import nn

from outboard.inference.v1 import inference_pb2 as pb
from outboard.v1 import publish_pb2
from outboard.wire.methods import methods_in
from outboard_workers.core.common import copying
from outboard_workers.core.spec import WorkerSpec
from outboard_workers.serving.front import codec
from tests.core.test_contract import grpcurl
from tests.pytorch.conftest import exported
from tests.support import Raw, Served, fails, installed, refused

SCENARIOS = Path(__file__).parent / "scenarios"
TYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 bfloat16"


class Arithmetic(nn.Module):
    def forward(self, a, b):
        return {"sum": a + b, "difference": a - b}


class Overwrite(nn.Module):
    def forward(self, x):
        return x.mul_(2)


class Scribble(nn.Module):
    def forward(self, x):
        """Writes to one page of its input, and only sometimes."""
        if x[-1] < 0:
            x[-1] = -x[-1]
        return x


class Echo(nn.Module):
    def forward(self, x):
        return x


class Positive(nn.Module):
    def forward(self, x):
        return x[x.sqrt().isfinite()], torch.arange(3)[x.long().abs()]


class Reckless(nn.Module):
    def forward(self, x):
        """Reads memory as far beyond its input as the input says."""
        return x + torch.ops.aten._reshape_alias(x, [2], [int(x.max().clamp(min=0))]).sum() * 0


class Total(nn.Module):
    def forward(self, x):
        return x.sum(0, keepdim=True).expand(2 * x.shape[0], -1)


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        return self.total.add_(x.sum()).clone()


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    table = nn.Embedding.from_pretrained(torch.arange(10.0).reshape(10, 1))
    pair = torch.ones(2, 4), torch.ones(2, 4)
    (folder / "arithmetic.pt2").write_bytes(exported(Arithmetic(), *pair))
    (folder / "overwrite.pt2").write_bytes(exported(Overwrite(), torch.ones(4)))
    (folder / "lookup.pt2").write_bytes(exported(table, torch.zeros(2, dtype=torch.int64)))
    (folder / "lookup.toml").write_text("max_batch_size = 8\nmax_wait_ms = 60_000")
    (folder / "total.pt2").write_bytes(exported(Total(), torch.ones(2, 1)))
    (folder / "total.toml").write_text("max_batch_size = 2\nmax_wait_ms = 60_000")
    (folder / "tally.pt2").write_bytes(exported(Tally(), torch.ones(2)))
    (folder / "training.pt2").write_bytes(exported(nn.Dropout().train(), torch.ones(2)))
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(Positive()), folder / "positive.pt")
        torch.jit.save(torch.jit.script(Reckless()), folder / "reckless.pt")
        torch.jit.save(torch.jit.script(Scribble()), folder / "scribble.pt")
        for name in ("echo", "typed_echo"):
            torch.jit.save(torch.jit.script(Echo()), folder / f"{name}.pt")
    (folder / "typed_echo.toml").write_text('inputs.x = {dtype = "int16", shape = [-1, 2]}')
    (folder / "reckless.toml").write_text(
        'max_batch_size = 3\nmax_wait_ms = 60_000\ninputs.x = {dtype = "int64", shape = [-1]}'
    )
    flags = ("--models", folder, "--shared-memory", "--inference-token", "visitor")
    served = Served("pytorch", *flags, token="sesame")
    served.folder = folder
    yield served
    served.stop()


@pytest.fixture
def raw(worker):
    with Raw(worker.address, authorization="Bearer sesame") as client:
        yield client
        client.call(pb.SystemSharedMemoryUnregisterRequest())


@pytest.fixture
def region():
    path = Path(f"/dev/shm/test-{secrets.token_hex(8)}")
    path.write_bytes(np.arange(2048, dtype="float32").tobytes())
    yield path
    path.unlink()


def infer(model="echo", raw_input_contents=(), outputs=(), **tensor):
    return pb.ModelInferRequest(
        model_name=model,
        inputs=[{"name": "x", **tensor}],
        outputs=outputs,
        raw_input_contents=raw_input_contents,
    )


def in_region(size, offset=0, name="r"):
    return {
        "shared_memory_region": {"string_param": name},
        "shared_memory_byte_size": {"int64_param": size},
        "shared_memory_offset": {"int64_param": offset},
    }


def register(key, size, offset=0):
    return pb.SystemSharedMemoryRegisterRequest(name="r", key=key, offset=offset, byte_size=size)


@pytest.mark.parametrize("client", ["triton", "kserve"])
@pytest.mark.large
def test_another_projects_client_works_unmodified(worker, client):
    python = installed("inference-clients/bin/python")
    script = SCENARIOS / f"with_{client}.py"
    done = subprocess.run(
        [python, script, worker.address, worker.folder / "echo.pt"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("dtype", TYPES.split())
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_type_comes_back_as_it_went(worker, dtype, shape):
    import ml_dtypes  # noqa: F401 - it gives NumPy bfloat16

    x = (np.arange(np.prod(shape, dtype=int)) + 1).reshape(shape).astype(dtype)
    with worker.connect() as ob:
        np.testing.assert_array_equal(ob.pytorch.published("echo").run(x)["output"], x, strict=True)


@pytest.mark.parametrize(
    ("datatype", "field", "dtype"),
    [
        ("BOOL", "bool", "bool"),
        *((f"INT{bits}", "int", f"int{bits}") for bits in (8, 16, 32)),
        *((f"UINT{bits}", "uint", f"uint{bits}") for bits in (8, 16, 32)),
        ("INT64", "int64", "int64"),
        ("UINT64", "uint64", "uint64"),
        ("FP32", "fp32", "float32"),
        ("FP64", "fp64", "float64"),
    ],
)
def test_typed_contents_keep_their_extremes(raw, datatype, field, dtype):
    limits = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype) if "int" in dtype else None
    x = np.array([limits.min, limits.max] if limits else [False, True], dtype)
    reply = raw.call(
        infer(datatype=datatype, shape=[2], contents={f"{field}_contents": x.tolist()})
    )
    assert (reply.outputs[0].datatype, reply.raw_output_contents[0]) == (datatype, x.tobytes())


ONE = {"datatype": "FP32", "shape": [1]}
FOUR_BYTES = [b"\0" * 4]


@pytest.mark.parametrize(
    ("request_", "reason", "cause"),
    [
        (infer("nowhere", FOUR_BYTES, **ONE), "MODEL_NOT_FOUND", "has 'arithmetic'"),
        (infer("training", FOUR_BYTES, **ONE), "MODEL_NOT_READY", "train mode"),
        (infer("echo", [b"123"], **ONE), "INVALID_ARGUMENT", "input 'x'.* takes 4 bytes, not 3"),
        (infer("echo", FOUR_BYTES * 2, **ONE), "INVALID_ARGUMENT", "2 raw_input_contents for 1"),
        (infer(**ONE), "INVALID_ARGUMENT", "takes 1 elements in fp32_contents, not 0"),
        (
            infer("echo", FOUR_BYTES, **ONE, contents={"fp32_contents": [1]}),
            "INVALID_ARGUMENT",
            "choose one",
        ),
        (
            infer(datatype="INT8", shape=[1], contents={"int_contents": [128]}),
            "INVALID_ARGUMENT",
            "int8",
        ),
        (infer(datatype="FP16", shape=[1]), "INVALID_ARGUMENT", "in raw_input_contents"),
        (infer("echo", FOUR_BYTES, datatype="FLOAT"), "INVALID_ARGUMENT", "no datatype 'FLOAT'"),
        (infer("echo", FOUR_BYTES, datatype="FP32", shape=[-1]), "INVALID_ARGUMENT", "negative"),
        (infer("echo", [b""], datatype="FP32", shape=[2**62] * 2), "INVALID_ARGUMENT", "too large"),
        (
            infer("echo", [b"\x09\0\0\0"], datatype="BYTES", shape=[1]),
            "INVALID_ARGUMENT",
            "runs past",
        ),
        (infer("echo", FOUR_BYTES, [{"name": "y"}], **ONE), "INVALID_ARGUMENT", "no output 'y'"),
        (infer("typed_echo", FOUR_BYTES, **ONE), "INVALID_ARGUMENT", "must be INT16, not FP32"),
        (
            infer("typed_echo", FOUR_BYTES, datatype="INT16", shape=[2]),
            "INVALID_ARGUMENT",
            r"\[any, 2\]",
        ),
        (infer("arithmetic", FOUR_BYTES, **ONE), "INVALID_ARGUMENT", "no input 'x'"),
        (infer(**ONE, parameters=in_region(4)), "INVALID_ARGUMENT", "no shared-memory region 'r'"),
    ],
)
def test_a_wrong_request_names_its_cause(raw, request_, reason, cause):
    with refused(reason, cause):
        raw.call(request_)


def test_unknown_fields_are_passed_over_and_damage_is_refused(raw):
    call = raw.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    request = infer("echo", [b"abcd"], **ONE)
    request.id = "\u2603" * 100
    whole = request.SerializeToString()
    for newer in (b"", b"\x78\x01", b"\x7a\x01x", b"\xa2\x06\x01x"):
        reply = pb.ModelInferResponse.FromString(
            call(newer + whole + newer, metadata=raw.metadata())
        )
        assert (reply.id, reply.raw_output_contents) == (request.id, [b"abcd"])
    for damaged in (whole[:-1], whole + b"\x3a", whole + b"\x1a\x01\xff", b"\xff" * 9):
        with refused("INVALID_ARGUMENT", "does not parse"):
            call(damaged, metadata=raw.metadata())


def test_requests_of_one_length_are_read_as_protobuf_reads_them():
    random = np.random.default_rng(0)

    def read(message):
        request, id_field = codec.read_request(message)
        given = [(each.name, each.shape) for each in request.header.inputs]
        elements = [bytes(each) for each in request.elements]
        return request.header.model, pb.ModelInferRequest.FromString(id_field).id, given, elements

    for _ in range(2000):
        model, name = random.choice(["a", "b"], 2, p=[0.9, 0.1])
        id_, cut = random.choice(["12", "34", "\u00e9"]), random.choice([2, 3], p=[0.9, 0.1])
        data = random.bytes(5)
        given, elements = [(name, (cut,)), ("y", (5 - cut,))], [data[:cut], data[cut:]]
        inputs = [{"name": each, "datatype": "UINT8", "shape": shape} for each, shape in given]
        message = pb.ModelInferRequest(
            model_name=model, id=id_, inputs=inputs, raw_input_contents=elements
        ).SerializeToString()
        assert read(message) == (model, id_, given, elements)
        with pytest.raises(DecodeError):
            read(message.replace(id_.encode(), b"\xff\xff", 1))


def test_a_large_tensor_comes_back_whole(worker):
    x = np.random.default_rng(0).integers(0, 256, copying.LARGE_BYTES + 3, np.uint8)
    with worker.connect() as ob:
        (y,) = ob.pytorch.published("echo").run(x).values()
    assert np.array_equal(x, y)


def test_requests_of_one_shape_get_their_own_answers_whatever_came_before(worker):
    with worker.connect() as ob:
        model = ob.pytorch.published("positive")
        for x in ([1, 2], [2, 1], [-1, 2], [1, -2], [-1, -1], [9, 9], [0, 1], [0, 1]):
            if 9 in x:
                with fails("EXECUTION_FAILED"):
                    model.run(np.float32(x))
                continue
            kept, sizes = model.run(np.float32(x)).values()
            assert (kept.tolist(), sizes.tolist()) == ([v for v in x if v >= 0], list(map(abs, x)))
            assert list(model.run(np.float32(x), outputs=["output_1"])) == ["output_1"]


def test_settings_and_warming_fill_in_what_torchscript_leaves_out(worker):
    with worker.connect() as ob:
        info = ob.pytorch.published("typed_echo").info()
    described = [(spec.name, spec.dtype, spec.shape) for spec in (*info.inputs, *info.outputs)]
    assert described == [("x", "int16", (-1, 2)), ("output", "int16", (-1, -1))]


def test_requests_run_as_one_batch_and_a_bad_one_fails_alone(worker, threads):
    with worker.connect() as ob:
        model = ob.pytorch.published("lookup")

        def eight_rows(last):  # Nothing runs until all eight have come.
            rows = [[0, 1, 2], [3], [4, 5], [6], [last]]
            return [(each, threads.submit(model.run, np.array(each))) for each in rows]

        for rows, answer in eight_rows(7):
            assert answer.result()["output"].ravel().tolist() == rows
        (counted,) = model.statistics()
        assert (counted.inference_count, counted.execution_count) == (8, 1)
        assert [each.batch_size for each in counted.batch_stats] == [8]

        *good, (_, bad) = eight_rows(99)
        for rows, answer in good:
            assert answer.result()["output"].ravel().tolist() == rows
        with fails("EXECUTION_FAILED", "out of range"):
            bad.result()
        assert len(model.run(np.zeros(20, "int64"))["output"]) == 20  # Too large to wait.


def test_a_request_that_crashes_the_model_fails_alone(worker, threads):
    with worker.connect(retry_for=0) as ob:
        model = ob.pytorch.published("reckless")
        first, bad, last = (threads.submit(model.run, np.array([x])) for x in (-1, 1 << 50, -2))
        with fails("RUNTIME_CRASHED", "SIGSEGV"):
            bad.result()
        assert [each.result()["output"].item() for each in (first, last)] == [-1, -2]


def test_outputs_that_are_not_row_for_row_are_never_mixed(worker, threads):
    with worker.connect() as ob:
        inputs = [np.full((1, 1), value, "float32") for value in (1, 10)]
        answers = list(threads.map(ob.pytorch.published("total").run, inputs))
    assert [each["output"].ravel().tolist() for each in answers] == [[1, 1], [10, 10]]


def test_shared_memory_is_bounded_and_inputs_are_left_as_they_were(raw, region):
    raw.call(register(f"/{region.name}", 4096, offset=4096))
    with refused("ALREADY_EXISTS"):
        raw.call(register(region.name, 16))

    def double(source, target):
        outputs = [{"name": "output", "parameters": target}]
        return raw.call(
            infer("overwrite", (), outputs, datatype="FP32", shape=[4], parameters=source)
        )

    assert double(in_region(16, 4), in_region(32, 64)).raw_output_contents == [b""]
    expected = np.arange(2048, dtype="float32")
    expected[1040:1044] = 2 * expected[1025:1029]
    np.testing.assert_array_equal(np.fromfile(region, "float32"), expected)
    for source, target, cause in [
        (in_region(16, 4081), in_region(16), "do not lie within"),
        (in_region(16, -4), in_region(16), "do not lie within"),
        (in_region(16), in_region(16, 2**63 - 1), "do not lie within"),
        (in_region(12), in_region(16), "takes 16 bytes, not 12"),
        (in_region(16), in_region(15), "its shared memory only 15"),
    ]:
        with refused("INVALID_ARGUMENT", cause):
            double(source, target)

    os.truncate(region, 10)
    with refused("INVALID_ARGUMENT", "has 10 bytes"):
        double(in_region(16), in_region(16))
    with region.open():  # Keeps its inode from being reused.
        region.unlink()
        region.write_bytes(bytes(8192))
    with refused("INVALID_ARGUMENT", "replaced"):
        double(in_region(16), in_region(16))


@pytest.mark.parametrize("model", ["overwrite", "scribble"])
def test_a_large_shared_input_is_always_what_the_client_last_wrote(raw, region, model):
    count = 1 << 19
    os.truncate(region, 8 * count + 4)
    raw.call(register(region.name, 8 * count, offset=4))
    x, y = np.memmap(region, "float32", offset=4).reshape(2, count)
    outputs = [{"name": "output", "parameters": in_region(4 * count, 4 * count)}]
    source = in_region(4 * count)
    request = infer(model, (), outputs, datatype="FP32", shape=[count], parameters=source)
    for turn, value in enumerate([1, 2, 3, 4, -5, 6, 7, 8, -9, -10, 11]):
        if turn == 7:
            os.truncate(region, 0)
            os.truncate(region, 8 * count + 4)
        x[:] = value
        raw.call(request)
        expected = np.full(count, 2 * value if model == "overwrite" else value)
        expected[-1] = abs(value) if model == "scribble" else expected[-1]
        assert (y == expected).all()
        assert (x == value).all()


def test_a_region_that_shrinks_during_calls_costs_the_front_nothing(worker, raw, region):
    size = 8 << 20
    os.truncate(region, size)
    raw.call(register(region.name, size))
    request = infer("overwrite", datatype="FP32", shape=[size // 4], parameters=in_region(size))
    request.outputs.add(name="output", parameters=in_region(size))
    for _ in range(20):
        call = raw.start(request)
        while not call.done():
            os.truncate(region, 0)
            os.truncate(region, size)
        assert call.code().name in ("OK", "INVALID_ARGUMENT", "ABORTED", "UNAVAILABLE"), (
            call.details()
        )
    with worker.connect(retry_for=100) as ob:
        assert ob.pytorch.published("overwrite").run(np.ones(1, "float32"))["output"] == 2


def test_a_key_names_only_a_clients_own_object(raw, region, tmp_path):
    (private := tmp_path / "private").write_bytes(bytes(64))
    (link := region.with_suffix(".link")).symlink_to(private)
    try:
        for key in (f"../..{private}", link.name, "/", "..", "a\0b", "missing"):
            with refused("INVALID_ARGUMENT"):
                raw.call(register(key, 1))
    finally:
        link.unlink()
    for key in ("/outboard-upload-1", "//torch_1_2"):
        with refused("PERMISSION_DENIED", "the worker itself"):
            raw.call(register(key, 1))
    with refused("INVALID_ARGUMENT", "too few"):
        raw.call(register(region.name, 2, offset=2**64 - 1))


def test_shared_memory_is_off_by_default(workers, region):
    with Raw(workers.addresses["tflite"]) as raw:
        assert "system_shared_memory" not in raw.call(pb.ServerMetadataRequest()).extensions
        with refused("PERMISSION_DENIED", "--shared-memory"):
            raw.call(register(region.name, 4))


def test_the_inference_token_calls_published_models_and_nothing_else(worker, raw, region):
    methods = [
        *WorkerSpec.named("pytorch").methods,
        *methods_in(publish_pb2.DESCRIPTOR),
        *methods_in(pb.DESCRIPTOR),
    ]
    paths = {method.path for method in methods}
    paths |= {path.replace("outboard.inference.v1", "inference") for path in paths}
    paths.add("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")

    def admitted(client):
        def code(path):
            return (
                client.channel.unary_unary(path).future(b"\xff", metadata=client.metadata()).code()
            )

        refusals = ("PERMISSION_DENIED", "UNAUTHENTICATED")
        return {path.rpartition("/")[2] for path in paths if code(path).name not in refusals}

    with (
        Raw(worker.address) as stranger,
        Raw(worker.address, authorization="Bearer visitor") as visitor,
    ):
        assert admitted(stranger) == set()
        assert admitted(visitor) == {
            "ServerLive",
            "ServerReady",
            "ServerMetadata",
            "ModelReady",
            "ModelMetadata",
            "ModelConfig",
            "ModelStatistics",
            "ModelInfer",
            "ModelStreamInfer",
        }
        assert visitor.call(infer("echo", [b"abcd"], **ONE)).raw_output_contents == [b"abcd"]
        raw.call(register(region.name, 4))
        with refused("PERMISSION_DENIED", "shared memory"):
            visitor.call(infer(**ONE, parameters=in_region(4)))
    for process in worker.descendants():
        assert "visitor" not in repr(process.environ())


def test_grpcurl_finds_the_service_by_the_protocols_name(workers):
    address = workers.addresses["tflite"]
    reply = grpcurl(address, "inference.GRPCInferenceService/ServerMetadata")
    assert reply["name"] == "outboard-tflite"
