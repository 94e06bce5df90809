import logging
from logging.handlers import BufferingHandler
from pathlib import Path

import click
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import outboard
from outboard_workers.core import settings
from outboard_workers.core.front.auth import Access
from outboard_workers.core.spec import WorkerSpec
from tests.network import issue_certificate
from tests.support import Raw, cli, fails, refused


def test_everything_but_health_needs_the_token(serve):
    worker = serve("caffe", token="sesame")
    paths = [method.path for method in WorkerSpec.named("caffe").methods]
    paths.append("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
    for headers in ({}, {"authorization": "Bearer sesam"}, {"authorization": "sesame"}):
        with Raw(worker.address, **headers) as raw:
            health_pb2_grpc.HealthStub(raw.channel).Check(health_pb2.HealthCheckRequest())
            for path in paths:
                with refused("UNAUTHENTICATED") as caught:
                    raw.channel.unary_unary(path)(b"", metadata=raw.metadata())
                assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    with worker.connect() as ob:
        environment = Path(f"/proc/{ob.caffe.info().lease_pid}/environ").read_bytes()
    assert b"sesame" not in environment
    assert "sesame" not in worker.log


def test_a_token_file_may_have_a_mark_and_a_line_end(serve, tmp_path, monkeypatch):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    worker = serve("caffe", "--token-file", tmp_path / "token", token="overridden")
    monkeypatch.setenv("OUTBOARD_TOKEN_FILE", str(tmp_path / "token"))
    with outboard.connect(caffe=worker.address) as ob:
        assert ob.caffe.info().worker == "caffe"
    with worker.connect() as ob, fails("UNAUTHENTICATED"):
        ob.caffe.info()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--listen", "127.0.0.1:0"], "needs a token"),
        (["--listen", "7704", "--no-token"], "HOST:PORT"),
        (["--no-token", "--tls-cert", __file__], "both --tls-cert and --tls-key"),
        (["--no-token", "--tls-cert", __file__, "--tls-key", __file__], "not a PEM file"),
        (["--no-token", "--inference-token", "x"], "restricts nothing"),
        (["--token", "x", "--inference-token", "x"], "restricts nothing"),
        (["--no-token", "--listen", "127.0.0.1:0", "--metrics-listen", "9090"], "HOST:PORT"),
        (["--no-token", "--token", ""], "--token is empty"),
        (["--token", "x", "--token-file", __file__], "holds another"),
        (["--listen", "unix:%00abstract"], "unix:PATH"),
        (["--no-token", "--max-bytes", "plenty"], "'plenty' is not a size"),
    ],
)
def test_unsafe_or_wrong_settings_are_refused_in_one_line(flags, cause):
    (line,) = cli("serve", "caffe", *flags, status=1).stderr.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("arguments", "variables", "admitted"),
    [
        ("--token=flag", {"NO_TOKEN": "1"}, ["flag"]),
        ("--token-file=token", {"NO_TOKEN": "1"}, ["file"]),
        ("--no-token", {"TOKEN": "variable"}, ["variable"]),
        ("--no-token --token=flag", {}, ["flag"]),
        ("--token=flag", {"TOKEN_FILE": "token", "TOKEN": "variable"}, ["flag"]),
        ("--token-file=token", {"TOKEN": "variable"}, ["file"]),
        ("", {"TOKEN": "file", "TOKEN_FILE": "token"}, ["file"]),
        ("", {"TOKEN": "", "TOKEN_FILE": "token"}, ["file"]),
        ("--token=x --inference-token=flag", {"INFERENCE_TOKEN_FILE": "token"}, ["flag"]),
        ("", {"TOKEN": "variable", "TOKEN_FILE": "token"}, "holds another"),
        ("", {"TOKEN": " ", "NO_TOKEN": "1"}, "OUTBOARD_TOKEN is empty"),
        ("", {"TOKEN": "", "NO_TOKEN": "0"}, "needs a token"),
    ],
)
def test_conflicting_settings_admit_no_one_else(
    arguments, variables, admitted, tmp_path, monkeypatch
):
    logged = BufferingHandler(capacity=10)
    monkeypatch.setattr(logging.getLogger("outboard_workers"), "handlers", [logged])
    monkeypatch.chdir(tmp_path)
    Path("token").write_text("file")
    for name, value in variables.items():
        monkeypatch.setenv(f"OUTBOARD_{name}", value)
    command = click.Command("serve", params=[*settings.options()])
    context = command.make_context("serve", arguments.split())
    if isinstance(admitted, str):
        with fails("INVALID_ARGUMENT", admitted):
            Access(settings.resolve(context))
        return
    access = Access(settings.resolve(context))
    tokens = ("flag", "variable", "file", "")
    assert [each for each in tokens if access.look_up(f"Bearer {each}").role] == admitted
    assert logged.buffer or variables["TOKEN"] == "file", "something was ignored in silence"


def test_a_second_worker_cannot_share_a_port(serve):
    taken = serve("caffe").address
    (line,) = cli("serve", "caffe", "--no-token", "--listen", taken, status=1).stderr.splitlines()
    assert f"cannot listen on {taken}" in line


def test_tls(serve, tmp_path, monkeypatch):
    cert, key = issue_certificate(tmp_path, "worker")
    stranger, _ = issue_certificate(tmp_path, "stranger")
    worker = serve("caffe", "--tls-cert", cert, "--tls-key", key, token="sesame")
    for wrong in (None, outboard.Tls(ca=stranger)):
        with worker.connect(wrong, retry_for=0) as ob, fails("WORKER_UNAVAILABLE", "TLS"):
            ob.caffe.info()
    monkeypatch.setenv("OUTBOARD_TLS_CA", str(cert))
    with worker.connect() as ob:
        assert ob.caffe.tensor([1]).numpy() == [1]


def test_mutual_tls(serve, tmp_path):
    cert, key = issue_certificate(tmp_path, "worker")
    client, stranger = issue_certificate(tmp_path, "client"), issue_certificate(tmp_path, "other")
    files = {"CERT": cert, "KEY": key, "CLIENT_CA": client[0]}
    worker = serve("caffe", env={f"OUTBOARD_TLS_{name}": str(path) for name, path in files.items()})
    for wrong in (outboard.Tls(cert), outboard.Tls(cert, *stranger)):
        with worker.connect(wrong, retry_for=0) as ob, fails("WORKER_UNAVAILABLE"):
            ob.caffe.info()
    with worker.connect(outboard.Tls(cert, *client)) as ob:
        assert ob.caffe.tensor([1]).numpy() == [1]


def test_onnxruntimes_telemetry_is_off(serve, tmp_path, monkeypatch):
    # When it is on, it leaves a device id and a queue of events in these folders.
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    worker = serve("caffe", env=dict.fromkeys(("HOME", "XDG_CACHE_HOME", "TMPDIR"), str(tmp_path)))
    files = [path.name for path in tmp_path.rglob("*") if path.is_file()]
    assert files == [".outboard-scratch"], worker.log
