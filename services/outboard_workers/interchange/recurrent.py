"""The arithmetic of LSTM, GRU and RNN, on the tensors of any framework."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias, TypedDict

from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.translation import TranslationError

Tensor: TypeAlias = Any
_Activation: TypeAlias = Callable[[Tensor], Tensor]


class Attributes(TypedDict, total=False):
    activation_alpha: Sequence[float]
    activation_beta: Sequence[float]
    activations: Sequence[str]
    clip: float
    direction: Literal["forward", "reverse", "bidirectional"]
    hidden_size: int
    input_forget: int
    layout: Literal[0, 1]
    linear_before_reset: int


@dataclass(frozen=True)
class Primitives:
    """What a cell needs of a framework, beside its tensors' operators."""

    #: ``x @ weights.T``
    linear: Callable[[Tensor, Tensor], Tensor]
    #: Into this many equal parts, along the last axis.
    split: Callable[[Tensor, int], Sequence[Tensor]]
    clip: Callable[[Tensor, float, float], Tensor]
    where: Callable[[Tensor, Tensor, Tensor], Tensor]
    sigmoid: _Activation
    tanh: _Activation
    relu: _Activation
    exp: _Activation
    log: _Activation


#: Each activation, and the defaults of the parameters that it takes: alpha, and then beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda f, a, b, x: a * x + b, (1, 0)),
    "elu": (lambda f, a, x: f.relu(x) + a * (f.exp(-f.relu(-x)) - 1), (1,)),
    "hardsigmoid": (lambda f, a, b, x: f.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda f, a, x: f.where(x < 0, a * x, x), (0.01,)),
    "relu": (lambda f, x: f.relu(x), ()),
    "scaledtanh": (lambda f, a, b, x: a * f.tanh(b * x), (1, 1)),
    "sigmoid": (lambda f, x: f.sigmoid(x), ()),
    "softplus": (lambda f, x: f.relu(x) + f.log(1 + f.exp(-abs(x))), ()),
    "softsign": (lambda f, x: x / (1 + abs(x)), ()),
    "tanh": (lambda f, x: f.tanh(x), ()),
    "thresholdedrelu": (lambda f, a, x: f.where(x > a, x, 0.0), (1,)),
}
_DEFAULT_ACTIVATIONS = {
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "RNN": ["Tanh"],
}
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
RECURRENT = tuple(_GATES)
#: For each direction of a layer, whether it runs backward.
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class Cell:
    """One direction of a layer. Its states are the hidden one and then, in an LSTM, the cell's."""

    def __init__(
        self,
        op: str,
        attributes: Attributes,
        f: Primitives,
        activations: Sequence[_Activation],
        weights: Sequence[Tensor],
        backward: bool,
    ) -> None:
        self.backward = backward
        self._f, self._attributes, self._activations = f, attributes, activations
        self._step: Callable[..., list[Tensor]] = getattr(self, f"_{op.lower()}")
        self._w, self._r, bias, peepholes = weights
        self.hidden_size: int = self._r.shape[1]
        self._peepholes = None if peepholes is None else f.split(peepholes, 3)
        self._bias = self._hidden_bias = None
        if bias is not None:
            self._bias, recurrent = f.split(bias, 2)
            if attributes.get("linear_before_reset"):  # The reset gate scales this bias too.
                self._hidden_bias = recurrent
            else:
                self._bias = self._bias + recurrent
        if op == "GRU" and not attributes.get("linear_before_reset"):
            self._r, self._r_new = self._r[: 2 * self.hidden_size], self._r[2 * self.hidden_size :]

    def project(self, x: Tensor) -> Tensor:
        """The inputs' share of the gates, which one product gives for all steps."""
        return self._linear(x, self._w, self._bias)

    def step(
        self, projected: Tensor, states: Sequence[Tensor], running: Tensor | None
    ) -> tuple[list[Tensor], Tensor]:
        """The next states, and the output. ``running`` is false for a sequence that has ended."""
        following = self._step(projected, *states)
        if running is None:
            return following, following[0]
        kept = [self._f.where(running, *pair) for pair in zip(following, states, strict=True)]
        return kept, self._f.where(running, kept[0], 0.0)

    def _lstm(self, projected: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        gate, candidate, squash = self._activations
        i, o, f, c = self._f.split(projected + self._f.linear(hidden, self._r), 4)
        if self._peepholes:
            i, f = i + self._peepholes[0] * cell, f + self._peepholes[2] * cell
        i = gate(self._clipped(i))
        f = 1 - i if self._attributes.get("input_forget") else gate(self._clipped(f))
        cell = f * cell + i * candidate(self._clipped(c))
        if self._peepholes:
            o = o + self._peepholes[1] * cell
        return [gate(self._clipped(o)) * squash(cell), cell]

    def _gru(self, projected: Tensor, hidden: Tensor) -> list[Tensor]:
        gate, candidate = self._activations
        reset_last = self._attributes.get("linear_before_reset")
        own = self._f.split(projected, 3)
        fed = self._f.split(self._linear(hidden, self._r, self._hidden_bias), 2 + bool(reset_last))
        update, reset = (gate(self._clipped(own[at] + fed[at])) for at in range(2))
        past = reset * fed[2] if reset_last else self._f.linear(reset * hidden, self._r_new)
        new = candidate(self._clipped(own[2] + past))
        return [new + update * (hidden - new)]

    def _rnn(self, projected: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self._activations[0](self._clipped(projected + self._f.linear(hidden, self._r)))]

    def _linear(self, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        y = self._f.linear(x, weights)
        return y if bias is None else y + bias

    def _clipped(self, x: Tensor) -> Tensor:
        limit = self._attributes.get("clip")
        return x if limit is None else self._f.clip(x, -limit, limit)


def obstacle(node: Node, _: object) -> str | None:
    unknown = (n for n in node.attributes.get("activations", ()) if n.lower() not in _ACTIVATIONS)
    return next((f"with the activation {name}" for name in unknown), None)


def cells(
    op: str, attributes: Attributes, f: Primitives, weights: Sequence[Tensor | None]
) -> Iterator[Cell]:
    """Each direction's cell. ``weights`` are W, R, B and P."""
    directions = _DIRECTIONS[attributes["direction"]]
    count = len(_DEFAULT_ACTIVATIONS[op])
    names = attributes.get("activations") or _DEFAULT_ACTIVATIONS[op] * len(directions)
    activations = list(_activations(names, attributes, f))
    if len(activations) < count * len(directions):
        raise TranslationError(
            f"it needs {count * len(directions)} activations, and has {len(names)}"
        )
    recurrent: Tensor = weights[1]
    size = attributes.get("hidden_size") or recurrent.shape[-1]
    if size is None or list(recurrent.shape) != [len(directions), _GATES[op] * size, size]:
        raise TranslationError(
            f"its recurrent weights, of shape {list(recurrent.shape)}, do not fit a "
            f"{attributes['direction']} layer whose hidden size is {size}"
        )
    for at, backward in enumerate(directions):
        own = [None if each is None else each[at] for each in weights]
        yield Cell(op, attributes, f, activations[at * count :][:count], own, backward)


def _activations(
    names: Sequence[str], attributes: Attributes, f: Primitives
) -> Iterator[_Activation]:
    """Each takes the next alpha and beta that are left, if it has such parameters."""
    given = [
        iter(attributes.get("activation_alpha", ())),
        iter(attributes.get("activation_beta", ())),
    ]
    for name in names:
        function, defaults = _ACTIVATIONS[name.lower()]
        yield partial(function, f, *map(next, given, defaults))
