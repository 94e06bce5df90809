"""LoRA adapters, through peft. Only training needs it, since a saved model has them merged."""

from collections.abc import Collection
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from transformers.pytorch_utils import Conv1D

from outboard.errors import InvalidArgumentError

MAX_RANK = 1024  # Limit: The rank of `lora` (INVALID_ARGUMENT)
_ADAPTER = "default"


def add(model: Any, rank: int, trained: Collection[str]) -> None:
    """Freezes every parameter but the adapters and those that are ``trained``."""
    if rank > MAX_RANK:
        raise InvalidArgumentError(f"lora is a rank of at most {MAX_RANK}, not {rank}")
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d | Conv1D)
        and getattr(layer, "groups", 1) == 1
        and f"{name}.weight" not in trained
    }
    # The attention layers that peft names for this kind of model, or else all that it can adapt.
    usual = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type, ())
    targets = [name for name in layers if name.rpartition(".")[2] in usual] or list(layers)
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=targets,
        fan_in_fan_out=isinstance(layers[targets[0]], Conv1D),
    )
    peft.inject_adapter_in_model(config, model, _ADAPTER)
    for name, parameter in model.named_parameters():
        if name in trained:
            parameter.requires_grad_()
    model.eval()


def merged(model: Any) -> dict[str, torch.Tensor]:
    """The state of the same model with no adapters. The model itself is left as it is."""
    state: dict[str, torch.Tensor] = model.state_dict()
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            for key in layer.state_dict():
                del state[f"{name}.{key}"]
            state |= layer.get_base_layer().state_dict(prefix=f"{name}.")
            with torch.no_grad():
                state[f"{name}.weight"] = state[f"{name}.weight"] + layer.get_delta_weight(_ADAPTER)
    return state
