"""`rubricd serve` with an HTTP port, and helpers that call it."""

import contextlib
import http.client
import json
import sys
import uuid

import requests

from tests.harness import Service, find_free_port

RUBRIC = [{"criterion": "Names a river.", "points": 2}]
JSON_HEADERS = {"Content-Type": "application/json"}


class HttpService(Service):
    def __init__(self, *args, constants=None, **arguments):
        """`constants` overrides those of `server/http`, as in {"service.RESEND_SECONDS": 1}."""
        self.http_port = find_free_port()
        self.url = f"http://127.0.0.1:{self.http_port}"
        super().__init__("--http-listen", f"127.0.0.1:{self.http_port}", *args, **arguments)
        if constants:
            statements = [
                "import rubricd.server.http.service",
                *(f"rubricd.server.http.{name} = {value}" for name, value in constants.items()),
                "from rubricd.cli.__main__ import main",
                "main()",
            ]
            arguments = self.command[self.command.index("serve") :]
            self.command = [sys.executable, "-P", "-c", "; ".join(statements), *arguments]

    def send_request(self, method, path, **arguments):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, self.url + path, timeout=60, **arguments)

    def post_json(self, path, record, headers=None):
        body = record if isinstance(record, bytes) else json.dumps(record)
        return self.send_request("POST", path, data=body, headers=JSON_HEADERS | (headers or {}))

    def score_record(self, record):
        reply = self.post_json("/v1/score", record)
        assert reply.status_code == 200, reply.text
        return reply.json()["results"]

    def start_request(self, path, record, headers=None):
        """Sends a request, and returns its connection without waiting for the reply."""
        connection = http.client.HTTPConnection("127.0.0.1", self.http_port, timeout=60)
        body = record if isinstance(record, bytes) else json.dumps(record)
        connection.request("POST", path, body, JSON_HEADERS | (headers or {}))
        return connection


def read_reply(connection):
    with contextlib.closing(connection):
        reply = connection.getresponse()
        return reply.status, json.load(reply)


def make_record(*responses, **fields):
    """The prompt is unique, so `model.find(record["prompt"])` returns only this record's calls."""
    prompt = f"Name a river. {uuid.uuid4().hex}"
    return {"prompt": prompt, "responses": responses or ["The Nile."], "rubrics": RUBRIC} | fields


def get_error(reply):
    assert reply.headers["Content-Type"] == "application/json"
    return reply.status_code, reply.json()["error"]["code"]


def parse_events(text):
    blocks = [block.split("\n") for block in text.split("\n\n") if block not in ("", ":")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in events]
    return events
