"""The named losses, and the model's own."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from functools import cache
from typing import Any

import torch
from torch.nn import functional

from outboard.errors import InvalidArgumentError
from outboard.pytorch.v1.autograd_pb2 import Loss
from outboard.v1.tensor_pb2 import Tensor
from outboard_workers.core.common.inputs import choose, listing
from outboard_workers.core.runtime.context import Context
from outboard_workers.pytorch.base import cuda_kernels
from outboard_workers.pytorch.base.arrays import to_torch
from outboard_workers.pytorch.base.tensors import operand
from outboard_workers.pytorch.dispatch.mode_stack import STACK
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.training import targets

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
#: In place of a name: the loss that a data set's targets call for.
AUTO = "auto"
_TAKE_CLASSES = ("cross_entropy", "nll", "multi_margin")
# The score above which each predicts a 1.
_BINARY = {"binary_cross_entropy": 0.5, "binary_cross_entropy_with_logits": 0.0}
_IGNORED_BY_DEFAULT = -100


class Objective:
    """A Loss message, checked once and applied to any number of batches."""

    def __init__(self, loss: Loss, context: Context, device: torch.device) -> None:
        if loss.name == AUTO:
            raise InvalidArgumentError("one batch is too little to choose a loss from; name one")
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
                operand(value, context, field.name, float_type=torch.float64).to(device)
                if is_tensor
                else value
            )
        self.sums = loss.reduction == "sum"
        self.takes_classes, self.is_binary = self.name in _TAKE_CLASSES, self.name in _BINARY
        #: The class index that adds no loss, for the losses that have one.
        self.ignored: int | None = None
        if "ignore_index" in _options_of(self.name):
            self.ignored = self._options.get("ignore_index", _IGNORED_BY_DEFAULT)
        #: False once it is known that no target is that one.
        self.may_ignore = True
        #: True once it is known that every label names a class. A check waits for the GPU.
        self.labels_fit = False
        #: The predictions are probabilities, so cross_entropy is to take their logarithms.
        self.after_softmax = False

    def refuse_second_softmax(self, model: Model) -> None:
        if self.name != "cross_entropy" or not model.probabilities:
            return
        if (self._output or model.outputs[0].name) in model.probabilities:
            raise InvalidArgumentError(
                "the model ends in a Softmax, and cross_entropy would apply another; load it with "
                "the option logits, or pass --logits"
            )

    def takes_as_probabilities(self, target: torch.Tensor, shape: Sequence[int]) -> bool:
        """``shape`` is that of the prediction for one example."""
        is_alike = target.is_floating_point() and target.shape[1:] == shape
        return is_alike and self.name == "cross_entropy"

    def pair(
        self, outputs: Mapping[str, torch.Tensor], target: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The output that the loss reads, and its target, in the forms that it takes."""
        if self._function and target is None:
            raise InvalidArgumentError(f"the {self.name} loss needs a target")
        if not self._function and target is not None:
            raise InvalidArgumentError("there is a target but no loss; name one, such as 'mse'")
        prediction = outputs[output_name(outputs, self._output, target, self.name)]
        if target is not None:
            return self._aligned(prediction, target)
        if prediction.numel() != 1:
            raise InvalidArgumentError(
                f"the loss has shape {list(prediction.shape)}; name a loss, or one of "
                f"{listing(outputs)}"
            )
        return prediction, None

    def scalar(
        self, prediction: torch.Tensor, target: torch.Tensor | None, summed: bool = False
    ) -> torch.Tensor:
        """The one number that a training call minimizes. A batch of no weight has only a sum."""
        loss = prediction if target is None else self._apply(prediction, target, summed)
        if loss.numel() != 1:
            raise InvalidArgumentError(f"the loss has shape {list(loss.shape)}; reduce it")
        return loss

    def of(self, prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return self._apply(*self._aligned(prediction, target), summed=False)

    def weight(self, target: torch.Tensor | None, examples: Sized) -> float:
        """What a batch's mean divides by, up to a factor that is the same for all batches."""
        if target is None or self._options.get("reduction") == "batchmean":
            return len(examples)
        if self.ignored is None or target.is_floating_point():
            return target.numel()
        if (weights := self._options.get("weight")) is None:
            return (
                int((target != self.ignored).count_nonzero()) if self.may_ignore else target.numel()
            )
        counted = target != self.ignored
        return float(weights.detach()[target[counted].to(weights.device)].sum(dtype=torch.float64))

    def classes(
        self, prediction: torch.Tensor, target: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, int] | None:
        """The predicted and the true class of each target that counts, and how many there are."""
        if self.is_binary:
            predicted = prediction > _BINARY[self.name]
            return predicted.flatten().long(), (target > 0.5).flatten().long(), 2
        if not self.takes_classes:
            return None
        true = target.argmax(dim=1) if target.is_floating_point() else target
        counted = true != (_IGNORED_BY_DEFAULT if self.ignored is None else self.ignored)
        return prediction.argmax(dim=1)[counted], true[counted], prediction.shape[1]

    def _aligned(
        self, prediction: torch.Tensor, target: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        shape = prediction.shape[1:]
        if self.takes_classes and not self.takes_as_probabilities(target, shape):
            # A dry run has no values to check.
            unchecked = target.is_floating_point() and not STACK.fake
            if unchecked or target.ndim not in (1, len(shape)):
                indices = targets.class_indices(targets.values(target), shape, self.ignored)
                target = to_torch(indices).to(target.device)
            elif not (self.labels_fit or STACK.fake):
                cuda_kernels.check_labels(
                    target.long(), shape[0] if shape else len(prediction), self.ignored
                )
            # A net that ends in a convolution has scores of shape [N, C, 1, 1].
            if len(shape) > 1 and shape[1:].numel() == 1:
                prediction, target = prediction.flatten(1), target.flatten()
            return prediction, target.long()
        if target.shape != prediction.shape:  # PyTorch would broadcast, and learn the wrong thing.
            raise InvalidArgumentError(
                f"the target has shape {list(target.shape)}, and must have the output's "
                f"{list(prediction.shape)}"
            )
        return prediction, target.to(_computed_in(prediction))

    def _apply(self, prediction: torch.Tensor, target: torch.Tensor, summed: bool) -> torch.Tensor:
        if not self._function:
            raise InvalidArgumentError(f"name a loss: {listing(_FUNCTIONS)}")
        options = {
            name: value.to(_computed_in(prediction)) if torch.is_tensor(value) else value
            for name, value in self._options.items()
        }
        if summed:
            options["reduction"] = "sum"
        with STACK.active("loss"):
            if self.after_softmax and self.name == "cross_entropy":
                prediction = prediction.clamp_min(torch.finfo(prediction.dtype).tiny).log()
            if self.name == "binary_cross_entropy":  # CUDA's autocast refuses it.
                prediction = prediction.to(_computed_in(prediction))
                with torch.autocast(prediction.device.type, enabled=False):
                    return self._function(prediction, target, **options)
            with cuda_kernels.without_range_checks():  # Its labels have been checked.
                return self._function(prediction, target, **options)


class MeanLoss:
    """Adds up batches' losses to what one batch of all their examples would have."""

    def __init__(self, objective: Objective) -> None:
        self._sums = objective.sums
        self.total = self.weight = 0.0

    def add(self, loss: float, weight: float) -> None:
        self.total += loss if self._sums or not weight else loss * weight
        self.weight += weight

    @property
    def value(self) -> float:
        if self._sums:
            return self.total
        return self.total / self.weight if self.weight else math.nan


def output_name(
    outputs: Mapping[str, torch.Tensor], given: str, target: torch.Tensor | None, loss: str
) -> str:
    """The output that a loss reads, or with no target, that is the loss."""
    first = given or next(iter(outputs), "")
    output = choose(outputs, first, "output")
    if given or len(outputs) == 1:
        return first
    usual = "loss" if target is None else "logits"
    if usual in outputs:
        # Class labels would also fit a table of features, and train the wrong thing.
        is_for_first = target is not None and output.ndim and output.numel() == target.numel()
        return first if is_for_first else usual
    fitting = [name for name, each in outputs.items() if _fits(each, target, loss)]
    if len(fitting) > 1:
        role = "be the loss" if target is None else "go with the target"
        raise InvalidArgumentError(
            f"any of the outputs {listing(fitting)} could {role}; name one as the loss's output, "
            "or with --loss-output"
        )
    return fitting[0] if fitting else first  # Which then fails for its shape.


def _fits(output: torch.Tensor, target: torch.Tensor | None, loss: str) -> bool:
    if not (output.is_floating_point() or output.is_complex()):
        return False
    if target is None:
        return output.numel() == 1
    shape, wanted = output.shape, targets.squeezed(target.shape)
    has_classes = len(shape) > 1 and shape[1] > 1
    if targets.squeezed(shape) == wanted:
        return has_classes or loss.removesuffix("_loss") not in _TAKE_CLASSES
    takes_labels = loss.removesuffix("_loss") in (*_TAKE_CLASSES, AUTO)
    return takes_labels and has_classes and targets.squeezed([shape[0], *shape[2:]]) == wanted


def _computed_in(prediction: torch.Tensor) -> torch.dtype:
    """Under autocast the prediction is narrow, and the loss is computed in float32."""
    narrowed = torch.is_autocast_enabled(prediction.device.type)
    return torch.promote_types(prediction.dtype, torch.float32) if narrowed else prediction.dtype


@cache
def _options_of(name: str) -> frozenset[str]:
    return frozenset(inspect.signature(_FUNCTIONS[name]).parameters if name else ())
