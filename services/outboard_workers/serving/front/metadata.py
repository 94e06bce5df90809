"""A published model in the protocol's words."""

import json
from collections.abc import Iterable

from outboard.inference.v1 import inference_pb2 as pb
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.datatypes import datatype_name
from outboard_workers.serving.front.deployment import Deployment


def metadata(
    deployment: Deployment, versions: Iterable[str], worker: str
) -> pb.ModelMetadataResponse:
    properties = dict(deployment.properties)
    if optional := [spec.name for spec in deployment.signature.inputs if spec.optional]:
        properties["optional_inputs"] = json.dumps(optional)  # The protocol has no field for it.
    return pb.ModelMetadataResponse(
        name=deployment.spec.name,
        versions=sorted(versions, key=int),
        platform=worker,
        inputs=map(_tensor, deployment.signature.inputs),
        outputs=map(_tensor, deployment.signature.outputs),
        properties=properties,
    )


def config(deployment: Deployment, worker: str) -> pb.ModelConfig:
    settings, signature = deployment.spec.settings, deployment.signature
    described = pb.ModelConfig(
        name=deployment.spec.name,
        platform=worker,
        backend="outboard",
        max_batch_size=settings.max_batch_size or deployment.spec.config.max_rows,
        instance_group=[pb.InstanceGroup(count=settings.instances)],
        parameters={k: pb.ModelParameter(string_value=v) for k, v in deployment.properties.items()},
    )
    batched = bool(described.max_batch_size)
    if deployment.stateful:
        idle = round(settings.sequence_idle_seconds * 1e6)
        described.sequence_batching.max_sequence_idle_microseconds = idle
    elif deployment.scheduler.max_rows:
        delay = round(deployment.scheduler.max_wait_ns / 1000)
        described.dynamic_batching.max_queue_delay_microseconds = delay
    for ports, specs in (
        (described.input, signature.inputs),
        (described.output, signature.outputs),
    ):
        for tensor in map(_tensor, specs):
            kind = {"BYTES": "STRING", "": "INVALID"}.get(tensor.datatype, tensor.datatype)
            ports.add(name=tensor.name, data_type=f"TYPE_{kind}", dims=tensor.shape[batched:])
    return described


def statistics(deployment: Deployment) -> pb.ModelStatistics:
    described = deployment.statistics.describe()
    described.name, described.version = deployment.spec.name, str(deployment.spec.version)
    described.memory_usage.add(type="CPU", byte_size=deployment.physical_bytes())
    return described


def _tensor(spec: TensorSpec) -> pb.TensorMetadata:
    return pb.TensorMetadata(
        name=spec.name,
        datatype=datatype_name(spec.dtype) if spec.dtype else "",
        shape=[-1] if spec.unknown_rank else spec.shape,
    )
