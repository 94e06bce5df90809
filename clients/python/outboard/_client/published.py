"""Published models, which belong to the worker and need no lease."""

import getpass
import json
import os
import socket
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Self

from google.protobuf.message import Message

from outboard._client.arrays import UNTYPED, Member, Spec, as_array, as_columns, to_numpy
from outboard._client.files import FilePath, FileSource
from outboard._client.model_files import gather
from outboard._client.operands import Operands
from outboard._client.operation import Driver, M, Remote, Steps, operation, out_of_band
from outboard._client.resource import Resource
from outboard._client.tensor import checked_arguments
from outboard.errors import InvalidArgumentError, UnsupportedError
from outboard.inference.v1 import inference_pb2 as pb
from outboard.v1 import publish_pb2
from outboard.wire import tensors
from outboard.wire.datatypes import datatype_code, datatype_name
from outboard.wire.pretrained import is_hub_name
from outboard.wire.tensors import Array


@dataclass(frozen=True)
class PublishedInfo:
    #: Those being served, oldest first.
    versions: tuple[int, ...]
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    #: Such as "engine" and "engine_reason".
    properties: Mapping[str, str]


@dataclass(frozen=True)
class Classification:
    label: str
    score: float
    #: For each of the model's labels.
    scores: tuple[float, ...]


