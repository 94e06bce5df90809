"""What a job does where its request is silent. Filling in a spec again changes nothing."""

import math

import torch

from outboard.errors import InvalidArgumentError
from outboard.pytorch.v1.jobs_pb2 import JobSpec
from outboard_workers.datasets.runtime.reader import Reader
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.tasks import table
from outboard_workers.pytorch.tasks.model import TaskModel
from outboard_workers.pytorch.training.losses import AUTO

TABLE_TASKS = table.TASKS
_TASK_FOR = {"text": "text-classification", "pictures": "image-classification"}
#: Whole numbers with more values than this are taken for a quantity.
_MOST_NUMBERED_CLASSES = 20
_VALIDATION_FRACTION = 0.1
_BATCH_SIZE = 32
_PRETRAINED_EPOCHS = 3
#: For every weight of a pretrained model, and for adapters.
_RATES = {"image-classification": (1e-4, 1e-3)}
_TEXT_RATES = (5e-5, 5e-4)
_CHECKPOINT_SECONDS = 10
#: A large checkpoint is taken less often, so that the store gets about this much.
_CHECKPOINT_BYTES_PER_SECOND = 10e6


def choose_task(spec: JobSpec, reader: Reader, has_model: bool, warnings: list[str]) -> None:
    if not spec.task and reader.kind in _TASK_FOR:
        spec.task = _TASK_FOR[reader.kind]
    elif not spec.task and reader.kind == "table" and not has_model:
        numbered = reader.label is not None and not reader.label.is_text
        count = len(reader.classes)
        is_quantity = numbered and not 0 < count <= _MOST_NUMBERED_CLASSES
        spec.task = TABLE_TASKS[is_quantity]
        if numbered and count > 2:
            warnings.append(
                f"the label has {count} whole-number values, so the task is {spec.task}; name "
                f"the task {TABLE_TASKS[not is_quantity]!r} if that is wrong"
            )
    wanted = {task: kind for kind, task in _TASK_FOR.items()} | dict.fromkeys(TABLE_TASKS, "table")
    if reader.kind != (kind := wanted.get(spec.task, reader.kind)):
        advice = "; make the data set with text= naming its column" if kind == "text" else ""
        raise InvalidArgumentError(
            f"{spec.task} trains on a data set of the kind {kind!r}, and this one's is "
            f"{reader.kind!r}{advice}"
        )
    if not has_model and spec.task not in TABLE_TASKS:
        raise InvalidArgumentError(
            "only a table trains without a model; give one, such as a file or 'hf:NAME'"
        )


def fill_before_loading(spec: JobSpec, reader: Reader) -> None:
    """The threads and the held-out rows, on which a new model may depend."""
    given = JobSpec(replicas=1, shuffle=True, threads=torch.get_num_threads())
    given.shards = spec.replicas or 1
    if spec.task in TABLE_TASKS:
        usual = table.defaults(len(reader), spec)
        given.threads, given.epochs, given.batch_size = 1, usual.epochs, usual.batch_size
        if not spec.WhichOneof("validation") and usual.validation:
            spec.validation_fraction = usual.validation
        if (spec.validation_fraction or spec.validation_data) and not spec.HasField("epochs"):
            given.patience = usual.patience
        if not spec.HasField("optimizer"):
            given.optimizer.CopyFrom(usual.optimizer)
            given.recipe.CopyFrom(usual.recipe)
        if spec.task == TABLE_TASKS[0] and usual.label_smoothing:
            given.loss.name, given.loss.label_smoothing = "cross_entropy", usual.label_smoothing
    if not spec.WhichOneof("validation") and (spec.patience or spec.HasField("min_score")):
        spec.validation_fraction = _VALIDATION_FRACTION
    _fill(spec, given)


def fill_for_model(spec: JobSpec, model: Model, rows: int) -> None:
    """``rows`` is the number to train on."""
    given = JobSpec(
        epochs=1,
        batch_size=_BATCH_SIZE,
        patience=0,
    )
    given.optimizer.adamw.SetInParent()
    if fixed := fixed_batch_size(model):
        given.batch_size = fixed * spec.shards
        spec.drop_last = True
    if isinstance(model, TaskModel) and spec.task not in TABLE_TASKS:
        given.epochs = _PRETRAINED_EPOCHS
        if not spec.HasField("optimizer"):
            size = (spec.batch_size or rows) if spec.HasField("batch_size") else _BATCH_SIZE
            batches = (spec.epochs or given.epochs) * math.ceil(rows / size)
            given.recipe.clip_norm = 1
            if not spec.recipe.scheduler_interval:
                updates = math.ceil(batches / (spec.recipe.accumulate or 1))
                given.recipe.scheduler.polynomial.total_iters = updates
            spec.optimizer.CopyFrom(given.optimizer)
        # PyTorch's own default would wipe out what the model has learnt.
        kind = spec.optimizer.WhichOneof("kind")
        if kind in ("adam", "adamw") and not getattr(spec.optimizer, kind).HasField("lr"):
            getattr(spec.optimizer, kind).lr = _RATES.get(spec.task, _TEXT_RATES)[bool(spec.lora)]
    if not spec.loss.name and not spec.HasField("loss"):
        spec.loss.name = model.default_loss or AUTO
    elif not spec.loss.name:
        spec.loss.name = model.default_loss
    trained = sum(each.nbytes for each in model.parameters.values() if each.requires_grad)
    seconds = 3 * trained / _CHECKPOINT_BYTES_PER_SECOND  # Adam keeps two more copies.
    given.checkpoint_seconds = max(_CHECKPOINT_SECONDS, round(seconds))
    _fill(spec, given)


def fixed_batch_size(model: Model) -> int:
    """Zero if it takes any, as far as its inputs tell."""
    return max((max(spec.shape[0], 0) for spec in model.inputs if spec.shape), default=0)


def _fill(spec: JobSpec, defaults: JobSpec) -> None:
    present = {field.name for field, _ in spec.ListFields()}
    for field, value in defaults.ListFields():
        if field.name == "recipe":
            if spec.recipe.HasField("scheduler"):
                value.ClearField("scheduler")
                value.ClearField("scheduler_interval")
            value.MergeFrom(spec.recipe)
            spec.recipe.CopyFrom(value)
        elif field.name not in present:
            spec.MergeFrom(JobSpec(**{field.name: value}))
