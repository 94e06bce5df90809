"""What ``TfLite.optimize`` returns."""

from dataclasses import dataclass

from outboard._client.verification import Verification, verification
from outboard.tflite.v1 import optimize_pb2 as pb


@dataclass(frozen=True)
class Figures:
    """One file on the target."""

    #: The most runs of supported nodes in any one subgraph.
    partitions: int
    delegated_nodes: int
    nodes: int
    #: In bytes.
    size: int
    #: The best measured time of one call. None if the model cannot run on the worker.
    seconds: float | None


@dataclass(frozen=True)
class Optimization:
    """What was gained, how, and what is left."""

    target: str
    #: If not, the file that was written has the source's bytes.
    changed: bool
    before: Figures
    after: Figures
    #: What ran the timed models.
    timed_on: str
    #: Each has ``name``, ``op``, ``nodes``, and for quantized nodes, ``steps`` of rounding.
    rewrites: tuple[pb.AppliedRewrite, ...]
    #: How many nodes became constants.
    folded_nodes: int
    #: Whether nodes for the CPU were moved to the front, to save a partition.
    reordered: bool
    #: Those still on the CPU. Each has ``subgraph``, ``node``, ``op``, ``reason`` and ``obstacle``.
    remaining: tuple[pb.RemainingNode, ...]
    verification: Verification
    notes: tuple[str, ...]


def optimization(report: pb.Optimization) -> Optimization:
    return Optimization(
        report.target,
        report.changed,
        _figures(report.before),
        _figures(report.after),
        report.timed_on,
        tuple(report.rewrites),
        report.folded_nodes,
        report.reordered,
        tuple(report.remaining),
        verification(report.verification),
        tuple(report.notes),
    )


def _figures(given: pb.ModelFigures) -> Figures:
    seconds = given.seconds if given.HasField("seconds") else None
    return Figures(given.partitions, given.delegated_nodes, given.nodes, given.size, seconds)
