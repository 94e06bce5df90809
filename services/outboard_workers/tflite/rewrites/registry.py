"""What a rewrite is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from outboard_workers.litert.formats.editable import Node, Tensor
from outboard_workers.tflite.rewrites.builder import Builder

#: Adds nodes to the builder, and returns the tensors that stand for the node's outputs.
Form: TypeAlias = Callable[[Node, Builder], Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class Rewrite:
    name: str
    ops: tuple[str, ...]
    form: Form
    #: If there are any, it is for a node that reads from one of these, when that one is refused.
    after: tuple[str, ...] = ()

    def apply(self, builder: Builder) -> None:
        """Raises Inapplicable."""
        results = self.form(builder.node, builder)
        builder.finish([results] if isinstance(results, Tensor) else results)


def rewrite(*ops: str, after: tuple[str, ...] = ()) -> Callable[[Form], Rewrite]:
    """Makes a function a rewrite of these ops, named as it is. ``catalog`` must list it."""
    return lambda form: Rewrite(form.__name__, ops, form, after)
