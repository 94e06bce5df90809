"""A Caffe net in the worker."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from outboard._client.arrays import specs
from outboard._client.file_names import check_name
from outboard._client.files import FilePath, FileSource
from outboard._client.operands import Operands, fetch, fetch_named
from outboard._client.operation import Driver, M, Steps, operation
from outboard._client.published import Publishable
from outboard._client.tensor import as_names, checked_arguments
from outboard._client.transport import transfer
from outboard._client.verification import Verification, verification, verify_options
from outboard.caffe._message import Names, assignments, format_for, format_named
from outboard.caffe.v1 import caffe_pb2 as pb
from outboard.caffe.v1.schema_pb2 import LayerParameter
from outboard.v1.handle_pb2 import Handle
from outboard.wire.tensors import Array


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    param_shapes: tuple[tuple[int, ...], ...]
    #: Whether its learned blobs have numbers.
    has_params: bool
    #: Where it starts in the prototxt, or 0.
    line: int
    flops: int
    #: A copy of the whole message. ``HasField`` tells a field that was set from a default.
    definition: LayerParameter


@dataclass(frozen=True)
class Problem:
    #: An "error" prevents loading, a "blocker" running what depends on it, a "warning" nothing.
    severity: str
    line: int
    layer: str
    text: str


@dataclass(frozen=True)
class Difference:
    layer: str
    #: Empty where only one net has the layer, whose type is then the value.
    path: str
    first: str | None
    second: str | None


@dataclass(frozen=True)
class BatchNorm:
    """What a BatchNorm layer really applies."""

    use_global_stats: bool
    moving_average_fraction: float
    eps: float
    #: Divided by the scale factor. None with no weights.
    mean: Array | None = None
    variance: Array | None = None
    #: Only NVCaffe's fused layer has these.
    scale: Array | None = None
    bias: Array | None = None


class Net(Publishable[M]):
    def __init__(self, driver: Driver, handle: Handle, described: pb.Net) -> None:
        super().__init__(driver, handle)
        #: From ``fold_batch_norm``: the layer that took each in, and why each other was left.
        self.folded: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        #: From ``fold_batch_norm``: how far it is from the net that it was made from.
        self.verification: Verification | None = None
        #: From ``deploy`` or ``with_weights``: what was changed or assumed.
        self.notes: tuple[str, ...] = ()
        self._take(described)

    def _take(self, described: pb.Net) -> None:
        self.name = described.name
        self.layers = [_layer(each) for each in described.layers]
        self.inputs = tuple(described.inputs)
        self.outputs = tuple(described.outputs)
        #: None for a blob whose shape cannot be inferred; ``problems`` says why.
        self.blob_shapes = {blob.name: blob.shape for blob in specs(described.blobs)}
        self.problems = problems_of(described.problems)
        self.parameter_count = described.parameter_count
        self.flops = described.flops

    @operation
    def run(self, inputs: Any, outputs: Names = ()) -> Steps[dict[str, Array]]:
        """One forward pass, at the inputs' own shapes. ``outputs`` may name any blobs.

        As in Caffe, an LSTM or RNN goes on from the state that the last pass left.
        """
        with Operands(self._driver) as operands, checked_arguments():
            reply: pb.RunNetResponse = yield pb.RunNetRequest(
                net=self._handle, inputs=operands.inputs(inputs), outputs=as_names(outputs or ())
            )
        return fetch_named(self._driver.lease, reply.outputs)

    @operation
    def reset(self) -> Steps[None]:
        """Zero the state of its recurrent layers."""
        yield pb.ResetNetRequest(net=self._handle)

    @operation
    def params(self, layer: str) -> Steps[list[Array]]:
        """A layer's learned blobs, as stored."""
        with checked_arguments():
            reply: pb.GetParamsResponse = yield pb.GetParamsRequest(net=self._handle, layer=layer)
        return fetch(self._driver.lease, reply.params)

    @operation
    def set_params(self, params: Mapping[str, Sequence[Any]]) -> Steps[None]:
        """Replace all the learned blobs of each layer named."""
        with Operands(self._driver) as operands, checked_arguments():
            layers = [
                pb.LayerParams(layer=name, params=map(operands.tensor, arrays))
                for name, arrays in dict(params).items()
            ]
            reply: pb.SetParamsResponse = yield pb.SetParamsRequest(net=self._handle, layers=layers)
        self._take(reply.net)

    @operation
    def batch_norms(self) -> Steps[dict[str, BatchNorm]]:
        """By layer, with ``use_global_stats`` resolved for the net's phase."""
        reply: pb.GetBatchNormsResponse = yield pb.GetBatchNormsRequest(net=self._handle)
        norms = {}
        for each in reply.batch_norms:
            tensors = [t for t in (each.mean, each.variance, each.scale, each.bias) if t.dtype]
            settings = each.use_global_stats, each.moving_average_fraction, each.eps
            norms[each.layer] = BatchNorm(*settings, *fetch(self._driver.lease, tensors))
        return norms

    @operation
    def edit(
        self, values: Mapping[str, Any], *, layers: Names = (), layer_types: Names = ()
    ) -> Steps["Net[M]"]:
        """A new net with the same weights, and fields set as ``Message.set`` sets them."""
        edits = assignments(values, layers, layer_types)
        reply: pb.EditNetResponse = yield pb.EditNetRequest(net=self._handle, edits=edits)
        return Net(self._driver, reply.handle, reply.net)

    @operation
    def with_weights(self, file: FileSource) -> Steps["Net[M]"]:
        """A new net, with a safetensors file of the weights that were trained from its ONNX."""
        with Operands(self._driver) as operands:
            reply: pb.ReplaceWeightsResponse = yield pb.ReplaceWeightsRequest(
                net=self._handle, weights=operands.file(file)
            )
        net: Net[M] = Net(self._driver, reply.handle, reply.net)
        net.notes = tuple(reply.notes)
        return net

    @operation
    def fold_batch_norm(
        self, *, samples: Iterable[Any] = (), tolerance: float | None = None, verify: bool = True
    ) -> Steps["Net[M]"]:
        """A new net, whose ``folded`` and ``skipped`` say what became of each layer."""
        with Operands(self._driver) as operands:
            reply: pb.FoldBatchNormResponse = yield pb.FoldBatchNormRequest(
                net=self._handle, verify=verify_options(operands, samples, tolerance, verify)
            )
        net: Net[M] = Net(self._driver, reply.handle, reply.net)
        net.verification = verification(reply.verification)
        net.folded = {each.layer: each.into for each in reply.folds if not each.reason}
        net.skipped = {each.layer: each.reason for each in reply.folds if each.reason}
        return net

    @operation
    def deploy(self) -> Steps["Net[M]"]:
        """A new net with no data layers or losses, whose ``notes`` say what was changed."""
        reply: pb.DeriveDeployNetResponse = yield pb.DeriveDeployNetRequest(net=self._handle)
        net: Net[M] = Net(self._driver, reply.handle, reply.net)
        net.notes = tuple(reply.notes)
        return net

    @operation
    def save(
        self, definition: FilePath, weights: FilePath | None = None, *, format: str | None = None
    ) -> Steps[None]:
        """Write a prototxt, and a .caffemodel if one is named: both, or neither.

        The definition is in the format that its name says, or else ``format``, or else text.
        """
        format = format_for(definition, format) or "text"
        if weights is not None:
            check_weights_name(weights)
        reply: pb.ExportNetResponse = yield pb.ExportNetRequest(
            net=self._handle, format=format_named(format), weights=weights is not None
        )
        beside = [] if weights is None else [(reply.weights, weights)]
        transfer.save_files(self._driver.lease, *beside, (reply.definition, definition))

    @operation
    def to_onnx(
        self,
        path: FilePath,
        *,
        outputs: Names = (),
        fixed_batch: bool = False,
        fixed_size: bool = False,
        expose_state: bool = False,
        samples: Iterable[Any] = (),
        tolerance: float | None = None,
        verify: bool = True,
    ) -> Steps[Verification]:
        """Unless fixed, the batch size, height and width are free wherever the net allows.

        ``expose_state`` makes the state of recurrent layers inputs and outputs of the file.
        """
        check_name(path, "ONNX", ".onnx")
        with Operands(self._driver) as operands, checked_arguments():
            reply: pb.ExportOnnxResponse = yield pb.ExportOnnxRequest(
                net=self._handle,
                outputs=as_names(outputs),
                fixed_batch=fixed_batch,
                fixed_size=fixed_size,
                expose_state=expose_state,
                verify=verify_options(operands, samples, tolerance, verify),
            )
        transfer.save_file(self._driver.lease, reply.model, path)
        return verification(reply.verification)

    @operation
    def draw(self, path: FilePath) -> Steps[None]:
        """Write a picture of the net, as SVG."""
        check_name(path, "a drawing", ".svg")
        reply: pb.DrawNetResponse = yield pb.DrawNetRequest(net=self._handle)
        transfer.save_file(self._driver.lease, reply.svg, path)


def check_weights_name(path: FilePath) -> None:
    check_name(path, "a net's weights", ".caffemodel", ".binaryproto", ".pb")


def problems_of(messages: Iterable[pb.Problem]) -> tuple[Problem, ...]:
    return tuple(
        Problem(
            pb.Severity.Name(m.severity).removeprefix("SEVERITY_").lower(), m.line, m.layer, m.text
        )
        for m in messages
    )


def _layer(message: pb.Layer) -> Layer:
    definition = message.definition
    return Layer(
        name=definition.name,
        type=definition.type,
        bottoms=tuple(definition.bottom),
        tops=tuple(definition.top),
        param_shapes=tuple(tuple(shape.dims) for shape in message.param_shapes),
        has_params=message.has_params,
        line=message.line,
        flops=message.flops,
        definition=definition,
    )
