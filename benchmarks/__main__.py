"""``python -m benchmarks [GROUP...]``. A missed target is reported, and is not a failure."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import click

from benchmarks.harness import measure
from outboard.cli import display

#: The module of each group.
GROUPS = {
    **dict.fromkeys(("serving", "http", "batching"), "serving.groups"),
    **dict.fromkeys(("minilm", "auto"), "serving.engines"),
    **dict.fromkeys(("calls", "uploads", "batches", "leases", "memory"), "core"),
    **dict.fromkeys(("mlp", "resnet"), "training"),
    "embeddings": "embeddings",
    **dict.fromkeys(("job", "replicas", "recovery"), "job_training"),
    "scaling": "scaling",
    "store": "store",
    "rows": "data_sets",
    "jobs": "jobs",
    "partitioning": "tflite",
    "optimizing": "optimizing",
    **dict.fromkeys(("int8_mobilenet", "int8_yolox", "int8_minilm"), "quantization"),
    "savedmodel": "tensorflow",
    "caffe": "caffe",
    "conversion": "conversion",
}


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(list(GROUPS)))
def main(groups: tuple[str, ...]) -> None:
    rows = []
    for name in groups or GROUPS:
        click.echo(f"Measuring {name}", err=True)  # A spinner would take time from the work.
        # Each in a new process, so that none inherits another's framework, threads or heap.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for row in process.submit(measure, GROUPS[name], name).result():
                target = f"{row.bound} {row.target:g}" if row.bound else ""
                verdict = ("met" if row.met else "MISSED") if row.bound else ""
                rows.append((row.work, f"{row.value:.2f}", target, verdict, row.detail))
                # A whole run is long, and what it has measured should outlast an interruption.
                click.echo("  " + " | ".join(filter(None, rows[-1])), err=True)
    display.table(("Work", "Result", "Target", "", "Measured"), rows)


if __name__ == "__main__":
    main()
