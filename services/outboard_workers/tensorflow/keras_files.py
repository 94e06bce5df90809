"""Turns an unpacked .keras file into a SavedModel."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from outboard.errors import InvalidModelError
from outboard_workers.core.runtime.operations import failing_as

# Keras's safe mode refuses these too. Looking first gives a message that names the layer.
_HAZARDS = {
    "__lambda__": "calls Python",
    "TorchModuleWrapper": "calls Python",
    "TFSMLayer": "reads files outside the model",
}


def is_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("model.weights.*"))


def export(folder: Path, destination: Path) -> list[str]:
    """Returns the names of the inputs and outputs, in the model's order."""
    with failing_as(InvalidModelError, "Keras cannot load this model"):
        _screen(json.loads((folder / "config.json").read_bytes()), "the model")
        model = keras.saving.load_model(folder, compile=False, safe_mode=True)
    with failing_as(InvalidModelError, "the Keras model has no inputs; give it a keras.Input"):
        # A Sequential has its input on its first layer, or only in `inputs`.
        sequential = isinstance(model, keras.Sequential)
        structure = model.inputs[0] if sequential and len(model.inputs) == 1 else model.input
    inputs = dict(_named(structure, [each.name for each in tf.nest.flatten(structure)]))
    if sequential and len(inputs) == 1:
        inputs = {_first_input_name(model): structure}
    output_names: list[str] = []

    def serve(*tensors: Any) -> dict[str, Any]:
        results = model(tf.nest.pack_sequence_as(structure, list(tensors)), training=False)
        layers = [model.layers[-1].name] if sequential else model.output_names
        outputs = dict(_named(results, layers))
        output_names[:] = (
            results
            if isinstance(results, Mapping) and results.keys() == outputs.keys()
            else outputs
        )
        return outputs

    specs = [tf.TensorSpec(each.shape, each.dtype, name) for name, each in inputs.items()]
    with failing_as(InvalidModelError, "the Keras model cannot be traced"):
        function = tf.function(serve).get_concrete_function(*specs)
        # Only what the call uses. Saving the layers would store each variable twice.
        holder = tf.Module()
        holder.used = [*function.variables, *_tables(model)]
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(holder, str(destination), signatures=function, options=options)
    return [*inputs, *output_names]


def _first_input_name(model: Any) -> str:
    return str(model.inputs[0].name)


def _named(structure: Any, names: list[str]) -> Iterator[tuple[str, Any]]:
    """The flattened tensors, each under its key or else its layer's name."""
    tensors = tf.nest.flatten(structure)
    if isinstance(structure, Mapping) and len(structure) == len(tensors):
        names = sorted(structure)
    if len(names) != len(tensors):
        names = names[:1] * len(tensors)
    for index, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
        yield (f"{name}_{index}" if names.count(name) > 1 else name), tensor


def _tables(layer: Any) -> list[Any]:
    """The lookup tables of a layer, and of those inside it."""
    return [
        value
        for each in layer._flatten_layers()
        for value in vars(each).values()
        if isinstance(value, tf.saved_model.experimental.TrackableResource)
    ]


def _screen(config: Any, layer: str) -> None:
    if isinstance(config, dict):
        kind, settings = config.get("class_name"), config.get("config")
        hazard = _HAZARDS.get(kind) if isinstance(kind, str) else None
        if kind != "__lambda__" and isinstance(settings, dict) and "name" in settings:
            layer = str(kind)
        if hazard:
            raise InvalidModelError(
                f"the model is refused, because its {layer} layer {hazard}", {"op": layer}
            )
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            _screen(item, layer)
