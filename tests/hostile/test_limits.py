"""Just past each limit comes the error that it declares, under a cap on CPU time and memory."""

import io
import json
import re
import tempfile
import zipfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import flatbuffers
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as lite

from outboard.caffe import schema
from outboard.inference.v1 import inference_pb2
from outboard.pytorch import layers
from outboard.v1 import batch_pb2, tensor_pb2
from outboard.wire import SHARED_MEMORY_FOLDER
from outboard_workers.serving.front.settings import MAXIMA
from outboard_workers.serving.shared_memory import Regions
from scripts.reference import limits
from tests.caffe.nets import inputs, layer
from tests.hostile.capping import capped
from tests.hostile.limits import LIMITS
from tests.hostile.packing import packed, tarred, zipped
from tests.hostile.samples import chain_of_nodes
from tests.hostile.searching import Target
from tests.support import ROOT, fails

#: For each limit: a worker, and a function of it and the limit's value that goes past it.
EXCESSES = []
ELSEWHERE = {
    "Characters in a token's name or prefix": "core/front/test_tokens_file.py",
    "Data sets in a store": "datasets/test_stored.py",
    "Pixels in a picture": "pytorch/tasks/test_classifiers.py",
    "A picture's long side, in times its short side": "pytorch/tasks/test_classifiers.py",
    "The rank of `lora`": "pytorch/tasks/test_classifiers.py",
    "Seconds for one request to the store": "store/test_catalog.py",
    "Calls running or waiting in a lease": "core/front/test_crashes.py",
    "Calls of one kind running or waiting": "faults/test_overload.py",
    "Calls running or waiting with no lease": "faults/test_overload.py",
    "Calls about jobs at once, and as many watchers": "faults/jobs/test_endings.py",
    "Jobs that are queued or running": "faults/jobs/test_endings.py",
    "Reflection streams": "faults/test_overload.py",
    "Replies kept for retries, per lease": "core/front/test_retries.py",
    "Replies over 1 KiB kept, per lease": "core/front/test_retries.py",
    "Large replies kept, per worker": "core/front/test_retries.py",
}
#: Reaching these takes gigabytes, minutes, or hundreds of processes.
UNTRIED = {
    "An ONNX file written",
    "Weights in a new file",
    "Seconds for the GPU accelerator to compile",
    "Seconds for vela to compile",
    "Published models",
}
X = inputs(x=(1, 1, 1, 1))


def past(name, *workers):
    def register(excess):
        for worker in workers:
            EXCESSES.append(pytest.param(name, worker, excess, id=f"{excess.__name__}-{worker}"))
        return excess

    return register


def bomb(expansion):
    free_bytes = LIMITS["What an archive may unpack to beyond that"].value
    archive = zipped({"zeros": bytes(2 * free_bytes)}, zipfile.ZIP_DEFLATED)
    assert len(archive) * expansion < free_bytes
    return archive


@past("One message", "caffe")
def long_message(worker, most):
    worker.call(tensor_pb2.CreateTensorRequest(copy_of={"data": bytes(most)}))


@past("Steps in a batch", "caffe")
def long_batch(worker, most):
    worker.call(batch_pb2.RunBatchRequest(steps=[{}] * (most + 1)))


@past("Dimensions of a tensor", "caffe")
def many_dimensions(worker, most):
    worker.zeros([1] * (most + 1))


@past("Elements of a tensor", "caffe")
def many_elements(worker, most):
    worker.zeros([most + 1])


@past("Times its size that an archive unpacks to", "pytorch", "tensorflow")
def compressed_model(worker, expansion):
    worker.load(bomb(expansion))


@past("Times its size that an archive unpacks to", "tflite")
def compressed_pieces(tflite, expansion):
    tflite.load_pieces(bomb(expansion))


@past("A rules or settings file", "tflite")
def long_rules(tflite, most):
    tflite.load(packed(chain_of_nodes(1))).partition(rules=b'ops = [{op = "ADD"}]'.ljust(most + 1))


@past("Dots in a line of TOML", "tflite")
def long_key(tflite, most):
    tflite.load(packed(chain_of_nodes(1))).partition(rules=b"a." * 1000 * most + b"a = 1")


@past("Layers in a built model", "pytorch")
def deep_model(pytorch, most):
    pytorch.build(1, [layers.Flatten()] * (most + 1))


