"""A stand-in for the Hugging Face Hub on loopback, with the routes that its client uses for small files."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import constants


def new_repository(private, files=None):
    first = "0" * 40
    return SimpleNamespace(private=private, commits={first: files or {".gitattributes": b""}}, branches={"main": first})


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def route(self):
        path, repositories = urlparse(self.path).path, self.server.repositories
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/api/validate-yaml":
            return self.answer({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in repositories else 200
            repositories.setdefault(name, new_repository(asked.get("private") or asked.get("visibility") == "private"))
            return self.answer({"url": f"{constants.ENDPOINT}/{name}"}, status)
        parts = [*map(unquote, path.removeprefix("/api/models")[1:].split("/"))]
        name, (action, revision, *rest) = "/".join(parts[:2]), parts[2:] or ["revision", "main"]
        repository = repositories.get(name)
        if not repository or (repository.private and self.headers.get("Authorization") != "Bearer token"):
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        if action == "branch":
            repository.branches.setdefault(revision, repository.branches["main"])
        if (commit := repository.branches.get(revision, revision)) not in repository.commits:
            return self.answer({}, 404, X_Error_Code="RevisionNotFound")
        files = repository.commits[commit]
        if action == "resolve":
            content = files["/".join(rest)]
            return self.answer(content, ETag=f'"{hashlib.sha1(content).hexdigest()}"', X_Repo_Commit=commit)
        if action == "tree":
            sizes = {path: {"size": len(each), "oid": hashlib.sha1(each).hexdigest()} for path, each in files.items()}
            return self.answer([{"type": "file", "path": path, **more} for path, more in sizes.items()])
        if action == "preupload":
            asked = json.loads(body)["files"]
            return self.answer({"files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in asked]})
        if action == "commit":
            files, commit = dict(files), hashlib.sha1(body).hexdigest()
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            repository.commits[commit], repository.branches[revision] = files, commit
            return self.answer({"commitOid": commit, "commitUrl": f"{constants.ENDPOINT}/{name}/commit/{commit}"})
        siblings = [{"rfilename": path} for path in files]
        return self.answer({"id": name, "sha": commit, "private": repository.private, "siblings": siblings})

    do_GET = do_HEAD = do_POST = route


@contextmanager
def stand_in(cache):
    """Point the client at a new server, logged in, and yield its repositories by name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.repositories = {}
        patch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
        )
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setenv("HF_TOKEN", "token")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.repositories
        finally:
            server.shutdown()
