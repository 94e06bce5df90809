"""Which module, and which phase of a step, the running operator belongs to."""

from typing import Any

from outboard_workers.pytorch.base.arrays import tensors_in

_LABELLED = "outboard.module"


class Location:
    """Plain attributes, because on a GPU the backward pass runs on another thread."""

    def __init__(self) -> None:
        self.phase = ""
        self.module = ""

    def label_history(self, results: Any) -> None:
        """Have the backward ops of what was just computed report the current module."""
        module = self.module

        def enter(_: object) -> None:
            self.module = module

        pending = [tensor.grad_fn for tensor in tensors_in(results)]
        while pending:
            node: Any = pending.pop()
            if node and node.next_functions and _LABELLED not in node.metadata:
                node.metadata[_LABELLED] = module
                node.register_prehook(enter)
                pending.extend(earlier for earlier, _ in node.next_functions)


#: A runtime process serves one lease, one call at a time.
LOCATION = Location()
