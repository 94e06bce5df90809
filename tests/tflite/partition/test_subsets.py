from functools import cache
from random import Random

import pytest
from ai_edge_litert.interpreter import Interpreter

from benchmarks.synthetic import model_of
from outboard_workers.litert.formats import control_edges
from outboard_workers.litert.formats.graph import Graph, Node
from outboard_workers.tflite.partition import delegate_probe
from outboard_workers.tflite.partition.subsets import Mode, ordering_edges, partition
from tests.support import fails

INDEPENDENT = [Node([0], [1]), Node([0], [2]), Node([0], [3])]


def test_an_edge_that_points_backwards_takes_another_sweep():
    (subset,) = partition(Graph(INDEPENDENT, [1, 2, 3], [(2, 0)]), [0, 1, 2])
    assert subset.nodes == [1, 2, 0]


@pytest.mark.parametrize("mode", Mode)
def test_a_graph_with_no_nodes_has_no_subsets(mode):
    assert partition(Graph([], [0]), [], mode) == []


@pytest.mark.parametrize(("edges", "cause"), [([(0, 1), (1, 0)], "cycle"), ([(0, 3)], "no node")])
def test_impossible_control_edges(edges, cause):
    with fails("INVALID_MODEL", cause):
        partition(Graph(INDEPENDENT, [], edges), [])


def test_control_edge_metadata_must_parse_exactly():
    entry = bytes([1, 2, 1, 4, 0x80, 0x01, 0])
    assert control_edges.parse(entry, 2) == [[(2, 64)], []]
    for malformed in (b"", entry[:-1], entry + b"\0", entry + b"\x80", b"\2" + entry[1:]):
        assert control_edges.parse(malformed, 2) is None
    assert control_edges.parse(entry, 1) is None


def random_graph(random):
    nodes, tensors = [], 1
    for _ in range(random.randint(1, 14)):
        inputs = random.choices([-1, *range(tensors)], k=random.randint(0, 3))
        made = random.randint(1, 2)
        nodes.append(Node(inputs, list(range(tensors, tensors + made)), random.random() < 0.2))
        tensors += made
    edges = [sorted(random.sample(range(len(nodes)), 2)) for _ in range(len(nodes) // 3)]
    order = list(range(len(nodes)))
    if random.random() < 0.3 and not any(node.might_have_side_effect for node in nodes):
        random.shuffle(order)  # Some files store their nodes out of order.
    edges = [(order.index(before), order.index(after)) for before, after in edges]
    outputs = random.sample(range(tensors), 2)
    return Graph([nodes[index] for index in order], outputs, random.choice([None, edges]))


@pytest.mark.parametrize(
    ("mode", "option"),
    [("greedy", "clustering"), ("in_order", "clustering"), ("single_node", "node_fusion")],
)
def test_random_graphs_equal_the_live_runtime(ob, mode, option):
    random = Random(mode)
    for _ in range(200):
        graph = random_graph(random)
        content, everything = model_of(graph), set(range(len(graph.nodes)))
        supported = {node for node in everything if random.random() < 0.6}
        subsets = ob.tflite.load(content).partition(supported, mode=mode).subsets
        # The runtime shows a delegate only its own subsets, and treats the two types alike.
        for kind, nodes in ((1, supported), (2, everything - supported)):
            flags = {f"experimental_disable_delegate_{option}": mode != "greedy"}
            theirs = delegate_probe.preview(
                Interpreter(model_content=content, **flags), 0, sorted(nodes)
            )
            ours = [[s.nodes, s.input_tensors, s.output_tensors] for s in subsets if s.type == kind]
            assert ours == theirs, graph


def test_fewest_reaches_the_lower_bound():
    random, improved = Random(0), 0
    for _ in range(500):
        graph = random_graph(random)
        supported = {node for node in range(len(graph.nodes)) if random.random() < 0.6}

        @cache
        def runs_up_to(node, graph=graph, supported=frozenset(supported)):
            earlier = [
                i
                for i, each in enumerate(graph.nodes)
                if set(each.outputs) & set(graph.nodes[node].inputs)
            ]
            earlier += [
                before for before, after in ordering_edges(graph, Mode.GREEDY) if after == node
            ]
            starts = [runs_up_to(i) + (node in supported and i not in supported) for i in earlier]
            return max([int(node in supported), *starts])

        greedy, fewest = (
            sum(s.delegated for s in partition(graph, supported, m))
            for m in (Mode.GREEDY, Mode.FEWEST)
        )
        assert fewest == max(map(runs_up_to, range(len(graph.nodes))))
        improved += fewest < greedy
    assert improved > 10


def test_a_bare_graph_and_the_delegates_limits(ob):
    def delegated(graph, supported, **options):
        plan = ob.tflite.partition_graph(graph, [len(graph)], supported, **options)
        return [subset.nodes for subset in plan.subsets if subset.type == 1]

    fork = [([0], [1]), ([0], [2]), ([1, 2], [3])]
    assert delegated(fork, [0, 2]) == [[0], [2]]
    assert delegated(fork, [0, 2], mode="fewest") == [[0, 2]]
    assert delegated(fork, [0, 1, 2], control_edges=[(1, 0)]) == [[1, 0, 2]]
    chain, supported = [([n], [n + 1]) for n in range(9)], [0, 2, 3, 4, 6, 7]
    assert delegated(chain, supported, max_partitions=1) == [[2, 3, 4]]
    assert delegated(chain, supported, min_nodes=2) == [[2, 3, 4], [6, 7]]
    assert delegated(chain, supported, max_partitions=2, min_nodes=4) == []
