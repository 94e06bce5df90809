"""Training jobs, which belong to the store and need no lease."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Literal

from google.protobuf.message import Message

from outboard._client.external_data import with_external_data
from outboard._client.files import FilePath, FileSource
from outboard._client.hub import fetch_model
from outboard._client.operands import Operands
from outboard._client.operation import Driver, M, Remote, Steps, call_back, out_of_band
from outboard._client.tensor import as_names, checked_arguments
from outboard._client.transport import progress, transfer
from outboard._client.transport.connection import until_interrupted
from outboard.errors import InvalidArgumentError, OutboardError
from outboard.pytorch import _messages as messages
from outboard.pytorch._data_sets import DataSet
from outboard.pytorch._formats import output_format
from outboard.pytorch._job_status import JobStatus
from outboard.pytorch._model import Model
from outboard.pytorch._options import OptimizerOptions
from outboard.pytorch.v1 import jobs_pb2 as pb
from outboard.pytorch.v1 import pytorch_pb2, training_pb2
from outboard.wire.pretrained import is_hub_name


class Job(Remote[M]):
    """A name. Any client may use it, through any replica."""

    def __init__(self, driver: Driver, name: str) -> None:
        super().__init__(driver)
        self.name = name
        self._queue = f"\0job {name}"  # No model has such a name.

    @out_of_band
    def status(self) -> Steps[JobStatus]:
        return self._ask(pb.GetJobRequest)

    @out_of_band
    def wait(self) -> Steps[JobStatus]:
        """The status once the job has ended, in whichever way: look at its ``state``."""
        return self._watch(None)

    @out_of_band
    def watch(self, on_status: Callable[[JobStatus], object]) -> Steps[JobStatus]:
        """Like ``wait``, with a call for each change. The job goes on if that raises."""
        return self._watch(on_status)

    @out_of_band
    def set_lr(self, lr: float) -> Steps[JobStatus]:
        """For every group, from one of the next steps on."""
        return self._ask(pb.SetJobLearningRateRequest, lr=lr)

    @out_of_band
    def stop(self) -> Steps[JobStatus]:
        """Ask it to end early, and to keep and publish its result so far. Then ``wait``."""
        return self._ask(pb.StopJobRequest)

    @out_of_band
    def cancel(self) -> Steps[JobStatus]:
        """End it at once, with no result."""
        return self._ask(pb.CancelJobRequest)

    @out_of_band
    def delete(self) -> Steps[None]:
        """Remove a job that has ended, and its result. What it published stays."""
        yield from ()
        self._driver.lease.replicas.call(self._request(pb.DeleteJobRequest))

    @out_of_band
    def save(self, path: FilePath) -> Steps[None]:
        """Write the result as a bundle, which ``load`` and a models folder take."""
        return self._save(path, "bundle", "a job's whole model")

    @out_of_band
    def save_weights(self, path: FilePath) -> Steps[None]:
        """Write the result's weights as a safetensors file."""
        return self._save(path, "safetensors", "weights alone")

    def _save(self, path: FilePath, kind: str, what: str) -> Steps[None]:
        yield from ()
        request = self._request(
            pb.DownloadJobResultRequest, format=output_format(path, [kind], what)
        )
        transfer.save_stream(partial(self._driver.lease.replicas.read_stream, request), path)

    def _watch(self, on_status: Callable[[JobStatus], object] | None) -> Steps[JobStatus]:
        yield from ()
        latest = pb.JobStatus()

        def consume(payloads: Iterator[bytes]) -> None:
            nonlocal latest
            for payload in until_interrupted(payloads):
                latest = pb.WatchJobResponse.FromString(payload).status
                if on_status:
                    call_back(on_status, JobStatus.of(latest))

        while not latest.HasField("end_time"):  # Each outage gets its own time for retries.
            self._driver.lease.replicas.read_stream(self._request(pb.WatchJobRequest), consume)
        return JobStatus.of(latest)

    def _ask(self, kind: type[Message], **fields: Any) -> Steps[JobStatus]:
        yield from ()
        return JobStatus.of(self._driver.lease.replicas.call(self._request(kind, **fields)).status)

    def _request(self, kind: Callable[..., Message], **fields: Any) -> Message:
        with checked_arguments():
            return kind(name=self.name, **fields)

    def __repr__(self) -> str:
        return f"<Job {self.name!r}>"


