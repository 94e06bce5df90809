"""Whichever TFLite runtime is installed: ai-edge-litert, or else the older tflite-runtime."""

import faulthandler
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from outboard.errors import InvalidArgumentError, InvalidModelError, UnsupportedError
from outboard.tflite.v1.tflite_pb2 import InterpreterOptions

IS_LEGACY = not find_spec("ai_edge_litert")
if IS_LEGACY:
    from tflite_runtime import __version__, interpreter
else:
    from ai_edge_litert import __version__, interpreter

NAME = "tflite-runtime" if IS_LEGACY else "ai-edge-litert"
VERSION: str = __version__
MAX_THREADS = 256  # Limit: Threads of a model (INVALID_ARGUMENT)


def make_interpreter(model: Path | bytes, options: InterpreterOptions, delegate: Any = None) -> Any:
    if options.threads > MAX_THREADS:
        raise InvalidArgumentError(f"a model runs on at most {MAX_THREADS} threads")
    plain = options.builtin_kernels or options.keep_intermediates or delegate
    kinds = interpreter.OpResolverType
    return interpreter.Interpreter(
        model_path=None if isinstance(model, bytes) else str(model),
        model_content=model if isinstance(model, bytes) else None,
        num_threads=options.threads or None,
        experimental_delegates=[delegate] if delegate else None,
        experimental_op_resolver_type=kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        if plain
        else kinds.AUTO,
        experimental_preserve_all_tensors=options.keep_intermediates,
    )


def load_delegate(library: str, options: dict[str, str]) -> Any:
    return interpreter.load_delegate(library, options)


def require_current(feature: str) -> None:
    if IS_LEGACY:
        raise UnsupportedError(f"tflite-runtime cannot {feature}; pip install 'outboard[tflite]'")


def rehearse_loading(path: Path) -> None:
    """tflite-runtime verifies nothing, so a child process finds out whether the file crashes it."""
    if (child := os.fork()) == 0:
        faulthandler.disable()
        try:
            make_interpreter(path, InterpreterOptions())
        finally:
            os._exit(0)  # An exception will come again in the parent, with its message.
    if os.waitpid(child, 0)[1]:
        raise InvalidModelError("this TFLite model is damaged: loading it crashes the runtime")
