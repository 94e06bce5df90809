"""A loaded model: running it, its variables, its placement and its conversion."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outboard._client.arrays import Spec, specs
from outboard._client.file_names import check_name
from outboard._client.files import FilePath
from outboard._client.operands import Operands, fetch_named
from outboard._client.operation import Driver, M, Steps, operation
from outboard._client.quantization import Conversion, Mode, conversion
from outboard._client.tensor import as_names, checked_arguments, shape_specs
from outboard._client.transport import transfer
from outboard._client.verification import verification, verify_options
from outboard._client.worker import Runnable
from outboard.errors import InvalidArgumentError
from outboard.tensorflow._tensors import DeviceTensor
from outboard.tensorflow.v1 import tensorflow_pb2 as pb
from outboard.wire.tensors import Array

QUANTIZATIONS = {
    "float16": pb.QUANTIZATION_FLOAT16,
    "dynamic": pb.QUANTIZATION_DYNAMIC_RANGE,
    "int8": pb.QUANTIZATION_INT8,
    "integer": pb.QUANTIZATION_INTEGER,
}


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    #: The inputs that have a default value.
    optional_inputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class PlacedOp:
    name: str
    op: str
    device: str
    #: The sum over its runs.
    seconds: float
    runs: int


@dataclass(frozen=True)
class Placement:
    ops: tuple[PlacedOp, ...]
    #: Each has its ``tensor``, ``source``, ``destination`` and ``bytes``.
    copies: tuple[pb.DeviceCopy, ...]


class Model(Runnable[M]):
    def __init__(self, driver: Driver, loaded: pb.LoadModelResponse) -> None:
        super().__init__(driver, loaded.model)
        self.format = loaded.format
        self.device = loaded.device
        self.default_signature = loaded.default_signature
        self.signatures = {
            each.name: Signature(
                specs(each.inputs), specs(each.outputs), tuple(each.optional_inputs)
            )
            for each in loaded.signatures
        }
        self.variables = specs(loaded.variables)
        #: How far it is from onnxruntime, if it came from ONNX.
        self.verification = (
            verification(loaded.verification) if loaded.HasField("verification") else None
        )

    @operation
    def run(self, inputs: Any = None, *, signature: str = "") -> Steps[dict[str, Array]]:
        """Run on an array, or a dict of arrays by input name. Returns the outputs by name.

        The default signature is "serving_default", or else the model's only one.
        """
        return self._run(pb.RunModelRequest, {} if inputs is None else inputs, signature=signature)

    @operation
    def run_resident(
        self, inputs: Any = None, *, signature: str = ""
    ) -> Steps[dict[str, DeviceTensor[M]]]:
        """Like ``run``, but the outputs stay on the model's device."""
        fields = {"signature": signature, "keep_outputs": True}
        outputs = yield from self._outputs(
            pb.RunModelRequest, {} if inputs is None else inputs, fields
        )
        device = getattr(self, "device", "")  # A batch's stand-in has no attributes.
        return {each.name: DeviceTensor(self._driver, each, device) for each in outputs}

    @operation
    def read_variables(self, names: str | Iterable[str] = ()) -> Steps[dict[str, Array]]:
        """The current values of those named, or of all."""
        with checked_arguments():
            request = pb.ReadVariablesRequest(model=self._handle, names=as_names(names))
        reply: pb.ReadVariablesResponse = yield request
        return fetch_named(self._driver.lease, reply.values)

    @operation
    def assign_variables(self, values: Mapping[str, Any]) -> Steps[None]:
        """Set variables from arrays or resident tensors. If one does not fit, none is set."""
        with Operands(self._driver) as operands:
            yield pb.AssignVariablesRequest(model=self._handle, values=operands.inputs(values))

    @operation
    def save(self, path: FilePath) -> Steps[None]:
        """Write a SavedModel with the variables as they are now: a .zip, or else a new folder."""
        zipped = is_archive_name(target := Path(path))
        reply: pb.SaveModelResponse = yield pb.SaveModelRequest(model=self._handle)
        if zipped:
            transfer.save_file(self._driver.lease, reply.archive, target)
        else:
            transfer.save_folder(self._driver.lease, reply.archive, target)

    @operation
    def placement(self, inputs: Any = None, *, signature: str = "") -> Steps[Placement]:
        """Trace one call on a copy of the model. With no inputs, the worker makes some up."""
        with Operands(self._driver) as operands:
            tensors = [] if inputs is None else operands.inputs(inputs)
            with checked_arguments():
                request = pb.ReportPlacementRequest(
                    model=self._handle, inputs=tensors, signature=signature
                )
            reply: pb.ReportPlacementResponse = yield request
        ops = (
            PlacedOp(o.name, o.op, o.device, o.time.ToNanoseconds() / 1e9, o.runs)
            for o in reply.ops
        )
        return Placement(tuple(ops), tuple(reply.copies))

    @operation
    def to_tflite(
        self,
        path: FilePath,
        *,
        quantize: Mode | None = None,
        samples: Iterable[Any] = (),
        signature: str = "",
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        tolerance: float | None = None,
        verify: bool = True,
    ) -> Steps[Conversion]:
        """Write a .tflite file, and report how far its outputs are from the model's.

        Each of the ``samples`` is one call's inputs, as ``run`` takes them. ``input_shapes`` fixes
        the dynamic axes of inputs. Past the ``tolerance`` nothing is written; its default follows
        the model's types. With ``quantize``, both work as in ``outboard.tflite.Model.quantize``.
        """
        check_name(path, "a TFLite model", ".tflite")
        if quantize is not None and quantize not in QUANTIZATIONS:
            known = ", ".join(QUANTIZATIONS)
            raise InvalidArgumentError(f"there is no quantization {quantize!r}; use {known}")
        with Operands(self._driver) as operands, checked_arguments():
            request = pb.ConvertToTfLiteRequest(
                model=self._handle,
                signature=signature,
                quantization=QUANTIZATIONS.get(quantize or "", pb.QUANTIZATION_UNSPECIFIED),
                verify=verify_options(operands, samples, tolerance, verify),
                input_shapes=shape_specs(input_shapes),
            )
            reply: pb.ConvertToTfLiteResponse = yield request
        transfer.save_file(self._driver.lease, reply.file, path)
        return conversion(reply.size, reply.verification, reply.report)


def is_archive_name(path: Path) -> bool:
    """Whether a SavedModel goes there as a .zip, and not as a folder. Refuses where neither can."""
    if check_name(path, "a SavedModel", ".zip"):
        return True
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InvalidArgumentError(f"{path} exists; name a new folder, or a .zip file")
    return False
