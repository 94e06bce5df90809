"""Carries a model from worker to worker, as standard files, until it is in the wanted format."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outboard import Client, Verification
from outboard.cli import display, samples
from outboard.cli.caffe import warn_of_problems
from outboard.errors import InvalidModelError
from outboard.tflite import Conversion, Optimization

CAFFE, PYTORCH, ONNX, TENSORFLOW, TFLITE = "Caffe", "PyTorch", "ONNX", "SavedModel", "TFLite"
#: The formats that each can be turned into.
TARGETS = {
    CAFFE: (CAFFE, ONNX, TENSORFLOW, TFLITE),
    PYTORCH: (ONNX, TENSORFLOW, TFLITE),
    ONNX: (ONNX, TENSORFLOW, TFLITE),
    TENSORFLOW: (TENSORFLOW, TFLITE),
    TFLITE: (),
}
_NHWC = (0, 2, 3, 1)


@dataclass(frozen=True)
class Job:
    source: Path
    source_format: str
    target: Path
    target_format: str
    weights: Path | None
    trained: Path | None
    fold: bool
    outputs: Sequence[str]
    input_shapes: Mapping[str, Sequence[int]]
    free_size: bool
    channels_last: bool
    signature: str
    quantize: Any
    samples: Sequence[str]
    tolerance: float | None
    verify: bool
    #: What to optimize a TFLite file for, as arguments of ``optimize``.
    delegate: Mapping[str, Any]

    @property
    def workers(self) -> list[str]:
        needs = {
            "caffe": self.source_format == CAFFE,
            "pytorch": self.source_format == PYTORCH
            or (self.source_format == ONNX and bool(self.trained or self.target_format == ONNX)),
            "tensorflow": self.target_format in (TENSORFLOW, TFLITE),
            "tflite": bool(self.delegate),
        }
        return [worker for worker, needed in needs.items() if needed]

    @property
    def written(self) -> list[Path]:
        if self.target_format == CAFFE:
            return [self.target.with_suffix(suffix) for suffix in (".prototxt", ".caffemodel")]
        return [self.target]


@dataclass
class Route:
    """Only the last step writes outside ``scratch``, so one that fails leaves no output."""

    job: Job
    client: Client
    scratch: Path
    #: Each conversion, and what verifying it found.
    steps: dict[str, Verification] = field(default_factory=dict)
    quantized: Conversion | None = None
    optimized: Optimization | None = None

    def follow(self) -> None:
        job, model = self.job, self.job.source
        onnx = job.target if job.target_format == ONNX else self.scratch / "model.onnx"
        tflite = self.scratch / "model.tflite" if job.delegate else job.target
        if job.delegate:  # The worker checks its target first, so a wrong one costs no conversion.
            with suppress(InvalidModelError):
                self.client.tflite.optimize(b"none", tflite, **job.delegate)
        if "caffe" in job.workers:
            self._from_caffe(model := onnx)
        if "pytorch" in job.workers:
            self._from_pytorch(model := onnx)
        if "tensorflow" in job.workers:
            self._through_tensorflow(model, tflite)
        if job.delegate:
            self._optimize(tflite)

    def _from_caffe(self, onnx: Path) -> None:
        job = self.job
        with display.working(f"Reading {job.source.name}"):
            net = self.client.caffe.load(job.source, job.weights, input_shapes=job.input_shapes)
        warn_of_problems(net)
        if job.trained:
            net = net.with_weights(job.trained)
            for note in net.notes:
                display.warn(note)
        checks = self._checks()
        if job.fold:
            with display.working("Folding"):
                net = net.fold_batch_norm(**checks)
            self._record("Folding BatchNorm", net.verification)
        if job.target_format == CAFFE:
            net.save(*job.written)
            return
        fixed = bool(job.input_shapes)
        with display.working("Converting to ONNX"):
            self.steps["Caffe to ONNX"] = net.to_onnx(
                onnx,
                outputs=job.outputs,
                fixed_batch=fixed,
                fixed_size=fixed or (job.target_format == TFLITE and not job.free_size),
                **checks,
            )

    def _from_pytorch(self, onnx: Path) -> None:
        job = self.job
        for_onnx: dict[str, Any] = {"outputs": job.outputs, **self._checks()}
        with display.working(f"Loading {job.source.name}"):
            model = self.client.pytorch.load(
                job.source, **for_onnx if job.source_format == ONNX else {}
            )
            if job.source_format == ONNX:
                self._record("ONNX to PyTorch", model.verification)
            if job.trained:
                model.load_weights(job.trained)
        with display.working("Converting to ONNX"):
            self.steps["PyTorch to ONNX"] = model.to_onnx(onnx, **self._checks())

    def _through_tensorflow(self, path: Path, tflite: Path) -> None:
        job, load = self.job, self.client.tensorflow.load
        checks = self._checks(channels_first=job.channels_last)
        if job.source_format == TENSORFLOW:
            with display.working(f"Loading {path.name}"):
                model = load(path, outputs=job.outputs, clear_devices=True)
            options: dict[str, Any] = {"signature": job.signature, "input_shapes": job.input_shapes}
        else:
            with display.working("Building a SavedModel"):
                model = load(
                    path, channels_last=job.channels_last, **self._onnx_options(), **checks
                )
            self._record("ONNX to SavedModel", model.verification)
            options = {}
        if job.target_format == TENSORFLOW:
            model.save(job.target)
            return
        with display.working("Converting to TFLite"):
            checks["tolerance"] = job.tolerance
            result = model.to_tflite(tflite, quantize=job.quantize, **options, **checks)
        self.steps[f"SavedModel to {job.quantize or 'float'} TFLite"] = result.verification
        self.quantized = result if job.quantize else None

    def _optimize(self, tflite: Path) -> None:
        job = self.job
        checks = self._checks(channels_first=job.channels_last)
        with display.working("Optimizing"):
            done = self.client.tflite.optimize(tflite, job.target, **job.delegate, **checks)
        self.optimized = done
        if done.changed:
            self.steps[f"Optimizing for {done.target}"] = done.verification

    def _onnx_options(self) -> dict[str, Any]:
        """The outputs and shapes to take of an ONNX file, unless the Caffe worker has."""
        job = self.job
        shapes = {
            name: [shape[axis] for axis in _NHWC]
            if job.channels_last and len(shape) == 4
            else shape
            for name, shape in job.input_shapes.items()
        }
        return (
            {} if job.source_format == CAFFE else {"outputs": job.outputs, "input_shapes": shapes}
        )

    def _checks(self, channels_first: bool = False) -> dict[str, Any]:
        job = self.job
        return {
            "samples": samples.read(job.samples, channels_first),
            # A tolerance for quantization would hide a fault in the steps before it.
            "tolerance": None if job.quantize else job.tolerance,
            "verify": job.verify,
        }

    def _record(self, step: str, report: Verification | None) -> None:
        assert report
        self.steps[step] = report
