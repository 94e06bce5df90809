"""Gathers the Caffe worker's operations."""

import onnxruntime

from outboard_workers.caffe.rpc import messages, nets  # noqa: F401
from outboard_workers.core.runtime.context import Runtime

RUNTIME = Runtime("onnxruntime", onnxruntime.__version__)
