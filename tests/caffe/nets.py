"""A short way to write a prototxt."""

import numpy as np

from outboard_workers.caffe.layers.base import LayerType
from tests.caffe.corpus import noise


def inputs(**shapes):
    return "".join(
        f'layer {{ name: "{name}" type: "Input" top: "{name}" '
        f"input_param {{ shape {{ dim: {list(shape)} }} }} }}\n"
        for name, shape in shapes.items()
    )


def layer(kind, settings="", wiring="x>y", name="", extra=""):
    """``wiring`` is the bottoms and the tops, as in "a b>c". It is named after its first top."""
    bottoms, tops = (side.split() for side in wiring.split(">"))
    blobs = [f'bottom: "{each}"' for each in bottoms] + [f'top: "{each}"' for each in tops]
    block = f"{LayerType.registry[kind].settings_field} {{ {settings} }}" if settings else ""
    return (
        f'layer {{ name: "{name or tops[0]}" type: "{kind}" {" ".join(blobs)} {block} {extra} }}\n'
    )


def feed(net, **given):
    """Noise for each input. A given tuple is another shape, and anything else the numbers."""
    wanted = {name: net.blob_shapes[name] for name in net.inputs} | given
    return {
        name: np.asarray(noise(name, 99, each) if isinstance(each, tuple) else each, np.float32)
        for name, each in wanted.items()
    }
