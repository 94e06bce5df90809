"""From the states of a text's tokens to one embedding, by the modules that modules.json lists."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from outboard.errors import InvalidModelError, UnsupportedError
from outboard_workers.pytorch.tasks.pretrained.files import WEIGHTS, ModelFiles
from outboard_workers.pytorch.tasks.pretrained.sentence_config import LIBRARY_CONFIG, class_name

_TINY = 1e-9


def _at(states: Tensor, positions: Tensor) -> Tensor:
    return states.gather(1, positions[:, None, None].expand(-1, 1, states.shape[2])).squeeze(1)


def _summed(states: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    weights = weights.to(states.dtype).unsqueeze(-1)
    return (states * weights).sum(1), weights.sum(1).clamp_min(_TINY)


def _mean(states: Tensor, weights: Tensor) -> Tensor:
    total, weight = _summed(states, weights)
    return total / weight


def _mean_by_root(states: Tensor, positions: Tensor) -> Tensor:
    total, count = _summed(states, positions > 0)
    return total / count.sqrt()


#: Each takes the states, and each token's position from 1, which is 0 for one that is left out.
_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, positions: _at(states, (positions > 0).int().argmax(1)),
    "max": lambda states, positions: states.where(positions[..., None] > 0, -torch.inf).amax(1),
    "mean": lambda states, positions: _mean(states, positions > 0),
    "mean_sqrt_len_tokens": _mean_by_root,
    "weightedmean": _mean,
    "lasttoken": lambda states, positions: _at(states, positions.argmax(1)),
}
#: Older files have a flag for each mode, and join them in this order.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class _Dense(nn.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation_function: str = "torch.nn.Tanh",
        use_residual: bool = False,
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)
        self.activation_function = activation_named(activation_function)
        self.residual: nn.Module | None = None
        if use_residual:
            same = in_features == out_features
            self.residual = nn.Identity() if same else nn.Linear(in_features, out_features, False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation_function(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class _LayerNorm(nn.Sequential):
    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dimension)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


_LAYERS: dict[str, Callable[..., nn.Module]] = {
    "Dense": _Dense,
    "LayerNorm": _LayerNorm,
    "Normalize": _Normalize,
    "Dropout": lambda dropout=0.2: nn.Dropout(dropout),
}


class Pooling(nn.Module):
    def __init__(self, files: ModelFiles, prompt_tokens: int) -> None:
        super().__init__()
        if len(files.modules) < 2 or class_name(files.modules[1]) != "Pooling":
            found = ", ".join(map(class_name, files.modules))
            raise UnsupportedError(f"the model's modules are {found}; the second must be Pooling")
        _, pooling, *rest = files.modules
        if (name := f"{pooling['path']}/config.json") not in files.settings:
            raise InvalidModelError(f"the model lacks {name}, which says how to pool")
        config = files.json(name)
        self._modes = _modes(config, name)
        self._skipped = 0 if config.get("include_prompt", True) else prompt_tokens
        self._dimensions: int | None = files.json(LIBRARY_CONFIG).get("truncate_dim")
        self.layers = nn.Sequential(*(_layer(files, module) for module in rest))
        #: The subfolder of each layer.
        self.paths: list[str] = [module["path"] for module in rest]

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        positions = mask.cumsum(1) * mask
        if self._skipped:
            positions = positions * (positions > self._skipped)
        pooled = torch.cat([_MODES[mode](states, positions) for mode in self._modes], dim=1)
        embeddings: Tensor = self.layers(pooled)
        return embeddings[:, : self._dimensions]


def describe_default(files: ModelFiles, hidden_size: int) -> None:
    """Gives a plain transformer the files that sentence-transformers would."""
    is_causal = files.architecture.endswith("ForCausalLM") and files.config.get("is_causal", True)
    files.modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
    ]
    files.put("modules.json", files.modules)
    mode = "lasttoken" if is_causal else "mean"
    config = {"word_embedding_dimension": hidden_size, "pooling_mode": mode}
    files.put("1_Pooling/config.json", config)


def activation_named(path: str) -> nn.Module:
    """Only one of PyTorch's own, since importing any name would run code."""
    name = path.rpartition(".")[2]
    if not (path.startswith("torch.nn.") and name in (*nn.modules.activation.__all__, "Identity")):
        raise UnsupportedError(f"the activation {path!r} is not PyTorch's, and is never run")
    activation: nn.Module = getattr(nn, name)()
    return activation


def _modes(config: Mapping[str, Any], file: str) -> Sequence[str]:
    known = {*_FLAGS, "pooling_mode", "include_prompt"}
    for key in config.keys() - known - {"embedding_dimension", "word_embedding_dimension"}:
        if config[key]:
            raise UnsupportedError(f"{file} sets {key}, which cannot be honoured")
    given = config.get("pooling_mode") or [m for flag, m in _FLAGS.items() if config.get(flag)]
    modes = [given] if isinstance(given, str) else given or ["mean"]
    if unknown := [mode for mode in modes if mode not in _MODES]:
        raise UnsupportedError(f"{file} asks for the pooling {unknown[0]!r}, which is unknown")
    return modes


def _layer(files: ModelFiles, module: dict[str, Any]) -> nn.Module:
    if (kind := class_name(module)) not in _LAYERS:
        raise UnsupportedError(
            f"the model has a {kind} module; after Pooling it may have {', '.join(_LAYERS)}"
        )
    config = files.json(name := f"{module['path']}/config.json")
    for key in ("module_input_name", "module_output_name"):
        if config.pop(key, None) not in (None, "sentence_embedding"):
            raise UnsupportedError(f"{name} has a {key} other than the sentence's embedding")
    try:
        with torch.random.fork_rng([]):  # Loading is not to move the lease's random state.
            layer = _LAYERS[kind](**config)
    except TypeError as error:
        raise UnsupportedError(f"{name} cannot be honoured: {error}") from None
    if layer.state_dict():
        if (name := f"{module['path']}/{WEIGHTS}") not in files.weights:
            raise InvalidModelError(f"the model lacks {name}, the weights of its {kind} module")
        layer.load_state_dict(load_file(files.weights[name]))
    return layer
