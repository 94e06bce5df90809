"""Converts a SavedModel to TFLite, and holds the result to it.

These take a SavedModel that is trusted, because TensorFlow's converter runs its initializers.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from outboard.errors import UnsupportedError
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.v1.verification_pb2 import Verification
from outboard_workers.core.runtime.agreement import Values
from outboard_workers.core.runtime.trials import Traits
from outboard_workers.core.runtime.verification import Layers, Verifier
from outboard_workers.litert.runner import Runner
from outboard_workers.tensorflow.base import private_api
from outboard_workers.tensorflow.model import signature_export
from outboard_workers.tensorflow.model.prepared_graph import EntryPoint
from outboard_workers.tensorflow.to_tflite import flatbuffer
from outboard_workers.tensorflow.to_tflite.widening import widened


def convert(
    saved_model: Path, entry: EntryPoint, inputs: Sequence[TensorSpec], samples: Sequence[Values]
) -> bytes:
    """The .tflite file, in the model's own types. Its dynamic axes start at the samples' sizes."""
    try:
        with widened(saved_model) as folder:
            converter = private_api.tflite_converter(folder, entry.name)
            converter.exclude_conversion_metadata = True  # To add it, it would rewrite the file.
            content = bytes(converter.convert())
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
    layers: Layers,
    traits: Traits,
    integer_ports: bool,
) -> Verification:
    """With ``integer_ports``, quantized inputs and outputs stand for the source's floats."""
    run = Runner.run_real if integer_ports else Runner.run
    with ExitStack() as stack:  # Neither side is opened unless it runs.
        session = cache(
            lambda: stack.enter_context(signature_export.opened(saved_model, signature))
        )
        runner = cache(lambda: Runner(converted, signature))
        return verifier.check(
            lambda sample: session().run(sample),
            lambda sample: run(runner(), sample),
            layers,
            traits,
        )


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
