"""A file that is unpacked, edited and packed keeps all that the edit did not touch."""

import inspect
import io
import re
import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as lite

from outboard_workers.litert.formats import editable, packing
from outboard_workers.litert.formats.editable import Node
from outboard_workers.litert.formats.model_file import Flatbuffer
from outboard_workers.litert.runner import Runner
from tests.tflite.corpus import MODELS, model_path

QUICK = ("made_control_edges", "made_lstm_while", "two_signatures", "l2_norm_composite")


def read(name):
    return Flatbuffer(model_path(name))


def described(file):
    """All that the file says, with tensors in place of their numbers."""

    def tensors(graph, numbers):
        return [graph.tensors[number] if number >= 0 else None for number in numbers]

    graphs = [
        (
            graph.describe(),
            graph.codes,
            graph.graph.control_edges,
            [(tensors(graph, n.inputs), tensors(graph, n.outputs)) for n in graph.graph.nodes],
        )
        for graph in file.subgraphs
    ]
    metadata = {k: v for k, v in file.metadata.items() if k != packing.MEMORY_PLAN}
    return graphs, [each.describe() for each in file.signatures], metadata, file.description


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.large) for n in MODELS]
)
def test_a_file_is_the_same_model_after_a_round_trip(name):
    file = read(name)
    content = packing.pack(packing.unpack(file))
    assert described(Flatbuffer(content)) == described(file)
    assert packing.pack(packing.unpack(Flatbuffer(content))) == content


def test_attached_files_are_found_from_the_start_of_the_new_file():
    whole = io.BytesIO(model_path("hello_world_float").read_bytes())
    with zipfile.ZipFile(whole, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    model = packing.unpack(Flatbuffer(whole.getvalue()))
    model.metadata["more"] = bytes(1000)
    content = packing.pack(model)
    assert zipfile.ZipFile(io.BytesIO(content)).read("labels.txt") == b"cat\ndog\n"
    # The readers on devices take the offset as it is written, where Python's would correct it.
    offset = int.from_bytes(content[content.rindex(b"PK\x01\x02") + 42 :][:4], "little")
    assert content[offset : offset + 4] == b"PK\x03\x04"


def test_new_nodes_inherit_control_edges():
    model = packing.unpack(read("made_control_edges"))
    graph = next(each for each in model.subgraphs if each.control_edges)
    before, old = graph.control_edges[0]
    graph.replace({old: (new := [old.copy(), old.copy()])})
    edges = Flatbuffer(packing.pack(model)).subgraphs[model.subgraphs.index(graph)].graph
    wanted = {(graph.nodes.index(before), graph.nodes.index(node)) for node in new}
    assert wanted <= set(edges.control_edges)


def test_an_edit_runs_and_leaves_its_source_alone():
    source = packing.unpack(read("hello_world_float"))
    model = source.copy()
    graph = model.subgraphs[0]
    last, (result,) = graph.nodes[-1], graph.outputs
    last.outputs = [result.like("inner")]
    graph.nodes.append(Node("NEG", list(last.outputs), [result]))
    plain, negated = (Runner(packing.pack(each)) for each in (source, model))
    x = {plain.inputs[0].spec.name: np.float32([[1]])}
    assert negated.run(x)[result.name] == -plain.run(x)[result.name] != 0


def test_no_field_of_the_schema_has_been_overlooked():
    """A newer LiteRT may bring more. Decide for each whether packing must renumber it."""
    suspect = re.compile("index|indices|graph|buffer|tensor|computation|scales|points", re.I)
    fields = {
        name
        for title, kind in vars(lite).items()
        if title.endswith("T") and inspect.isclass(kind)
        for name in vars(kind())
        if suspect.search(name) and not editable._NAMES_A_SUBGRAPH.search(name)
    }
    renumbered = {"buffer", "opcodeIndex", "tensorIndex", *packing._NAMES_A_TENSOR}
    rebuilt = {"buffers", "subgraphs", "tensors"}
    kept = {"externalBuffer", "externalBuffers", "externalBufferGroups", "variantTensors"}
    about_elements = {
        *("arrayIndices", "arrayIndicesType", "diagonalRecurrentTensors", "indexVectorDim"),
        *("indicesAreSorted", "limitIndices", "startIndexMap", "startIndices", "uniqueIndices"),
        "validateIndices",
    }
    others = {"debugMetadataIndex", "metadataBuffer"}
    assert fields == renumbered | rebuilt | kept | about_elements | others
