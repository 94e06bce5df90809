"""Caffe nets as published models."""

from collections.abc import Sequence
from pathlib import Path

from outboard.caffe.v1.schema_pb2 import LayerParameter, NetState
from outboard.errors import DeviceNotFoundError, InvalidArgumentError, InvalidModelError
from outboard.v1.publish_pb2 import ModelSettings
from outboard.v1.tensor_pb2 import DATA_TYPE_FLOAT32, TensorSpec
from outboard.wire.tensors import Array
from outboard.wire.wrong_files import HEAD_BYTES, refuse_wrong_file
from outboard_workers.caffe.messages import formats
from outboard_workers.caffe.messages.problems import refuse_errors
from outboard_workers.caffe.model import writer
from outboard_workers.caffe.model.loader import Source, read_source
from outboard_workers.caffe.model.net import Net, build
from outboard_workers.caffe.model.nodes import Version
from outboard_workers.caffe.model.weights import FILLED
from outboard_workers.caffe.onnx.dynamic_shapes import BATCH, DynamicAxes
from outboard_workers.caffe.onnx.exporter import Cut
from outboard_workers.caffe.onnx.loaded_net import LoadedNet
from outboard_workers.caffe.onnx.runner import Runner
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.servable import Servable, State, refuse_signature

_DEFINITION, _WEIGHTS = ".prototxt", ".caffemodel"


class _ServedNet:
    def __init__(self, net: Net, threads: int) -> None:
        cut = _whole(net)
        self.stateful = bool(cut.states)
        axes = DynamicAxes(cut.steps, cut.inputs, batch=True, image=True)
        if _would_be_batched_wrongly(cut, axes):
            axes = DynamicAxes(cut.steps, cut.inputs, batch=False, image=True)
        self.inputs = [_spec(version, axes) for version in cut.inputs]
        self.outputs = [_spec(version, axes) for version in cut.outputs]
        self._runner = Runner(net, threads)
        self._runner.prepare({version.blob: version.shape or () for version in cut.inputs})

    def infer(self, inputs: Sequence[Array], state: State | None = None) -> Sequence[Array]:
        named = {spec.name: array for spec, array in zip(self.inputs, inputs, strict=True)}
        self._runner.state = dict(state or {})
        results = self._runner.run(named)
        if state is not None:
            state.update(self._runner.state)
        return list(results.values())


def open_model(folder: Path, settings: ModelSettings) -> Servable:
    refuse_signature(settings, "a Caffe net")
    if (device := settings.device).lower() not in ("", "cpu"):
        raise DeviceNotFoundError(f"the caffe worker has no device {device!r}, only the CPU")
    net = build(read_source(*map(_read, _files(folder))), NetState(), {})
    refuse_errors(net.problems)
    return _ServedNet(net, settings.threads)


def save_model(held: LeaseObject, folder: Path) -> None:
    """As it was loaded: the layers of its state alone, with its input shapes."""
    if not isinstance(held, LoadedNet):
        raise InvalidArgumentError(f"only a net can be published, and this is {held.noun}")
    net, cut = held.net, _whole(held.net)
    definition = writer.flattened(net, net.layers_among(cut.steps))
    for layer in definition.layer:
        if not layer.HasField("phase") and net.state.phase != NetState().phase:
            layer.phase = net.state.phase
    for version in reversed(cut.inputs):
        declared = LayerParameter(name=f"{version.blob}/input", type="Input", top=[version.blob])
        writer.declare(declared, [version.shape])
        definition.layer.insert(0, declared)
    alone = Net(Source(definition, writer.weights_of(net.layers)), NetState(), {})
    refuse_errors(alone.problems)
    (folder / f"model{_DEFINITION}").write_bytes(formats.write(definition, "text"))
    with (folder / f"model{_WEIGHTS}").open("wb") as file:
        file.writelines(writer.caffemodel(alone))


def _whole(net: Net) -> Cut:
    """Caffe would run a layer that the weights lack, on numbers that nobody trained."""
    (cut := Cut(net)).check()
    if untrained := [
        step.name for step in cut.steps if any(p.message == FILLED for p in step.problems)
    ]:
        raise InvalidModelError(
            f"the weights lack the layers {listing(untrained)}, so the net would answer with "
            "untrained numbers; give it the .caffemodel that was trained with this definition"
        )
    return cut


def _files(folder: Path) -> list[Path]:
    """The definition, and then the weights if they are apart."""
    visible = [each for each in sorted(folder.iterdir()) if not each.name.startswith(".")]
    definitions, weights = (
        [e for e in visible if e.suffix.lower() == s] for s in (_DEFINITION, _WEIGHTS)
    )
    if definitions[1:] or weights[1:] or not (definitions or weights):
        raise InvalidModelError(
            f"a version must hold one {_DEFINITION} and at most one {_WEIGHTS}, and has "
            f"{len(definitions)} and {len(weights)}"
        )
    return definitions + weights


def _read(path: Path) -> bytes:
    content = path.read_bytes()
    refuse_wrong_file(content[:HEAD_BYTES], path.name)
    return content


def _would_be_batched_wrongly(cut: Cut, axes: DynamicAxes) -> bool:
    """A dynamic first axis on every input and output lets requests be joined along it."""
    firsts = {axes.labelled(version)[:1] for version in (*cut.inputs, *cut.outputs)}
    if any(not first or isinstance(first[0], int) for first in firsts):
        return False
    mixes = any(step.shapes.mixes_items for step in cut.steps if step.shapes)
    return mixes or not all(str(first[0]).endswith(BATCH) for first in firsts)


def _spec(version: Version, axes: DynamicAxes) -> TensorSpec:
    shape = [-1 if size is None else size for size in axes.dims(version)]
    return TensorSpec(name=version.blob, dtype=DATA_TYPE_FLOAT32, shape=shape)
