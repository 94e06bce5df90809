"""A lease's logical devices: how they are configured, listed and named."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache

import tensorflow as tf

from outboard.errors import DeviceNotFoundError, InvalidArgumentError
from outboard.tensorflow.v1.devices_pb2 import ConfigureDevicesRequest
from outboard.v1.device_pb2 import Card, Device, ListDevicesResponse
from outboard.wire.sizes import parse_size
from outboard_workers.core.runtime import gpus, nvidia
from outboard_workers.tensorflow.base import private_api
from outboard_workers.tensorflow.base.errors import explain

HOST = "/device:CPU:0"
MAX_LOGICAL_DEVICES = 64  # Limit: Logical devices of one device (INVALID_ARGUMENT)
MAX_THREADS = 1024  # Limit: Threads in a pool (INVALID_ARGUMENT)

_MIB = 1 << 20
_CPU_LIMIT = "TF_CPU_BFC_MEM_LIMIT_IN_MB"  # Read when the first tensor is allocated.
_OPERATORS_CPU_LIMIT = os.getenv(_CPU_LIMIT)


@dataclass(frozen=True)
class _Logical:
    name: str
    type: str
    gpu_id: int
    #: In MiB. Zero: none.
    limit: float


class CudaGpus(gpus.Gpus):
    """TensorFlow's allocator keeps what it has grown to, so it has nothing to give back."""

    def check(self, error: BaseException | None = None) -> None:
        try:
            for device in _layout() if private_api.devices_are_in_use() else ():
                drain(device.name)
        except tf.errors.ResourceExhaustedError:
            pass
        except tf.errors.OpError as fault:
            raise gpus.GpuFault(explain(fault)) from None

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        allowed = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(allowed)


GPUS = CudaGpus()


def limit_gpus() -> None:
    """In a new process, whose lease may never configure its devices."""
    if tf.config.list_physical_devices("GPU"):
        configure(ConfigureDevicesRequest())


def configure(request: ConfigureDevicesRequest) -> None:
    """Everything is checked before anything is changed."""
    if private_api.devices_are_in_use():
        raise InvalidArgumentError(
            "this lease has already used its devices, which fixes them; configure a new lease "
            "before it loads a model or places a tensor"
        )
    if max(request.cpus, *(len(g.memory_limits) for g in request.gpus), 0) > MAX_LOGICAL_DEVICES:
        raise InvalidArgumentError(f"a device splits into at most {MAX_LOGICAL_DEVICES}")
    if max(request.intra_op_threads, request.inter_op_threads) > MAX_THREADS:
        raise InvalidArgumentError(f"a thread pool has at most {MAX_THREADS} threads")
    cpu_limit = str(_mebibytes(request.cpu_memory_limit)) if request.cpu_memory_limit else None
    cards, limits = tf.config.list_physical_devices("GPU"), _gpu_limits(request)

    split = tf.config.LogicalDeviceConfiguration
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [split()] * (request.cpus or 1))
    tf.config.set_visible_devices([cards[gpu_id] for gpu_id in sorted(limits)], "GPU")
    for gpu_id, sizes in limits.items():
        tf.config.set_logical_device_configuration(cards[gpu_id], list(map(split, sizes)))
    tf.config.threading.set_intra_op_parallelism_threads(request.intra_op_threads)
    tf.config.threading.set_inter_op_parallelism_threads(request.inter_op_threads)
    os.environ.pop(_CPU_LIMIT, None)
    if cpu_limit := cpu_limit or _OPERATORS_CPU_LIMIT:
        os.environ[_CPU_LIMIT] = cpu_limit
    _layout.cache_clear()
    find_device.cache_clear()


def list_devices(host: Device) -> ListDevicesResponse:
    """From the configuration, because TensorFlow's own list would fix it."""
    response, cards = ListDevicesResponse(), _cards()
    for logical in _layout():
        device = response.devices.add(name=logical.name, type=logical.type, gpu_id=logical.gpu_id)
        if logical.type == "GPU":
            device.card.CopyFrom(cards[logical.gpu_id])
        whole = device.card.memory_total if logical.type == "GPU" else host.memory_limit
        device.memory_limit = int(logical.limit * _MIB) or whole
        device.memory_used, device.memory_peak = _memory(logical.name)
    response.why_no_gpu.extend(_why_no_gpu())
    return response


@lru_cache(maxsize=256)
def find_device(name: str) -> str:
    """The full name for "/device:GPU:0", "/gpu:0", "GPU:0" or "GPU". Empty is the first CPU."""
    short = (name or "CPU").upper().rpartition("/")[2].removeprefix("DEVICE:")
    for device in _layout():
        if device.name.removeprefix("/device:") in (short, f"{short}:0"):
            return device.name
    raise _not_found(repr(name), wants_gpu=short.startswith(("GPU", "CUDA")))


def claim(name: str) -> str:
    """Find a device for an object that will stay on it, and so fix the configuration."""
    device = find_device(name)
    tf.config.list_logical_devices()
    return device


