"""Prints what an image installs: ``requirements.py EXTRA VARIANT [TORCH_CPU_INDEX]``.

That is a worker's extra from pyproject.toml, with the framework replaced by its CPU or CUDA
build. It runs in the root of the repository, on the standard library alone.
"""

import re
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

EXTRAS_OF_EVERY_IMAGE = ("otel",)
#: For each worker and variant, the builds of a package. "{}" is its version in constraints.txt.
BUILDS = {
    # The plain name is the CUDA build. Naming +cpu fails where the other would be slipped in.
    ("pytorch", "cpu", "torch"): ["torch=={}+cpu"],
    ("pytorch", "cuda", "torch"): ["torch==={}"],
    # It uses the CUDA and cuDNN libraries that come with PyTorch.
    ("pytorch", "cuda", "onnxruntime"): ["onnxruntime-gpu=={}"],
    ("tensorflow", "cpu", "tensorflow"): [
        "tensorflow-cpu=={}; platform_machine == 'x86_64'",
        "tensorflow=={}; platform_machine != 'x86_64'",
    ],
    ("tensorflow", "cuda", "tensorflow"): ["tensorflow[and-cuda]=={}"],
}


def expand(extra: str, extras: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for requirement in extras[extra]:
        if own := re.fullmatch(r"outboard\[(.+)]", requirement):
            for included in own[1].split(","):
                yield from expand(included.strip(), extras)
        else:
            yield requirement


def requirements(worker: str, variant: str) -> Iterator[str]:
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)", Path("constraints.txt").read_text(), re.M))
    yield from project["dependencies"]
    for extra in (worker, *EXTRAS_OF_EVERY_IMAGE):
        for requirement in expand(extra, project["optional-dependencies"]):
            name = re.split(r"[^\w.-]", requirement)[0]
            if builds := BUILDS.get((worker, variant, name)):
                yield from (build.format(pins[name]) for build in builds)
            else:
                yield requirement


def main(worker: str, variant: str, torch_cpu_index: str = "") -> None:
    if variant != "cpu" and worker not in ("pytorch", "tensorflow"):
        sys.exit(f"the {worker} worker has no {variant} variant")
    if torch_cpu_index and (worker, variant) == ("pytorch", "cpu"):
        print("--extra-index-url", torch_cpu_index)
    print(*dict.fromkeys(requirements(worker, variant)), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
