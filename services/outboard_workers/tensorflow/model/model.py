"""A model on one device."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import tensorflow as tf

from outboard.errors import (
    ExecutionError,
    InvalidArgumentError,
    InvalidModelError,
    UnsupportedError,
)
from outboard_workers.core.common.inputs import choose
from outboard_workers.core.common.scratch import Backup
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.tensorflow.base import devices
from outboard_workers.tensorflow.base.arrays import EagerTensor, to_shape
from outboard_workers.tensorflow.formats import loader
from outboard_workers.tensorflow.formats.archive import MakeRoom
from outboard_workers.tensorflow.graphdef import rewrites
from outboard_workers.tensorflow.model import signature_export
from outboard_workers.tensorflow.model.function_runner import Executor, Function
from outboard_workers.tensorflow.model.prepared_graph import CHECKPOINT, EntryPoint, Program
from outboard_workers.tensorflow.model.session_runner import (
    SessionRunner,
    only_reads,
    session_runner_for,
)
from outboard_workers.tensorflow.model.variables import Variables

#: Writes a SavedModel into an empty folder.
Build: TypeAlias = Callable[[Path], loader.Source]

_DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class Options:
    device: str = ""
    xla: bool = False
    clear_devices: bool = False
    selection: loader.Selection = field(default_factory=loader.Selection)


class Model(LeaseObject):
    noun = "a model"

    def __init__(self, origin: Path | Build, options: Options, make_room: MakeRoom) -> None:
        self.device = devices.claim(options.device)
        self._options = options
        self._functions: dict[str, Function] = {}
        self._session_runners: dict[str, SessionRunner | None] = {}
        with ExitStack() as self._cleanup:
            # It lasts as long as the model, whose ops may read its assets at any time.
            scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="model-"))
            with failing_as(InvalidModelError, "TensorFlow cannot load this model"):
                self._read(origin, Path(scratch).resolve(), make_room)
                self._initialize()
            self._cleanup = self._cleanup.pop_all()

    def nbytes(self) -> int:
        return self._size

    def close(self) -> None:
        self._cleanup.close()
        self._functions.clear()
        self._session_runners.clear()

    @property
    def entry_points(self) -> Mapping[str, EntryPoint]:
        return self._program.entry_points

    def entry_point(self, signature: str) -> EntryPoint:
        return choose(self.entry_points, signature or self.default_signature, "signature")

    def nodes_of(self, entry: EntryPoint) -> list[rewrites.NodeDef]:
        return self._program.nodes_of(entry.fetches, entry.feeds)

    def function(self, entry: EntryPoint) -> Function:
        """Built on first use, since a model may have many signatures."""
        if entry.name not in self._functions:
            with failing_as(InvalidModelError, f"signature {entry.name!r} is not a valid graph"):
                self._functions[entry.name] = self._with_assets(self._compile(entry))
        return self._functions[entry.name]

    def session_runner(self, entry: EntryPoint) -> SessionRunner | None:
        """A faster way from arrays to arrays, for the few signatures that have one."""
        if entry.name not in self._session_runners:
            self.function(entry)  # It finds what is wrong with the graph.
            self._session_runners[entry.name] = None
            if self.device == devices.HOST and not self._options.xla:
                with suppress(tf.errors.OpError):  # The usual way will say what is wrong.
                    self._session_runners[entry.name] = session_runner_for(
                        self._program, entry, self.variables
                    )
        return self._session_runners[entry.name]

    def save(self, folder: Path) -> None:
        """Fill an empty folder with the SavedModel, as it came but for its variables' values."""
        if self.variables.specs and not self._program.saver:
            raise UnsupportedError("the model has variables and no saver, so it cannot be saved")
        for name in ("assets", "assets.extra"):
            if (self._folder / name).is_dir():
                shutil.copytree(self._folder / name, folder / name)
        meta_graph = loader.read_graph(self._folder, self._options.selection.tags)
        if self._options.clear_devices:
            for node in rewrites.every_node(meta_graph.graph_def):
                node.device = ""
        loader.write_graph(folder, meta_graph)
        self._save_variables(folder)

    @contextmanager
    def copy(
        self, entry: EntryPoint, device: str = "", shapes: Mapping[str, Sequence[int]] | None = None
    ) -> Iterator[Path]:
        """A temporary SavedModel of one signature, with nothing in it that was not screened."""
        with tempfile.TemporaryDirectory(prefix="copy-") as name:
            loader.write_graph(
                Path(name), signature_export.of(self._program, entry, device, shapes or {})
            )
            self._save_variables(Path(name))
            Path(name, "assets").symlink_to(self._folder / "assets")  # The converter looks there.
            yield Path(name)

    @property
    def _folder(self) -> Path:
        self._backup.restore()
        return self._source

    def _with_assets(self, function: Function) -> Function:
        """Its ops may read them on any run, long after a cleaner has come by."""

        def run(inputs: Sequence[EagerTensor]) -> Sequence[EagerTensor]:
            self._backup.restore()
            return function(inputs)

        return run if any(self._folder.glob("assets/*")) else function

    def _read(self, origin: Path | Build, scratch: Path, make_room: MakeRoom) -> None:
        selection = self._options.selection
        if isinstance(origin, Path):
            source = loader.locate(origin.resolve(), scratch, selection, make_room)
        else:
            source = origin(scratch)
        if source.format != "GraphDef" and (selection.inputs or selection.outputs):
            raise InvalidArgumentError("only a frozen GraphDef takes names of inputs and outputs")
        self.format, self.layers, self._source = source.format, source.layers, source.folder
        self.traits = source.traits
        self._backup = self._cleanup.enter_context(closing(Backup(source.folder)))
        self._size = loader.size_of(source.folder)
        make_room(self._size)
        meta_graph = loader.read_graph(source.folder, selection.tags)
        program = Program(meta_graph, source.folder, self._options.clear_devices)
        self._program = program
        has_checkpoint = (source.folder / CHECKPOINT).with_suffix(".index").is_file()
        if program.saver and program.variables and not has_checkpoint:
            raise InvalidModelError(
                f"the SavedModel has variables and no {CHECKPOINT}.index; send its whole folder"
            )
        if not has_checkpoint:
            program.saver = None

    def _initialize(self) -> None:
        program = self._program
        self._executor = Executor(program, self.device)
        self._cleanup.callback(self._executor.close)
        try:
            if program.saver:
                self._run_saver(program.saver.restore_op_name, self._folder)
            self._executor.compile({}, program.initializers)([])
        except ExecutionError as error:
            message = f"the model cannot be initialized: {error.message}"
            raise InvalidModelError(message, error.metadata) from None
        self.variables = Variables(program.variables, self._executor)
        self._cleanup.callback(self.variables.close)
        only = len(self.entry_points) == 1
        self.default_signature = next(iter(self.entry_points)) if only else _DEFAULT_SIGNATURE
        if self.default_signature in self.entry_points:
            self.function(self.entry_point(""))

    def _compile(self, entry: EntryPoint) -> Function:
        feeds = {
            port.tensor: tf.TensorSpec(to_shape(port.spec), port.dtype) for port in entry.inputs
        }
        if len(feeds) < len(entry.inputs):
            raise InvalidModelError(f"signature {entry.name!r} feeds one tensor twice")
        function = self._executor.compile(feeds, entry.fetches, xla=self._options.xla)
        if only_reads(self.nodes_of(entry)):
            return function
        variables = self.variables

        def run_and_touch(inputs: Sequence[EagerTensor]) -> Sequence[EagerTensor]:
            try:
                return function(inputs)
            finally:
                variables.touch()

        return run_and_touch

    def _save_variables(self, folder: Path) -> None:
        if self._program.saver:
            (folder / CHECKPOINT).parent.mkdir()
            with failing_as(InvalidModelError, "the model's saver is not a valid graph"):
                self._run_saver(self._program.saver.save_tensor_name, folder)

    def _run_saver(self, op: str, folder: Path) -> None:
        assert self._program.saver
        prefix = rewrites.full_name(self._program.saver.filename_tensor_name)
        feeds = {prefix: tf.TensorSpec([], tf.string)}
        function = self._executor.compile(feeds, [f"^{rewrites.node_of(op)}"])
        function([tf.constant(str(folder / CHECKPOINT))])
