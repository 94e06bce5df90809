"""What the pretrained tasks share: loading the network whole, a new head, adapters, and saving."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers

from outboard.errors import InvalidArgumentError, InvalidModelError, UnsupportedError
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING, TensorSpec
from outboard_workers.core.common.inputs import listing
from outboard_workers.pytorch.tasks.heads import Activation, Classes, Head
from outboard_workers.pytorch.tasks.pretrained.files import ModelFiles, write_settings
from outboard_workers.pytorch.tasks.task import Task

#: For every call that reads the folder.
LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
#: Their last layers have a classifier's names, and another meaning.
_OTHER_HEADS = ("ForTokenClassification", "ForMultipleChoice")


@dataclass
class Network:
    #: A transformers.PreTrainedModel.
    model: Any
    #: The names of the weights that the checkpoint did not give.
    drawn: list[str]


class Pretrained(Task):
    def __init__(
        self, name: str, files: ModelFiles, network: Network, inputs: Sequence[str], head: Head
    ) -> None:
        specs = [TensorSpec(name=each, dtype=DATA_TYPE_STRING, shape=[-1]) for each in inputs]
        super().__init__(name, network.model, specs, head)
        self.model, self._settings, self._adapted = network.model, files.settings, False
        state = self.module.state_dict()
        self.drawn = {name: state[name].clone() for name in network.drawn}

    def add_adapters(self, rank: int) -> None:
        from outboard_workers.pytorch.tasks.pretrained import lora

        lora.add(self.model, rank, trained={*self.drawn, *self.head_parameters()})
        self._adapted = True

    def head_parameters(self) -> list[str]:
        body = set(map(id, self.model.base_model.parameters()))
        return [name for name, value in self.model.named_parameters() if id(value) not in body]

    def weights(self) -> dict[str, torch.Tensor]:
        if not self._adapted:
            return super().weights()
        from outboard_workers.pytorch.tasks.pretrained import lora

        return lora.merged(self.model)

    def save(self, folder: Path) -> None:
        """As a folder that transformers loads too."""
        self._save(folder, self.weights())

    def _save(self, folder: Path, weights: dict[str, torch.Tensor]) -> None:
        write_settings(self._settings, folder)
        self.model.save_pretrained(folder, state_dict=weights)


def read_config(files: ModelFiles) -> Any:
    if not (kind := files.config.get("model_type")) or kind == "timm_wrapper":
        raise UnsupportedError(
            "the model has no config.json with a model_type that transformers implements; a timm "
            "model, for one, needs to be exported"
        )
    if kind not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} has no model of the type {kind!r}, and "
            "remote code is never run"
        )
    config = transformers.AutoConfig.from_pretrained(files.folder, **LOCAL)
    config.return_dict, config.output_attentions, config.output_hidden_states = True, False, False
    if hasattr(config, "use_cache"):
        config.use_cache = False
    return config


def load_encoder(files: ModelFiles) -> Network:
    """The network that gives each token a state."""
    config, auto = read_config(files), transformers.AutoModel
    if config.is_encoder_decoder or files.architecture.endswith("EncoderModel"):
        if type(config) not in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
            raise UnsupportedError(f"the encoder of a {config.model_type} cannot be loaded alone")
        auto = transformers.AutoModelForTextEncoding
    network = _load(auto, files, config)
    if unused := [name for name in network.drawn if name.startswith("pooler.")]:
        network.model.pooler = None
    _refuse_missing([name for name in network.drawn if name not in unused])
    return Network(network.model, [])


def load_classifier(auto: Any, files: ModelFiles, labels: Sequence[str]) -> Network:
    """With its own head, unless ``labels`` are others than its own."""
    config = read_config(files)
    own = [] if files.architecture.endswith(_OTHER_HEADS) else _labels_of(config)
    is_new = bool(labels) and sorted(labels) != sorted(own)
    if labels:
        _check_labels(labels)
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
    if is_new:
        config.problem_type = "single_label_classification"
    network = _load(auto, files, config)
    model, prefix = network.model, f"{network.model.base_model_prefix}."
    # A masked language model has no pooler, which is then trained with the head.
    body = [
        n for n in network.drawn if n.startswith(prefix) and not n.startswith(f"{prefix}pooler")
    ]
    _refuse_missing(body)
    if not labels and (network.drawn or not own):
        raise InvalidModelError(
            f"the checkpoint, a {files.architecture or config.model_type}, has no trained head for "
            "this task, so its answers would be random; use a fine-tuned model, or train this one "
            "with labels or in a job"
        )
    if labels:
        name, last = _last_layer(model, len(labels))
        with torch.no_grad():
            for kind, value in last.named_parameters():
                if not (is_new or network.drawn):
                    value.copy_(value[[own.index(label) for label in labels]])
                elif f"{name}.{kind}" not in network.drawn:  # It only happens to be the same size.
                    value.normal_(std=0.02) if kind == "weight" else value.zero_()
                    network.drawn.append(f"{name}.{kind}")
    return network


def classes_of(config: Any) -> Classes:
    """As transformers' pipelines choose."""
    activation: Activation = "softmax"
    if config.problem_type == "regression":
        activation = "none"
    elif config.problem_type == "multi_label_classification" or config.num_labels == 1:
        activation = "sigmoid"
    return Classes(_labels_of(config), activation)


def _labels_of(config: Any) -> list[str]:
    if sorted(config.id2label) != list(range(config.num_labels)):
        raise InvalidModelError("config.json's id2label must number the labels from 0, with no gap")
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def _load(auto: Any, files: ModelFiles, config: Any) -> Network:
    model, report = auto.from_pretrained(
        files.folder,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **LOCAL,
    )
    lacking = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return Network(model, [name for name in model.state_dict() if name in lacking])


def _refuse_missing(names: Sequence[str]) -> None:
    if names:
        raise InvalidModelError(
            f"{len(names)} of the weights that config.json calls for are missing or of another "
            f"shape, and would be random: {listing(islice(names, 5))}"
        )


def _check_labels(labels: Sequence[str]) -> None:
    if len(labels) < 2:
        raise InvalidArgumentError(f"a classifier needs two labels or more, not {listing(labels)}")
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise InvalidArgumentError(f"the label {repeated[0]!r} is given twice")


def _last_layer(model: Any, classes: int) -> tuple[str, torch.nn.Linear]:
    for name, layer in reversed(list(model.named_modules())):
        if isinstance(layer, torch.nn.Linear) and layer.out_features == classes:
            return name, layer
    raise UnsupportedError(f"a {type(model).__name__} has no linear last layer to replace")
