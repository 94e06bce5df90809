"""Builds the model in an .h5 file, whether Keras 2 or Keras 3 wrote it.

Keras 3's own reader refuses most of Keras 2's files, and changes the meaning of some.
"""

import json
from collections.abc import Iterator
from itertools import count, takewhile
from typing import Any

import keras
import numpy as np

from outboard.errors import InvalidModelError, UnsupportedError
from outboard_workers.tensorflow.formats import keras_configs, keras_two

_NORMALIZING = ("gamma", "beta", "moving_mean", "moving_variance")
#: In Keras 2. Keras 3's drop the mask, so the layers after them would read the padding.
_PASSED_MASKS_ON = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)


def read_config(file: Any) -> Any:
    if "model_config" not in file.attrs:
        if "layer_names" in file.attrs or "layers" in file or "vars" in file:
            raise InvalidModelError(
                "this HDF5 file holds only weights, and not the model's layers; load them into "
                "the model in Keras, and save that with model.save()"
            )
        raise InvalidModelError("this HDF5 file holds no Keras model")
    return json.loads(file.attrs["model_config"], object_hook=keras_configs.plain)


def build(file: Any, config: Any) -> Any:
    """``config`` has been screened."""
    version, backend = (_text(file.attrs.get(name, "")) for name in ("keras_version", "backend"))
    if version.startswith(("0.", "1.")) or backend == "theano":  # Their kernels lie otherwise.
        raise UnsupportedError(
            f"the model is from Keras {version} on {backend or 'Theano or TensorFlow'}; load it "
            "in Keras 2 on TensorFlow, and save it again"
        )
    from_keras_2 = version < "3"
    upgraded = keras_configs.upgraded(config, from_keras_2)
    try:
        with keras.saving.custom_object_scope(keras_two.OBJECTS):
            model = keras.saving.deserialize_keras_object(upgraded, safe_mode=True)
    except TypeError as error:  # The cause comes last, after the config of each enclosing model.
        raise ValueError(str(error).rpartition("Exception encountered: ")[2]) from None
    if not model.built:
        raise InvalidModelError("the Keras model has no inputs; give it a keras.Input")
    for layer, saved in _parts(model, config):
        trained, others = _weights(layer, saved)
        if variables := [*trained, *others]:
            if (group := file.get(f"model_weights/{saved['config']['name']}")) is None:
                raise InvalidModelError(f"the file has no weights for layer {layer.name!r}")
            _assign(variables, group, layer.name)
    for layer in _all_layers(model, config):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
        elif from_keras_2 and isinstance(layer, _PASSED_MASKS_ON):
            layer.supports_masking = True
    return model


def _parts(layer: Any, saved: Any) -> Iterator[tuple[Any, Any]]:
    """The layers directly inside one, each with its config, in the order of the file."""
    if isinstance(layer, keras.layers.TimeDistributed):
        yield layer.layer, saved["config"]["layer"]
    elif isinstance(layer, keras.Model):
        built = {each.name: each for each in layer.layers}
        for each in keras_configs.layers_of(saved):
            if each["class_name"] != "InputLayer":
                yield built[keras_configs.valid_name(each["config"]["name"])], each


def _all_layers(layer: Any, saved: Any) -> Iterator[Any]:
    yield layer
    for part in _parts(layer, saved):
        yield from _all_layers(*part)


def _weights(layer: Any, saved: Any) -> tuple[list[Any], list[Any]]:
    """A file has those that were being trained first, and then the others."""
    if parts := [_weights(*part) for part in _parts(layer, saved)]:
        trained, others = ({id(w): w for part in parts for w in part[side]} for side in (0, 1))
        return [*trained.values()], [*others.values()]
    if saved["config"].get("trainable", True):
        return layer.trainable_weights, layer.non_trainable_weights
    return [], [*layer.trainable_weights, *layer.non_trainable_weights]


def _assign(variables: list[Any], group: Any, layer: str) -> None:
    # A long list is split over numbered attributes.
    numbered = takewhile(group.attrs.__contains__, (f"weight_names{n}" for n in count()))
    keys = [*numbered] or ["weight_names"]
    names = [_text(name) for key in keys for name in group.attrs[key]]
    if len(names) != len(variables):
        raise InvalidModelError(
            f"layer {layer!r} has {len(variables)} weights, and the file has {len(names)} for it"
        )
    for variable, name in zip(variables, names, strict=True):
        # These four have one shape, so only their names would show that the order is wrong.
        role = name.rpartition("/")[2].partition(":")[0]
        misplaced = role in _NORMALIZING and role != variable.name
        if misplaced or group[name].shape != tuple(variable.shape):
            raise InvalidModelError(
                f"the file's weight {name!r} of shape {list(group[name].shape)} does not fit "
                f"{variable.path!r} of shape {list(variable.shape)}"
            )
        values = np.asarray(group[name])
        # HDF5 has no bfloat16, so Keras stores its bytes.
        variable.assign(values.view(variable.dtype) if values.dtype.kind == "V" else values)


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
