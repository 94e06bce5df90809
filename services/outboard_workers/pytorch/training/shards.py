"""A batch that is cut into shards, whose gradient has the same bits on any number of members."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from outboard.errors import ExecutionError, OutboardError
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.base import devices, private_api
from outboard_workers.pytorch.base.tensors import copies_of
from outboard_workers.pytorch.training.datasets import Batch, Examples
from outboard_workers.pytorch.training.optimizer import Optimizer
from outboard_workers.pytorch.training.team import Sum, Team, fold, subtrees


def derive_seed(*parts: object) -> int:
    """PyTorch's CPU generator reads only 32 bits of a seed, so the parts are hashed."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8])


class Contribution:
    """What a shard gives to the sum: a tensor for each gradient, and then for each buffer.

    Every shard starts from the same buffers, and only the first one's changes to them are kept.
    """

    def __init__(self, optimizer: Optimizer, sparse: Collection[str]) -> None:
        """``sparse`` names the parameters whose gradients are."""
        self.device = optimizer.device
        self._parameters = [(p, name in sparse) for name, p in optimizer.parameters.items()]
        self._buffers = [each.data for each in optimizer.model.module.buffers()]
        self._outlive_step = optimizer.recipe.accumulate > 1

    def templates(self) -> list[torch.Tensor]:
        """The types, shapes and strides of the tensors."""
        like = partial(torch.empty_like, device="meta")
        gradients = (
            _with_row_counts(like(p)) if sparse else like(p) for p, sparse in self._parameters
        )
        return [*gradients, *map(like, self._buffers)]

    def copy_buffers(self) -> list[torch.Tensor]:
        return copies_of(self._buffers)

    def set_buffers(self, values: Sequence[torch.Tensor | None]) -> None:
        private_api.copy_all(self._buffers, [each for each in values if each is not None])

    def collect(self, is_first: bool) -> list[torch.Tensor | None]:
        gradients = [_dense(parameter.grad, sparse) for parameter, sparse in self._parameters]
        return [*gradients, *(self.copy_buffers() if is_first else [None] * len(self._buffers))]

    def apply(self, tensors: Sequence[torch.Tensor | None]) -> None:
        for (parameter, sparse), total in zip(self._parameters, tensors, strict=False):
            if total is not None and sparse:
                rows = total[:, -1].nonzero().T
                values = total[rows[0], :-1].view(-1, *parameter.shape[1:])
                parameter.grad = torch.sparse_coo_tensor(
                    rows, values, parameter.shape, check_invariants=False
                )
            else:
                parameter.grad = (
                    total.clone() if total is not None and self._outlive_step else total
                )
        self.set_buffers(tensors[len(self._parameters) :])


@dataclass(frozen=True, slots=True)
class ShardedBatch:
    """Every member has all its targets, and reads only the inputs of its own shards."""

    data: Examples
    rows: torch.Tensor
    target: torch.Tensor | None
    shards: int
    #: With a shard's number, this names its random state.
    seed: tuple[int, int]
    contribution: Contribution
    team: Team

    def __len__(self) -> int:
        return self.rows.shape[0]

    def differentiate(self, backward: Callable[[Batch], float]) -> float:
        """Leaves the sum of what ``backward`` makes of each shard, and returns that of its loss."""
        team, own = self.team, None
        for shards in subtrees(self.shards, team.size)[team.rank : team.rank + 1]:
            before = self.contribution.copy_buffers() if len(shards) > 1 else None
            leaves = {
                range(shard, shard + 1): partial(
                    self._leaf, shard, backward, before if shard > shards.start else None
                )
                for shard in shards
            }
            try:
                with failing_as(ExecutionError, "the training step failed"):
                    own = fold(shards, leaves, _add)
            except OutboardError as error:
                team.fail(error)
        total = team.total(own, self.shards)
        self.contribution.apply(total.tensors)
        return total.loss

    def _leaf(
        self, shard: int, backward: Callable[[Batch], float], buffers: list[torch.Tensor] | None
    ) -> Sum:
        self.team.check()
        if buffers:
            self.contribution.set_buffers(buffers)
        size, longer = divmod(len(self), self.shards)
        start = shard * size + min(shard, longer)
        span = slice(start, start + size + (shard < longer))
        devices.seed(derive_seed(*self.seed, shard), self.contribution.device)
        target = None if self.target is None else self.target[span].clone()
        loss = backward(Batch(self.data.inputs(self.rows[span]), target))
        return Sum(loss, self.contribution.collect(is_first=not shard))


def _add(left: Sum, right: Sum) -> Sum:
    pairs = zip(left.tensors, right.tensors, strict=True)
    tensors = [b if a is None else a if b is None else a.add_(b) for a, b in pairs]
    return Sum(left.loss + right.loss, tensors)


def _dense(gradient: torch.Tensor | None, sparse: bool) -> torch.Tensor | None:
    if gradient is None or not (sparse or gradient.is_sparse):
        return gradient
    if not sparse:
        return gradient.to_dense()
    gradient = gradient.coalesce() if gradient.is_sparse else gradient.to_sparse(1)
    table = _with_row_counts(gradient.to_dense())
    table[gradient.indices()[0], -1] = 1
    return table


def _with_row_counts(table: torch.Tensor) -> torch.Tensor:
    """One more column, since an optimizer tells an unused row from one whose gradient is zero."""
    return torch.nn.functional.pad(table.reshape(len(table), -1), (0, 1))
