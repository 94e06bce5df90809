"""The named losses, and the model's own."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch.nn import functional

from outboard.errors import InvalidArgumentError
from outboard.pytorch.v1.autograd_pb2 import Loss
from outboard.v1.tensor_pb2 import Tensor
from outboard_workers.core.common.inputs import choose, listing
from outboard_workers.core.runtime.context import Context
from outboard_workers.pytorch.base.tensors import operand
from outboard_workers.pytorch.dispatch.mode_stack import STACK
from outboard_workers.pytorch.model.model import Model

_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    function.__name__.removesuffix("_loss"): function
    for function in (
        functional.cross_entropy,
        functional.nll_loss,
        functional.mse_loss,
        functional.l1_loss,
        functional.smooth_l1_loss,
        functional.huber_loss,
        functional.binary_cross_entropy,
        functional.binary_cross_entropy_with_logits,
        functional.kl_div,
        functional.poisson_nll_loss,
        functional.soft_margin_loss,
        functional.multi_margin_loss,
        functional.multilabel_soft_margin_loss,
        functional.hinge_embedding_loss,
    )
}
_TAKE_CLASSES = ("cross_entropy", "nll", "multi_margin")
_IGNORED_BY_DEFAULT = -100


class Objective:
    """A Loss message, checked once and applied to any number of batches."""

    def __init__(self, loss: Loss, context: Context, device: torch.device) -> None:
        self.name = loss.name.removesuffix("_loss")
        self._output = loss.output
        self._function = choose(_FUNCTIONS, self.name, "loss") if loss.name else None
        self._options: dict[str, Any] = {}
        for field, value in loss.ListFields():
            if field.name in ("name", "output"):
                continue
            if field.name not in _options_of(self.name):
                whose = loss.name or "the model's own loss"
                raise InvalidArgumentError(f"{whose} has no option {field.name!r}")
            is_tensor = isinstance(value, Tensor)
            self._options[field.name] = (
                operand(value, context, field.name).to(device) if is_tensor else value
            )
        self.sums = loss.reduction == "sum"

    def refuse_second_softmax(self, model: Model) -> None:
        if self.name != "cross_entropy" or not model.probabilities:
            return
        if (self._output or model.outputs[0].name) in model.probabilities:
            raise InvalidArgumentError(
                "the model ends in a Softmax, and cross_entropy would apply another; load it with "
                "the option logits, or pass --logits"
            )

    def of_outputs(
        self, outputs: Mapping[str, torch.Tensor], target: torch.Tensor | None
    ) -> torch.Tensor:
        """The one number that a training call minimizes."""
        if self._function and target is None:
            raise InvalidArgumentError(f"the {self.name} loss needs a target")
        if not self._function and target is not None:
            raise InvalidArgumentError("there is a target but no loss; name one, such as 'mse'")
        picked = self._pick(outputs)
        loss = picked if target is None else self.of(picked, target)
        if loss.numel() != 1:
            advice = "reduce it" if self._function else f"name a loss, or one of {listing(outputs)}"
            raise InvalidArgumentError(f"the loss has shape {list(loss.shape)}; {advice}")
        return loss

    def of(self, prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if not self._function:
            raise InvalidArgumentError(f"name a loss: {listing(_FUNCTIONS)}")
        # Under autocast the prediction is narrow, and the loss is computed in float32.
        narrowed = torch.is_autocast_enabled(prediction.device.type)
        real = (
            torch.promote_types(prediction.dtype, torch.float32) if narrowed else prediction.dtype
        )
        if self._takes_classes(target):
            prediction, target = _scores(prediction, target), target.long()
        elif target.shape == prediction.shape:
            target = target.to(real)
        else:  # PyTorch would broadcast some of these, and train on the wrong thing.
            classes = ", or be integer class indices" if self.name in _TAKE_CLASSES else ""
            raise InvalidArgumentError(
                f"the target has shape {list(target.shape)}, and must have the output's "
                f"{list(prediction.shape)}{classes}"
            )
        options = {k: v.to(real) if torch.is_tensor(v) else v for k, v in self._options.items()}
        with STACK.active("loss"):
            return self._function(prediction, target, **options)

    def hits(
        self, outputs: Mapping[str, torch.Tensor], target: torch.Tensor | None
    ) -> tuple[int, int]:
        """How many targets were the highest score, and how many counted."""
        if target is None or not self._takes_classes(target):
            return 0, 0
        counted = target != self._options.get("ignore_index", _IGNORED_BY_DEFAULT)
        correct = (_scores(self._pick(outputs), target).argmax(dim=1) == target) & counted
        return int(correct.sum()), int(counted.sum())

    def _takes_classes(self, target: torch.Tensor) -> bool:
        return self.name in _TAKE_CLASSES and not target.is_floating_point()

    def _pick(self, outputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        default = "loss" if not self._function and "loss" in outputs else next(iter(outputs), "")
        return choose(outputs, self._output or default, "output")


def _scores(prediction: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    """A net that ends in a convolution has scores of shape [N, C, 1, 1], for one class an item."""
    is_one_pixel = prediction.ndim > 2 and prediction.shape[2:].numel() == 1
    return prediction.flatten(1) if is_one_pixel and classes.ndim == 1 else prediction


@cache
def _options_of(name: str) -> frozenset[str]:
    return frozenset(inspect.signature(_FUNCTIONS[name]).parameters if name else ())
