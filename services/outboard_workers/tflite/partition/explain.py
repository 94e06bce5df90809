"""Answers a Question, and explains the answer."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

from outboard.errors import InvalidArgumentError
from outboard.tflite.v1 import partition_pb2 as pb
from outboard_workers.core.runtime.context import Context
from outboard_workers.litert.formats.graph import Graph, Node
from outboard_workers.tflite.model.model import Model
from outboard_workers.tflite.partition import causes, supported_nodes
from outboard_workers.tflite.partition.subsets import Limits, Mode, Subset, partition_within

_MODES = {pb.PartitionMode.Value(f"PARTITION_MODE_{mode.name}"): mode for mode in Mode}
# Each costs a partitioning, and a bare graph may call every node something else.
_MAX_SAVINGS = 250  # Limit: Ops whose savings an explanation lists, most common first
_DROPPED = "supported, but the limits on the number and size of partitions dropped it"
_UNLISTED = "not among those supported"


class Planning:
    def __init__(self, question: pb.Question, model: Model | None, context: Context) -> None:
        if question.mode and question.mode not in _MODES:
            raise InvalidArgumentError(f"there is no partition mode {question.mode}")
        self._mode = _MODES.get(question.mode, Mode.GREEDY)
        self.subgraph = model.file.subgraph(question.subgraph) if model else None
        self.graph = self.subgraph.graph if self.subgraph else _bare(question.graph)
        self.ops = self.subgraph.ops if self.subgraph else [n.op for n in question.graph.nodes]
        self.question, self.model = question, model
        self.verdict, self._asked = supported_nodes.find(
            question.support, self.ops, model, question.subgraph, context
        )
        self.target_name = self._asked.name if self._asked else ""
        #: What can be asked about another form of the model. It knows nothing of excluded ops.
        self.target = None if question.support.exclude_ops else self._asked
        most = (
            question.max_partitions
            if question.HasField("max_partitions")
            else self.verdict.max_partitions
        )
        self._limits = Limits(most, question.min_nodes)
        self.subsets = self.partition(self.verdict.supported)

    def plan(self) -> pb.Plan:
        plan = pb.Plan(evidence=self.verdict.evidence, notes=self.verdict.notes)
        kinds = (pb.NodeSubset.TYPE_NON_PARTITION, pb.NodeSubset.TYPE_PARTITION)
        for delegated, nodes, inputs, outputs in self.subsets:
            plan.subsets.add(
                type=kinds[delegated], nodes=nodes, input_tensors=inputs, output_tensors=outputs
            )
        return plan

    def explanation(self) -> pb.Explanation:
        return pb.Explanation(
            cpu_nodes=self.cpu_nodes,
            boundaries=self.boundaries,
            weight_bytes=self.weight_bytes,
            savings=self._savings(),
        )

    @property
    def partitions(self) -> int:
        return sum(each.delegated for each in self.subsets)

    @cached_property
    def on_cpu(self) -> list[int]:
        return sorted(node for each in self.subsets if not each.delegated for node in each.nodes)

    @cached_property
    def cpu_nodes(self) -> list[pb.CpuNode]:
        reasons, graph = self.verdict.reasons, self.subgraph
        if self._asked and self.model and graph:
            reasons = causes.find(self._asked, self.model.file, graph.index, self.verdict)
        return [
            pb.CpuNode(
                node=node,
                op=self.ops[node],
                reason=_DROPPED if node in self.verdict.supported else reasons.get(node, _UNLISTED),
                tensors=causes.tensors_of(graph, node) if graph else "",
            )
            for node in self.on_cpu
        ]

    @cached_property
    def boundaries(self) -> list[pb.Boundary]:
        return self._boundaries(self.subsets)

    @cached_property
    def weight_bytes(self) -> list[int]:
        tensors = self.subgraph.tensors if self.subgraph else []
        constants = {number: info.size for number, info in enumerate(tensors) if info.constant}
        return [sum(constants.get(n, 0) for n in each.input_tensors) for each in self.subsets]

    def partition(self, supported: Collection[int]) -> list[Subset]:
        """What the plan would be, if these were the supported nodes."""
        return partition_within(self.graph, supported, self._mode, self._limits)

    def _boundaries(self, subsets: Sequence[Subset]) -> list[pb.Boundary]:
        made_in = {n: place for place, each in enumerate(subsets) for n in each.output_tensors}
        crossing = defaultdict(list)
        for place, subset in enumerate(subsets):
            for number in subset.input_tensors:
                if number in made_in:
                    crossing[made_in[number], place].append(number)
        found = []
        for (source, destination), numbers in sorted(crossing.items()):
            found.append(pb.Boundary(source=source, destination=destination, tensors=numbers))
            for number in numbers if self.subgraph else ():
                assert self.subgraph
                if number in self.subgraph.unpackers:
                    found[-1].weight_bytes += self.subgraph.tensors[number].size
                else:
                    found[-1].activation_bytes += self.subgraph.tensors[number].size
        return found

    def _cost(self, subsets: Sequence[Subset]) -> tuple[int, int]:
        """Delegated subsets, and the bytes that pass between them and others."""
        moved = sum(
            each.activation_bytes
            for each in self._boundaries(subsets)
            if subsets[each.source].delegated or subsets[each.destination].delegated
        )
        return sum(subset.delegated for subset in subsets), moved

    def _savings(self) -> list[pb.Saving]:
        supported = self.verdict.supported
        unsupported = Counter(
            op for node, op in enumerate(self.ops) if op and node not in supported
        )
        partitions, moved = self._cost(self.subsets)
        savings = []
        for op, count in unsupported.most_common(_MAX_SAVINGS):
            more = supported.union(node for node, each in enumerate(self.ops) if each == op)
            fewer, less = self._cost(self.partition(more))
            savings.append(
                pb.Saving(
                    op=op, nodes=count, partitions=partitions - fewer, activation_bytes=moved - less
                )
            )
        return sorted(savings, key=lambda s: (-s.partitions, -s.activation_bytes, -s.nodes, s.op))


def _bare(message: pb.Graph) -> Graph:
    nodes = [Node(list(n.inputs), list(n.outputs), n.might_have_side_effect) for n in message.nodes]
    edges = [(edge.before, edge.after) for edge in message.control_edges.edges]
    return Graph(nodes, list(message.outputs), edges if message.HasField("control_edges") else None)
