import pytest

from benchmarks import cuda
from tests.cuda.conftest import DEVICE


@pytest.mark.large
def test_the_benchmark_runs_both_sides(workers):
    with workers.new_client() as ob:
        rows = list(cuda.compare(ob.pytorch, str(DEVICE), width=2, rounds=1))
    assert len(rows) == 6
    assert all(row.value > 0 for row in rows)
