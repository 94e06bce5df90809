"""The dispatch modes that watch operators go by."""

import json
import math
import re
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils import flop_counter

from outboard.errors import UnsupportedError
from outboard.pytorch.v1.modes_pb2 import ModeReport, OpRecord
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import dtype_name
from outboard_workers.pytorch.base.arrays import code_of, tensors_in
from outboard_workers.pytorch.base.devices import GPUS
from outboard_workers.pytorch.base.private_api import TorchDispatchMode, without_modes
from outboard_workers.pytorch.dispatch.location import LOCATION

# A foreach operator can take thousands.
_RECORDED_TENSORS = 16
_HEAVY = re.compile(
    r"attention|transformer|conv(?!ert)|rnn|lstm|gru|mm$|mv$|dot$|linear|fft|linalg"
)
_LIGHT = re.compile(r"upsample|norm|check")


class Observer(TorchDispatchMode, ABC):
    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.report = ModeReport()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):  # These compute nothing.
            return func(*args, **kwargs)
        return self.observe(func, args, kwargs, lambda: func(*args, **kwargs))

    @abstractmethod
    def observe(self, op: Any, args: Sequence[Any], kwargs: Any, run: Callable[[], Any]) -> Any:
        """Return the result of ``run``, which calls the operator."""


class Trace(Observer):
    def __init__(self, max_ops: int) -> None:
        super().__init__()
        self._max_ops = max_ops
        self._origin = time.perf_counter_ns()

    def observe(self, op: Any, args: Sequence[Any], kwargs: Any, run: Callable[[], Any]) -> Any:
        if len(self.report.ops) >= self._max_ops:
            self.report.dropped_ops += 1
            return run()
        GPUS.synchronize()  # For the kernels of work that no mode sees.
        start = time.perf_counter_ns()
        result = run()
        GPUS.synchronize()  # Or this would time only the launch.
        duration = time.perf_counter_ns() - start
        record = _record(op, (args, kwargs), result)
        record.start_ns, record.duration_ns = start - self._origin, duration
        self.report.ops.append(record)
        return result

    def as_json(self) -> bytes:
        """In the Trace Event format, whose times are microseconds."""
        events = [
            {
                "name": op.name,
                "cat": op.phase,
                "ph": "X",
                "pid": 1,
                "tid": 1,
                "ts": op.start_ns / 1000,
                "dur": op.duration_ns / 1000,
                "args": {
                    "module": op.module,
                    "inputs": [f"{dtype_name(s.dtype)}{list(s.shape)}" for s in op.inputs],
                    "outputs": [f"{dtype_name(s.dtype)}{list(s.shape)}" for s in op.outputs],
                },
            }
            for op in self.report.ops
        ]
        return json.dumps({"traceEvents": events}).encode()


class Flops(Observer):
    def observe(self, op: Any, args: Sequence[Any], kwargs: Any, run: Callable[[], Any]) -> Any:
        result, name = run(), str(op.overloadpacket)
        if formula := flop_counter.flop_registry.get(op.overloadpacket):
            self._count(name, formula(*args, **kwargs, out_val=result))
        # PyTorch's own counter has attention formulas for its GPU kernels alone.
        elif name.endswith("flash_attention_for_cpu"):
            self._count(name, flop_counter.sdpa_flop_count(*(a.shape for a in args[:3])))
        elif name.endswith("flash_attention_for_cpu_backward"):
            self._count(name, flop_counter.sdpa_backward_flop_count(*(a.shape for a in args[:4])))
        elif _HEAVY.search(name) and not _LIGHT.search(name):
            self.report.uncounted_ops[:] = sorted({name, *self.report.uncounted_ops})
        return result

    def _count(self, name: str, flops: int) -> None:
        self.report.flops += flops
        self.report.flops_by_op[name] += flops


class NanFinder(Observer):
    def observe(self, op: Any, args: Sequence[Any], kwargs: Any, run: Callable[[], Any]) -> Any:
        # A view computes nothing, and an empty tensor holds whatever was in its memory.
        skipped = op.is_view or "empty" in op.__name__
        if skipped or self.report.HasField("first_non_finite"):
            return run()
        # Looked at first, because the operator may overwrite them.
        nan_given, infinity_given = _non_finite((args, kwargs))
        # An infinite argument, as in an attention mask, is meant.
        infinity_given |= any(isinstance(a, float) and math.isinf(a) for a in args)
        result = run()
        # A foreach operator returns nothing, and changes its first argument.
        nan_made, infinity_made = _non_finite(args[:1] if result is None else result)
        if nan_made or (infinity_made and not infinity_given):
            self.report.first_non_finite.CopyFrom(_record(op, (args, kwargs), result))
            self.report.from_input = nan_made and nan_given
        return result


class Memory(Observer):
    def __init__(self) -> None:
        super().__init__()
        self._live = 0

    def observe(self, op: Any, args: Sequence[Any], kwargs: Any, run: Callable[[], Any]) -> Any:
        result = run()
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:
                self._live += storage.nbytes()
                weakref.finalize(storage, self._freed, storage.nbytes())
        self.report.peak_bytes = max(self.report.peak_bytes, self._live)
        return result

    def _freed(self, nbytes: int) -> None:
        self._live -= nbytes


def _storages(value: Any) -> dict[int, torch.UntypedStorage]:
    dense = (t.untyped_storage() for t in tensors_in(value) if t.layout == torch.strided)
    return {id(storage): storage for storage in dense}


def _non_finite(value: Any) -> tuple[bool, bool]:
    """Whether there is a NaN, and whether there is an infinity."""
    nan = infinity = False
    for tensor in tensors_in(value):
        inexact = tensor.is_floating_point() or tensor.is_complex()
        if inexact and tensor.layout == torch.strided and tensor.itemsize > 1:
            with without_modes():  # Or a trace lower on the stack would record these.
                nan |= bool(tensor.isnan().any())
                infinity |= bool(tensor.isinf().any())
    return nan, infinity


def _record(op: Any, inputs: Any, outputs: Any) -> OpRecord:
    record = OpRecord(name=str(op), module=LOCATION.module, phase=LOCATION.phase)
    for specs, value in ((record.inputs, inputs), (record.outputs, outputs)):
        for tensor in tensors_in(value)[:_RECORDED_TENSORS]:
            specs.append(TensorSpec(shape=tensor.shape))
            with suppress(UnsupportedError):
                specs[-1].dtype = code_of(tensor.dtype)
    return record
