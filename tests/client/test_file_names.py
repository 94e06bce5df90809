"""The other libraries read from constants.proto which files go with a model."""

from outboard._client.model_files import gather
from outboard.v1.constants_pb2 import FileNames
from outboard.wire.model_suffixes import MODEL_SUFFIXES, WEIGHT_SUFFIXES


def test_they_gather_the_files_that_python_does(tmp_path):
    rules = dict(rule.split(":") for rule in FileNames().companions.split())
    assert set(rules) == set().union(*MODEL_SUFFIXES.values())
    data = FileNames().onnx_data.split()
    for suffix in set(rules).union(data, *WEIGHT_SUFFIXES.values()):
        (tmp_path / f"net{suffix}").touch()
    for suffix, others in rules.items():
        expected = {suffix, *filter(None, others.split(",")), *(data if suffix == ".onnx" else ())}
        assert set(gather(tmp_path / f"net{suffix}").paths) == {f"model/net{s}" for s in expected}
