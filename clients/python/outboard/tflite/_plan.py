"""Plans and pieces."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outboard._client.arrays import specs
from outboard._client.file_names import check_name
from outboard._client.files import FilePath, read_bytes
from outboard._client.operands import Operands
from outboard._client.operation import Driver, M, Remote, Steps, operation
from outboard._client.tensor import Tensor, checked_arguments
from outboard._client.transport import transfer
from outboard._client.worker import Runnable
from outboard.errors import InvalidArgumentError
from outboard.tflite.v1 import partition_pb2 as pb
from outboard.tflite.v1 import tflite_pb2
from outboard.v1.handle_pb2 import Handle
from outboard.wire.tensors import Array


class SubsetType(enum.IntEnum):
    """The values of ``tflite::NodeSubset::Type``."""

    UNEXPLORED = 0
    PARTITION = 1
    NON_PARTITION = 2


@dataclass
class NodeSubset:
    """Nodes that run together: on the delegate (``PARTITION``) or on the CPU."""

    type: SubsetType
    nodes: list[int]
    input_tensors: list[int]
    output_tensors: list[int]


class Interpreted(Runnable[M]):
    """What a model and its pieces both do."""

    @operation
    def run(
        self,
        inputs: Any,
        *,
        signature: str = "",
        resize: bool = False,
        quantize: bool = False,
        dequantize: bool = False,
    ) -> Steps[dict[str, Array]]:
        """Run on an array, or a dict of arrays by input name. Returns the outputs by name.

        With no signature it runs the main subgraph, and the names are its tensors'. ``resize``
        allows any shapes. ``quantize`` and ``dequantize`` take and give real values.
        """
        return self._run(
            tflite_pb2.RunModelRequest,
            inputs,
            signature=signature,
            resize=resize,
            quantize=quantize,
            dequantize=dequantize,
        )

    @operation
    def run_resident(
        self,
        inputs: Any,
        *,
        signature: str = "",
        resize: bool = False,
        quantize: bool = False,
        dequantize: bool = False,
    ) -> Steps[dict[str, Tensor[M]]]:
        """Like ``run``, but the outputs stay in the worker."""
        return self._run_resident(
            tflite_pb2.RunModelRequest,
            inputs,
            signature=signature,
            resize=resize,
            quantize=quantize,
            dequantize=dequantize,
        )

    @operation
    def reset(self) -> Steps[None]:
        """Put variables and resources back as they were loaded."""
        yield tflite_pb2.ResetModelRequest(model=self._handle)


class Pieces(Interpreted[M]):
    """Standalone models that, run in order, compute the whole."""

    def __init__(self, driver: Driver, handle: Handle, manifest: pb.Manifest) -> None:
        super().__init__(driver, handle)
        self.manifest = manifest
        self.pieces = list(manifest.pieces)
        self.inputs = specs([port.info.spec for port in manifest.inputs])
        self.outputs = specs([port.info.spec for port in manifest.outputs])

    @operation
    def time(self, inputs: Any = None, *, runs: int = 10) -> Steps[list[float]]:
        """Each piece's median seconds on the worker's CPU, by default on zeros. Resets state."""
        with Operands(self._driver) as operands, checked_arguments():
            reply: pb.TimePiecesResponse = yield pb.TimePiecesRequest(
                pieces=self._handle,
                inputs=None if inputs is None else operands.inputs(inputs),
                runs=runs,
            )
        return list(reply.seconds)

    @operation
    def save(self, folder: FilePath) -> Steps[list[Path]]:
        """Write the .tflite files and manifest.json into a folder or a .zip.

        Returns the files, in order.
        """
        zipped = is_archive_name(Path(folder))
        reply: pb.ExportPiecesResponse = yield pb.ExportPiecesRequest(pieces=self._handle)
        save = transfer.save_file if zipped else transfer.save_folder
        save(self._driver.lease, reply.archive, folder)
        return [Path(folder, Path(piece.file).name) for piece in self.manifest.pieces]


def is_archive_name(path: Path) -> bool:
    """Whether pieces go there as a .zip, and not into a folder. Refuses where neither can."""
    manifest = path / "manifest.json"
    if manifest.is_file() and b'"outboard.tflite.pieces"' not in read_bytes(manifest):
        raise InvalidArgumentError(f"{manifest} is not that of pieces; name another folder")
    zipped = not path.is_dir() and bool(check_name(path, "pieces", ".zip"))
    if path.is_file() and not zipped:
        raise InvalidArgumentError(f"{path} is a file; name a folder, or a .zip file")
    return zipped


class Plan(Remote[M]):
    """How a delegate divides a graph."""

    def __init__(
        self, driver: Driver, question: pb.Question, answer: pb.Plan, model: Runnable[M] | None
    ) -> None:
        super().__init__(driver)
        self._question = question
        self._model = model  # The question names it, so it must not be garbage collected.
        types = list(SubsetType)
        #: In the order that they run.
        self.subsets = [
            NodeSubset(types[s.type], s.nodes[:], s.input_tensors[:], s.output_tensors[:])
            for s in answer.subsets
        ]
        #: Where the supported nodes came from: "given", "rules", "measured" or "reported".
        self.evidence = pb.Evidence.Name(answer.evidence).removeprefix("EVIDENCE_").lower()
        self.notes = list(answer.notes)

    @property
    def partitions(self) -> int:
        """How many subsets are delegated."""
        return sum(subset.type is SubsetType.PARTITION for subset in self.subsets)

    @operation
    def explain(self, *, advise: bool = False) -> Steps[pb.Explanation]:
        """``cpu_nodes`` with reasons, ``boundaries`` with bytes, and ``savings``, best first.

        With ``advise`` it also has ``advice``, for which the model is timed and optimized.
        """
        reply: pb.ExplainResponse = yield self._explaining(advise=advise)
        return reply.explanation

    @operation
    def save_html(
        self, path: FilePath, *, seconds: Mapping[int, float] | None = None, advise: bool = True
    ) -> Steps[pb.Explanation]:
        """Write what ``explain`` returns as one self-contained page, with any times by subset."""
        check_name(path, "a page", ".html", ".htm")
        reply: pb.ExplainResponse = yield self._explaining(
            html=True, seconds=seconds, advise=advise
        )
        transfer.save_file(self._driver.lease, reply.html, path)
        return reply.explanation

    @operation
    def split(self) -> Steps[Pieces[M]]:
        """A standalone model for each subset."""
        if not self._model:
            raise InvalidArgumentError("a bare graph has no model to split")
        reply: pb.SplitResponse = yield pb.SplitRequest(
            model=self._question.model, plan=self._question
        )
        return Pieces(self._driver, reply.pieces, reply.manifest)

    def _explaining(self, **fields: Any) -> pb.ExplainRequest:
        name = self._model._source if self._model else ""
        return pb.ExplainRequest(question=self._question, name=name, **fields)
