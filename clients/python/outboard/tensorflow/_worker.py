"""What the TensorFlow worker offers beside what every worker does."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from outboard._client.external_data import with_external_data
from outboard._client.files import FileSource
from outboard._client.operands import Operands
from outboard._client.operation import M, Steps, operation
from outboard._client.tensor import as_names, checked_arguments, shape_specs
from outboard._client.verification import verify_options
from outboard._client.worker import Worker
from outboard.tensorflow._model import Model
from outboard.tensorflow._streams import DeviceContext, Stream, Watch
from outboard.tensorflow._tensors import DeviceTensor, call_op, device_name
from outboard.tensorflow.v1 import devices_pb2, streams_pb2, tensorflow_pb2
from outboard.v1.device_pb2 import Device

Size = int | str


class TensorFlow(Worker[M]):
    @operation
    def configure(
        self,
        *,
        cpus: int = 1,
        cpu_memory_limit: Size | None = None,
        gpus: Iterable[int] | Mapping[int, Size | Sequence[Size]] | None = None,
        intra_op_threads: int = 0,
        inter_op_threads: int = 0,
    ) -> Steps[list[Device]]:
        """Set up this lease's devices, before anything uses one. Returns them.

        ``gpus`` lists the visible cards by ``gpu_id``. As a mapping it gives each a memory limit,
        or a list of limits, which splits the card into that many logical devices.
        """
        with checked_arguments():
            request = devices_pb2.ConfigureDevicesRequest(
                cpus=cpus,
                cpu_memory_limit="" if cpu_memory_limit is None else str(cpu_memory_limit),
                intra_op_threads=intra_op_threads,
                inter_op_threads=inter_op_threads,
            )
            for gpu_id in () if gpus is None else gpus:
                limits = gpus[gpu_id] if isinstance(gpus, Mapping) else ()
                sizes = [limits] if isinstance(limits, int | str) else limits
                request.gpus.add(gpu_id=gpu_id, memory_limits=map(str, sizes))
            request.hide_gpus = gpus is not None and not request.gpus
        reply: devices_pb2.ConfigureDevicesResponse = yield request
        return list(reply.devices)

    @operation
    def load(
        self,
        model: FileSource,
        *,
        device: str | Device = "",
        xla: bool = False,
        tags: str | Iterable[str] = (),
        inputs: str | Iterable[str] = (),
        outputs: str | Iterable[str] = (),
        clear_devices: bool = False,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        channels_last: bool = False,
        samples: Iterable[Any] = (),
        tolerance: float | None = None,
        verify: bool = True,
    ) -> Steps[Model[M]]:
        """Load a SavedModel's folder or archive, a frozen GraphDef, a Keras file or ONNX.

        ``tags`` picks one of a SavedModel's graphs. ``inputs`` and ``outputs`` name a GraphDef's
        tensors. ``clear_devices`` ignores the devices that the graph pins its ops to.

        The rest are for ONNX, whose ``outputs`` may be any of its values. ``input_shapes`` fixes
        dynamic axes, and ``channels_last`` makes images NHWC at the inputs and outputs too. The
        model is checked against onnxruntime on the ``samples``, or on a random input.
        """
        with (
            with_external_data(model) as source,
            Operands(self._driver) as operands,
            checked_arguments(),
        ):
            reply: tensorflow_pb2.LoadModelResponse = yield tensorflow_pb2.LoadModelRequest(
                file=operands.file(source),
                device=device_name(device),
                xla=xla,
                tags=as_names(tags),
                inputs=as_names(inputs),
                outputs=as_names(outputs),
                clear_devices=clear_devices,
                input_shapes=shape_specs(input_shapes),
                channels_last=channels_last,
                verify=verify_options(operands, samples, tolerance, verify),
            )
        return Model[M](self._driver, reply)._loaded_from(model)

    def context(self, device: str | Device = "CPU:0") -> DeviceContext[M]:
        """A device's default context, for copies and ops. Makes no call."""
        return DeviceContext(self._driver, device_name(device))

    @operation
    def stream(self, device: str | Device = "", *, capacity: int = 0) -> Steps[Stream[M]]:
        """Make a stream. ``capacity`` bounds its unfinished work, and is 1,024 by default."""
        with checked_arguments():
            request = streams_pb2.CreateStreamRequest(device=device_name(device), capacity=capacity)
        reply: streams_pb2.CreateStreamResponse = yield request
        return Stream(self._driver, reply)

    def watch(self, *, after: int = 0, follow: bool = False) -> Watch[M]:
        """The statuses of events as they complete, past the one whose ``position`` is ``after``.

        It ends when no event is pending, unless it is to ``follow`` those recorded later.
        """
        return Watch(self._driver, after, follow)

    @operation
    def op(self, name: str, /, *inputs: Any, **attributes: Any) -> Steps[Any]:
        """Call an op of ``tf.raw_ops``, as in ``op("MatMul", a, b, transpose_b=True)``.

        The inputs go by position, or by name in a dict. It runs on the device of the first that
        has one, and returns a tensor there, or a tuple of them.
        """
        with checked_arguments():
            request = devices_pb2.CallOpRequest(name=name)
        return call_op(self._driver, DeviceTensor, request, inputs, attributes)

    @operation
    def ops(self, pattern: str = "*") -> Steps[list[devices_pb2.Op]]:
        """The ``name`` and ``signature`` of each op that matches, as in "*conv*"."""
        with checked_arguments():
            request = devices_pb2.ListOpsRequest(pattern=pattern)
        reply: devices_pb2.ListOpsResponse = yield request
        return list(reply.ops)
