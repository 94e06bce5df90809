"""A net that a handle names, and how one is built from its files."""

from collections.abc import Mapping

from outboard.caffe.v1.schema_pb2 import NetState
from outboard_workers.caffe.layers.base import Shape
from outboard_workers.caffe.model.loader import Source
from outboard_workers.caffe.model.net import Net
from outboard_workers.caffe.onnx.runner import Runner
from outboard_workers.core.runtime.handles import LeaseObject


class LoadedNet(LeaseObject):
    noun = "a net"

    def __init__(self, net: Net, threads: int = 0) -> None:
        self.threads = threads
        self.replace(net)

    def replace(self, net: Net) -> None:
        self.net, self.runner = net, Runner(net, self.threads)

    def nbytes(self) -> int:
        stored = (blob for blobs in self.net.source.weights.values() for blob in blobs)
        return sum(blob.values.nbytes for blob in stored) + self.runner.nbytes()


def build(source: Source, asked: NetState, input_shapes: Mapping[str, Shape]) -> Net:
    """As in Caffe, the caller's phase and level win over the file's, and stages add up."""
    state = NetState()
    state.MergeFrom(source.definition.state)
    state.phase = asked.phase
    state.MergeFrom(asked)
    return Net(source, state, input_shapes)
