"""What writing a TFLite file gives back, on either worker."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from outboard._client.verification import Verification, verification
from outboard.v1 import verification_pb2
from outboard.v1.quantization_pb2 import Precision, QuantizationReport

Mode: TypeAlias = Literal["int8", "integer", "dynamic", "float16"]


@dataclass(frozen=True)
class QuantizedLayer:
    """A node with weights, and the nodes without any that follow it."""

    name: str
    op: str
    #: "int8", "int16", "dynamic", "int8_weights", "float16_weights" or "float32".
    precision: str
    #: It was kept wider than was asked, because the outputs changed too much.
    sensitive: bool
    #: If so, the relative error in the outputs when it alone was narrowed.
    error: float
    weights: int


@dataclass(frozen=True)
class Conversion:
    #: The length of the .tflite file.
    size: int
    verification: Verification
    #: Empty unless the file is quantized.
    layers: tuple[QuantizedLayer, ...] = ()
    #: The ops without weights that a quantized file still computes in floating point.
    float_ops: tuple[str, ...] = ()

    @property
    def sensitive_layers(self) -> list[QuantizedLayer]:
        """The worst first."""
        return sorted((each for each in self.layers if each.sensitive), key=lambda e: -e.error)


def conversion(
    size: int, checked: verification_pb2.Verification, report: QuantizationReport
) -> Conversion:
    layers = tuple(
        QuantizedLayer(
            each.name,
            each.op,
            Precision.Name(each.precision).removeprefix("PRECISION_").lower(),
            each.sensitive,
            each.error,
            each.weights,
        )
        for each in report.layers
    )
    return Conversion(size, verification(checked), layers, tuple(report.float_ops))
