"""What a model's owner can do about the nodes on the CPU, in the order of the time at stake."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from outboard.errors import OutboardError
from outboard.tflite.v1 import partition_pb2 as pb
from outboard.tflite.v1.optimize_pb2 import Optimization
from outboard.tflite.v1.tflite_pb2 import InterpreterOptions
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.v1.verification_pb2 import VerifyOptions
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.sample_inputs import candidate_shapes
from outboard_workers.litert.base import interpreter
from outboard_workers.litert.formats.model_file import Flatbuffer, specs_of
from outboard_workers.tflite.model.model import Model
from outboard_workers.tflite.partition import targets
from outboard_workers.tflite.partition.explain import Planning
from outboard_workers.tflite.report import groups

if not interpreter.IS_LEGACY:
    from outboard_workers.litert.formats import packing
    from outboard_workers.litert.profiler import Profiler
    from outboard_workers.tflite.optimize.optimizer import COPIES, Optimizer
    from outboard_workers.tflite.partition import variants


@dataclass
class Stage:
    """A form of the model, with the time of each node that it leaves on the CPU."""

    planning: Planning
    #: None if the model could not be timed.
    seconds: dict[int, float] | None = None

    def time_of(self, nodes: Iterable[int]) -> float | None:
        return None if self.seconds is None else sum(self.seconds.get(each, 0) for each in nodes)


@dataclass
class Report:
    before: Stage
    #: What `outboard tflite optimize` makes of it, if that is better.
    after: Stage | None = None
    optimization: Optimization | None = None
    advice: list[pb.Advice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Adviser:
    def __init__(self, planning: Planning, name: str, context: Context) -> None:
        self._planning, self._context = planning, context
        self._file = shlex.quote(name) if name else "MODEL.tflite"
        self._report = Report(Stage(planning))

    def run(self) -> Report:
        report, planning = self._report, self._planning
        if not planning.on_cpu:
            return report
        report.before = self._timed(planning)
        if planning.target and not (interpreter.IS_LEGACY or planning.question.subgraph):
            report.advice += self._optimizing(planning.target)
            report.advice += self._quantizing(planning.target)
        report.advice += self._editing(report.after or report.before)
        report.advice.sort(key=lambda each: (-each.seconds, each.partitions, -each.nodes))
        return report

    @cached_property
    def _content(self) -> bytes:
        assert self._planning.model
        return self._planning.model.path.read_bytes()

    def _timed(self, planning: Planning) -> Stage:
        if interpreter.IS_LEGACY or not planning.model or planning.question.subgraph:
            return Stage(planning)
        try:
            profiler = Profiler(planning.model.path.read_bytes(), self._context.check_cancelled)
            return Stage(planning, profiler.nodes(planning.on_cpu))
        except OutboardError as error:
            self._context.check_cancelled()
            if planning is self._planning:
                self._report.notes.append(f"the nodes could not be timed: {error.message}")
            return Stage(planning)

    def _optimizing(self, target: targets.Target) -> Iterator[pb.Advice]:
        """It is really tried: as the model is, and with its sizes fixed if that gains more."""
        report, ports = self._report, self._planning.subgraph
        assert ports
        specs = specs_of(ports.input_ports)
        fixed = [
            TensorSpec(name=spec.name, shape=shape)
            for spec, shape in zip(specs, candidate_shapes(specs, batch=1)[0], strict=True)
            if -1 in spec.shape
        ]
        best, chosen = self._planning, None
        for shapes in ([], fixed) if fixed else ([],):
            found = self._optimized(target, shapes) if best.on_cpu else None
            if found and _cost(found[0]) < _cost(best):
                (best, report.optimization), chosen = found, shapes
        if chosen is None:
            return
        report.after = after = self._timed(best)
        is_described = isinstance(target, targets.Described)
        flags = f"--target {'RULES.toml' if is_described else shlex.quote(target.name)}"
        for each in chosen:
            flags += " --input-shape " + shlex.quote(
                f"{each.name}={','.join(map(str, each.shape))}"
            )
        spent, left = report.before.time_of(self._planning.on_cpu), after.time_of(best.on_cpu)
        yield pb.Advice(
            action=f"Run: outboard tflite optimize {self._file} optimized.tflite {flags}"
            + " (give the sizes that you use)" * bool(chosen),
            ops=_ops(self._planning, self._planning.on_cpu, but=_ops(best, best.on_cpu)),
            nodes=max(len(self._planning.on_cpu) - len(best.on_cpu), 0),
            partitions=best.partitions,
            seconds=None if spent is None or left is None else max(spent - left, 0),
        )

    def _optimized(
        self, target: targets.Target, shapes: list[TensorSpec]
    ) -> tuple[Planning, Optimization] | None:
        try:
            self._context.handles.make_room(COPIES * len(self._content))
            optimizer = Optimizer(self._content, target, shapes, VerifyOptions(), self._context)
            content, optimization = optimizer.run()
            return (self._plan_for(content), optimization) if optimization.changed else None
        except OutboardError as error:
            self._context.check_cancelled()
            if not shapes:
                self._report.notes.append(f"optimizing was tried, and failed: {error.message}")
            return None

    def _quantizing(self, target: targets.Target) -> Iterator[pb.Advice]:
        """For an accelerator that takes only integers. It is shown the model with int8 types."""
        stage = self._report.after or self._report.before
        planning, graph = stage.planning, stage.planning.subgraph
        assert graph
        assert planning.model
        is_float = not any(each.scales for each in graph.tensors if not each.constant)
        if target.name in ("xnnpack", "gpu") or not (is_float and planning.on_cpu):
            return
        with suppress(OutboardError, TypeError, ValueError):
            model, as_int8 = (
                packing.unpack(planning.model.file),
                variants.retyping("float32", "int8"),
            )
            main = model.subgraphs[0]
            nodes = [variants.mapped(node, as_int8) for node in main.nodes]
            (verdict,) = target.judge(Flatbuffer(packing.pack(model.extract(nodes))), 0)
            taken = [each for each in planning.partition(verdict.supported) if each.delegated]
            if moved := set(planning.on_cpu).intersection(n for each in taken for n in each.nodes):
                yield pb.Advice(
                    action=f"Quantize it to int8: outboard tflite quantize {self._file} "
                    f"int8.tflite --quantize integer --samples SAMPLES.npy",
                    ops=_ops(planning, sorted(moved)),
                    nodes=len(moved),
                    partitions=len(taken),
                    seconds=stage.time_of(moved),
                )

    def _editing(self, stage: Stage) -> Iterator[pb.Advice]:
        """For what only a change to the source model can move."""
        planning, found, outside = stage.planning, [], set[int]()
        if not planning.on_cpu:
            return
        for place, cut in ((0, "start the model after"), (-1, "end the model before")):
            nodes = list(planning.subsets[place].nodes)
            if planning.partitions and planning.verdict.supported.isdisjoint(nodes):
                outside.update(nodes)
                ops = tuple(dict.fromkeys(planning.ops[node] for node in nodes))
                action = f"{cut} {_listed(ops)}, and do that work in your application"
                found.append((action, groups.Outcome(ops, nodes, nodes, planning.partitions)))
        for each in groups.worthwhile(planning):
            if not outside.issuperset(each.moved):
                what = _listed(each.ops) + " together" * (len(each.ops) > 1)
                found.append((f"in the source model, replace {what} with supported ops", each))
        for action, each in found:
            is_later = stage is self._report.after
            yield pb.Advice(
                action=f"Beyond optimizing, {action}"
                if is_later
                else action[0].upper() + action[1:],
                ops=each.ops,
                nodes=len(each.moved),
                partitions=each.partitions,
                seconds=stage.time_of(each.moved),
            )

    def _plan_for(self, content: bytes) -> Planning:
        stored = StoredFile([content])
        model = Model(stored.path, InterpreterOptions())
        return Planning(self._planning.question, model, self._context)


def _cost(planning: Planning) -> tuple[int, int]:
    return max(planning.partitions, 1), len(planning.on_cpu)


def _ops(planning: Planning, nodes: Iterable[int], but: Iterable[str] = ()) -> list[str]:
    refused = (planning.ops[each] for each in nodes if each not in planning.verdict.supported)
    return sorted(set(refused).difference(but))


def _listed(names: tuple[str, ...]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if names[1:] else names[0]
