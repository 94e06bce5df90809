"""Converts a SavedModel to TFLite, and holds the result to it.

These take a SavedModel that is trusted, because TensorFlow's converter runs its initializers.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import tensorflow as tf

from outboard.errors import InvalidArgumentError, UnsupportedError
from outboard.tensorflow.v1 import tensorflow_pb2 as pb
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.v1.verification_pb2 import Verification
from outboard_workers.core.runtime.agreement import Values
from outboard_workers.core.runtime.trials import Traits
from outboard_workers.core.runtime.verification import Verifier
from outboard_workers.tensorflow.base import private_api
from outboard_workers.tensorflow.model import signature_export
from outboard_workers.tensorflow.model.prepared_graph import EntryPoint
from outboard_workers.tensorflow.to_tflite import flatbuffer, layer_matching
from outboard_workers.tensorflow.to_tflite.widening import widened


def convert(
    saved_model: Path,
    entry: EntryPoint,
    inputs: Sequence[TensorSpec],
    quantization: pb.Quantization.ValueType,
    samples: Sequence[Values],
) -> bytes:
    """The .tflite file. int8 calibrates on the samples."""
    if quantization not in pb.Quantization.values():
        raise InvalidArgumentError(f"this release knows no quantization {quantization}")
    if quantization == pb.QUANTIZATION_INT8 and not samples:
        raise InvalidArgumentError("int8 quantization needs samples to calibrate on")
    try:
        with widened(saved_model) as folder:
            content = _converted(folder, entry.name, quantization, samples)
    except (MemoryError, OSError):
        raise
    except Exception as error:
        raise _unconvertible(error) from None
    return flatbuffer.finished(content, inputs, [port.spec.name for port in entry.outputs], samples)


def verify(
    saved_model: Path,
    signature: str,
    converted: bytes,
    verifier: Verifier,
    layers: Mapping[str, str],
    traits: Traits,
) -> Verification:
    """``layers`` has the name to report for the nodes in each scope."""
    with ExitStack() as stack:  # Neither side is opened unless it runs.
        session = cache(
            lambda: stack.enter_context(signature_export.opened(saved_model, signature))
        )
        runner = cache(lambda: flatbuffer.interpreter(converted).get_signature_runner(signature))
        return verifier.check(
            lambda sample: session().run(sample),
            lambda sample: runner()(**flatbuffer.feeds(sample)),
            partial(layer_matching.side_by_side, saved_model, signature, converted, layers),
            traits,
        )


def _converted(
    saved_model: Path,
    signature: str,
    quantization: pb.Quantization.ValueType,
    samples: Sequence[Values],
) -> bytes:
    converter = private_api.tflite_converter(saved_model, signature)
    converter.exclude_conversion_metadata = True  # To add it, it would rewrite the whole file.
    if quantization:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if quantization == pb.QUANTIZATION_FLOAT16:
        converter.target_spec.supported_types = [tf.float16]
    if quantization != pb.QUANTIZATION_INT8:
        return bytes(converter.convert())
    converter.representative_dataset = lambda: (
        (signature, flatbuffer.feeds(each)) for each in samples
    )
    private_api.calibrate_only(converter)
    calibrated = bytes(converter.convert())
    # In int8, a probability is rounded to 1/256, and XNNPACK leaves the op to the CPU.
    return private_api.quantized(calibrated, flatbuffer.final_softmaxes(calibrated))


def _unconvertible(error: Exception) -> UnsupportedError:
    findings = getattr(error, "errors", ())
    ops = sorted({each.operator.name.removeprefix("tf.") for each in findings} - {"", "Const"})
    if not ops:
        cause = str(error).partition("<unknown>:0: note:")[0]  # The notes dump the whole graph.
        return UnsupportedError(f"TFLite cannot convert this model: {cause[:1000]}")
    loops = any(op.startswith("TensorList") for op in ops)
    advice = "; a loop converts only with fixed sizes, so give input_shapes" if loops else ""
    return UnsupportedError(
        f"TFLite cannot express {', '.join(ops)}{advice}", {"op": ops[0], "ops": ",".join(ops)}
    )
