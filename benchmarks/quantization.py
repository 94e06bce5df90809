"""What ``outboard convert --quantize int8`` keeps, on inputs that did not calibrate it."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from huggingface_hub import hf_hub_download

import outboard
from benchmarks import quantization_models as models
from benchmarks.harness import Row, duration
from benchmarks.quantization_models import CALIBRATION_PHOTOS, TEST_PHOTOS
from outboard.wire.tensors import Array
from outboard_workers.litert.runner import Runner, latencies

_YOLOX = Path(__file__).parents[2] / "shared/onnx/yolox_nano.onnx"
_LEAST_SCORE, _SAME_OBJECT, _SAME_BOX = 0.3, 0.45, 0.5

#: From the float and the quantized model's output for each input.
Judge: TypeAlias = Callable[[Sequence[Array], Sequence[Array]], Row]


def int8_mobilenet() -> Iterator[Row]:
    def judge(wanted: Sequence[Array], got: Sequence[Array]) -> Row:
        same = sum(int(a.argmax() == b.argmax()) for a, b in zip(wanted, got, strict=True))
        work = "MobileNetV3-small in int8, share of crops with the same top class"
        return Row(work, f"{same} of {len(wanted)}", same / len(wanted), "at least", 0.95)

    samples = {"x": models.imagenet_crops(CALIBRATION_PHOTOS, 64)}
    with tempfile.TemporaryDirectory() as folder:
        models.write_mobilenet(source := Path(folder, "mobilenet.onnx"))
        unseen = {"x": models.imagenet_crops(TEST_PHOTOS, 200)}
        yield from _rows("MobileNetV3-small", source, samples, unseen, judge)


def int8_yolox() -> Iterator[Row]:
    def judge(wanted: Sequence[Array], got: Sequence[Array]) -> Row:
        kept = [
            any(kind == other and _overlap(box, found) > _SAME_BOX for found, other in after)
            for before, after in zip(map(_boxes, wanted), map(_boxes, got), strict=True)
            for box, kind in before
        ]
        work = "YOLOX-nano in int8, share of boxes kept"
        return Row(work, f"{sum(kept)} of {len(kept)}", sum(kept) / len(kept), "at least", 0.9)

    if not _YOLOX.exists():
        print(f"  skipped, for lack of {_YOLOX}", file=sys.stderr)
        return
    samples = {"images": models.yolox_crops(CALIBRATION_PHOTOS, 32)}
    unseen = {"images": models.yolox_crops(TEST_PHOTOS, 48)}
    yield from _rows("YOLOX-nano", _YOLOX, samples, unseen, judge)


def int8_minilm() -> Iterator[Row]:
    samples, unseen = models.sentences(32, held_out=False), models.sentences(48, held_out=True)

    def judge(wanted: Sequence[Array], got: Sequence[Array]) -> Row:
        masks = unseen["attention_mask"][..., None]
        first, second = ((np.concatenate(side) * masks).sum(1) for side in (wanted, got))
        lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
        cosines = (first * second).sum(1) / lengths
        work = "all-MiniLM-L6-v2 in int8, least cosine similarity of a sentence"
        detail = f"{cosines.min():.4f}, and {cosines.mean():.4f} on average"
        return Row(work, detail, float(cosines.min()), "at least", 0.99)

    source = Path(hf_hub_download(models.MINILM, "onnx/model.onnx"))
    shapes = [f"--input-shape={name}=1,{models.TOKENS}" for name in samples]
    yield from _rows("all-MiniLM-L6-v2", source, samples, unseen, judge, *shapes)


def _rows(
    name: str,
    source: Path,
    samples: Mapping[str, Array],
    unseen: Mapping[str, Array],
    judge: Judge,
    *flags: str,
) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for input_name, array in samples.items():
            np.save(Path(folder, f"{input_name}.npy"), array)
        int8 = ["--quantize=int8", *(f"--samples={each}={folder}/{each}.npy" for each in samples)]
        wide, _ = _convert(source, Path(folder, "float.tflite"), *flags)
        narrow, seconds = _convert(source, Path(folder, "int8.tflite"), *flags, *int8)
    runners, count = (Runner(wide), Runner(narrow)), len(next(iter(unseen.values())))
    calls = [{key: array[n : n + 1] for key, array in unseen.items()} for n in range(count)]
    wanted, got = ([next(iter(each.run(call).values())) for call in calls] for each in runners)
    yield judge(wanted, got)
    detail = f"{len(narrow) / 1e6:.2f} against {len(wide) / 1e6:.2f} MB, in {duration(seconds)}"
    yield Row(f"{name} in int8, size over float", detail, len(narrow) / len(wide), "at most", 0.4)
    with outboard.local("tflite") as ob:
        subsets = ob.tflite.load(narrow).partition(delegate="xnnpack").subsets
    before, after = latencies(runners, seconds=2)
    detail = f"{duration(after)} against {duration(before)}; node subsets: {len(subsets)}"
    yield Row(f"{name} in int8, time over float", detail, after / before, "at most", 1.05)


def _convert(source: Path, target: Path, *flags: str) -> tuple[bytes, float]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "outboard", "convert", str(source), str(target)]
    subprocess.run([*command, "--target=xnnpack", *flags], check=True, stdout=subprocess.DEVNULL)
    return target.read_bytes(), time.perf_counter() - start


def _boxes(output: Array) -> list[tuple[Array, int]]:
    """The corners and class of each object that YOLOX finds in a picture of 416 pixels a side."""
    cells = [(x, y, step) for step in (8, 16, 32) for y, x in np.ndindex(416 // step, 416 // step)]
    rows = output[0]
    scores = rows[:, 4:5] * rows[:, 5:]
    best = scores.max(1)
    found: list[tuple[Array, int]] = []
    for index in np.argsort(-best)[: np.count_nonzero(best > _LEAST_SCORE)]:
        (*cell, step), kind = cells[index], int(scores[index].argmax())
        centre, half = (rows[index, :2] + cell) * step, np.exp(rows[index, 2:4]) * step / 2
        box = np.concatenate([centre - half, centre + half])
        if all(kind != other or _overlap(box, each) < _SAME_OBJECT for each, other in found):
            found.append((box, kind))
    return found


def _overlap(first: Array, second: Array) -> float:
    """Intersection over union."""
    sides = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])
    both = sides.clip(0).prod()
    return float(both / ((first[2:] - first[:2]).prod() + (second[2:] - second[:2]).prod() - both))