@past("Dispatch modes on a stack", "pytorch")
def many_modes(pytorch, most):
    with ExitStack() as modes:
        for _ in range(most + 1):
            modes.enter_context(pytorch.mode("flops"))


@past("Operators in a trace", "pytorch")
def long_trace(pytorch, most):
    pytorch.mode("trace", max_ops=most + 1)


@past("Nodes in an ONNX graph", "pytorch")
def large_graph(pytorch, most):
    nodes = [
        {"op_type": "Relu", "input": [f"{n}"], "output": [f"{n + 1}"]} for n in range(most + 1)
    ]
    graph = {"node": nodes, "input": [{"name": "0"}], "output": [{"name": f"{most + 1}"}]}
    model = onnx.ModelProto(ir_version=8, opset_import=[{"version": 17}], graph=graph)
    pytorch.load(model.SerializeToString())


@past("Entries in a model's archive", "tensorflow")
def many_entries(tensorflow, most):
    tensorflow.load(zipped({f"{number}/": b"" for number in range(most + 1)}))


@past("Archives inside each other", "tensorflow")
def nested_archives(tensorflow, most):
    archive = zipped({"saved_model.pb": b"graph"})
    for _ in range(most):
        archive = zipped({"inner.zip": archive})
    tensorflow.load(archive)


@past("A tar entry's header", "tensorflow")
def long_header(tensorflow, most):
    tensorflow.load(tarred({"a" * most: b""}, "gz"))


@past("Ways that a graph passes paths to functions", "tensorflow")
def many_paths(tensorflow, most):
    lines = ['library { function { signature { name: "f" input_arg { name: "p" type: DT_STRING } }']
    lines += ['node_def { name: "r" op: "ReadFile" input: "p" } } }']
    for n in range(most + 1):
        value = f'attr {{ key: "value" value {{ tensor {{ string_val: "path{n}" }} }} }}'
        lines += [f'node {{ name: "c{n}" op: "Const" {value} }}']
        lines += [f'node {{ name: "f{n}" op: "f" input: "c{n}" }}']
    signature = 'signature_def { key: "s" value { } }'
    text = f"meta_graphs {{ {signature} graph_def {{ {' '.join(lines)} }} }}"
    tensorflow.load(text.encode())


@past("Logical devices of one device", "tensorflow")
def many_devices(tensorflow, most):
    tensorflow.configure(cpus=most + 1)


@past("Threads in a pool", "tensorflow")
def large_pool(tensorflow, most):
    tensorflow.configure(inter_op_threads=most + 1)


@past("Streams in a lease", "tensorflow")
def many_streams(tensorflow, most):
    return [tensorflow.stream() for _ in range(most + 1)]


@past("A stream's capacity", "tensorflow")
def long_stream(tensorflow, most):
    tensorflow.stream(capacity=most + 1)


@past("Characters in an event's label", "tensorflow")
def long_label(tensorflow, most):
    tensorflow.stream().record("a" * (most + 1))


@past("Results of one op", "tensorflow")
def many_results(tensorflow, most):
    tensorflow.op("Split", np.int32(0), np.zeros(1), num_split=most + 1)


@past("Times its size that a flatbuffer's parts add up to", "tflite")
def overlapping_tables(tflite, _):
    """In 800 kB, 100,000 subgraphs that each have 100,000 tensors."""
    builder = flatbuffers.Builder()

    def repeated(table):
        builder.StartVector(4, 100_000, 4)
        for _ in range(100_000):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()

    tensors = repeated(lite.TensorT().Pack(builder))
    lite.SubGraphStart(builder)
    lite.SubGraphAddTensors(builder, tensors)
    subgraphs = repeated(lite.SubGraphEnd(builder))
    lite.ModelStart(builder)
    lite.ModelAddSubgraphs(builder, subgraphs)
    builder.Finish(lite.ModelEnd(builder), file_identifier=b"TFL3")
    tflite.load(bytes(builder.Output()))


@past("Threads of a model", "tflite")
def model_threads(tflite, most):
    tflite.load(packed(chain_of_nodes(1)), threads=most + 1)


@past("Pieces of a model", "tflite")
def many_pieces(tflite, most):
    tflite.load(packed(chain_of_nodes(most + 1))).partition(mode="single_node").split()


