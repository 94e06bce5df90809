from functools import partial

import pytest

from outboard_workers.pytorch.training.team import fold, subtrees


def written_out(shards):
    leaves = {range(shard, shard + 1): partial(str, shard) for shard in shards}
    return fold(shards, leaves, "({}+{})".format)


def test_the_left_half_takes_the_odd_shard():
    assert written_out(range(5)) == "(((0+1)+2)+(3+4))"


@pytest.mark.parametrize("shards", range(1, 18))
def test_any_number_of_members_adds_in_the_same_order(shards):
    for members in range(1, 20):
        parts = subtrees(shards, members)
        assert len(parts) == min(members, shards)
        sums = {part: partial(written_out, part) for part in parts}
        assert fold(range(shards), sums, "({}+{})".format) == written_out(range(shards))
