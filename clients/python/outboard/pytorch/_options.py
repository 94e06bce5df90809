"""The options of each class in ``torch.optim``, under its own name and with its own arguments."""

from dataclasses import dataclass, replace
from typing import Any, Self

from outboard.errors import InvalidArgumentError
from outboard.pytorch.v1 import optimizers_pb2 as pb

_ELEMENTS = ("first", "second", "third")
_FIELDS = {
    field.name.replace("_", ""): field.name for field in pb.OptimizerOptions.DESCRIPTOR.fields
}


@dataclass(kw_only=True, repr=False)
class OptimizerOptions:
    """Plain values: changing them affects no optimizer. ``None`` means the runtime's default."""

    lr: float | None = None

    def clone(self) -> Self:
        return replace(self)

    def assign(self, other: Self) -> None:
        """Take every value of ``other``."""
        if type(other) is not type(self):
            raise InvalidArgumentError(f"cannot assign {other!r} to {type(self).__name__} options")
        vars(self).update(vars(other))

    def get_lr(self) -> float | None:
        return self.lr

    def set_lr(self, lr: float) -> None:
        self.lr = lr

    def to_message(self) -> pb.OptimizerOptions:
        fields = {}
        for name, value in vars(self).items():
            if isinstance(value, tuple | list):
                if len(value) != (count := 3 if name == "ns_coefficients" else 2):
                    raise InvalidArgumentError(f"{name} takes {count} numbers, not {len(value)}")
                value = dict(zip(_ELEMENTS, value, strict=False))
            fields[name] = value
        kind: dict[str, Any] = {_FIELDS[type(self).__name__.lower()]: fields}
        return pb.OptimizerOptions(**kind)

    @staticmethod
    def from_message(message: pb.OptimizerOptions) -> "OptimizerOptions":
        ((kind, settings),) = message.ListFields()
        values = {field.name: _plain(value) for field, value in settings.ListFields()}
        return OPTIMIZERS[kind.name.replace("_", "")](**values)

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"{type(self).__name__}({', '.join(given)})"


def _plain(value: Any) -> Any:
    if not isinstance(value, pb.Tuple):
        return value
    given = {field.name: number for field, number in value.ListFields()}
    return tuple(map(given.get, _ELEMENTS[: 3 if "third" in given else 2]))


@dataclass(kw_only=True, repr=False)
class SGD(OptimizerOptions):
    momentum: float | None = None
    dampening: float | None = None
    weight_decay: float | None = None
    nesterov: bool | None = None
    maximize: bool | None = None
    foreach: bool | None = None
    differentiable: bool | None = None
    fused: bool | None = None


@dataclass(kw_only=True, repr=False)
class Adadelta(OptimizerOptions):
    rho: float | None = None
    eps: float | None = None
    weight_decay: float | None = None
    foreach: bool | None = None
    capturable: bool | None = None
    maximize: bool | None = None
    differentiable: bool | None = None


@dataclass(kw_only=True, repr=False)
class Adafactor(OptimizerOptions):
    beta2_decay: float | None = None
    eps: tuple[float | None, float] | None = None
    d: float | None = None
    weight_decay: float | None = None
    foreach: bool | None = None
    maximize: bool | None = None


@dataclass(kw_only=True, repr=False)
class Adagrad(OptimizerOptions):
    lr_decay: float | None = None
    weight_decay: float | None = None
    initial_accumulator_value: float | None = None
    eps: float | None = None
    foreach: bool | None = None
    maximize: bool | None = None
    differentiable: bool | None = None
    fused: bool | None = None


@dataclass(kw_only=True, repr=False)
class Adam(OptimizerOptions):
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    amsgrad: bool | None = None
    foreach: bool | None = None
    maximize: bool | None = None
    capturable: bool | None = None
    differentiable: bool | None = None
    fused: bool | None = None
    decoupled_weight_decay: bool | None = None


@dataclass(kw_only=True, repr=False)
class Adamax(OptimizerOptions):
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    foreach: bool | None = None
    maximize: bool | None = None
    differentiable: bool | None = None
    capturable: bool | None = None


@dataclass(kw_only=True, repr=False)
class AdamW(OptimizerOptions):
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    amsgrad: bool | None = None
    maximize: bool | None = None
    foreach: bool | None = None
    capturable: bool | None = None
    differentiable: bool | None = None
    fused: bool | None = None


@dataclass(kw_only=True, repr=False)
class ASGD(OptimizerOptions):
    lambd: float | None = None
    alpha: float | None = None
    t0: float | None = None
    weight_decay: float | None = None
    foreach: bool | None = None
    maximize: bool | None = None
    differentiable: bool | None = None
    capturable: bool | None = None


@dataclass(kw_only=True, repr=False)
class LBFGS(OptimizerOptions):
    max_iter: int | None = None
    max_eval: int | None = None
    tolerance_grad: float | None = None
    tolerance_change: float | None = None
    history_size: int | None = None
    line_search_fn: str | None = None


@dataclass(kw_only=True, repr=False)
class Muon(OptimizerOptions):
    weight_decay: float | None = None
    momentum: float | None = None
    nesterov: bool | None = None
    ns_coefficients: tuple[float, float, float] | None = None
    eps: float | None = None
    ns_steps: int | None = None
    adjust_lr_fn: str | None = None


@dataclass(kw_only=True, repr=False)
class NAdam(OptimizerOptions):
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    momentum_decay: float | None = None
    decoupled_weight_decay: bool | None = None
    foreach: bool | None = None
    maximize: bool | None = None
    capturable: bool | None = None
    differentiable: bool | None = None


@dataclass(kw_only=True, repr=False)
class RAdam(OptimizerOptions):
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    decoupled_weight_decay: bool | None = None
    foreach: bool | None = None
    maximize: bool | None = None
    capturable: bool | None = None
    differentiable: bool | None = None


@dataclass(kw_only=True, repr=False)
class RMSprop(OptimizerOptions):
    alpha: float | None = None
    eps: float | None = None
    weight_decay: float | None = None
    momentum: float | None = None
    centered: bool | None = None
    capturable: bool | None = None
    foreach: bool | None = None
    maximize: bool | None = None
    differentiable: bool | None = None


@dataclass(kw_only=True, repr=False)
class Rprop(OptimizerOptions):
    etas: tuple[float, float] | None = None
    step_sizes: tuple[float, float] | None = None
    capturable: bool | None = None
    foreach: bool | None = None
    maximize: bool | None = None
    differentiable: bool | None = None


@dataclass(kw_only=True, repr=False)
class SparseAdam(OptimizerOptions):
    betas: tuple[float, float] | None = None
    eps: float | None = None
    maximize: bool | None = None


#: Each class by its name in lower case.
OPTIMIZERS = {kind.__name__.lower(): kind for kind in OptimizerOptions.__subclasses__()}
