"""The layer types. All that is known about one is in its class, in one of these modules."""

from outboard_workers.caffe.layers import (  # noqa: F401 - imported for their registrations
    activations,
    arithmetic,
    convolution,
    detection,
    linear,
    losses,
    normalization,
    pooling,
    recurrent,
    resampling,
    reshaping,
    selection,
    sources,
)