@past("A prototxt or JSON file", "caffe")
def long_prototxt(caffe, most):
    caffe.load(X.encode().ljust(most + 1))


@past("Fields in a file", "caffe")
def many_fields_in_text(caffe, most):
    caffe.open(b"data: [" + b"1," * most + b"1]")


@past("Fields in a file", "caffe")
def many_fields_in_json(caffe, most):
    caffe.open(json.dumps({"data": [1] * (most + 1)}).encode())


@past("Fields in a file", "caffe")
def many_fields_in_binary(caffe, most):
    caffe.load(schema.NetParameter(input=["x"] * (most + 1)).SerializeToString())


@past("Nesting in a prototxt", "caffe")
def deep_prototxt(caffe, most):
    caffe.open(b"a {" * (most + 1) + b"}" * (most + 1))


@past("Layers in a net", "caffe")
def many_layers_in_text(caffe, most):
    caffe.open(b"layer {}" * (most + 1))


@past("Layers in a net", "caffe")
def many_layers_in_json(caffe, most):
    caffe.open(json.dumps({"layer": [{}] * (most + 1)}).encode())


@past("Layers in a net", "caffe")
def many_layers_in_binary(caffe, most):
    caffe.load(schema.NetParameter(layer=[{}]).SerializeToString() * 1000 * most)


@past("Bottoms and tops in a net", "caffe")
def many_bottoms(caffe, most):
    caffe.load((X + layer("Concat", "", "x " * most + ">y")).encode())


