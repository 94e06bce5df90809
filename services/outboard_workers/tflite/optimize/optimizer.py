"""Finds the best form of a model that is as right and as fast as its source."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial

from outboard.errors import ConversionDivergedError, ExecutionError
from outboard.tflite.v1.optimize_pb2 import Optimization
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.v1.verification_pb2 import VerifyOptions
from outboard.wire.tensors import element_count
from outboard_workers.core.common.inputs import check_shape, choose
from outboard_workers.core.runtime.context import Context
from outboard_workers.litert.formats import packing
from outboard_workers.litert.formats.editable import EditableModel, Node
from outboard_workers.litert.formats.model_file import Flatbuffer
from outboard_workers.tflite.optimize import gpu_check, model_check, report
from outboard_workers.tflite.optimize.search import Search
from outboard_workers.tflite.optimize.timing import Timer, Times
from outboard_workers.tflite.optimize.trial import Placement, Trial
from outboard_workers.tflite.partition.targets import Gpu, Target
from outboard_workers.tflite.rewrites import folding

#: Of the file, in memory: the source, its weights as objects, and two forms of the result, each
#: with an interpreter.
COPIES = 6


class Optimizer:
    def __init__(
        self,
        source: bytes,
        target: Target,
        shapes: Sequence[TensorSpec],
        verify: VerifyOptions,
        context: Context,
    ) -> None:
        self._source, self._target, self._between = source, target, context.check_cancelled
        file = Flatbuffer(source)
        self._base = packing.unpack(file)
        self._source_nodes = [list(graph.nodes) for graph in self._base.subgraphs]
        self._is_resized = _fix_inputs(self._base, file, shapes)
        sized = Flatbuffer(packing.pack(self._base)) if self._is_resized else file
        self._entries = model_check.entries(sized, verify, context)
        self._checks_gpu = isinstance(target, Gpu) and not verify.skip
        self._on_gpu = lru_cache(2)(partial(gpu_check.check, entry=self._entries[0]))
        self._timer = Timer(target, self._entries, self._between)
        self._times: Times | None = None
        #: The rewrites that were given up for the whole model's sake, and why.
        self._banned: dict[str, str] = {}
        self._obstacles: dict[Node, str] = {}
        self._report = Optimization(target=target.name)

    def run(self) -> tuple[bytes, Optimization]:
        if self._is_resized:
            self._fold()
        before = self._place_source()
        has_room = self._is_resized or any(before.on_cpu)
        if has_room and (trial := self._best_trial(before)):
            return self._changed(before, trial)
        return self._unchanged(before)

    def _place_source(self) -> Placement:
        try:
            return Placement(self._source, self._target)
        except ExecutionError:  # The GPU compiles no dynamic sizes.
            if not self._is_resized:
                raise
        self._report.notes.append("the source is judged with its input sizes fixed")
        return Placement(packing.pack(self._base), self._target)

    def _fold(self) -> None:
        declared = {t: (t.shape, t.signature) for g in self._base.subgraphs for t in g.outputs}
        for graph in self._base.subgraphs:
            self._between()
            self._report.folded_nodes += folding.fold(self._base, graph)
        for tensor, was in () if self._is_resized else declared.items():
            tensor.shape, tensor.signature = was

    def _best_trial(self, before: Placement) -> Trial | None:
        if not self._is_resized:
            self._fold()
        while True:  # Each turn bans a rewrite.
            search = Search(self._base, self._target, self._banned, self._between)
            trial = search.run()
            self._obstacles = {node: each.obstacle for node, each in search.repairs.items()}
            self._report.reordered = trial.reorder()
            if not (self._is_resized or trial.placement.cost() < before.cost()):
                return None
            fault, blame = self._examine(trial)
            if not fault:
                return trial
            if not blame:
                self._report.notes.append(f"constants are not folded, nor nodes reordered: {fault}")
                return None
            self._banned[blame.most_common(1)[0][0]] = fault

    def _examine(self, trial: Trial) -> tuple[str, Counter[str]]:
        """Why it will not do, if it will not, and how much each rewrite is to blame."""
        result, blame = trial.placement.content, Counter[str]()
        is_last_resort = self._is_resized and not trial.replacements  # The caller asked for it.
        try:
            verification = model_check.verify(self._entries, self._source, result)
        except ConversionDivergedError:
            if is_last_resort:
                raise
            for each in trial.replacements:  # One that could not be checked is the first suspect.
                blame[each.rewrites[0]] += round(1000 * (2 if each.error is None else each.error))
            return "the outputs moved past the tolerance", blame
        self._report.verification.CopyFrom(verification)
        if self._checks_gpu and not is_last_resort and (fault := self._fault_on_gpu(result)):
            for each in trial.replacements:
                blame[each.rewrites[0]] += len(each.new)
            return fault, blame
        times = self._times = self._timer.compare(self._source, result)
        if is_last_resort or not (times and times.is_slower):
            return "", blame
        for each in trial.replacements:
            blame[each.rewrites[0]] += round(1e9 * each.check.added_seconds())
        return f"the model ran {times.after / times.before - 1:.0%} slower", blame

    def _fault_on_gpu(self, result: bytes) -> str:
        """How the result does worse there than its source, if it does."""
        if (found := self._on_gpu(result).agreement) is gpu_check.Agreement.FLOAT16:
            return ""
        source = packing.pack(self._base) if self._is_resized else self._source
        if found <= self._on_gpu(source).agreement:
            return ""
        fault = "the GPU gave other answers than the CPU"
        if found is gpu_check.Agreement.FLOAT32:
            return f"{fault} in float16; if you run it in float32, pass --no-verify"
        return fault

    def _changed(self, before: Placement, trial: Trial) -> tuple[bytes, Optimization]:
        self._report.changed = True
        self._report.rewrites.extend(report.rewrites(trial.surviving()))
        if packing.MEMORY_PLAN in before.file.metadata:
            self._report.notes.append(
                f"the metadata {packing.MEMORY_PLAN} is dropped, since it plans for the old tensors"
            )
        return trial.placement.content, self._finish(before, trial.placement, trial.origins())

    def _unchanged(self, before: Placement) -> tuple[bytes, Optimization]:
        for field in ("folded_nodes", "reordered", "verification"):
            self._report.ClearField(field)
        self._report.verification.not_verified = "the file is unchanged"
        self._times = self._timer.compare(self._source, self._source)
        return self._source, self._finish(before, before, self._source_nodes)

    def _finish(
        self, before: Placement, after: Placement, origins: list[list[Node]]
    ) -> Optimization:
        done, times = self._report, self._times
        done.before.CopyFrom(report.figures(before, times.before if times else None))
        done.after.CopyFrom(report.figures(after, times.after if times else None))
        done.before.size, done.timed_on = len(self._source), times.where if times else ""
        done.remaining.extend(
            report.remaining(self._target, after, origins, self._obstacles, self._banned)
        )
        done.notes.extend([*report.target_notes(before, after), *self._timer.notes])
        if self._checks_gpu and done.after.delegated_nodes:
            finding = self._on_gpu(after.content)
            done.notes.append(finding.note)
            done.verification.warnings.extend(filter(None, [finding.warning]))
        return done


def _fix_inputs(model: EditableModel, file: Flatbuffer, shapes: Sequence[TensorSpec]) -> bool:
    """Returns whether any input had a dynamic size that is now fixed."""
    ports, inputs = file.subgraphs[0].input_ports, model.subgraphs[0].inputs
    places = file.aliases(0) | {info.spec.name: place for place, info in enumerate(ports)}
    changed = False
    for given in shapes:
        place = choose(places, given.name, "input")
        element_count(given.shape)  # Refuses a negative size.
        check_shape(ports[place].spec, given.shape)
        tensor = inputs[place]
        changed |= tensor.is_dynamic or tensor.shape != tuple(given.shape)
        tensor.shape, tensor.signature = tuple(given.shape), None
    return changed
