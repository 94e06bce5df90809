import pytest

from outboard_workers.tflite import control_edges
from outboard_workers.tflite.partition import Graph, Mode, Node, partition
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
