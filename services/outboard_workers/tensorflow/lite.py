"""Converts a SavedModel to TFLite, and measures what that costs in accuracy.

These take a SavedModel that is trusted, because TensorFlow's converter runs its initializers.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from outboard.errors import ExecutionError, InvalidArgumentError, UnsupportedError
from outboard.tensorflow.v1 import tensorflow_pb2 as pb
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.tensorflow import private, snapshot

Samples = Sequence[Mapping[str, Array]]


def convert(
    saved_model: Path,
    signature: str,
    quantization: pb.Quantization.ValueType = pb.QUANTIZATION_UNSPECIFIED,
    samples: Samples = (),
) -> bytes:
    """The .tflite file. Only int8 reads the samples."""
    if quantization not in pb.Quantization.values():
        raise InvalidArgumentError(f"this release knows no quantization {quantization}")
    if quantization == pb.QUANTIZATION_INT8 and not samples:
        raise InvalidArgumentError("int8 quantization needs samples to calibrate on")
    try:
        converter = private.tflite_converter(saved_model, signature)
        if quantization:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if quantization == pb.QUANTIZATION_FLOAT16:
            converter.target_spec.supported_types = [tf.float16]
        if quantization == pb.QUANTIZATION_INT8:
            converter.representative_dataset = lambda: ((signature, dict(s)) for s in samples)
        return bytes(converter.convert())
    except (MemoryError, OSError):
        raise
    except Exception as error:
        raise _unconvertible(error) from None


def compare(
    saved_model: Path, signature: str, converted: bytes, samples: Samples
) -> dict[str, pb.OutputError]:
    """Each output's error over the samples, with the SavedModel as the truth."""
    with snapshot.opened(saved_model, signature) as session:
        wanted = [session.run(sample) for sample in samples]
    with failing_as(ExecutionError, "the converted model failed"):
        got = list(_run(converted, signature, samples))
    return {
        name: _error(name, [each[name] for each in wanted], [each[name] for each in got])
        for name in wanted[0]
    }


def _run(converted: bytes, signature: str, samples: Samples) -> Iterator[dict[str, Array]]:
    with warnings.catch_warnings(action="ignore"):  # It advertises LiteRT, which may be absent.
        interpreter = tf.lite.Interpreter(model_content=converted)
    runner = interpreter.get_signature_runner(signature)
    for sample in samples:
        yield runner(**sample)


def _error(name: str, wanted: Sequence[Any], got: Sequence[Any]) -> pb.OutputError:
    if [np.size(each) for each in wanted] != [np.size(each) for each in got]:
        return pb.OutputError(name=name, max_absolute=np.inf, mean_absolute=np.inf, relative=np.inf)
    truth, result = (np.concatenate([np.ravel(each) for each in side]) for side in (wanted, got))
    if truth.dtype.kind in "OS":
        difference, truth = (truth != result).astype(np.float64), np.ones(truth.size)
    else:
        wide = np.complex128 if truth.dtype.kind == "c" else np.float64
        truth, result = truth.astype(wide), result.astype(wide)
        agree = (truth == result) | (np.isnan(truth) & np.isnan(result))
        with np.errstate(invalid="ignore"):
            difference = np.where(agree, 0, np.abs(truth - result))
        difference[np.isnan(difference)] = np.inf
    distance, scale = np.linalg.norm(difference), np.linalg.norm(truth[np.isfinite(truth)])
    return pb.OutputError(
        name=name,
        max_absolute=difference.max(initial=0),
        mean_absolute=difference.sum() / max(difference.size, 1),
        relative=float(distance / scale if scale else distance and np.inf),
    )


def _unconvertible(error: Exception) -> UnsupportedError:
    findings = getattr(error, "errors", ())
    ops = sorted({each.operator.name.removeprefix("tf.") for each in findings} - {"", "Const"})
    if not ops:
        cause = str(error).partition("<unknown>:0: note:")[0]  # The notes dump the whole graph.
        return UnsupportedError(f"TFLite cannot convert this model: {cause[:1000]}")
    loops = any(op.startswith("TensorList") for op in ops)
    advice = "; a loop converts only with fixed sizes, so give input_shapes" if loops else ""
    return UnsupportedError(f"TFLite cannot express {', '.join(ops)}{advice}", {"op": ops[0]})
