"""Imports run one way: a worker, then the core, then what the client and the workers agree on."""

import grimp
import pytest

from outboard.wire import WORKERS

#: Each framework, and the only modules that may import it.
FRAMEWORKS = {
    "torch onnxscript": (
        "outboard_workers.pytorch",
        "outboard.pytorch._exporter",  # These two run only when a user exports a module.
        "outboard.cli.export",
    ),
    "tensorflow keras": ("outboard_workers.tensorflow",),
    "ai_edge_litert tflite_runtime": ("outboard_workers.tflite",),
    "onnx onnxruntime": (
        "outboard_workers.interchange",
        *(f"outboard_workers.{name}" for name in ("pytorch", "tensorflow", "caffe")),
    ),
}
OWN = [f"outboard_workers.{name}" for name in WORKERS]
CORE, SERVING, INTERCHANGE = (f"outboard_workers.{n}" for n in ("core", "serving", "interchange"))


@pytest.fixture
def graph():
    return grimp.build_graph(
        "outboard", "outboard_workers", include_external_packages=True, cache_dir=None
    )


def within(module, *packages):
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def is_contract(module):
    return (
        module == "outboard"
        or within(module, "outboard.wire", "outboard.errors")
        or ("v1" in module.split("."))
    )


def objection(importer, imported):
    for names, users in FRAMEWORKS.items():
        if imported in names.split() and not within(importer, *users):
            return "only its worker imports a framework"
    if within(importer, "outboard"):
        if within(imported, "outboard_workers"):
            return "the client needs no worker"
        if importer != "outboard" and is_contract(importer) and within(imported, "outboard"):
            return None if is_contract(imported) else "the contract knows no client"
        if within(imported, "outboard.cli") and not within(
            importer, "outboard.cli", "outboard.__main__"
        ):
            return "the library knows no command line"
        return None
    if within(imported, "outboard") and not is_contract(imported):
        # The format of a bundle, which the client writes and the worker reads.
        return None if imported == "outboard.pytorch.bundle" else "a worker needs no client"
    if any(within(imported, own) and not within(importer, own) for own in OWN):
        return "nothing imports a worker"
    if within(importer, CORE) and within(imported, SERVING, INTERCHANGE):
        return "the core knows nothing above it"
    if within(importer, *OWN, INTERCHANGE, f"{CORE}.runtime") and (
        within(imported, f"{CORE}.front", SERVING) or imported == "grpc"
    ):
        return "operations know nothing of the front, or of gRPC"
    return None


def test_every_import_keeps_the_rules(graph):
    assert len(graph.modules) > 200
    broken = [
        f"{importer} imports {imported}: {why}"
        for importer in sorted(graph.modules)
        for imported in graph.find_modules_directly_imported_by(importer)
        if (why := objection(importer, imported))
    ]
    assert not broken


def test_nothing_that_the_front_loads_leads_to_a_framework(graph):
    graph.remove_module("outboard.pytorch._exporter")  # Imported only when it is called.
    frameworks = {name for names in FRAMEWORKS for name in names.split()} & graph.modules
    assert {"torch", "tensorflow", "onnx"} <= frameworks
    for module in ("outboard_workers.__main__", *OWN):
        for framework in frameworks:
            assert not graph.find_shortest_chain(module, framework)


@pytest.mark.parametrize(
    ("importer", "imported"),
    [
        ("outboard._client.transport.lease", "torch"),
        ("outboard._client.transport.lease", "outboard_workers.core.common.link"),
        ("outboard._client.transport.lease", "outboard.cli.display"),
        ("outboard.wire.tensors", "outboard._client.arrays"),
        ("outboard_workers.caffe.model.net", "outboard._client.files"),
        ("outboard_workers.caffe.model.net", "outboard_workers.tflite.partition.html"),
        ("outboard_workers.core.spec", "outboard_workers.caffe"),
        ("outboard_workers.core.spec", "outboard_workers.serving.front.model"),
        ("outboard_workers.tflite.partition.subsets", "grpc"),
        ("outboard_workers.tflite.model.model", "tensorflow"),
    ],
)
def test_the_rules_object_to(importer, imported):
    assert objection(importer, imported)
