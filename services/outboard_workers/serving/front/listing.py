"""A published model as ListModels describes it."""

from outboard.v1 import publish_pb2 as pb
from outboard_workers.serving.front.memory import ModelCache
from outboard_workers.serving.front.model import LOADING, READY, UNAVAILABLE, Model
from outboard_workers.serving.front.sources import StoredFiles, Version

_STATES = {
    READY: pb.VERSION_STATE_READY,
    LOADING: pb.VERSION_STATE_LOADING,
    UNAVAILABLE: pb.VERSION_STATE_UNAVAILABLE,
}


def describe(model: Model, cache: ModelCache) -> pb.ListedModel:
    served, stored, sent = model.served, model.stored.versions, model.requests.sent
    unseen = pb.VERSION_STATE_LOADING if model.stale else pb.VERSION_STATE_RETAINED
    index = {each.version: each for each in model.index()}
    listed = pb.ListedModel(name=model.name, live_version=next(map(int, served), None))
    if whole := index.pop("", None):
        listed.reason = whole.reason
    in_folder = model.folder.versions if model.folder else {}
    usable = (number for number, each in in_folder.items() if isinstance(each, Version))
    for number in sorted({*map(int, index), *stored, *usable}):
        version = listed.versions.add(version=number, origin=pb.VERSION_ORIGIN_FOLDER, state=unseen)
        key = str(number)
        if entry := index.get(key):
            version.state, version.reason = _STATES[entry.state], entry.reason
        if deployment := served.get(key):
            version.memory_bytes = cache.bytes_of(deployment)
            version.hub_source = deployment.hub_source
        elif version.state == pb.VERSION_STATE_READY:
            version.state, version.reason = pb.VERSION_STATE_STANDBY, ""
        if isinstance(each := stored.get(number), Version) and isinstance(each.files, StoredFiles):
            version.origin = pb.VERSION_ORIGIN_STORE
            version.provenance.CopyFrom(each.files.provenance)
            version.hub_source = version.provenance.hub_source
        elif sent and number in sent.versions:
            version.origin = pb.VERSION_ORIGIN_LOAD_REQUEST
        elif number not in in_folder and not deployment:  # It is being published.
            version.origin = pb.VERSION_ORIGIN_STORE
        totals = model.totals(key)
        version.calls, version.failed_calls = totals.successes, totals.failures
        version.queue_seconds = totals.queue.seconds
        version.compute_seconds = totals.computing_ns / 1e9
    return listed
