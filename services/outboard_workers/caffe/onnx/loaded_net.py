"""A net that a handle names, with the session that runs it."""

from outboard_workers.caffe.model.net import Net
from outboard_workers.caffe.onnx.runner import Runner
from outboard_workers.core.runtime.handles import LeaseObject


class LoadedNet(LeaseObject):
    noun = "a net"

    def __init__(self, net: Net, threads: int = 0) -> None:
        self.net, self.threads, self.runner = net, threads, Runner(net, threads)

    def replace(self, net: Net) -> None:
        """By one with other weights. As in Caffe, recurrent layers keep their state."""
        state = self.runner.state
        self.net, self.runner = net, Runner(net, self.threads)
        self.runner.state = state

    def nbytes(self) -> int:
        stored = (blob for blobs in self.net.source.weights.values() for blob in blobs)
        return sum(blob.values.nbytes for blob in stored) + self.runner.nbytes()
