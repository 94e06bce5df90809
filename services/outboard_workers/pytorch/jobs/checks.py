"""What is tried before a job is queued, in a process that then ends."""

import math

import torch

from outboard.errors import ExecutionError, InvalidArgumentError, NotFiniteError, UnsupportedError
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.jobs.member_pb2 import Assignment, Plan
from outboard_workers.pytorch.engines.choice import check_settings
from outboard_workers.pytorch.jobs.examples import StoredExamples
from outboard_workers.pytorch.jobs.job import Job
from outboard_workers.pytorch.tasks.model import TaskModel
from outboard_workers.pytorch.training import preflight
from outboard_workers.pytorch.training.datasets import Batch
from outboard_workers.pytorch.training.loop import naming_the_validation_set
from outboard_workers.pytorch.training.step import train_step

_LISTED = 20


def check(assignment: Assignment, context: Context) -> Plan:
    check_settings(assignment.spec.publish_settings)
    job = Job(assignment, context)
    if job.spec.publish and not (isinstance(job.model, TaskModel) or job.model.eval_graph):
        raise UnsupportedError(
            "the model has only train mode, so its result could not be published; write both "
            "modes with 'outboard export'"
        )
    spec, steps = job.spec, job.spec.epochs * job.batches
    if steps < (window := job.optimizer.recipe.accumulate):
        raise InvalidArgumentError(
            f"the job has {steps} batches in all, and would update the weights only after {window}"
        )
    if job.written and max(spec.shards, spec.replicas) > 1:
        raise UnsupportedError(
            f"the model's forward pass writes to the parameter {job.written[0]!r}, as an "
            "Embedding with max_norm does, so it trains only with one shard on one replica"
        )
    if job.sparse and spec.shards == 1 < spec.replicas:
        raise UnsupportedError(
            f"the gradient of {job.sparse[0]!r} is sparse, so several replicas need several shards"
        )
    _check_shards(job)
    _check_validation(job)
    _try_step(job)
    return Plan(spec=spec, steps=steps, warnings=[*job.warnings, *_warnings(job, steps)])


def _check_shards(job: Job) -> None:
    """An exported model may take only some sizes, and not tell which."""
    sizes = set()
    for rows in {job.data.batch_size, job.examples % job.data.batch_size} - {0}:
        shards = job.shards_of(rows)
        sizes |= {rows // shards, math.ceil(rows / shards)}
    for size in () if isinstance(job.model, TaskModel) else sorted(sizes):
        try:
            preflight.try_batch(job.model, job.data, size, learning=True)
        except preflight.REFUSALS as error:
            raise type(error)(
                f"batch_size and shards would give the model {size} rows at a time, and "
                f"{error.message}"
            ) from None


def _check_validation(job: Job) -> None:
    spec = job.spec
    if not (job.validation and job.held_out):
        for name, given in (("patience", spec.patience), ("min_score", spec.HasField("min_score"))):
            if given:
                raise InvalidArgumentError(f"{name} needs a validation set, or a fraction above 0")
        return
    if spec.HasField("min_score") and job.held_out.target is None:
        raise InvalidArgumentError("min_score needs targets, and the model computes its own loss")
    with naming_the_validation_set():
        if not job.validation.objective.weight(job.held_out.target, job.held_out):
            raise InvalidArgumentError("every target is ignored, or of a class that weighs 0")
        batch, cause = _hardest_batch(job.held_out)
        objective = job.validation.objective
        with (
            failing_as(ExecutionError, "the evaluation failed"),
            preflight.trial(job.model, learning=False),
            torch.no_grad(),
        ):
            pair = objective.pair(job.model(batch.inputs, learning=False), batch.target)
            loss = objective.scalar(*pair, summed=True).item()
        if cause and not math.isfinite(loss):
            raise NotFiniteError(f"the loss is {loss}, and {cause}")


def _try_step(job: Job) -> None:
    """With the update, where an optimizer refuses what it cannot do."""
    batch, cause = _hardest_batch(job.data)
    if not job.objective.weight(batch.target, batch):
        return
    job.optimizer.loss_scale = None  # Its first updates are often left out.
    try:
        with torch.compiler.set_stance("force_eager"):
            if not (step := train_step(job.optimizer, batch, job.objective)).updated:
                job.optimizer.update(step.loss)
    except NotFiniteError as error:
        raise NotFiniteError(f"{cause}: {error.message}" if cause else error.message) from None


def _hardest_batch(data: StoredExamples) -> tuple[Batch, str]:
    """The first rows, among them any that holds a NaN, which the model may or may not expect."""
    for _ in data.all_targets():  # Reading them checks them.
        pass
    row, cause = data.find_non_finite()
    rows = torch.arange(data.sample_size)
    rows[-1] = max(row, data.sample_size - 1)
    return data.batch(rows), cause


def _warnings(job: Job, steps: int) -> list[str]:
    warnings, spec = [], job.spec
    if unused := job.data.choices.unused:
        warnings.append(f"the model has no input for {listing(unused[:_LISTED])}")
    if skipped := job.data.choices.skipped:
        warnings.append(f"each epoch leaves out its last batch, of {skipped} of the rows")
    if job.held_out and (skipped := job.held_out.choices.skipped):
        warnings.append(f"validation leaves out its last batch, of {skipped} of the rows")
    if rest := steps % job.optimizer.recipe.accumulate:
        warnings.append(f"the last {rest} of the batches are too few for an update")
    if (shards := job.shards_of(job.data.batch_size)) < spec.replicas:
        warnings.append(
            f"only {shards} of the {spec.replicas} replicas will have a shard to work on; raise "
            "shards or batch_size"
        )
    return warnings
