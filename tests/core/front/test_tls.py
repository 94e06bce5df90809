"""Certificates that change under a running worker."""

import http.client
import ssl
from contextlib import closing

from cryptography.hazmat.primitives.asymmetric import ec, rsa

import outboard
from outboard_workers.core.front.tls import Tls
from outboard_workers.core.settings import Settings
from tests.network import issue_certificate
from tests.serving.http.client import HttpWorker
from tests.support import eventually
from tests.teams import mount_secret, reloads


def reachable(worker, ca, client):
    """Over gRPC and over HTTP, on new connections."""
    context = ssl.create_default_context(cafile=ca)
    context.load_cert_chain(*client)
    found = [True, True]
    try:
        with worker.connect(outboard.Tls(ca, *client), retry_for=0) as ob:
            ob.tflite.status()
    except outboard.errors.WorkerUnavailableError:
        found[0] = False
    try:
        with closing(http.client.HTTPSConnection("127.0.0.1", worker.port, context=context)) as web:
            web.request("GET", "/v2/health/live")
            web.getresponse()
    except OSError:
        found[1] = False
    return found


def test_a_new_certificate_and_ca_apply_and_a_broken_pair_does_not(tmp_path, request):
    old, new, first, second = (issue_certificate(tmp_path, name) for name in "abcd")
    secret = tmp_path / "secret"

    def mount(cert, key, client):
        mount_secret(secret, cert=cert.read_bytes(), key=key.read_bytes(), ca=client.read_bytes())

    mount(*old, first[0])
    flags = ("--tls-cert", secret / "cert", "--tls-key", secret / "key")
    worker = HttpWorker("tflite", *flags, "--tls-client-ca", secret / "ca")
    request.addfinalizer(worker.stop)
    mount(new[0], old[1], first[0])
    worker.logged(r"(KEY_VALUES_MISMATCH).*keeping the last good")
    assert reachable(worker, old[0], first) == [True, True]

    with worker.connect(outboard.Tls(old[0], *first)) as ob:
        tensor = ob.tflite.tensor([1])
        mount(*new, second[0])
        eventually(lambda: reloads(worker))
        assert tensor.numpy() == [1]
    assert reachable(worker, new[0], second) == [True, True]
    assert reachable(worker, new[0], first) == [False, False]
    assert reachable(worker, old[0], second) == [False, False]


def test_a_key_that_grpc_would_fail_every_handshake_with_does_not_apply(tmp_path):
    cert, key = issue_certificate(tmp_path, "a", key=rsa.generate_private_key(65537, 2048))
    tls = Tls(Settings(tls_cert=cert, tls_key=key))
    for curve, usable in ((ec.SECP521R1(), False), (ec.SECP384R1(), True)):
        before = tls.http_context.latest
        issue_certificate(tmp_path, "a", key=ec.generate_private_key(curve))
        for _ in range(2):
            tls.files.poll()
        assert (tls.http_context.latest is not before) == usable
        assert ("make an RSA" in tls.files.problem) != usable