class Published(Remote[M]):
    """A name, and perhaps a version. With none, each call goes to the newest that is served."""

    def __init__(self, driver: Driver, name: str, version: int | None) -> None:
        super().__init__(driver)
        self.name = self._queue = name
        self.version = version
        self._version = "" if version is None else str(version)
        self._is_table = False

    @out_of_band
    def run(
        self,
        inputs: Any,
        outputs: Sequence[str] = (),
        *,
        sequence_id: int | str = 0,
        sequence_start: bool = False,
        sequence_end: bool = False,
    ) -> Steps[dict[str, Array]]:
        """Takes an array, or a mapping of arrays by name. Their types must be the model's.

        Python's own lists and numbers have no type, so the worker gives them the model's.

        A model with state starts afresh for each call, except that calls with one ``sequence_id``
        share theirs, from ``sequence_start`` to ``sequence_end``.
        """
        try:
            request = self._request(as_columns(inputs) if self._is_table else inputs)
        except (InvalidArgumentError, UnsupportedError):
            # A table takes missing values and dates, and only they make it worth asking.
            if isinstance(inputs, Mapping):
                info = yield from Published.info.steps(self)
                self._is_table = info.properties.get("task", "").startswith("table")
            if not self._is_table:
                raise
            request = self._request(as_columns(inputs))
        with checked_arguments():
            for name in [outputs] if isinstance(outputs, str) else outputs:
                request.outputs.add(name=name)
            if sequence_id or sequence_start or sequence_end:
                field = "string_param" if isinstance(sequence_id, str) else "uint64_param"
                setattr(request.parameters["sequence_id"], field, sequence_id)
                request.parameters["sequence_start"].bool_param = sequence_start
                request.parameters["sequence_end"].bool_param = sequence_end
        lease = self._driver.lease
        route = lease.connection if sequence_id else lease.replicas  # State is on one replica.
        reply: pb.ModelInferResponse = route.call(request)
        return {
            each.name: to_numpy(datatype_code(each.datatype), tuple(each.shape), data)
            for each, data in zip(reply.outputs, reply.raw_output_contents, strict=True)
        }

    @out_of_band
    def embed(self, texts: Sequence[str]) -> Steps[Array]:
        """A row for each text."""
        outputs = yield from Published.run.steps(self, {"text": _listed(texts)})
        return _output(outputs, "embedding")

    @out_of_band
    def classify(
        self, inputs: Sequence[str] | Sequence[bytes] | Mapping[str, Any]
    ) -> Steps[list[Classification]]:
        """Takes texts, the bytes of pictures, or a table's columns by name."""
        given = inputs if isinstance(inputs, Mapping) else _listed(inputs)
        outputs = yield from Published.run.steps(self, given)
        columns = (_output(outputs, name).tolist() for name in ("label", "score", "scores"))
        return [
            Classification(label.decode(), score, tuple(scores))
            for label, score, scores in zip(*columns, strict=True)
        ]

    @out_of_band
    def rerank(self, query: str, texts: Sequence[str]) -> Steps[Array]:
        """How well each text answers the query, in the texts' order."""
        texts = _listed(texts)
        outputs = yield from Published.run.steps(
            self, {"query": [query] * len(texts), "text": texts}
        )
        return _output(outputs, "score")

    @out_of_band
    def info(self) -> Steps[PublishedInfo]:
        reply = yield from self._ask(pb.ModelMetadataRequest, version=self._version)
        versions = tuple(map(int, reply.versions))
        properties = dict(reply.properties)
        inputs = _specs(reply.inputs, json.loads(properties.get("optional_inputs", "[]")))
        return PublishedInfo(versions, inputs, _specs(reply.outputs), properties)

    @out_of_band
    def is_ready(self) -> Steps[bool]:
        reply = yield from self._ask(pb.ModelReadyRequest, version=self._version)
        return bool(reply.ready)

    @out_of_band
    def statistics(self) -> Steps[list[pb.ModelStatistics]]:
        """Of one replica, for each version."""
        reply = yield from self._ask(pb.ModelStatisticsRequest, version=self._version)
        return list(reply.model_stats)

    @out_of_band
    def rollback(self, version: int | None = None) -> Steps[int]:
        """Make a version the live one on every replica, and return its number.

        With none, that is this object's version, or else the highest below the live one.
        """
        chosen = self.version if version is None else version
        reply = yield from self._ask(publish_pb2.RollBackModelRequest, version=chosen)
        return int(reply.version)

    @out_of_band
    def remove(self, version: int | None = None) -> Steps[tuple[int, ...]]:
        """Delete a version from the store for good, and return the numbers of those deleted.

        With none, that is this object's version, or else every version.
        """
        chosen = self.version if version is None else version
        reply = yield from self._ask(publish_pb2.RemoveModelRequest, version=chosen)
        return tuple(reply.versions)

    @out_of_band
    def load(self) -> Steps[None]:
        """On one replica, undo an unload and read the folder again. Returns when it is warm."""
        yield from self._ask(pb.RepositoryModelLoadRequest, "model_name")

    @out_of_band
    def unload(self) -> Steps[None]:
        """Stop serving this version, or with none, every version."""
        only = {"version": {"string_param": self._version}} if self._version else {}
        yield from self._ask(pb.RepositoryModelUnloadRequest, "model_name", parameters=only)

    def _request(self, inputs: Any) -> pb.ModelInferRequest:
        with checked_arguments():
            request = pb.ModelInferRequest(model_name=self.name, model_version=self._version)
            for name, value in inputs.items() if isinstance(inputs, Mapping) else [("", inputs)]:
                dtype, array = as_array(value)
                given = request.inputs.add(
                    name=name, datatype=datatype_name(dtype), shape=array.shape
                )
                if type(value) in UNTYPED:
                    given.parameters["convert"].bool_param = True
                    given.parameters["optional"].bool_param = type(value) is Member
                request.raw_input_contents.append(bytes(tensors.encode(array)))
        return request

    def _ask(self, kind: type[Message], name_field: str = "name", **fields: Any) -> Steps[Any]:
        yield from ()
        with checked_arguments():
            request = kind(**{name_field: self.name}, **fields)
        return self._driver.lease.connection.call(request)

    def __repr__(self) -> str:
        return f"<Published {self.name!r}{self._version and f' version {self._version}'}>"


