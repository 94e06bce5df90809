"""The one way to make an onnxruntime session."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from outboard.errors import DeviceNotFoundError, UnsupportedError
from outboard_workers.core.common.cpus import default_threads
from outboard_workers.core.runtime.operations import failing_as

_FATAL_ONLY = 4
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def open_session(
    model: bytes | Path,
    *,
    threads: int = 0,
    optimize: bool = True,
    gpu: int | None = None,
    gpu_bytes: int = 0,
) -> onnxruntime.InferenceSession:
    """Only a path may have external data, which onnxruntime takes from that folder alone."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or default_threads()
    options.log_severity_level = _FATAL_ONLY  # Its errors go to the caller.
    # Threads that sleep between ops are slow to wake. Those that spin for long starve the front.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "50")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
    providers: list[Any] = [_CPU]
    if gpu is not None:
        providers.insert(0, _cuda_provider(gpu, gpu_bytes))
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with failing_as(UnsupportedError, "onnxruntime cannot run this model"):
        # Its fallback would move a model that fails on a GPU to the CPU.
        session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=0)
    if gpu is not None and not _ops_on(session, _CUDA):
        raise DeviceNotFoundError(
            f"onnxruntime would run none of this model on cuda:{gpu}, as it lacks CUDA's libraries "
            "or has no CUDA kernels for these ops; serve it on the CPU"
        )
    return session


def recoded(array: Any, recode: Callable[[Any], Any]) -> Any:
    """Our strings are bytes, and onnxruntime would take the ``repr`` of those for the text."""
    is_text = isinstance(array, np.ndarray) and array.dtype.hasobject
    return np.array([*map(recode, array.flat)], object).reshape(array.shape) if is_text else array


def ops_on_cpu(session: onnxruntime.InferenceSession) -> list[str]:
    """Of a session on a GPU: ops with no CUDA kernel, and those that only compute shapes."""
    return _ops_on(session, _CPU)


def _ops_on(session: onnxruntime.InferenceSession, provider: str) -> list[str]:
    parts = (p for p in session.get_provider_graph_assignment_info() if p.ep_name == provider)
    return sorted({node.op_type for part in parts for node in part.get_nodes()})


def _cuda_provider(gpu: int, gpu_bytes: int) -> tuple[str, dict[str, int]]:
    if _CUDA not in onnxruntime.get_available_providers():
        raise DeviceNotFoundError(
            f"this onnxruntime is a CPU build, so it cannot run on cuda:{gpu}; install "
            "onnxruntime-gpu in its place"
        )
    onnxruntime.preload_dlls()  # From NVIDIA's wheels, where the loader does not look.
    limit = {"gpu_mem_limit": gpu_bytes} if gpu_bytes else {}
    return _CUDA, {"device_id": gpu, "use_tf32": 0, **limit}  # TF32 keeps only three digits.
