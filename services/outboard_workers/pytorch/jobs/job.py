"""A job's model, data and optimizer, which every member makes alike from its assignment."""

import math
from pathlib import Path

import torch

from outboard.errors import ExecutionError, InvalidArgumentError
from outboard.pytorch.v1.jobs_pb2 import JobSpec
from outboard.pytorch.v1.pytorch_pb2 import LoadModelRequest
from outboard.pytorch.v1.training_pb2 import CreateOptimizerRequest
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.datasets.runtime.reader import Reader
from outboard_workers.jobs.member_pb2 import Assignment
from outboard_workers.pytorch import loader
from outboard_workers.pytorch.base import devices, private_api
from outboard_workers.pytorch.jobs import defaults
from outboard_workers.pytorch.jobs.examples import StoredExamples, split
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.tasks import table
from outboard_workers.pytorch.tasks.model import TaskModel
from outboard_workers.pytorch.training import preflight
from outboard_workers.pytorch.training.datasets import Batch, sample_size
from outboard_workers.pytorch.training.loop import Loop, naming_the_validation_set
from outboard_workers.pytorch.training.losses import AUTO
from outboard_workers.pytorch.training.optimizer import Optimizer
from outboard_workers.pytorch.training.shards import Contribution, ShardedBatch, derive_seed

_MOST_THREADS = 256
#: A row of a pretrained model is slow, and a few show as much as many.
_TASK_SAMPLE_ROWS = 2


