"""What ``outboard models list`` prints."""

from collections.abc import Iterator, Mapping
from datetime import UTC
from typing import Any

from outboard.cli import display
from outboard.v1 import publish_pb2 as pb
from outboard.wire.sizes import format_size


def as_json(found: Mapping[str, pb.ListModelsResponse]) -> dict[str, Any]:
    stores = {
        worker: {"location": reply.store or None, "problem": reply.store_problem}
        for worker, reply in found.items()
    }
    models = [
        {
            "worker": worker,
            "name": model.name,
            "live_version": model.live_version if model.HasField("live_version") else None,
            "reason": model.reason,
            "versions": list(map(_version_fields, model.versions)),
        }
        for worker, model in _models(found)
    ]
    return {"models": models, "stores": stores}


def show(found: Mapping[str, pb.ListModelsResponse], with_provenance: bool) -> None:
    for worker, reply in found.items():
        if reply.store_problem:
            display.warn(f"{worker}'s list may be out of date: {reply.store_problem}")
    if not (models := list(_models(found))):
        display.say("No model is published. 'outboard models publish FILE' publishes one.")
        return
    columns = ("Model", "Worker", "Version", "State", "Calls", "Failed", "Queue ms", "Compute ms")
    display.table(columns, (row for worker, model in models for row in _rows(worker, model)))
    versions = [each for _, model in models for each in reversed(model.versions)]
    if with_provenance and versions:
        display.table(("Version", "From", "Author", "Published", "Size"), map(_origin, versions))
    for _, model in models:  # Below the table, since they are sentences.
        if model.reason:
            display.say(f"{model.name}: {model.reason}")
        for each in reversed(model.versions):
            if with_provenance and each.hub_source:
                display.say(f"{model.name} version {each.version} is from {each.hub_source}")
            if each.reason:
                display.say(f"{model.name} version {each.version}: {each.reason}")


def _models(found: Mapping[str, pb.ListModelsResponse]) -> Iterator[tuple[str, pb.ListedModel]]:
    return ((worker, model) for worker, reply in found.items() for model in reply.models)


def _rows(worker: str, model: pb.ListedModel) -> Iterator[tuple[object, ...]]:
    if not model.versions:
        yield model.name, worker, "", "unavailable"
    for each in reversed(model.versions):
        is_live = model.HasField("live_version") and each.version == model.live_version
        version = f"{each.version} (live)" if is_live else each.version
        times = (each.queue_seconds, each.compute_seconds)
        means = (f"{1000 * total / each.calls:.2f}" if each.calls else "" for total in times)
        yield model.name, worker, version, _state(each), each.calls, each.failed_calls, *means


def _origin(version: pb.ListedVersion) -> tuple[object, ...]:
    if not version.HasField("provenance"):
        return version.version, f"({_place(version).replace('_', ' ')})"
    made = version.provenance
    time = made.publish_time.ToDatetime(UTC).astimezone().strftime("%Y-%m-%d %H:%M:%S")
    return version.version, made.source, made.author, time, format_size(made.size_bytes)


def _version_fields(version: pb.ListedVersion) -> dict[str, Any]:
    made, provenance = version.provenance, None
    if version.HasField("provenance"):
        provenance = display.fields_of(made) | {"publish_time": made.publish_time.ToJsonString()}
    readable = {"state": _state(version), "origin": _place(version), "provenance": provenance}
    return display.fields_of(version) | readable


def _state(version: pb.ListedVersion) -> str:
    return pb.VersionState.Name(version.state).removeprefix("VERSION_STATE_").lower()


def _place(version: pb.ListedVersion) -> str:
    return pb.VersionOrigin.Name(version.origin).removeprefix("VERSION_ORIGIN_").lower()
