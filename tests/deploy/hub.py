"""A mock model hub on loopback, with the endpoints that `hf download` uses."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

# COMMIT has the file contents. In every other revision, the files are empty.
COMMIT, LATEST_COMMIT = "a" * 40, "b" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, repositories, branch_commit=LATEST_COMMIT):
        """`repositories` maps each name to its files' paths and texts.

        Every revision other than `COMMIT` resolves to `branch_commit`.
        """
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = repositories
        self.branch_commit = branch_commit
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/(\w+)/?(.*))?", path)
        if not match or match[1] not in self.server.repositories:
            return self.send_error(404)
        name, endpoint, revision, file = match.groups()
        files = {key: text.encode() for key, text in self.server.repositories[name].items()}
        commit = COMMIT if revision == COMMIT else self.server.branch_commit
        if commit != COMMIT:
            files = dict.fromkeys(files, b"")
        if endpoint == "resolve":
            body = files[file]
        elif endpoint == "tree":
            tree = [
                {"type": "file", "path": key, "size": len(data), "oid": _compute_hash(data)}
                for key, data in files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": key} for key in files]
            body = json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", _compute_hash(body))
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _compute_hash(data):
    return hashlib.sha1(data).hexdigest()