class Job(Loop):
    """The loop, with each batch cut into shards, and all that is random drawn from the seed."""

    data: StoredExamples
    seed: int

    def __init__(self, assignment: Assignment, context: Context) -> None:
        spec = self.spec = assignment.spec
        self.warnings: list[str] = []
        _check_numbers(spec)
        self.seed, limit = spec.seed, context.limits.memory_limit
        reader = Reader(Path(assignment.data), limit)
        defaults.choose_task(spec, reader, bool(assignment.model), self.warnings)
        defaults.fill_before_loading(spec, reader)
        torch.set_num_threads(spec.threads)
        rows = held_out = None
        if spec.validation_fraction:
            rows, held_out = split(
                reader, spec.validation_fraction, derive_seed(spec.seed, "split")
            )
        torch.manual_seed(spec.seed)
        model = self.model = self._open(assignment, reader, rows, context)
        as_loaded = _writes(model)
        defaults.fill_for_model(spec, model, len(reader if rows is None else rows))

        #: The names of the classes, if the model or the data has any.
        self.labels = model.labels or (
            reader.classes if reader.label and reader.label.is_text else []
        )
        has_target = _has_target(spec, model, reader)
        data = StoredExamples(model, reader, rows, self.labels, has_target, spec.batch_size)
        shard_rows = defaults.fixed_batch_size(model) or min(
            max(math.ceil(data.batch_size / spec.shards), 2), data.batch_size
        )
        self.held_out = None
        if held_out is not None or assignment.validation:
            with naming_the_validation_set():
                source = Reader(Path(assignment.validation), limit) if held_out is None else reader
                self.held_out = StoredExamples(
                    model, source, held_out, self.labels, has_target, shard_rows, data.matrix
                )
        for each in filter(None, (data, self.held_out)):
            each.sample_size = min(sample_size(model.inputs, shard_rows), len(each))
            if isinstance(model, TaskModel):
                each.sample_size = min(each.sample_size, _TASK_SAMPLE_ROWS)

        request = CreateOptimizerRequest(
            options=spec.optimizer, groups=spec.groups, only=spec.only, recipe=spec.recipe
        )
        trainable = {name: p for name, p in model.parameters.items() if p.requires_grad}
        optimizer = Optimizer([model], trainable, request)
        #: Those that the optimizer does not train are frozen, but not in the result.
        self.left_out = [p for name, p in trainable.items() if name not in optimizer.parameters]
        for parameter in self.left_out:
            parameter.requires_grad_(False)
        super().__init__(
            optimizer,
            data,
            self.held_out,
            spec.loss,
            context,
            shuffle=spec.shuffle,
            drop_last=spec.drop_last,
        )
        self._least_rows = defaults.fixed_batch_size(model) or (
            1 if spec.shards == 1 or preflight.takes(model, data, 1, learning=True) else 2
        )
        #: The parameters whose gradients are sparse, and those that the model itself writes to.
        self.sparse = self._sparse_gradients()
        self.written = [name for name, now in _writes(model).items() if now > as_loaded[name]]
        self.contribution = Contribution(optimizer, self.sparse)
        #: What a checkpoint needs of the model, since every member can load the rest.
        self.changing = {
            **optimizer.parameters,
            **{name: model.parameters[name] for name in self.written},
            **dict(model.module.named_buffers()),
        }

    @property
    def steps(self) -> int:
        """The batches that are done."""
        return self.epoch * self.batches + self.done

    def speed_up(self) -> None:
        """For a process that will train to the end, and not only try the job."""
        self.optimizer.is_guarded = False
        for each in filter(None, (self.data, self.held_out)):
            each.hold_inputs(self._context.limits.memory_limit)
        self.model.remember_guards()

    def shards_of(self, rows: int) -> int:
        """A small batch has fewer, so that the model can take each."""
        return max(min(self.spec.shards, rows // self._least_rows), 1)

    def order(self) -> torch.Tensor:
        if not self.spec.shuffle:
            return torch.arange(len(self.data))
        generator = torch.Generator().manual_seed((self.seed + self.epoch) % 2**64)
        return torch.randperm(len(self.data), generator=generator)

    def batch(self, rows: torch.Tensor) -> Batch | ShardedBatch:
        # LBFGS evaluates a batch several times, and a shard is seeded for each.
        if self.spec.shards == self.team.size == 1 and self.optimizer.kind != "lbfgs":
            devices.seed(derive_seed(self.seed, self.steps, 0), self.model.device)
            return self.data.batch(rows)
        return ShardedBatch(
            self.data,
            rows,
            self.data.targets(rows),
            self.shards_of(rows.shape[0]),
            (self.seed, self.steps),
            self.contribution,
            self.team,
        )

    def _open(
        self, assignment: Assignment, reader: Reader, rows: Array | None, context: Context
    ) -> Model:
        spec = self.spec
        if not assignment.model:
            if spec.lora or spec.onnx.ByteSize():
                raise InvalidArgumentError(
                    "lora and ONNX options are for a model, and none is given"
                )
            task = table.new_task(spec.task, reader, rows)
            self.warnings += task.warnings
            return TaskModel(task, devices.find_device(spec.options.device), spec.options)
        request = LoadModelRequest(options=spec.options, onnx=spec.onnx, lora=spec.lora)
        request.task, request.method = spec.task, spec.method
        if spec.task.endswith("-classification") and spec.task not in defaults.TABLE_TASKS:
            reader.class_indices(next(reader.blocks()))  # Raises if there are no classes.
            request.labels[:] = reader.classes
        model, reply = loader.load(Path(assignment.model), request, context)
        if isinstance(model, TaskModel):
            spec.task = model.task.name
        if why := reply.verification.not_verified:
            self.warnings.append(f"the model was not verified: {why}")
        return model

    def _sparse_gradients(self) -> list[str]:
        model, parameters = self.model, self.optimizer.parameters
        batch = self.data.first(self.data.sample_size)
        with (
            failing_as(ExecutionError, "the model cannot be trained"),
            preflight.trial(model, learning=True),
        ):
            outputs = model(batch.inputs, learning=True)
            loss = self.objective.scalar(*self.objective.pair(outputs, batch.target))
            if not loss.requires_grad:
                raise InvalidArgumentError(
                    "the loss depends on none of the parameters that are trained: "
                    f"{listing(list(parameters)[:8])}"
                )
            found = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
        gradients = zip(parameters, found, strict=True)
        return [name for name, each in gradients if each is not None and each.is_sparse]


def _writes(model: Model) -> dict[str, int]:
    return {name: private_api.writes_to(each) for name, each in model.parameters.items()}


def _has_target(spec: JobSpec, model: Model, reader: Reader) -> bool:
    """A model that takes the labels as an input computes its own loss."""
    if spec.loss.name != AUTO:
        return bool(spec.loss.name)
    label = reader.label.name if reader.label else ""
    is_input = any(each.name == label for each in model.inputs)
    return bool(label) and not (is_input and len(model.inputs) > 1)


def _check_numbers(spec: JobSpec) -> None:
    for name in ("epochs", "shards", "threads"):
        if spec.HasField(name) and not getattr(spec, name):
            raise InvalidArgumentError(f"{name} must be at least 1")
    if spec.threads > _MOST_THREADS:
        raise InvalidArgumentError(f"threads must be at most {_MOST_THREADS}, not {spec.threads}")
    if not 0 <= spec.validation_fraction < 1:
        raise InvalidArgumentError(
            f"a validation fraction is at least 0 and below 1, not {spec.validation_fraction:g}"
        )
    if not 0 <= spec.checkpoint_seconds < math.inf:
        raise InvalidArgumentError(
            f"checkpoint_seconds must be finite and not negative, not {spec.checkpoint_seconds:g}"
        )
    if not -math.inf < spec.min_score <= 1:
        raise InvalidArgumentError(
            f"a score is at most 1, so min_score cannot be {spec.min_score:g}"
        )
