"""The HTTP routes, on a real service."""

import http.client
import json
import re
import socket
import subprocess
import uuid

import pytest

from rubricd.rubrics import limits
from rubricd.rubrics.records import MAX_JSON_VALUES
from tests.files.test_record_parser import CASES, NONCE, build_row
from tests.harness import ROOT, build_environment, parse_json_lines, run_rubricd, wait_until
from tests.http.server import (
    JSON_HEADERS,
    RUBRIC,
    get_error,
    make_record,
    parse_events,
    read_reply,
)
from tests.scripted import Fail, Gate

STREAM_HEADERS = {"Accept": "text/event-stream"}


def test_the_documented_curl_line_scores_two_responses(service):
    command = re.search(r"```sh\n(.*)\n", (ROOT / "docs/http.md").read_text())[1]
    command = command.replace("http://127.0.0.1:8080", service.url)
    output = subprocess.check_output(command, shell=True, env=build_environment(no_proxy="*"))
    results = json.loads(output)["results"]
    assert [(result["index"], result["status"]) for result in results] == [(0, "ok"), (1, "ok")]


def test_the_judge_input_and_the_output_equal_those_of_a_file(model, service, tmp_path):
    nonces = {name: uuid.uuid4().hex for name in CASES}
    rows = [build_row(CASES[name], nonce) | {"id": name} for name, nonce in nonces.items()]
    rows += [
        make_record(id="bad rubric", rubrics=[{"goal": "g"}]),
        make_record("Text.", 7, "<think>Plan", id=["one bad", {"response": 2**70}]),
        make_record("Lone \ud800 surrogate", id="not finite", reference=float("nan")),
        {"id": "no response", "prompt": "Name a river."},
    ]
    (path := tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    lines = parse_json_lines(run_rubricd("score", path, "--server", service.address).stdout)
    results = [result for row in rows for result in service.score_record(row)]
    for line in lines:
        line.get("error", {}).pop("line", None)
    for result in (*lines, *results):
        result["usage"].pop("cached_tokens")
    assert results == lines
    assert {result["status"] for result in results} == {"ok", "unscorable", "invalid"}
    for name, nonce in nonces.items():
        judge_inputs = [call.prompt.replace(nonce, NONCE) for call in model.find(nonce)]
        assert len(judge_inputs) == (2 if CASES[name].answer else 0), name
        assert judge_inputs[:1] == judge_inputs[1:], name


def test_a_record_of_several_chunks_keeps_its_order(service):
    results = service.score_record(make_record(*(f"[[scores {n % 2}]]" for n in range(300))))
    assert [(r["index"], r["score"]) for r in results] == [(n, n % 2) for n in range(300)]


def test_options_apply_from_the_body_and_from_the_query(service):
    record = make_record("No closing tag.", "Plan.</think>The Nile.", samples=2)
    results = service.post_json("/v1/score?thinking=true", record).json()["results"]
    assert [(r["status"], r["valid_samples"]) for r in results] == [("unscorable", 0), ("ok", 2)]
    [result] = service.score_record(make_record("[[hang]]", timeout=0.05))
    assert result["status"] == "deadline"
    [result] = service.score_record(make_record(judge="absent"))
    assert (result["status"], result["error"]["field"]) == ("invalid", "judge")


def test_events_arrive_as_they_occur(model, service):
    model.always("Delayed.", gate := Gate())
    record = make_record("[[tool]]", "Delayed.", id="q1", rubrics=None)
    connection = service.start_request("/v1/score", record, STREAM_HEADERS)
    reply, text = connection.getresponse(), ""
    assert reply.headers["Content-Type"] == "text/event-stream"
    while "event: progress" not in text:
        text += reply.readline().decode()
    gate.release()
    events = parse_events(text + reply.read().decode())
    connection.close()
    assert [event["type"] for event in events[:2]] == ["rubric", "tool_call"]
    assert events[0]["rubric"]["source"] == "generated"
    assert [event["last"] for event in events] == [False] * (len(events) - 1) + [True]
    assert events[-1]["progress"] == {"done": 2, "total": 2}
    results = [event["result"] for event in events if event["type"] == "result"]
    assert [(r["id"], r["index"], r["status"]) for r in results] == [
        ("q1", 0, "ok"),
        ("q1", 1, "ok"),
    ]


def test_a_reward_is_a_number_only_if_the_response_is_the_cause(model, service):
    def post_sample(response, label=RUBRIC, query=""):
        sample = {"prompt": f"Name a river. {uuid.uuid4()}", "response": response, "label": label}
        return service.post_json(f"/v1/reward?thinking=true{query}", sample)

    assert post_sample("Plan.</think>[[scores 1]]<|im_end|>").json() == 1
    assert post_sample("Plan.</think>[[scores 1 1 50]]", label=None).json() == 2 + 50 / 101
    assert post_sample("[[scores 1]] Truncated thinking").json() == 0
    assert get_error(post_sample("</think>Text.", [{"criterion": "c", "points": "x"}]))[0] == 400
    assert get_error(post_sample("</think>[[hang]]", query="&timeout=0.05")) == (503, "timeout")
    model.on("Rejected.", Fail(400, "rejected"), Fail(400, "rejected"))
    reply = post_sample("</think>Rejected.")
    assert get_error(reply) == (503, "backend_rejected") and reply.headers["Retry-After"]
    assert get_error(service.post_json("/v1/reward", make_record("a", "b"))) == (400, "bad_field")


@pytest.mark.parametrize("path", ["/v1/score", "/v1/reward"])
@pytest.mark.parametrize("finishes_before_retry", [False, True])
def test_a_retry_after_a_dropped_connection_repeats_no_call(
    model, service, path, finishes_before_retry
):
    record, aborted_count = make_record("[[scores 1 | 0]]" + uuid.uuid4().hex), model.aborted
    model.on(record["prompt"], gate := Gate())
    connection = service.start_request(path, record)
    gate.wait(1)
    connection.sock.shutdown(socket.SHUT_WR)
    assert connection.sock.recv(1) == b""  # the frontend has seen the disconnection
    connection.close()
    if finishes_before_retry:
        gate.release()
        wait_until(lambda: service.client.info().running == 0)
    retry = service.start_request(path, record)
    service.score_record(make_record())  # lets the retry arrive first
    gate.release()
    _, body = read_reply(retry)
    assert (body if path == "/v1/reward" else body["results"][0]["score"]) == 1
    assert (len(model.find(record["prompt"])), model.aborted) == (1, aborted_count)
    assert service.post_json("/v1/reward", record).json() == 0  # a new judgment


def test_a_retry_joins_a_request_that_is_still_connected(model, service):
    record = make_record()
    model.always(record["prompt"], gate := Gate())
    connections = [service.start_request("/v1/reward", record)]
    gate.wait(1)
    connections.append(service.start_request("/v1/reward", record))
    service.score_record(make_record())
    gate.release()
    assert [read_reply(connection)[0] for connection in connections] == [200, 200]
    assert len(model.find(record["prompt"])) == 1


def test_a_retried_event_stream_starts_from_the_first_event(model, service):
    model.always("Second.", gate := Gate())
    record = make_record("First.", "Second.")
    connection = service.start_request("/v1/score", record, STREAM_HEADERS)
    reply = connection.getresponse()
    while reply.readline() != b"event: result\n":
        pass
    connection.sock.shutdown(socket.SHUT_WR)
    with pytest.raises(http.client.IncompleteRead):
        reply.read()
    connection.close()
    gate.release()
    events = parse_events(service.post_json("/v1/score", record, STREAM_HEADERS).text)
    assert [event["index"] for event in events if event["type"] == "result"] == [0, 1]
    assert len(model.find(record["prompt"])) == 2


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Origin": "https://page.example"}, (403, "forbidden_origin")),
        ({"Origin": "null"}, (403, "forbidden_origin")),
        ({"Host": "rebound.example:8080"}, (403, "forbidden_host")),
        ({"Host": "localhost.rebound.example"}, (403, "forbidden_host")),
        ({"Host": "unix:80"}, (403, "forbidden_host")),
        ({"Host": "localhost:port"}, (403, "forbidden_host")),
        ({"Content-Type": "text/plain"}, (415, "bad_content_type")),
        ({"Content-Type": "text/plain; x=application/json"}, (415, "bad_content_type")),
        ({"Content-Type": "application/x-www-form-urlencoded"}, (415, "bad_content_type")),
        ({"Content-Encoding": "gzip"}, (415, "bad_content_type")),
    ],
)
def test_a_request_that_a_web_page_could_send_is_refused(model, service, headers, expected):
    reply = service.post_json("/v1/score", record := make_record(), headers)
    assert get_error(reply) == expected
    assert "Access-Control-Allow-Origin" not in reply.headers
    assert not model.find(record["prompt"])


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9", "[::1]:8080"])
def test_a_loopback_host_is_accepted(service, host):
    headers = {"Host": host, "Content-Type": "application/json; charset=utf-8"}
    body = b"\xef\xbb\xbf" + json.dumps(make_record(), indent=1).replace("\n", "\r\n").encode()
    assert service.post_json("/v1/reward", body, headers).status_code == 200