class Publisher(Remote[M]):
    """The part of a worker that reaches its published models."""

    def published(self, name: str, version: int | None = None) -> Published[M]:
        """Makes no call."""
        return Published(self._driver, name, version)

    @operation
    def publish(
        self,
        /,
        name: str,
        path: FilePath,
        *,
        weights: FilePath | None = None,
        source: str = "",
        author: str = "",
        request_id: str = "",
        **settings: Any,
    ) -> Steps[Published[M]]:
        """Like a model's ``publish``, for a file or folder that a models folder would take.

        As there, the weights and the .toml file that have its name go with it. The PyTorch worker
        also takes "hf:NAME[@REVISION]".
        """
        files = gather(path, weights)
        request = _publish_request(name, source or files.source, author, request_id, settings)
        with Operands(self._driver) as operands:
            if is_hub_name(path):
                request.pretrained.CopyFrom(operands.file(path))
            for relative, each in files.paths.items():
                with checked_arguments():
                    entry = request.files[relative]
                entry.CopyFrom(operands.file(each))
            return Published(self._driver, name, (yield from _publish(request)))

    @out_of_band
    def published_models(self) -> Steps[list[pb.ModelIndex]]:
        """Each version's ``name``, ``version`` and ``state``, and the ``reason`` if not ready."""
        yield from ()
        return list(self._driver.lease.connection.call(pb.RepositoryIndexRequest()).models)

    @out_of_band
    def list_models(self, name: str = "") -> Steps[publish_pb2.ListModelsResponse]:
        """Every model, or one: its versions, their states, provenance and calls, on one replica."""
        yield from ()
        with checked_arguments():
            request = publish_pb2.ListModelsRequest(name=name)
        reply: publish_pb2.ListModelsResponse = self._driver.lease.connection.call(request)
        return reply


class Publishable(Resource[M]):
    #: What a published version records as its source, unless the caller says.
    _source = ""

    def _loaded_from(self, *files: FileSource | None) -> Self:
        paths = (os.fsdecode(each) for each in files if isinstance(each, str | os.PathLike))
        self._source = ", ".join(
            path if is_hub_name(path) else PurePath(path).name for path in paths
        )
        return self

    @operation
    def publish(
        self,
        /,
        name: str,
        *,
        source: str = "",
        author: str = "",
        request_id: str = "",
        **settings: Any,
    ) -> Steps[Published[M]]:
        """Store a copy, with the present weights, as the next version of ``name``, and serve it.

        The settings are the fields of ModelSettings, such as ``instances`` and ``max_batch_size``.
        With none, those of the live version carry over. ``source`` and ``author`` are recorded
        with the version. Calls with the same ``request_id``, from any client, make one version.
        """
        request = _publish_request(name, source or self._source, author, request_id, settings)
        request.model.CopyFrom(self._handle)
        return Published(self._driver, name, (yield from _publish(request)))


def _listed(items: Sequence[Any]) -> list[Any]:
    with checked_arguments():
        return [items] if isinstance(items, str | bytes) else list(items)


def _output(outputs: Mapping[str, Array], name: str) -> Array:
    if name not in outputs:
        raise InvalidArgumentError(f"the model gives {', '.join(outputs)}, and no {name}; use run")
    return outputs[name]


def _publish_request(
    name: str, source: str, author: str, request_id: str, settings: Mapping[str, Any]
) -> publish_pb2.PublishRequest:
    with checked_arguments():
        return publish_pb2.PublishRequest(
            name=name,
            settings=publish_pb2.ModelSettings(**settings) if settings else None,
            request_id=request_id,
            author=author or _this_user(),
            source=str.encode(source, errors="replace").decode(),
        )


def _publish(request: publish_pb2.PublishRequest) -> Steps[int]:
    """The new version's number."""
    reply: publish_pb2.PublishResponse = yield request
    for warning in reply.warnings:
        warnings.warn(f"{request.name!r} is published, but {warning}", stacklevel=2)
    return reply.version


def _this_user() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # A container's user may have no name.
        return socket.gethostname()


def _specs(
    described: Sequence[pb.TensorMetadata], optional: Sequence[str] = ()
) -> tuple[Spec, ...]:
    return tuple(
        Spec(
            each.name,
            tensors.dtype_name(datatype_code(each.datatype)) if each.datatype else "unknown",
            tuple(each.shape),
            each.name in optional,
        )
        for each in described
    )
