"""Replicas that have only a tokens file train together while its tokens are replaced."""

import pytest

from tests.jobs.cluster import Cluster, training_on
from tests.jobs.training import ENDLESS
from tests.store.conftest import Folder
from tests.support import eventually
from tests.teams import reloads, write_tokens

pytestmark = pytest.mark.filterwarnings("ignore:the job ")


def test_a_replica_that_never_had_the_old_token_joins(tmp_path, training):
    def start(cluster, file, secret):
        tokens = write_tokens(tmp_path / file, team={"token": secret})
        # The client is given the secret, and the worker only the file.
        return cluster.start("--tokens", tokens, token=secret, env={"OUTBOARD_TOKEN": ""})

    with Cluster(Folder(tmp_path / "store")) as cluster:
        first = start(cluster, "first", "old")
        training.submit(first.client, "team-job", epochs=ENDLESS, replicas=2, shards=2)
        second = start(cluster, "second", "new")
        process = eventually(lambda: first.job_process("team-job"))
        assert not second.job_process("team-job")

        write_tokens(tmp_path / "first", team={"token": "new"})
        eventually(lambda: reloads(first))
        first.client = second.client
        assert training_on([first, second], "team-job") == [first, second]
        assert first.job_process("team-job") == process
        second.client.job("team-job").cancel()
        assert "bad signature" not in first.log + second.log
