"""Rewrites the config in an .h5 file as the one that a .keras file would hold."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from outboard.errors import UnsupportedError
from outboard_workers.core.common.inputs import listing
from outboard_workers.tensorflow.formats import keras_two

_MODELS = ("Functional", "Model", "Sequential")
_OPERATORS = ("TFOpLambda", "SlicingOpLambda")
#: Settings that only training reads. They often name classes of the model's owner.
_FOR_TRAINING = ("initializer", "regularizer", "constraint", "trainable")
#: Settings that are gone, and changed no result.
_DROPPED = ("implementation", "input_length", "rng_type", "query_shape", "key_shape", "value_shape")
#: Settings that are gone, with the value at which they changed nothing.
_IDLE = {
    "time_major": False,
    "ragged": False,
    "sparse": False,
    "renorm": False,
    "softmax_robust_masking": False,
}
_UNGROUPED = ("Depthwise", "Separable", "Transpose")
_ACTIVATIONS = {"hard_sigmoid": keras_two.steep_hard_sigmoid, "softmax_v2": "softmax"}
_RECURRENT = ("RNN", "LSTM", "GRU", "Bidirectional")
_CONSTANT = "_CONSTANT_VALUE"


def plain(value: dict[str, Any]) -> Any:
    """For ``json.loads``: the values that Keras wraps."""
    if value.get("class_name") in ("__tuple__", "TensorShape") and "items" in value:
        return value["items"]
    if value.get("class_name") == "__ellipsis__":
        return "..."
    return value["value"] if value.get("type") == "ndarray" else value


def valid_name(name: str) -> str:
    return name.replace("/", "_")


def layers_of(model: Any) -> list[Any]:
    """Before Keras 2.2.3, a Sequential's config was only its layers."""
    return list(model["config"] if isinstance(model["config"], list) else model["config"]["layers"])


def upgraded(model: Any, from_keras_2: bool) -> Any:
    if unknown := sorted(set(_unknown(model))):
        raise UnsupportedError(
            f"the model uses {listing(unknown)}, which Keras does not define; export it as a "
            "SavedModel where that code is at hand",
            {"op": unknown[0], "ops": ",".join(unknown)},
        )
    return _layer(model, from_keras_2)


def _unknown(layer: Any) -> Iterator[str]:
    kind, settings = layer["class_name"], layer["config"]
    if kind in _MODELS:
        for each in layers_of(layer):
            yield from _unknown(each)
    elif kind in _OPERATORS:
        if settings["function"] not in keras_two.FUNCTIONS:
            yield f"tf.{settings['function']}"
    elif not hasattr(keras.layers, kind):
        yield kind
    else:
        for each in filter(_is_layer, map(settings.get, ("layer", "backward_layer", "cell"))):
            yield from _unknown(each)


def _layer(layer: Any, old: bool) -> dict[str, Any]:
    kind, saved = layer["class_name"], layer["config"]
    if kind in _MODELS:
        return _sequential(layer, old) if kind == "Sequential" else _functional(saved, old)
    settings = {
        key: _setting(key, value, old)
        for key, value in saved.items()
        if not (key.endswith(_FOR_TRAINING) or key in _DROPPED or _is_idle(kind, key, value))
    }
    shape = settings.pop("batch_input_shape", None)
    if kind == "InputLayer" and shape is not None:
        settings["batch_shape"] = shape
    if old and kind in ("GRU", "GRUCell"):
        settings.setdefault("reset_after", False)
    if kind == "LeakyReLU" and "alpha" in settings:
        settings["negative_slope"] = settings.pop("alpha")
    if kind in _OPERATORS:
        return {
            "class_name": "TFOpLambda",
            "registered_name": "TFOpLambda",
            "config": settings,
            "module": None,
        }
    return {"module": "keras.layers", "class_name": kind, "config": settings}


def _is_idle(kind: str, key: str, value: Any) -> bool:
    if key == "groups":
        return value == 1 and any(each in kind for each in _UNGROUPED)
    return key in _IDLE and value == _IDLE[key]


def _setting(key: str, value: Any, old: bool) -> Any:
    if key == "name":
        return valid_name(value)
    if key == "dtype" and isinstance(value, dict):
        return value["config"]["name"]
    if key == "axis" and isinstance(value, list) and len(value) == 1:
        return value[0]
    if key.endswith("activation") and old and isinstance(value, str):
        return _ACTIVATIONS.get(value, value)
    if key == "cells":
        return [_layer(each, old) for each in value]
    return _layer(value, old) if _is_layer(value) else value


def _is_layer(value: Any) -> bool:
    return isinstance(value, dict) and "class_name" in value and _has_settings(value.get("config"))


def _has_settings(config: Any) -> bool:
    return isinstance(config, list) or (isinstance(config, dict) and "name" in config)


