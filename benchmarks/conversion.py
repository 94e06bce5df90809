"""Real models to TFLite, with default flags, against onnx2tf. One LiteRT runs both results."""

import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from benchmarks.harness import Row, duration, race
from outboard.errors import OutboardError
from outboard.wire.tensors import Array, numpy_dtype
from outboard_workers.core.runtime.agreement import Values, compare
from outboard_workers.litert.runner import Runner

_ROOT = Path(__file__).parent.parent
_CORPUS = _ROOT.parent / "shared/onnx"
_RIVAL = (_ROOT / ".tools/rivals/onnx2tf/bin").resolve()
#: A file that is further than this from its source has not been converted.
_RIGHT = 1e-3
_PATIENCE_SECONDS = 900


@dataclass(frozen=True)
class _Result:
    seconds: float
    #: Why there is no file that runs.
    failure: str = ""
    difference: float = math.inf
    runner: Runner | None = None
    inputs: Values | None = None

    @property
    def is_right(self) -> bool:
        return self.difference <= _RIGHT

    def __str__(self) -> str:
        return self.failure or f"differs by {self.difference:.1g}"


def conversion() -> Iterator[Row]:
    if not _CORPUS.exists():
        print("Skipped, because ../shared/onnx is missing", file=sys.stderr)
        return
    pairs = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, path, inputs in _models(Path(scratch)):
            (folder := Path(scratch, name)).mkdir()
            wanted = _answers(path, inputs)
            pairs.append(
                (ours := _ours(path, folder, inputs, wanted), _theirs(path, folder, inputs, wanted))
            )
            yield from _rows(name, *pairs[-1])
            if (
                path.suffix == ".onnx"
                and ours.is_right
                and any(a.ndim == 4 for a in inputs.values())
            ):
                alike = _ours(path, folder, inputs, wanted, "--channels-last")  # As onnx2tf's is.
                yield from _speed(f"{name} with --channels-last", alike, pairs[-1][1])
    right = [sum(result.is_right for result in side) for side in zip(*pairs, strict=True)]
    missed = sum(theirs.is_right and not ours.is_right for ours, theirs in pairs)
    detail = f"of {len(pairs)} files, {right[0]} convert rightly against {right[1]}"
    yield Row("Files that onnx2tf converts and we do not", detail, missed, "at most", 0)


def _rows(name: str, ours: _Result, theirs: _Result) -> Iterator[Row]:
    yield Row(f"{name} converts", f"ours {ours}; onnx2tf's {theirs}", ours.is_right, "at least", 1)
    if not (ours.failure or theirs.failure):
        detail = f"{duration(ours.seconds)}, verified, against {duration(theirs.seconds)}"
        yield Row(
            f"{name}, time to convert, against onnx2tf", detail, ours.seconds / theirs.seconds
        )
    yield from _speed(name, ours, theirs)


def _speed(name: str, *results: _Result) -> Iterator[Row]:
    runs = [
        partial(r.runner.run, r.inputs) for r in results if r.runner and r.inputs and r.is_right
    ]
    if len(runs) == len(results):
        ours, theirs = race(*runs, rounds=10, calls=3)
        detail = f"{duration(ours)} against {duration(theirs)}"
        yield Row(
            f"{name}, a run of the result, against onnx2tf's", detail, ours / theirs, "at most", 1
        )


def _ours(path: Path, folder: Path, inputs: Values, wanted: Values, *flags: str) -> _Result:
    command = [sys.executable, "-m", "outboard", "convert", str(path), "ours.tflite", *flags]
    return _converted(command, folder / "ours.tflite", inputs, wanted, os.environ)


def _theirs(path: Path, folder: Path, inputs: Values, wanted: Values) -> _Result:
    if path.suffix != ".onnx":
        return _Result(0, "reads only ONNX")
    shutil.copyfile(path, folder / "model.onnx")  # It overwrites its input.
    peer = Path(__file__).with_name("onnx2tf_peer.py")
    command = [str(_RIVAL / "python"), "-I", str(peer), "-i", "model.onnx", "-o", "."]
    environment = {"PATH": f"{_RIVAL}{os.pathsep}{os.environ['PATH']}"}  # For its onnxsim.
    return _converted(command, folder / "model_float32.tflite", inputs, wanted, environment)