@past("Bottoms and tops in a net", "caffe")
def much_shared_memory(caffe, most):
    """Each layer that works in place reaches each of the Split's other tops."""
    tops = [f"y{number}" for number in range(most // 20)]
    in_place = (layer("ReLU", "", f"{top}>{top}") for top in tops)
    caffe.load("".join([X, layer("Split", "", f"x>{' '.join(tops)}"), *in_place]).encode())


@past("Elements of a blob", "caffe")
def large_blob(caffe, most):
    caffe.load(inputs(x=[most + 1]).encode())


@past("Sizes, ratios and variances of a PriorBox", "caffe")
def many_ratios(caffe, most):
    settings = f"min_size: 1 aspect_ratio: {list(range(1, most + 1))}"
    caffe.load((X + layer("PriorBox", settings, "x x>y")).encode())


@past("Numbers from fillers, for layers that the weights lack", "caffe")
def large_filler(caffe, most):
    weights = schema.NetParameter(layer=[{"name": "other", "blobs": [{}]}]).SerializeToString()
    net = caffe.load((X + layer("InnerProduct", f"num_output: {most}")).encode(), weights)
    net.run(np.ones((1, 1, 1, 1)))


@past("Numbers in priors and other constants", "caffe")
def wide_im2col(caffe, _):
    net = caffe.load((X + layer("Im2col", "kernel_size: 301 pad: 150")).encode())
    net.run(np.ones((1, 1, 1, 1)))


@past("Numbers in priors and other constants", "caffe")
def many_priors(caffe, most):
    text = inputs(x=(1, 1, most, 8)) + layer("PriorBox", "min_size: 1", "x x>y")
    caffe.load(text.encode()).to_onnx("never.onnx", fixed_size=True)


@past("Threads of a net", "caffe")
def net_threads(caffe, most):
    caffe.load(X.encode(), threads=most + 1)


@past("Characters in a model's name", "tflite")
def long_name(tflite, most):
    tflite.load(packed(chain_of_nodes(1))).publish("a" * (most + 1))


@past("Characters in a version's author or source", "tflite")
def long_source(tflite, most):
    tflite.load(packed(chain_of_nodes(1))).publish("described", source="a" * (most + 1))


@past("The path of a file sent to load or publish", "tflite")
def long_path(tflite, most):
    files = {f"file:{'1/'.ljust(most + 1, 'a')}": {"bytes_param": b"model"}}
    tflite.call(inference_pb2.RepositoryModelLoadRequest(model_name="long", parameters=files))


@past("Outputs in a reply", "caffe")
def large_response(caffe, most):
    caffe.load((X + layer("Tile", f"tiles: {most // 4 + 1}")).encode()).publish("large")
    try:
        caffe.published("large").run(np.ones((1, 1, 1, 1), np.float32))
    finally:
        caffe.published("large").remove()


@past("Characters in a `sequence_id`", "tflite")
def long_sequence_id(tflite, most):
    tflite.published("any").run(np.ones(1, np.float32), sequence_id="a" * (most + 1))


@past("A job's `replicas`", "pytorch")
def many_replicas(pytorch, most):
    pytorch.submit("wide", data="any", replicas=most + 1)


@past("A job's request, without its model", "pytorch")
def long_job(pytorch, most):
    pytorch.submit("long", data="any", only="*" * most)


for setting in MAXIMA:

    @past(f"The setting `{setting}`", "tflite")
    def large_setting(tflite, most, setting=setting):
        tflite.load(packed(chain_of_nodes(1))).publish("large", **{setting: most + 1})


@past("Columns or arrays of a data set", "pytorch")
def wide_table(worker, most):
    worker.dataset(",".join(f"c{number}" for number in range(most + 1)).encode())


@past("Characters in a line or cell of a data set", "pytorch")
def long_line(worker, most):
    worker.dataset(b"a,label\n" + b"x" * most + b",y\n")


@past("Characters in a line or cell of a data set", "pytorch")
def long_cell(worker, most):
    worker.dataset(b'a,label\n"' + (b"x" * 1023 + b"\n") * (most // 1024 + 1) + b'",y\n')


@past("Classes of a data set", "pytorch")
def many_classes(worker, most):
    worker.dataset(b"a,label\n" + b"".join(b"1,c%d\n" % number for number in range(most + 1)))


@past("Characters in the name of a class", "pytorch")
def long_class_name(worker, most):
    worker.dataset(b"a,label\n1," + b"x" * (most + 1))


@past("One row of an array, or one picture", "pytorch")
def large_row(worker, most):
    header = {"descr": "|u1", "fortran_order": False, "shape": (1, most + 1)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    worker.dataset(zipped({"x.npy": file.getvalue()}))


@pytest.mark.parametrize(("name", "worker", "excess"), EXCESSES)
def test_past_a_limit(workers, name, worker, excess):
    with Target(workers, worker) as target, target.capped() as leased:
        with fails(LIMITS[name].reason, r"at most|than|over|past|passes|too |from|of 1 to|already"):
            excess(leased, LIMITS[name].value)
        assert leased.info().lease_pid


def test_past_the_limits_of_regions():
    count, name = LIMITS["Shared-memory regions"], LIMITS["Characters in a region's name"]
    regions = Regions(True, lambda: {"team"})
    with tempfile.NamedTemporaryFile(dir=SHARED_MEMORY_FOLDER) as memory, capped():
        memory.truncate(1)
        register = partial(regions.register, "team", key=Path(memory.name).name, offset=0, size=1)
        with fails(name.reason, "needs a name"):
            register("a" * (name.value + 1))
        for number in range(count.value):
            register(str(number))
        with fails(count.reason, "unregister some"):
            register("one more")
        regions.unregister("team", "0")
        regions.register("revoked", "its own", Path(memory.name).name, 0, 1)
        register("in place of the revoked token's")


def test_every_limit_with_an_error_is_accounted_for():
    for name, path in ELSEWHERE.items():
        assert LIMITS[name].reason in (ROOT / "tests" / path).read_text()
    tried = {each.values[0] for each in EXCESSES}
    tried |= {"Shared-memory regions", "Characters in a region's name"}
    tried |= {name for name, row in LIMITS.items() if row.section == "HTTP" and row.reason}
    assert {name for name, row in LIMITS.items() if row.reason} == {*tried, *ELSEWHERE, *UNTRIED}


def test_every_public_maximum_is_declared_as_a_limit():
    """Those that remain choose a faster way to the same result, or belong to another format."""
    unmarked = {
        name
        for root in ("services", "clients/python")
        for path in (ROOT / root).rglob("*.py")
        for name in re.findall(r"^(MAX_\w+)\b(?!.*# Limit: )", path.read_text(), re.MULTILINE)
    }
    assert unmarked <= {"MAX_NODES", "MAX_BYTES", "MAX_FIELD_NUMBER"}
    assert len(LIMITS) == len(list(limits())), "two limits have one description"
