"""The CNN that every server runs: one file, one runtime, one thread for each copy."""

import os
import threading
from typing import Any

from ai_edge_litert.interpreter import Interpreter

_copies = threading.local()


def cnn(image: Any) -> Any:
    """The model's first output."""
    if not hasattr(_copies, "interpreter"):
        _copies.interpreter = Interpreter(os.environ["BENCHMARK_CNN"])
        _copies.interpreter.allocate_tensors()
        _copies.input = _copies.interpreter.get_input_details()[0]["index"]
        _copies.output = _copies.interpreter.get_output_details()[0]["index"]
    _copies.interpreter.set_tensor(_copies.input, image)
    _copies.interpreter.invoke()
    return _copies.interpreter.get_tensor(_copies.output)
