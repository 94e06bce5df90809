"""Runs a model on the GPU accelerator itself, which takes some nodes that it then gets wrong.

Run as a module, this makes the call, so that a graphics driver's crash costs nothing.
"""

import enum
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from outboard.errors import ExecutionError, InvalidModelError, UnsupportedError
from outboard.v1.verification_pb2 import OutputDifference
from outboard.wire.tensors import Array
from outboard_workers.core.runtime import agreement, quantized_quality
from outboard_workers.litert.base import quantization
from outboard_workers.litert.formats import packing
from outboard_workers.litert.runner import Runner
from outboard_workers.tflite.optimize.model_check import Entry
from outboard_workers.tflite.partition.gpu_probe import COMPILE_SECONDS


class Agreement(enum.IntEnum):
    """The narrowest type in which the GPU gives the CPU's answers. Less is better."""

    FLOAT16 = enum.auto()
    FLOAT32 = enum.auto()
    NONE = enum.auto()


@dataclass(frozen=True)
class Finding:
    agreement: Agreement
    note: str
    warning: str = ""


def check(content: bytes, entry: Entry) -> Finding:
    """Compares one call with the CPU's, in the GPU's default float16 and if need be in float32."""
    try:
        runner = entry.ready(content, lambda: None)
        outputs = _differences(runner, float32=False)
        in_float16 = _doubt(outputs)
        in_float32 = in_float16 and _doubt(_differences(runner, float32=True))
    except (ExecutionError, InvalidModelError, UnsupportedError) as error:
        return Finding(Agreement.NONE, f"its answers on the GPU are not checked: {error.message}")
    worst = max((each.difference for each in outputs), default=0)
    note = (
        f"on the GPU, in float16, one call differs from the CPU's by {worst:.2g} of an output's "
        "largest value"
    )
    if in_float32:
        warning = f"the GPU gives other answers than the CPU, even in float32: {in_float32}"
        return Finding(Agreement.NONE, note, warning)
    if in_float16:
        warning = (
            f"in the GPU's default float16, {in_float16}. In float32 it agrees with the CPU, so "
            "set the accelerator's option enforce_f32"
        )
        return Finding(Agreement.FLOAT32, note, warning)
    return Finding(Agreement.FLOAT16, note)


def _doubt(outputs: Sequence[OutputDifference]) -> str:
    for each in outputs:
        each.ClearField("top_class")  # One near tie would decide it.
        if doubt := quantized_quality.breakage(each, 1) or _far_off(each):
            return f"output {each.name!r} {doubt}"
    return ""


def _far_off(output: OutputDifference) -> str:
    return quantized_quality.doubt(output) if output.max_absolute >= agreement.FLOOR else ""


def _differences(runner: Runner, float32: bool) -> list[OutputDifference]:
    on_cpu, on_gpu = {}, {}
    numbers = runner.file.subgraphs[0].outputs
    for info, number, flat in zip(runner.outputs, numbers, _run(runner, float32), strict=True):
        wanted = runner.tensor(number)
        pair = [wanted, flat.reshape(wanted.shape) if flat.size == wanted.size else flat]
        if quantization.is_quantized(info):
            pair = [quantization.dequantize(each, info) for each in pair]
        on_cpu[info.spec.name], on_gpu[info.spec.name] = pair
    return agreement.compare_outputs([on_cpu], [on_gpu])


def _run(runner: Runner, float32: bool) -> list[Array]:
    """The runner's last call again. With no signature, tensors go by their place."""
    model = packing.unpack(runner.file)
    model.signatures = []
    for tensor, array in zip(model.subgraphs[0].inputs, runner.last_inputs, strict=True):
        if tensor.shape != array.shape:
            raise ExecutionError("it compiles one size of each input; fix them with --input-shape")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.tflite").write_bytes(packing.pack(model))
        np.savez(Path(folder, "inputs.npz"), *runner.last_inputs)
        command = [sys.executable, "-P", "-m", __name__, folder, str(int(float32))]
        try:
            subprocess.run(command, capture_output=True, check=True, timeout=COMPILE_SECONDS)
        except subprocess.SubprocessError:
            raise ExecutionError("the accelerator failed to run it") from None
        with np.load(Path(folder, "outputs.npz")) as outputs:
            return list(outputs.values())


def _main(folder: Path, float32: bool) -> None:
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.options import GpuOptions, HardwareAccelerator, Options

    accelerators = HardwareAccelerator.GPU | HardwareAccelerator.CPU
    options = Options(accelerators, gpu_options=GpuOptions(enforce_f32=float32))
    model = CompiledModel.from_file(str(folder / "model.tflite"), options=options)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    for buffer, array in zip(inputs, np.load(folder / "inputs.npz").values(), strict=True):
        buffer.write(array)
    model.run_by_index(0, inputs, outputs)
    described = ((each, each.get_tensor_details()) for each in outputs)
    results = (each.read(int(np.prod(d["shape"])), d["dtype"]) for each, d in described)
    np.savez(folder / "outputs.npz", *results)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), bool(int(sys.argv[2])))
