"""As much of the Hugging Face Hub as its client needs for a download, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

TOKEN = "hf_dummy_token_of_the_tests"


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        #: The commit and files of each (repository, revision).
        self.revisions = {}
        #: Their files need a token of this value.
        self.gated = {}
        #: Each (repository, file) whose content was asked for.
        self.sent = []
        self.requests = 0
        #: It drops every connection.
        self.down = False
        #: While this is clear, weights stop after three quarters.
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def push(self, repository, files, branch="main"):
        digest = hashlib.sha1()
        for name, content in sorted(files.items()):
            digest.update(name.encode() + content)
        commit = digest.hexdigest()
        for revision in (branch, commit):
            self.revisions[repository, revision] = commit, files
        return commit

    def sent_of(self, repository):
        return sorted(file for each, file in self.sent if each == repository)

    def close(self):
        self.flowing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        if hub.down:
            return None
        path = self.path.partition("?")[0]
        match = re.fullmatch("/api/models/(.+)/revision/([^/]+)()", path) or re.fullmatch(
            "/(.+?)/resolve/([^/]+)/(.+)", path
        )
        repository, revision, name = map(unquote, match.groups()) if match else ("", "", "")
        if (repository, "main") not in hub.revisions:  # Whether a private one exists is a secret.
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        if (repository, revision) not in hub.revisions:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[repository, revision]
        if not name:
            siblings = [{"rfilename": each} for each in files]
            info = {"id": repository, "sha": commit, "siblings": siblings}
            return self._answer(200, {}, json.dumps(info).encode())
        token = hub.gated.get(repository)
        if token and self.headers["Authorization"] != f"Bearer {token}":
            return self._answer(403, {"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            hub.sent.append((repository, name))
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(files[name]).hexdigest()}"'}
        return self._answer(200, headers, files[name])

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[: (most := len(body) * 3 // 4)])
                if self.path.endswith(".safetensors"):
                    self.server.flowing.wait()
                self.wfile.write(body[most:])

    def log_message(self, *_):
        pass
