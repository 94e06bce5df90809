"""Readies a user's ONNX file for serving. Most files need no change, and get none."""

import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import onnx

from outboard.errors import OutboardError, UnsupportedError
from outboard.v1.tensor_pb2 import TensorSpec
from outboard_workers.interchange import reading
from outboard_workers.interchange.graph import Graph, op_name
from outboard_workers.interchange.values import attribute_value, spec_of
from outboard_workers.pytorch.onnx import rewrites

#: Before this version of the format, every initializer had to be an input too.
_IR_WITH_CONSTANT_INITIALIZERS = 4


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    #: For each output that was a ZipMap's, the class of each column.
    classes: dict[str, list[int] | list[str]]


@contextmanager
def prepared(path: Path) -> Iterator[OnnxFile]:
    """A changed copy lasts as long as the block. It lies beside the file, as external data does."""
    with tempfile.NamedTemporaryFile(prefix=".", dir=path.parent) as copy:
        yield _prepare(path, Path(copy.name))


def _prepare(path: Path, copy: Path) -> OnnxFile:
    def write(changed: onnx.ModelProto) -> onnx.ModelProto:
        nonlocal path
        (path := copy).write_bytes(changed.SerializeToString())
        return changed

    with path.open("rb") as file:
        zipped = file.read(2) == b"PK" and zipfile.is_zipfile(file)
    if zipped:
        model = write(reading.read(path, upgrade=False).model())
    else:
        model = reading.parse(path.read_bytes())
    classes = _replace_zip_maps(model.graph)
    if any([classes, _make_weights_constant(model), _use_built_in_locale(model.graph)]):
        write(model)
    if any(map(_has_mode, model.graph.node)):
        model = write(rewrites.in_eval_form(_read(path)).model())
    if _has_fixed_batch(model.graph):
        with suppress(OutboardError):  # It is then served with the batch size that it has.
            graph = rewrites.with_stored_shapes(_read(path))
            if (freed := rewrites.with_dynamic_batch(graph)) is not graph:
                model = write(freed.model())
    inputs = _inputs(model.graph)
    for value in inputs:
        if (kind := value.type.WhichOneof("value")) != "tensor_type":
            raise UnsupportedError(
                f"input {value.name!r} is {str(kind).removesuffix('_type')!r}, and a request "
                "carries only tensors; export the model with tensor inputs"
            )
    takes, gives = list(map(spec_of, inputs)), list(map(spec_of, model.graph.output))
    if all(spec.shape[:1] == [-1] for spec in takes):
        for spec in gives:
            if spec.shape[:1] == [1]:  # Often stale: LightGBM's converter says so of any labels.
                spec.shape[0] = -1
    return OnnxFile(path, takes, gives, classes)


def _read(path: Path) -> Graph:
    return reading.read(path, folder=path.parent, upgrade=False)


def _inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def _make_weights_constant(model: onnx.ModelProto) -> bool:
    """onnxruntime neither folds nor fuses a weight that a caller could override."""
    inputs = _inputs(graph := model.graph)
    if len(inputs) == len(graph.input) or model.ir_version < _IR_WITH_CONSTANT_INITIALIZERS:
        return False
    del graph.input[:]
    graph.input.extend(inputs)
    return True


def _replace_zip_maps(graph: onnx.GraphProto) -> dict[str, list[int] | list[str]]:
    """A classifier's list of maps, which no protocol carries, becomes its table of scores."""
    classes = {}
    for node in graph.node:
        if op_name(node) == "ai.onnx.ml.ZipMap" and node.output and node.attribute:
            classes[node.output[0]] = max(map(attribute_value, node.attribute), key=len)
            node.op_type, node.domain = "Identity", ""
            del node.attribute[:]
        elif op_name(node) == "Identity" and classes.keys() & node.input and node.output:
            classes[node.output[0]] = classes[node.input[0]]
    for value in (*graph.output, *graph.value_info):
        if value.name in classes:
            shape = [None, len(classes[value.name])]
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape))
    return {value.name: classes[value.name] for value in graph.output if value.name in classes}


def _use_built_in_locale(graph: onnx.GraphProto) -> bool:
    """Text pipelines ask for en_US, which few servers have. C.UTF-8 has the same letter cases."""
    changed = False
    for node in graph.node:
        if op_name(node) == "StringNormalizer" and sys.platform == "linux":
            given = [each for each in node.attribute if each.name == "locale"]
            if all(each.s in (b"", b"en_US", b"en_US.UTF-8") for each in given):
                for each in given:
                    node.attribute.remove(each)
                node.attribute.append(onnx.helper.make_attribute("locale", "C.UTF-8"))
                changed = True
    return changed


def _has_mode(node: onnx.NodeProto) -> bool:
    """Whether it may have been exported in train mode."""
    if node.op_type == "Dropout":
        return any(node.input[2:])
    return node.op_type == "BatchNormalization" and len(node.output) > 1


def _has_fixed_batch(graph: onnx.GraphProto) -> bool:
    values = [*(inputs := _inputs(graph)), *graph.output]
    return all(spec_of(value).shape[:1] > [0] for value in inputs) and all(
        value.type.WhichOneof("value") in (None, "tensor_type") for value in values
    )