def _converted(
    command: Sequence[str], file: Path, inputs: Values, wanted: Values, env: Mapping[str, str]
) -> _Result:
    """Each side's whole command is timed, with its start."""
    start = time.perf_counter()
    try:
        subprocess.run(
            command,
            cwd=file.parent,
            env=env,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError:
        return _Result(time.perf_counter() - start, "does not convert")
    result = _Result(time.perf_counter() - start)
    try:
        runner = Runner(file.read_bytes())
        fed = _fitted(runner, inputs)
        got = list(runner.run(fed).values())
    except (OutboardError, KeyError):
        return replace(result, failure="does not run")
    difference = max(_nearest(each, got) for each in wanted.values())
    return replace(result, difference=difference, runner=runner, inputs=fed)


def _fitted(runner: Runner, inputs: Values) -> Values:
    """In the file's own types and layouts: onnx2tf moves channels last, and narrows integers."""
    fitted = {}
    for info in runner.inputs:
        shape, given = info.spec.shape, inputs[info.spec.name]
        fitting = (
            form
            for form in _layouts(given)
            if len(shape) == form.ndim
            and all(size in (-1, own) for size, own in zip(shape, form.shape, strict=True))
        )
        form = next(fitting, given if given.ndim else given.reshape([1] * len(shape)))
        fitted[info.spec.name] = np.array(form, numpy_dtype(info.spec.dtype), order="C")
    return fitted


def _nearest(wanted: Array, outputs: Sequence[Array]) -> float:
    """Whatever the output's name, place or layout."""
    return min(
        compare("", [form], [got]).difference for form in _layouts(wanted) for got in outputs
    )


def _layouts(array: Array) -> list[Array]:
    return [array, np.moveaxis(array, 1, -1)] if array.ndim > 2 else [array]


def _answers(path: Path, inputs: Values) -> Values:
    if path.suffix == ".h5":
        import keras

        return {"": keras.saving.load_model(path, compile=False)([*inputs.values()]).numpy()}
    session = onnxruntime.InferenceSession(path)
    names = (output.name for output in session.get_outputs())
    return dict(zip(names, session.run(None, inputs), strict=True))


def _models(scratch: Path) -> Iterator[tuple[str, Path, Values]]:
    from skimage import data, transform

    def photograph(side: int) -> Array:
        pixels = transform.resize(data.astronaut(), (side, side), preserve_range=True)  # type: ignore[no-untyped-call]
        return np.asarray(pixels, np.float32)[None]

    for name, side, scale in (("fastestdet", 352, 255), ("yolox_nano", 416, 1), ("yunet", 320, 1)):
        path = _CORPUS / f"{name}.onnx"
        (port,) = onnxruntime.InferenceSession(path).get_inputs()
        yield name, path, {port.name: np.moveaxis(photograph(side), -1, 1).copy() / scale}
    yield "resnet_cifar", _CORPUS / "resnet_cifar.h5", {"input_1": photograph(32)}
    random = np.random.default_rng(0)
    chunk = {
        "input": random.uniform(-0.3, 0.3, (1, 576)).astype(np.float32),
        "state": random.uniform(-0.3, 0.3, (2, 1, 128)).astype(np.float32),
        "sr": np.array(16_000),
    }
    yield "silero_vad", _CORPUS / "silero_vad.onnx", chunk
    ids = random.integers(1000, 30_000, (1, 64))
    mask = (np.arange(64) < 50).astype(np.int64)[None]
    tokens = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    yield "MiniLM", Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), tokens
    features = random.uniform(-1, 1, (1, 80, 3000)).astype(np.float32)
    yield "whisper-tiny", _whisper_encoder(scratch / "whisper.onnx", features), {"mel": features}


def _whisper_encoder(path: Path, features: Array) -> Path:
    import torch
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder.eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            encoder,
            (torch.from_numpy(features),),
            path,
            input_names=["mel"],
            opset_version=17,
            dynamo=False,
        )
    return path