class Jobs(Remote[M]):
    """The part of the PyTorch worker that reaches its jobs."""

    def job(self, name: str) -> Job[M]:
        """Makes no call."""
        return Job(self._driver, name)

    @out_of_band
    def jobs(self, prefix: str = "") -> Steps[list[JobStatus]]:
        """Oldest first, without their histories."""
        yield from ()
        with checked_arguments():
            request = pb.ListJobsRequest(prefix=prefix)
        return list(map(JobStatus.of, self._driver.lease.replicas.call(request).jobs))

    @out_of_band
    def submit(
        self,
        /,
        name: str,
        *,
        data: DataSet[M] | str,
        model: FileSource | Model[M] | None = None,
        task: str = "",
        loss: str | messages.Loss | None = None,
        optimizer: OptimizerOptions | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        seed: int = 0,
        shuffle: bool | None = None,
        drop_last: bool = False,
        lora: int | None = None,
        validation: float | DataSet[M] | str | None = None,
        patience: int | None = None,
        replicas: int | None = None,
        shards: int | None = None,
        threads: int | None = None,
        checkpoint_seconds: float | None = None,
        publish: str = "",
        publish_settings: Mapping[str, Any] | None = None,
        min_score: float | None = None,
        groups: Iterable[messages.Group] = (),
        only: str | Iterable[str] = (),
        scheduler: Message | None = None,
        scheduler_interval: Literal["step", "epoch"] | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        accumulate: int | None = None,
        recipe: training_pb2.Recipe | None = None,
        device: str = "",
        frozen: str | Iterable[str] = (),
        autocast: Literal["bfloat16", "float16"] | None = None,
        compile: bool = False,
        method: str = "",
        outputs: str | Iterable[str] = (),
        logits: bool = False,
        classes: int | None = None,
    ) -> Steps[Job[M]]:
        """Queue a job. The same name and arguments again give the same job.

        ``model`` is "hf:NAME", a file, a folder or a loaded model, and a table needs none.
        ``validation`` is a share of the data to hold out, or another data set. What is left out,
        the worker chooses to suit the task. The arguments from ``groups`` on are those of
        ``optimizer`` and ``load``.
        """
        with ExitStack() as cleanup, checked_arguments():
            operands = cleanup.enter_context(Operands(self._driver))
            spec = pb.JobSpec(
                task=task,
                data=_id_of(data),
                loss=None if loss is None else messages.loss_message(loss, operands),
                optimizer=None if optimizer is None else messages.optimizer_options(optimizer),
                groups=messages.parameter_groups(groups),
                only=as_names(only),
                recipe=messages.recipe(
                    recipe, scheduler, scheduler_interval, clip_norm, clip_value, accumulate
                ),
                options=messages.model_options(device, frozen, autocast, compile),
                method=method,
                epochs=epochs,
                batch_size=batch_size,
                seed=seed,
                shuffle=shuffle,
                drop_last=drop_last,
                lora=lora,
                patience=patience,
                replicas=replicas,
                shards=shards,
                threads=threads,
                checkpoint_seconds=checkpoint_seconds,
                publish=publish,
                publish_settings=publish_settings,  # type: ignore[arg-type]
                min_score=min_score,
            )
            onnx = pytorch_pb2.OnnxOptions(
                outputs=as_names(outputs), logits=logits, classes=classes
            )
            if onnx.ListFields():
                spec.onnx.CopyFrom(onnx)
            if isinstance(validation, DataSet | str):
                spec.validation_data = _id_of(validation)
            elif validation is not None:
                spec.validation_fraction = validation
            request, fetched = pb.SubmitJobRequest(name=name, spec=spec), ""
            if isinstance(model, Model):
                request.handle.CopyFrom(model._handle)
            elif isinstance(model, str) and is_hub_name(model):
                request.pretrained = model  # As it is, so that a repeat is one after a new commit.
                if progress.is_reported():
                    with suppress(OutboardError):  # The submission tells what matters.
                        fetched = fetch_model(self._driver.lease, model)
            elif model is not None:
                source = cleanup.enter_context(with_external_data(model))
                request.file.CopyFrom(operands.file(source))
            if fetched or request.HasField("handle") or request.file.HasField("handle"):
                reply = yield request  # To the replica that has the model.
            else:
                reply = self._driver.lease.replicas.call(request)
        for warning in reply.status.warnings:
            warnings.warn(f"the job {name!r}: {warning}", stacklevel=2)
        return Job(self._driver, name)


def _id_of(data: DataSet[Any] | str) -> str:
    if not isinstance(data, DataSet | str):
        raise InvalidArgumentError(
            f"expected what 'dataset' returns, or its id, and not a {type(data).__name__}"
        )
    return data if isinstance(data, str) else data.id
