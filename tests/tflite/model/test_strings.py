import numpy as np

from tests.support import cli
from tests.tflite.strings import CASES, assert_echoes, echo


def test_strings_of_any_rank_come_back_whole_on_every_path(ob):
    model, cases = ob.tflite.load(echo()), [*CASES, [], [[], []]]
    assert_echoes(model, cases)
    assert_echoes(model, cases, signature="echo")
    assert_echoes(model.split(at=["inner"]), cases)
    assert_echoes(model.publish("strings"), CASES[:5])


def test_a_file_that_would_drop_a_nul_is_not_written(cli_workers, tmp_path):
    (model := tmp_path / "echo.tflite").write_bytes(echo())
    cli("run", model, '["a"]', "-o", tmp_path / "out.npy")
    refusal = cli("run", model, r'["b\u0000"]', "-o", tmp_path / "out.npy", status=1).stderr
    assert ("ends in a NUL" in refusal, np.load(tmp_path / "out.npy").tolist()) == (True, [b"a"])
    cli("run", model, r'["b\u0000"]', "-o", tmp_path / "out.json")
    assert (tmp_path / "out.json").read_text() == '{"same": ["b\\u0000"]}\n'
