"""What Keras 2 had that Keras 3 lacks, or defines otherwise."""

from typing import Any

import keras
import tensorflow as tf

#: The functions that a model may apply to its tensors, by Keras 2's names. None has side effects.
FUNCTIONS = {
    **{
        f"{prefix}{name}": getattr(module, name)
        for module, prefixes, names in (
            (
                tf.math,
                ("math.", "", "compat.v1."),
                "abs add argmax divide exp log maximum minimum multiply negative pow reduce_max "
                "reduce_mean reduce_min reduce_sum rsqrt sigmoid sqrt square subtract tanh truediv "
                "l2_normalize",
            ),
            (tf.nn, ("nn.",), "bias_add depth_to_space gelu leaky_relu relu relu6 silu softmax"),
            (
                tf,
                ("", "compat.v1."),
                "cast clip_by_value concat expand_dims identity pad reshape split squeeze stack "
                "tile transpose",
            ),
        )
        for prefix in prefixes
        for name in names.split()
    },
    "__operators__.add": tf.add,
    "__operators__.getitem": lambda tensor, slice_spec, var=None: tensor[_index(slice_spec)],
    "compat.v1.shape": tf.shape,
    "image.resize": tf.image.resize,
    "linalg.matmul": tf.matmul,
}


class TFOpLambda(keras.layers.Layer):  # type: ignore[misc]
    """A TensorFlow function or operator that was applied to a layer's output."""

    def __init__(self, function: str, **settings: Any) -> None:
        super().__init__(autocast=False, **settings)
        self._function = FUNCTIONS[function]

    def call(self, tensors: list[Any], given: Any) -> Any:
        """``given`` has the first argument, and the others by name. It numbers the tensors."""

        def filled(value: Any) -> Any:
            if isinstance(value, dict) and "tensor" in value:
                return tensors[value["tensor"]]
            if isinstance(value, dict):  # A slice, whose ends may be computed.
                return {key: filled(each) for key, each in value.items()}
            return [*map(filled, value)] if isinstance(value, list) else value

        first, others = given
        return self._function(filled(first), **{k: filled(v) for k, v in others.items()})


def steep_hard_sigmoid(x: Any) -> Any:
    """Keras 2's hard_sigmoid. Keras 3's has a slope of 1/6."""
    return tf.clip_by_value(0.2 * x + 0.5, 0.0, 1.0)


OBJECTS = {each.__name__: each for each in (TFOpLambda, steep_hard_sigmoid)}


def _index(saved: Any) -> Any:
    if isinstance(saved, list | tuple):
        return tuple(map(_index, saved))
    if isinstance(saved, dict):
        return slice(saved["start"], saved["stop"], saved["step"])
    return Ellipsis if isinstance(saved, str) else saved
