"""The page of limits says what the code does, and leaves nothing out."""

import re
from pkgutil import resolve_name

import pytest

from outboard_workers.core.settings import Settings
from outboard_workers.serving.front.settings import MAXIMA
from tests.hostile.limits import LIMITS
from tests.support import ROOT

#: For each row with no flag, the constant behind each of its numbers.
CONSTANTS = {
    "One message": "outboard.wire:MAX_MESSAGE_BYTES",
    "Calls running or waiting in a lease": ".core.front.leases:MAX_CALLS_PER_LEASE",
    "Calls running or waiting in a worker": ".core.front.router:MAX_CONCURRENT_CALLS",
    "Of those, calls with no lease": ".core.front.relay:MAX_POOLED_CALLS",
    "Reflection streams": ".core.front.reflection:MAX_STREAMS",
    "Replies kept for retries": (
        ".core.front.reply_cache:REMEMBERED_CALLS,_LARGE_BYTES,REMEMBERED_BYTES,REMEMBERED_BYTES_IN_ALL"
    ),
    "Steps in a batch": ".core.runtime.rpc.batch:MAX_STEPS",
    "Dimensions of a tensor": "outboard.wire.tensors:MAX_RANK",
    "Elements of a tensor": "outboard.wire.tensors:MAX_ELEMENTS",
    "What an archive unpacks to": ".core.common.archives:MAX_EXPANSION,FREE_BYTES",
    "A rules or settings file": ".core.common.text:MAX_SETTINGS_BYTES",
    "Dots in a line of TOML": ".core.common.text:MAX_DOTS_IN_A_LINE",
    "An error's message": ".core.front.status:_MAX_MESSAGE_BYTES,_MAX_VALUE_BYTES",
    "Layers in a built model": ".pytorch.model.sequential:MAX_LAYERS",
    "Dispatch modes on a stack": ".pytorch.dispatch.mode_stack:MAX_DEPTH",
    "Operators in a trace": ".pytorch.dispatch.mode_stack:MAX_TRACED_OPS",
    "Nodes in an ONNX graph": ".interchange.reading:MAX_NODES",
    "An ONNX file that a worker writes": ".interchange.graph:MAX_FILE_BYTES",
    "Entries in a model's archive": ".tensorflow.formats.archive:MAX_MEMBERS",
    "Archives inside each other": ".tensorflow.formats.loader:_MAX_NESTING",
    "A tar entry's header": ".tensorflow.formats.archive:_MAX_TAR_HEADER_BYTES",
    "Ways that a graph passes paths to functions": ".tensorflow.graphdef.safety_checks:_MAX_CALLS",
    "Logical devices of one device": ".tensorflow.base.devices:MAX_LOGICAL_DEVICES",
    "Threads in a pool": ".tensorflow.base.devices:MAX_THREADS",
    "Streams in a lease": ".tensorflow.streams.streams:MAX_STREAMS",
    "A stream's capacity": ".tensorflow.streams.streams:MAX_CAPACITY",
    "An event's label": ".tensorflow.rpc.streams:MAX_LABEL_LENGTH",
    "Results of one op": ".tensorflow.streams.call_op:MAX_RESULTS",
    "What a flatbuffer's overlapping parts come to": (
        ".tflite.formats.flatbuffer_reader:MAX_EXPANSION,_SPARE_BYTES"
    ),
    "Threads of a model": ".tflite.base.interpreter:MAX_THREADS",
    "Pieces of a model": ".tflite.rpc.partitions:MAX_PIECES",
    "Weights in one piece": ".tflite.pieces.writer:MAX_PIECE_BYTES",
    "Seconds for the GPU accelerator to compile": ".tflite.partition.gpu_probe:_COMPILE_SECONDS",
    "Ops whose savings an explanation lists": ".tflite.partition.explain:_MAX_SAVINGS",
    "A prototxt or JSON file": ".caffe.messages.limits:MAX_TEXT_BYTES",
    "Fields in a file": ".caffe.messages.limits:MAX_FIELDS",
    "Nesting in a prototxt": ".caffe.messages.syntax:MAX_DEPTH",
    "Layers in a net": ".caffe.messages.limits:MAX_LAYERS",
    "Bottoms and tops in a net": ".caffe.model.connect:MAX_CONNECTIONS",
    "Elements of a blob": ".caffe.model.shape_inference:MAX_ELEMENTS",
    "Sizes, ratios and variances of a PriorBox": ".caffe.layers.detection:MAX_PRIOR_SETTINGS",
    "Numbers from fillers, for layers that the weights lack": ".caffe.model.weights:MAX_FILLED",
    "Numbers in priors and other constants": ".caffe.layers.onnx_builder:MAX_GENERATED",
    "Threads of a net": ".caffe.rpc.nets:_MAX_THREADS",
    "Unknown fields that reading a message lists": ".caffe.rpc.messages:_MAX_UNKNOWN_FIELDS",
    "A message whose text comes with reading it": (
        ".caffe.rpc.messages:_MAX_TEXT_BYTES,_MAX_VALUE_BYTES"
    ),
    "Published models": ".serving.front.repository:MAX_MODELS",
    "A model's name": ".serving.front.repository:_MAX_NAME_LENGTH",
    "Folders inside each other in a model": ".serving.front.discovery:MAX_DEPTH",
    "The path of a file sent with a load request": ".serving.front.repository:_MAX_PATH_BYTES",
    "Outputs in a response": ".serving.runtime.executor:_MAX_OUTPUT_BYTES",
    "Shared-memory regions": ".serving.shared_memory:MAX_REGIONS",
    "A region's name": ".serving.shared_memory:_MAX_NAME_LENGTH",
}
#: These choose a faster way to the same result, or belong to another format.
NOT_LIMITS = (
    ".tensorflow.model.session_runner:MAX_NODES,MAX_BYTES",
    ".caffe.messages.wire_format:MAX_FIELD_NUMBER",
)


def in_full(constants):
    module, _, names = re.sub(r"^\.", "outboard_workers.", constants).partition(":")
    return [f"{module}:{name}" for name in names.split(",")]


@pytest.mark.parametrize("name", LIMITS | CONSTANTS | MAXIMA)
def test_a_row_has_the_codes_numbers(name):
    limit = LIMITS[name]
    if limit.flag:
        default = getattr(Settings(), limit.flag.removeprefix("--").replace("-", "_"))
        assert limit.numbers == ([default] if default else [])
    elif name in MAXIMA:
        assert limit.numbers == [MAXIMA[name]]
    else:
        assert limit.numbers == [resolve_name(each) for each in in_full(CONSTANTS[name])]


def test_every_public_maximum_in_the_code_has_a_row():
    found = {
        f"{'.'.join(path.relative_to(ROOT / root).with_suffix('').parts)}:{name}"
        for root in ("services", "clients/python")
        for path in (ROOT / root).rglob("*.py")
        for name in re.findall(r"^MAX_\w+", path.read_text(), re.MULTILINE)
    }
    known = {each for row in (*CONSTANTS.values(), *NOT_LIMITS) for each in in_full(row)}
    assert {name.replace(".__init__", "") for name in found} <= known
