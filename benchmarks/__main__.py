"""``python -m benchmarks [GROUP...]``. A missed target is reported, and is not a failure."""

import click

from benchmarks import core, tflite, training
from outboard.cli import display

GROUPS = {
    group.__name__: group
    for group in (
        core.calls,
        core.uploads,
        core.batches,
        core.leases,
        core.memory,
        training.mlp,
        training.resnet,
        tflite.partitioning,
    )
}


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(list(GROUPS)))
def main(groups: tuple[str, ...]) -> None:
    rows = []
    for name in groups or GROUPS:
        click.echo(f"Measuring {name}", err=True)  # A spinner would take time from the work.
        for row in GROUPS[name]():
            target = f"{row.bound} {row.target:g}" if row.bound else ""
            verdict = ("met" if row.met else "MISSED") if row.bound else ""
            rows.append((row.work, f"{row.value:.2f}", target, verdict, row.detail))
    display.table(("Work", "Result", "Target", "", "Measured"), rows)


main()