def gpu_name(device: str) -> str:
    """What a process that has not split its cards calls this device's. Empty for a CPU."""
    gpu_id = next(each.gpu_id for each in _layout() if each.name == device)
    return f"/device:GPU:{gpu_id}" if gpu_id >= 0 else ""


def short_name(full: str) -> str:
    """TensorFlow's "/job:localhost/replica:0/task:0/device:CPU:0" as "/device:CPU:0"."""
    return full[full.rfind("/device:") :]


def drain(device: str) -> None:
    """Wait for a GPU's kernels, which outlast the ops that launched them."""
    if "GPU" in device:
        with tf.device(device):
            tf.negative(tf.constant(1.0)).numpy()


@cache
def _layout() -> tuple[_Logical, ...]:
    (cpu,) = tf.config.list_physical_devices("CPU")
    cpus = len(tf.config.get_logical_device_configuration(cpu) or [None])
    limit = float(os.getenv(_CPU_LIMIT) or 0)
    layout = [_Logical(f"/device:CPU:{index}", "CPU", -1, limit) for index in range(cpus)]
    for gpu_id, card in enumerate(tf.config.list_physical_devices("GPU")):
        if card in tf.config.get_visible_devices("GPU"):
            parts = tf.config.get_logical_device_configuration(card) or ()
            for limit in [part.memory_limit for part in parts] or [0]:
                layout.append(_Logical(f"/device:GPU:{len(layout) - cpus}", "GPU", gpu_id, limit))
    return tuple(layout)


def _cards() -> list[Card]:
    """By CUDA ordinal. TensorFlow knows the model and the capability, and NVML the rest."""
    physical = tf.config.list_physical_devices("GPU")
    if not physical:
        return []
    surveyed = nvidia.visible(nvidia.survey().cards, os.getenv("CUDA_VISIBLE_DEVICES"))
    cards = []
    for gpu_id, device in enumerate(physical):
        details = tf.config.experimental.get_device_details(device)
        card = Card(
            model=details.get("device_name", ""),
            compute_capability=".".join(map(str, details.get("compute_capability", ()))),
        )
        # Under another CUDA_DEVICE_ORDER, NVML's card of this number may be a different one.
        if gpu_id < len(surveyed) and surveyed[gpu_id].model in (card.model, ""):
            card.MergeFrom(surveyed[gpu_id])
        cards.append(card)
    return cards


def _memory(device: str) -> tuple[int, int]:
    if not private_api.devices_are_in_use():
        return 0, 0
    try:
        figures = tf.config.experimental.get_memory_info(device)
    except ValueError:  # The operator has chosen an allocator that keeps no figures.
        return 0, 0
    return figures["current"], figures["peak"]


def _gpu_limits(request: ConfigureDevicesRequest) -> dict[int, list[int]]:
    """The limits of each visible card's logical devices."""
    # Zero if NVML does not know the card's size, as for a MIG slice.
    allowed = [gpus.memory_limit(card.memory_total) // _MIB for card in _cards()]
    present = range(len(allowed))
    whole = {gpu_id: [most] if most else [] for gpu_id, most in enumerate(allowed)}
    if request.hide_gpus and request.gpus:
        raise InvalidArgumentError("the request both hides the GPUs and names some")
    if not request.gpus:
        return {} if request.hide_gpus else whole
    limits = {}
    for gpu in request.gpus:
        if gpu.gpu_id not in present:
            raise _not_found(f"with gpu_id {gpu.gpu_id}", wants_gpu=True)
        if gpu.gpu_id in limits:
            raise InvalidArgumentError(f"gpu_id {gpu.gpu_id} is configured twice")
        limits[gpu.gpu_id] = [_mebibytes(size) for size in gpu.memory_limits] or whole[gpu.gpu_id]
        if 0 < (most := allowed[gpu.gpu_id]) < sum(limits[gpu.gpu_id]):
            raise InvalidArgumentError(
                f"the limits for gpu_id {gpu.gpu_id} add up to more than the {most}M that "
                "--max-gpu-bytes allows"
            )
    return limits


def _mebibytes(size: str) -> int:
    if not (count := parse_size(size) // _MIB):
        raise InvalidArgumentError(f"a memory limit is at least 1M, and {size!r} is less")
    return count


def _why_no_gpu() -> list[str]:
    if any(device.type == "GPU" for device in _layout()):
        return []
    if tf.config.list_physical_devices("GPU"):
        return ["the lease's configuration hides every card"]
    return nvidia.why_no_gpu("TensorFlow", tf.test.is_built_with_cuda())


def _not_found(wanted: str, wants_gpu: bool) -> DeviceNotFoundError:
    known = ", ".join(device.name for device in _layout())
    causes = _why_no_gpu() if wants_gpu else []
    because = f", and no GPU because {', and '.join(causes)}" if causes else ""
    return DeviceNotFoundError(f"there is no device {wanted}; this lease has {known}{because}")