def _sequential(model: Any, old: bool) -> dict[str, Any]:
    saved = layers_of(model)
    settings = model["config"] if isinstance(model["config"], dict) else {}
    layers = [_layer(each, old) for each in saved]
    first = saved[0]
    while first["class_name"] in _MODELS:
        first = layers_of(first)[0]
    declared = first["config"].get("batch_input_shape") or first["config"].get("batch_shape")
    shape = declared or settings.get("build_input_shape")
    if shape and saved[0]["class_name"] != "InputLayer":
        given = {"batch_shape": shape, "name": f"{first['config']['name']}_input"}
        given["dtype"] = first["config"].get("dtype") if declared else None
        layers.insert(0, _layer({"class_name": "InputLayer", "config": given}, old))
    return {
        "module": "keras",
        "class_name": "Sequential",
        "config": {"name": valid_name(settings.get("name", "sequential")), "layers": layers},
        "build_config": {"input_shape": shape} if shape else None,
    }


def _functional(saved: Any, old: bool) -> dict[str, Any]:
    links = _Links(saved)
    layers = [
        _layer(each, old)
        | {
            "name": valid_name(each["name"]),
            "inbound_nodes": [
                links.call(node, each["class_name"]) if old else node
                for node in each["inbound_nodes"]
            ],
        }
        for each in saved["layers"]
    ]
    ends = {
        key: links.ends(saved[key]) if old else saved[key]
        for key in ("input_layers", "output_layers")
    }
    config = {"name": valid_name(saved["name"]), "layers": layers, **ends}
    return {"module": "keras", "class_name": "Model", "config": config}


class _Links:
    """Keras 2 names a tensor as [layer, call, output], and adds the call's keyword arguments."""

    def __init__(self, model: Any) -> None:
        self._layers = {each["name"]: each for each in model["layers"]}
        # It may count a nested model's own definition as that model's first call.
        self._skipped = dict.fromkeys(self._layers, 0)
        nodes = [each["inbound_nodes"] for each in model["layers"]]
        for name, call, *_ in self._found([nodes, model["output_layers"]]):
            if call >= max(len(self._layers[name]["inbound_nodes"]), 1):
                self._skipped[name] = 1

    def call(self, node: Any, kind: str) -> dict[str, Any]:
        first: Any = node if node[:1] == [_CONSTANT] else next(self._found(node), [])
        keywords = {key: each for key, each in (*first[3:], {})[0].items() if key != "name"}
        if kind in _OPERATORS:  # Keras takes no argument that mixes tensors and numbers.
            links = list(self._found(node))
            given = self._replaced([node, keywords], lambda link: {"tensor": links.index(link)})
            return {"args": [[*map(self._tensor, links)]], "kwargs": {"given": given}}
        inputs, keywords = self._replaced([node, keywords], self._tensor)
        if isinstance(inputs, list) and (len(inputs) == 1 or kind.endswith(_RECURRENT)):
            inputs, *state = inputs
            keywords |= {"initial_state": state} if state else {}
        return {"args": [inputs], "kwargs": keywords}

    def ends(self, value: Any) -> Any:
        """A model's inputs or outputs. Here Keras 3 counts a nested model's definition too."""
        if self._is_link(value):
            name, call, output = self._history(value)
            nested = self._layers[value[0]]["class_name"] in ("Functional", "Model")
            return [name, call + nested, output]
        if isinstance(value, Mapping):
            return {key: self.ends(each) for key, each in value.items()}
        return self.ends(value[0]) if len(value) == 1 else [self.ends(each) for each in value]

    def _replaced(self, value: Any, replace: Callable[[Any], Any]) -> Any:
        if self._is_link(value):
            return replace(value)
        if isinstance(value, Mapping):
            return {key: self._replaced(each, replace) for key, each in value.items()}
        if isinstance(value, list):
            constant = value[:1] == [_CONSTANT]
            return value[2] if constant else [self._replaced(each, replace) for each in value]
        return value

    def _tensor(self, link: Any) -> dict[str, Any]:
        config = {"shape": [], "dtype": "float32", "keras_history": self._history(link)}
        return {"class_name": "__keras_tensor__", "config": config}

    def _history(self, link: Any) -> list[Any]:
        return [valid_name(link[0]), link[1] - self._skipped[link[0]], link[2]]

    def _found(self, value: Any) -> Iterator[Any]:
        if self._is_link(value):
            yield value
        if isinstance(value, list | Mapping):
            for each in value.values() if isinstance(value, Mapping) else value:
                yield from self._found(each)

    def _is_link(self, value: Any) -> bool:
        shaped = isinstance(value, list) and len(value) in (3, 4) and isinstance(value[0], str)
        return shaped and value[0] in self._layers and isinstance(value[1], int)
