"""The order of a signature's inputs and outputs, which a SavedModel holds in maps.

A model that is converted from a format with an order has it in two collections of its graph.
TensorFlow's own loaders pass over those.
"""

from collections.abc import Iterable
from typing import Any, Literal

import tensorflow as tf


def record(meta_graph: Any, inputs: Iterable[str], outputs: Iterable[str]) -> None:
    """Of the default signature."""
    for side, names in (("inputs", inputs), ("outputs", outputs)):
        key = _key(tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY, side)
        meta_graph.collection_def[key].bytes_list.value[:] = [name.encode() for name in names]


def in_order(meta_graph: Any, signature: str, side: Literal["inputs", "outputs"]) -> dict[str, Any]:
    """Each TensorInfo by name, as recorded, or else sorted by name."""
    infos = getattr(meta_graph.signature_def[signature], side)
    collection = meta_graph.collection_def.get(_key(signature, side))
    recorded = [name.decode() for name in collection.bytes_list.value] if collection else []
    return {name: infos[name] for name in (*recorded, *sorted(infos)) if name in infos}


def _key(signature: str, side: str) -> str:
    return f"outboard/{signature}/{side}"
