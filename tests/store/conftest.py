"""Every test here runs on a folder, and under ``make test-large`` on a real S3 server."""

import json
import secrets
import signal
import subprocess
from contextlib import contextmanager, suppress

import numpy as np
import obstore
import pytest
from ai_edge_litert import schema_py_generated as lite
from obstore.store import LocalStore, S3Store

from tests.hostile.packing import packed
from tests.network import free_port
from tests.support import eventually, tool

_PORTS = [
    f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
]
_IDENTITY = {
    "name": "tests",
    "credentials": [{"accessKey": "key", "secretKey": "secret"}],
    "actions": ["Admin", "Read", "Write", "List"],
}
X = np.ones(1, np.float32)


def times(factor, padding=0):
    """A TFLite model that answers ``factor``, in a file that is ``padding`` bytes longer."""
    multiply = lite.BuiltinOperator.MUL
    tensors = [
        lite.TensorT(shape=[1], name=n, buffer=int(n == "factor")) for n in ("x", "factor", "y")
    ]
    node = lite.OperatorT(inputs=[0, 1], outputs=[2])
    model = lite.ModelT(
        version=3,
        operatorCodes=[lite.OperatorCodeT(deprecatedBuiltinCode=multiply, builtinCode=multiply)],
        subgraphs=[lite.SubGraphT(tensors, inputs=[0], outputs=[2], operators=[node])],
        buffers=[lite.BufferT(), lite.BufferT(data=np.float32([factor]).view(np.uint8))],
    )
    return packed(model) + bytes(padding)


def answer(model):
    return model.run(X)["y"].item()


class Place:
    """Somewhere for a store, with a way in that goes round Outboard's code."""

    def __init__(self, location, backend, env=None):
        self.location, self.env, self._backend = location, env or {}, backend

    def keys(self, part=""):
        return sorted(
            each["path"] for each in obstore.list(self._backend).collect() if part in each["path"]
        )

    def read(self, key):
        return obstore.get(self._backend, key).bytes().to_bytes()

    def write(self, key, content):
        obstore.put(self._backend, key, content)

    def delete(self, key):
        obstore.delete(self._backend, key)

    def damage(self, key):
        content = bytearray(self.read(key))
        content[len(content) // 2] ^= 1
        self.write(key, bytes(content))


class Folder(Place):
    def __init__(self, path):
        super().__init__(str(path), LocalStore(path, mkdir=True))
        self.path = path

    @contextmanager
    def down(self):
        """As a volume that is no longer mounted."""
        away = self.path.rename(self.path.with_name("away"))
        try:
            yield
        finally:
            away.rename(self.path)


class Bucket(Place):
    def __init__(self, server):
        prefix = secrets.token_hex(4)
        super().__init__(f"s3://models/{prefix}", server.backend(prefix), server.env)
        self.down = server.frozen


class SeaweedFs:
    def __init__(self, folder):
        (folder / "s3.json").write_text(json.dumps({"identities": [_IDENTITY]}))
        ports = {name: free_port() for name in _PORTS}
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [
                    *(tool("weed"), "server", f"-dir={folder}", "-master.telemetry=false"),
                    *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
                    *("-s3", f"-s3.config={folder}/s3.json", "-volume.preStopSeconds=0"),
                    *("-master.volumeSizeLimitMB=256", "-volume.max=40"),
                    *(f"-{name}={port}" for name, port in ports.items()),
                ],
                cwd=folder,
                stdout=log,
                stderr=log,
            )

    def backend(self, prefix):
        return S3Store(
            "models",
            prefix=prefix,
            endpoint=self.env["AWS_ENDPOINT_URL"],
            region="us-east-1",
            access_key_id="key",
            secret_access_key="secret",
            client_options={"allow_http": True},
            retry_config={"max_retries": 2},
        )

    def is_ready(self):
        """The first write also makes the bucket, and the next ones wait until it has volumes."""
        assert self.process.poll() is None, "SeaweedFS has ended"
        with suppress(obstore.exceptions.BaseError, OSError):
            return all(obstore.put(self.backend("start"), key, bytes(4096)) for key in "abc")

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    server = SeaweedFs(tmp_path_factory.mktemp("seaweedfs"))
    try:
        eventually(server.is_ready, 120)
        yield server
    finally:
        server.process.kill()
        server.process.wait()


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.large)])
def place(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return Folder(tmp_path / "store")
    bucket = Bucket(request.getfixturevalue("s3"))
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    return bucket


@pytest.fixture
def replica(serve, place):
    """Starts another replica on the store, and gives it with a ``.client`` of that worker."""
    clients = []

    def start(*flags, worker="tflite"):
        served = serve(worker, "--store", place.location, "--store-poll", 0.1, *flags)
        clients.append(served.connect(retry_for=0))
        served.client = getattr(clients[-1], worker)
        return served

    yield start
    for each in clients:
        each.close()
