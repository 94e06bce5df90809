import pytest

from outboard.v1.tensor_pb2 import Tensor, TensorSpec
from outboard_workers.core.common.inputs import match_inputs
from tests.support import fails

SPECS = [TensorSpec(name=name, shape=[-1, 2]) for name in ("query", "key")]


def file_of(*names):
    return [Tensor(name=name, data=name.encode(), shape=[5, 2], optional=True) for name in names]


@pytest.mark.parametrize(
    ("given", "taken"),
    [
        (file_of("y", "key", "query"), [b"query", b"key"]),
        (file_of("arr_2", "arr_1", "arr_0"), [b"arr_0", b"arr_1"]),
        ([Tensor(name="key", data=b"given"), *file_of("y", "x")], [b"x", b"given"]),
    ],
)
def test_several_inputs_are_found_among_a_files_arrays(given, taken):
    assert [each.data for each in match_inputs(SPECS, given)] == taken


def test_nothing_stands_in_for_one_of_several_inputs():
    with fails("INVALID_ARGUMENT", "no tensor is given for 'key'"):
        match_inputs(SPECS, file_of("query", "x"))
    with fails("INVALID_ARGUMENT", "no input 'a'"):
        match_inputs(SPECS, file_of("a", "b"))
