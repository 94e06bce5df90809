"""The client of the Caffe worker. Caffe's own messages are in ``outboard.caffe.schema``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from google.protobuf.descriptor_pb2 import DescriptorProto

from outboard._client.files import FileSource, read_bytes
from outboard._client.operands import Operands
from outboard._client.operation import M, Steps, operation
from outboard._client.tensor import as_dims, as_names, checked_arguments
from outboard._client.worker import Worker
from outboard.caffe._message import Message, MessageLike, content_of, document
from outboard.caffe._net import BatchNorm, Difference, Layer, Net, Problem, problems_of
from outboard.caffe.v1 import caffe_pb2 as pb
from outboard.caffe.v1 import messages_pb2
from outboard.caffe.v1 import schema_pb2 as schema
from outboard.pytorch import OptimizerOptions
from outboard.pytorch.v1.training_pb2 import Recipe
from outboard.v1.tensor_pb2 import Shape

__all__ = [
    "BatchNorm",
    "Caffe",
    "Difference",
    "Layer",
    "Message",
    "Net",
    "Problem",
    "Solver",
    "schema",
]

#: A loaded net, a definition, or a definition and its weights.
NetLike: TypeAlias = Net[Any] | FileSource | tuple[FileSource, FileSource | None]


@dataclass(frozen=True)
class Solver:
    """For ``ob.pytorch.optimizer(model, solver.options, recipe=solver.recipe)``."""

    options: OptimizerOptions
    recipe: Recipe
    #: The updates that Caffe would make, or 0.
    max_iter: int
    #: Where the run would differ from Caffe's, and what was assumed.
    notes: tuple[str, ...]


class Caffe(Worker[M]):
    @operation
    def load(
        self,
        definition: FileSource,
        weights: FileSource | None = None,
        *,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        phase: str = "TEST",
        level: int | None = None,
        stages: Sequence[str] = (),
        threads: int = 0,
    ) -> Steps[Net[M]]:
        """Parse a prototxt, and a .caffemodel if given, and infer the shape of every blob."""
        with Operands(self._driver) as operands, checked_arguments():
            source = _source(operands, definition, weights, input_shapes, phase, level, stages)
            reply: pb.LoadNetResponse = yield pb.LoadNetRequest(source=source, threads=threads)
        return Net[M](self._driver, reply.handle, reply.net)._loaded_from(definition, weights)

    @operation
    def check(
        self,
        definition: FileSource,
        weights: FileSource | None = None,
        *,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        phase: str = "TEST",
        level: int | None = None,
        stages: Sequence[str] = (),
    ) -> Steps[tuple[Problem, ...]]:
        """Every problem of a net, those for which ``load`` would refuse it included."""
        with Operands(self._driver) as operands, checked_arguments():
            source = _source(operands, definition, weights, input_shapes, phase, level, stages)
            reply: pb.CheckNetResponse = yield pb.CheckNetRequest(source=source)
        return problems_of(reply.problems)

    @operation
    def diff(self, first: NetLike, second: NetLike) -> Steps[list[Difference]]:
        """Each is a net, a file, or a pair of a definition and its weights."""
        with Operands(self._driver) as operands, checked_arguments():
            reply: pb.DiffNetsResponse = yield pb.DiffNetsRequest(
                first=_operand(operands, first), second=_operand(operands, second)
            )
        return [
            Difference(
                each.layer,
                each.path,
                each.first if each.HasField("first") else None,
                each.second if each.HasField("second") else None,
            )
            for each in reply.differences
        ]

    @operation
    def solver(self, file: FileSource, net: NetLike | None = None) -> Steps[Solver]:
        """Translate a solver file. ``net``, usually the training net, has the multipliers."""
        with Operands(self._driver) as operands, checked_arguments():
            reply: pb.TranslateSolverResponse = yield pb.TranslateSolverRequest(
                solver=operands.file(file), net=None if net is None else _operand(operands, net)
            )
        options = OptimizerOptions.from_message(reply.options)
        return Solver(options, reply.recipe, reply.max_iter, tuple(reply.notes))

    @operation
    def message(self, type: str, source: MessageLike = "") -> Steps[Message[M]]:
        """A message of a type such as ``"BatchNormParameter"``: empty, or a copy of ``source``."""
        with Operands(self._driver) as operands, checked_arguments():
            reply: messages_pb2.EditMessageResponse = yield messages_pb2.EditMessageRequest(
                message=messages_pb2.Document(type=type),
                edits=[messages_pb2.Edit(copy_from=document(source, operands))],
            )
        return Message(self._driver, reply.message.type, content_of(self._driver, reply.message))

    @operation
    def open(self, file: FileSource, type: str = "") -> Steps[Message[M]]:
        """A file in any format. A net, solver, solver state or mean file needs no ``type``."""
        with Operands(self._driver) as operands, checked_arguments():
            content = file if isinstance(file, bytes) else read_bytes(file)
            reply: messages_pb2.ReadMessageResponse = yield messages_pb2.ReadMessageRequest(
                message=messages_pb2.Document(type=type, file=operands.file(content))
            )
        return Message(self._driver, reply.type, content)

    @operation
    def blob(self, array: Any) -> Steps[Message[M]]:
        """A BlobProto, which saved is a mean file."""
        with Operands(self._driver) as operands:
            reply: messages_pb2.EncodeBlobResponse = yield messages_pb2.EncodeBlobRequest(
                blob=operands.tensor(array)
            )
        return Message(self._driver, reply.message.type, content_of(self._driver, reply.message))

    @operation
    def descriptor(self, type: str) -> Steps[DescriptorProto]:
        with checked_arguments():
            reply: messages_pb2.DescribeMessageResponse = yield (
                messages_pb2.DescribeMessageRequest(type=type)
            )
        return reply.message_type


def _operand(operands: Operands, net: NetLike) -> pb.NetOperand:
    if isinstance(net, Net):
        return pb.NetOperand(handle=net._handle)
    definition, weights = net if isinstance(net, tuple) else (net, None)
    return pb.NetOperand(source=_source(operands, definition, weights))


def _source(
    operands: Operands,
    definition: FileSource,
    weights: FileSource | None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    phase: str = "TEST",
    level: int | None = None,
    stages: Sequence[str] = (),
) -> pb.NetSource:
    return pb.NetSource(
        definition=operands.file(definition),
        weights=None if weights is None else operands.file(weights),
        input_shapes={k: Shape(dims=as_dims(v)) for k, v in dict(input_shapes or {}).items()},
        state=schema.NetState(
            phase=schema.Phase.Value(str(phase).upper()), level=level, stage=as_names(stages)
        ),
    )