BAD_REQUESTS = {
    "is not JSON": ("", b'{"prompt": '),
    "Extra data": ("", b"{}\n{}"),
    "one JSON object, not list": ("", b"[{}]"),
    "not UTF-8": ("", '{"prompt": "é"}'.encode("latin-1")),
    "body is nested more than 100": ("", b'{"x":' + b"[" * 101 + b"]" * 101 + b"}"),
    "nested more than 100": ("", b"[" * 200_000),
    "at most 4,096, not 4,097": ("", make_record(*["a"] * 4097)),
    "at most 16,384": ("?samples=64", make_record(*["a"] * 257)),
    "the limit is 128 MiB": ("", make_record(*["a"] * 1400, rubrics=["c" * 100_000])),
    "id is longer": ("", make_record(id="x" * 5000)),
    "samples must be an integer": ("", make_record(samples=True)),
    "timeout must fit": ("", make_record(timeout=10**400)),
    "thinking must be true or false": ("?thinking=maybe", make_record()),
    "thinking is set twice": ("?thinking=true", make_record(thinking=False)),
    "unknown parameter 'think'; use thinking": ("?think=true", make_record()),
}


@pytest.mark.parametrize("expected_message", BAD_REQUESTS)
def test_a_bad_request_names_its_cause(service, expected_message):
    query, body = BAD_REQUESTS[expected_message]
    reply = service.post_json(f"/v1/score{query}", body)
    assert get_error(reply) == (400, "bad_field")
    assert expected_message in reply.json()["error"]["message"]


