"""A model in pieces: running them in order, and their archive."""

import hashlib
import json
import statistics
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from google.protobuf import json_format

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.tflite.v1.partition_pb2 import Manifest
from outboard.tflite.v1.tflite_pb2 import InterpreterOptions
from outboard.wire.tensors import Array
from outboard.wire.text import decode_text
from outboard_workers.core.common.archives import make_room_for
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.tflite.model.model import Interface, Model, Runnable
from outboard_workers.tflite.pieces.cuts import Cut

FORMAT = "outboard.tflite.pieces"
VERSION = 1
MANIFEST = "manifest.json"


class Pieces(Runnable):
    noun = "a model in pieces"

    def __init__(self, manifest: Manifest, models: Sequence[Model]) -> None:
        self.manifest = manifest
        self._models = models
        self._interface = Interface(
            [port.info for port in manifest.inputs],
            [port.info for port in manifest.outputs],
            {alias: place for place, port in enumerate(manifest.inputs) for alias in port.aliases},
        )
        self._last_reader = {n: place for place, p in enumerate(manifest.pieces) for n in p.inputs}
        self._last_reader |= {port.tensor: len(models) for port in manifest.outputs}

    def nbytes(self) -> int:
        return sum(model.nbytes() for model in self._models)

    def close(self) -> None:
        for model in self._models:
            model.close()

    def reset(self) -> None:
        for model in self._models:
            model.reset()

    def interface(self, signature: str) -> Interface:
        if signature:
            raise InvalidArgumentError("pieces have no signatures; they run one subgraph")
        return self._interface

    def run(self, inputs: Sequence[Array], signature: str = "") -> list[Array]:
        return self._run_timed(inputs)[0]

    def time(self, inputs: Sequence[Array], runs: int, between: Callable[[], None]) -> list[float]:
        samples = []
        try:
            for _ in range(runs + 1):
                between()
                samples.append(self._run_timed(inputs)[1])
        finally:
            self.reset()
        return [statistics.median(times) for times in zip(*samples[1:], strict=True)]

    def export(self) -> StoredFile:
        stored = StoredFile()
        with zipfile.ZipFile(stored.path, "w", strict_timestamps=False) as archive:
            archive.writestr(
                MANIFEST,
                json_format.MessageToJson(
                    self.manifest,
                    preserving_proto_field_name=True,
                    always_print_fields_with_no_presence=True,
                ),
            )
            for piece, model in zip(self.manifest.pieces, self._models, strict=True):
                archive.write(model.path, piece.file)
        return stored

    def _run_timed(self, inputs: Sequence[Array]) -> tuple[list[Array], list[float]]:
        values = {
            port.tensor: array for port, array in zip(self.manifest.inputs, inputs, strict=True)
        }
        seconds = []
        for place, (piece, model) in enumerate(
            zip(self.manifest.pieces, self._models, strict=True)
        ):
            start = time.perf_counter()
            results = model.run([values[number] for number in piece.inputs])
            seconds.append(time.perf_counter() - start)
            values.update(zip(piece.outputs, results, strict=True))
            for number in piece.inputs:
                if self._last_reader[number] == place:
                    values.pop(number, None)
        return [values[port.tensor] for port in self.manifest.outputs], seconds


def assemble(
    model: Model, index: int, cuts: Sequence[Cut], files: Iterable[bytes], from_plan: bool
) -> Pieces:
    subgraph, aliases = model.file.subgraphs[index], model.file.aliases(index)
    manifest, models = Manifest(format=FORMAT, version=VERSION), []
    for place, info in enumerate(subgraph.input_ports):
        others = [name for name, position in aliases.items() if position == place]
        manifest.inputs.add(tensor=subgraph.inputs[place], info=info, aliases=others)
    for number, info in zip(subgraph.outputs, subgraph.output_ports, strict=True):
        manifest.outputs.add(tensor=number, info=info)
    for place, (cut, content) in enumerate(zip(cuts, files, strict=True)):
        manifest.pieces.add(
            file=f"piece_{place:0{len(str(len(cuts) - 1))}}.tflite",
            sha256=hashlib.sha256(content).hexdigest(),
            nodes=cut.nodes,
            inputs=cut.inputs,
            outputs=cut.outputs,
            subset=cut.group if from_plan else None,
            size=len(content),
        )
        models.append(_load(content, model.options))
    return Pieces(manifest, models)


def load_archive(
    path: Path, options: InterpreterOptions, make_room: Callable[[int], None]
) -> Pieces:
    with (
        failing_as(InvalidModelError, "these are not the pieces of a model"),
        zipfile.ZipFile(path) as archive,
    ):
        make_room_for(path, archive, make_room)
        fields = json.loads(decode_text(archive.read(MANIFEST)))
        if (fields.get("format"), fields.get("version")) != (FORMAT, VERSION):
            raise InvalidModelError(
                f"this worker reads version {VERSION} of {FORMAT}, and the manifest is version "
                f"{fields.get('version')!r} of {fields.get('format')}"
            )
        manifest = json_format.ParseDict(fields, Manifest())
        return Pieces(manifest, list(_verified(manifest, archive, options)))


def _verified(
    manifest: Manifest, archive: zipfile.ZipFile, options: InterpreterOptions
) -> Iterator[Model]:
    available = {port.tensor for port in manifest.inputs}
    for piece in manifest.pieces:
        content = archive.read(piece.file)
        if hashlib.sha256(content).hexdigest() != piece.sha256:
            raise InvalidModelError(f"{piece.file} is not the file that the manifest describes")
        model = _load(content, options)
        main = model.file.subgraphs[0]
        fits = (len(main.inputs), len(main.outputs)) == (len(piece.inputs), len(piece.outputs))
        if not (fits and available.issuperset(piece.inputs)):
            raise InvalidModelError(f"the manifest does not connect {piece.file} to what it needs")
        available.update(piece.outputs)
        yield model
    if not available.issuperset(port.tensor for port in manifest.outputs):
        raise InvalidModelError("no piece in the manifest makes one of the model's outputs")


def _load(content: bytes, options: InterpreterOptions) -> Model:
    stored = StoredFile([content])
    return Model(stored.path, options)
