"""Turns an unpacked .keras file, or an .h5 file, into a SavedModel."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from outboard.errors import InvalidModelError
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.tensorflow.formats import hdf5, keras_h5, signature_order
from outboard_workers.tensorflow.formats.archive import MakeRoom

# Keras's safe mode refuses these too. Looking first gives a message that names the layer.
_HAZARDS = {
    "__lambda__": "calls Python",
    "TorchModuleWrapper": "calls Python",
    "TFSMLayer": "reads files outside the model",
}


def is_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("model.weights.*"))


def export(path: Path, destination: Path, make_room: MakeRoom) -> None:
    with failing_as(InvalidModelError, "Keras cannot load this model"):
        model = _load(path, make_room) if path.is_dir() else _load_h5(path, make_room)
    sequential = isinstance(model, keras.Sequential)
    with failing_as(InvalidModelError, "the Keras model has no inputs; give it a keras.Input"):
        # A Sequential has no `input` until it is called.
        structure = model.inputs[0] if sequential and len(model.inputs) == 1 else model.input
    inputs = dict(_named(structure, [each.name for each in tf.nest.flatten(structure)]))
    output_names: list[str] = []

    def serve(*tensors: Any) -> dict[str, Any]:
        results = model(tf.nest.pack_sequence_as(structure, list(tensors)), training=False)
        outputs = dict(
            _named(results, [model.layers[-1].name] if sequential else model.output_names)
        )
        keyed = isinstance(results, Mapping) and results.keys() == outputs.keys()
        output_names[:] = results if keyed else outputs
        return outputs

    parts = tf.train.TrackableView(model).descendants()
    for part in parts:
        # Wherever a GPU is listed, Keras would trace an op that neither a CPU nor TFLite has.
        if hasattr(part, "use_cudnn"):
            part.use_cudnn = False
    # Keras takes any batch size, whatever was declared. A recurrent layer may depend on it.
    recurrent = any(isinstance(part, keras.layers.RNN) for part in parts)
    arguments = [name if name.isidentifier() else f"input__{n}" for n, name in enumerate(inputs)]
    specs = [
        tf.TensorSpec(
            [size if axis or recurrent else None for axis, size in enumerate(each.shape)],
            each.dtype,
            argument,
        )
        for argument, each in zip(arguments, inputs.values(), strict=True)
    ]
    tables = [p for p in parts if isinstance(p, tf.saved_model.experimental.TrackableResource)]
    with failing_as(InvalidModelError, "the Keras model cannot be traced"):
        function = tf.function(serve).get_concrete_function(*specs)
        holder = tf.Module()
        holder.used = [*function.variables, *tables]
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(holder, str(destination), signatures=function, options=options)
    saved = SavedModel.FromString((graph_file := destination / "saved_model.pb").read_bytes())
    _rename_inputs(saved.meta_graphs[0], dict(zip(arguments, inputs, strict=True)))
    signature_order.record(saved.meta_graphs[0], inputs, output_names)
    graph_file.write_bytes(saved.SerializeToString())


def _load(folder: Path, make_room: MakeRoom) -> Any:
    _screen(json.loads((folder / "config.json").read_bytes()), "the model")
    for weights in folder.glob("*.h5"):
        with hdf5.opened(weights, make_room):
            pass  # Opening it screens it.
    return keras.saving.load_model(folder, compile=False, safe_mode=True)


def _load_h5(path: Path, make_room: MakeRoom) -> Any:
    with hdf5.opened(path, make_room) as file:
        _screen(config := keras_h5.read_config(file), "the model")
        return keras_h5.build(file, config)


def _rename_inputs(meta_graph: Any, names: Mapping[str, str]) -> None:
    """A layer may have any name, but a function's argument only one of Python's."""
    inputs = meta_graph.signature_def["serving_default"].inputs
    for argument, name in names.items():
        if argument != name:
            inputs[name].CopyFrom(inputs[argument])
            del inputs[argument]


def _named(structure: Any, names: list[str]) -> Iterator[tuple[str, Any]]:
    """The flattened tensors, each under its key or else its layer's name."""
    tensors = tf.nest.flatten(structure)
    if isinstance(structure, Mapping) and len(structure) == len(tensors):
        names = sorted(structure)
    if len(names) != len(tensors):
        names = names[:1] * len(tensors)
    for index, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
        yield (f"{name}_{index}" if names.count(name) > 1 else name), tensor


def _screen(config: Any, layer: str) -> None:
    if isinstance(config, dict):
        kind, settings = config.get("class_name"), config.get("config")
        hazard = _HAZARDS.get(kind) if isinstance(kind, str) else None
        if kind != "__lambda__" and isinstance(settings, dict):
            layer = str(kind) if "name" in settings or kind == "Lambda" else layer
            if kind == "Lambda" and not isinstance(settings.get("function"), dict):
                hazard = _HAZARDS["__lambda__"]  # In an .h5 file, as bytecode or by name.
            if isinstance(settings.get("vocabulary"), str):
                hazard = "reads a vocabulary file outside the model"
        if hazard:
            raise InvalidModelError(
                f"the model is refused, because its {layer} layer {hazard}", {"op": layer}
            )
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            _screen(item, layer)