def test_an_unknown_route_or_method_gets_a_json_error(service):
    assert get_error(service.post_json("/score", {})) == (404, "not_found")
    reply = service.send_request("GET", "/v1/score")
    assert get_error(reply) == (405, "bad_method") and reply.headers["Allow"] == "POST"


def test_an_oversized_body_is_refused_before_it_is_sent(service):
    headers = {"Content-Length": str(limits.MAX_MESSAGE_BYTES + 1), "Expect": "100-continue"}
    connection = service.start_request("/v1/score", b"", headers)
    assert connection.sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 413"
    assert read_reply(connection)[1]["error"]["code"] == "body_too_large"


def test_a_chunked_body_is_accepted_up_to_the_limit(service):
    def post_chunks(*chunks):
        return service.send_request("POST", "/v1/reward", data=iter(chunks), headers=JSON_HEADERS)

    body = json.dumps(make_record()).encode()
    assert post_chunks(body[:9], body[9:]).status_code == 200
    assert get_error(post_chunks(body, *[b" " * limits.MIB] * 64)) == (413, "body_too_large")


def test_a_caller_that_expects_100_continue_receives_it(service):
    body = json.dumps(make_record()).encode()
    headers = {"Content-Length": str(len(body)), "Expect": "100-continue"}
    connection = service.start_request("/v1/reward", b"", headers)
    assert connection.sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 100"
    connection.send(body)
    assert read_reply(connection)[0] == 200


def test_the_value_limit_ignores_what_a_response_says(service):
    for body in (b"[" * 10**7, make_record(ignored=[0] * MAX_JSON_VALUES)):
        assert get_error(service.post_json("/v1/score", body)) == (413, "body_too_large")
    [result] = service.score_record(make_record(rubrics=json.dumps([{}] * MAX_JSON_VALUES)))
    assert result["error"]["message"] == "rubrics has more than 250,000 JSON values"
    [result] = service.score_record(make_record("<think>" + '",[{\\' * MAX_JSON_VALUES))
    assert result["error"]["code"] == "unclosed_thinking"


def test_malformed_http_is_not_logged(service):
    with socket.create_connection(("127.0.0.1", service.http_port), timeout=30) as connection:
        connection.sendall(b"POST /v1/score HTTP/1.1\r\nprivate text\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    assert "private text" not in service.log
