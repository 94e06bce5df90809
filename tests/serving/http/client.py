"""Calls a worker over HTTP, and checks every exchange against the document that it serves."""

import http.client
import json
import re
import socket
from contextlib import closing
from functools import cached_property
from typing import NamedTuple
from urllib.parse import urlsplit

import jsonschema

from tests.support import Served

TOKEN, VISITOR = "sesame", "visitor"


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    content: bytes

    @property
    def json(self):
        return json.loads(self.content)

    @property
    def reason(self):
        return self.headers["outboard-reason"]


class HttpWorker(Served):
    def __init__(self, worker, *flags, token=TOKEN, **options):
        access = ("--inference-token", VISITOR) if token else ()
        super().__init__(
            worker, "--http-listen=127.0.0.1:0", *access, *flags, token=token, **options
        )
        self.url = self.logged(r'HTTP is at ([^\s"]+)')
        self.port = urlsplit(self.url).port

    @cached_property
    def document(self):
        return self.send("GET", "/openapi.json").json

    def send(self, method, path, body=None, token=TOKEN, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if token:
            headers.setdefault("authorization", f"Bearer {token}")
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return Answer(reply.status, reply.headers, reply.read())

    def call(self, path, body=None, status=200, method=None, **options):
        """The reply's JSON. With a body it is a POST."""
        method = method or ("GET" if body is None else "POST")
        answer = self.send(method, path, None if body is None else json.dumps(body), **options)
        assert answer.status == status, answer.content[:1000]
        operation = self._operation(method, path)
        if body is not None and status == 200:
            self._check(body, operation["requestBody"])
        responses = operation["responses"]
        self._check(answer.json, responses.get(str(status), responses["default"]))
        return answer.json

    def refuses(self, path, body, match, reason="INVALID_ARGUMENT", status=400):
        content = body if isinstance(body, bytes) else json.dumps(body)
        answer = self.send("POST", path, content)
        assert (answer.status, answer.reason) == (status, reason), answer.content[:1000]
        self._check(answer.json, self._operation("POST", path)["responses"]["default"])
        assert re.search(match, answer.content.decode()), answer.content

    def dial(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=120)

    def _operation(self, method, path):
        return next(
            operations[method.lower()]
            for pattern, operations in self.document["paths"].items()
            if method.lower() in operations
            and re.fullmatch(re.sub(r"{\w+}", "[^/]+", pattern), path)
        )

    def _check(self, value, described):
        schema = described["content"]["application/json"]["schema"]
        components = self.document["components"]
        jsonschema.Draft202012Validator({**schema, "components": components}).validate(value)


def head(path, length, token=TOKEN, **headers):
    """The start of a POST, for a bare socket."""
    fields = {"host": "localhost", "authorization": f"Bearer {token}", **headers}
    fields |= {} if length is None else {"content-length": length}
    lines = (f"{name.replace('_', '-')}: {value}\r\n" for name, value in fields.items())
    return f"POST {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


def answer_on(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return Answer(reply.status, reply.headers, reply.read())


def is_closed(connection):
    """Waits until it is, or until something arrives."""
    try:
        return not connection.recv(1)
    except ConnectionError:
        return True


def tensor(data, datatype=None, shape=None, name="x", **parameters):
    fields = {"name": name, "datatype": datatype, "shape": shape, "data": data}
    return {k: v for k, v in {**fields, "parameters": parameters or None}.items() if v is not None}
