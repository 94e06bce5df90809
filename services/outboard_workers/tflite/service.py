"""Gathers the TFLite worker's operations."""

from outboard_workers.core.runtime.context import Runtime
from outboard_workers.litert.base import interpreter
from outboard_workers.tflite.rpc import models, optimize, partitions, quantize  # noqa: F401

RUNTIME = Runtime(interpreter.NAME, interpreter.VERSION)
