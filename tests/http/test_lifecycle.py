"""The HTTP port's credentials, admission control, fairness, timeouts and draining."""

import asyncio
import shlex
import signal
import ssl
import subprocess
from compression import zstd

import aiohttp
import grpc
import pytest

from rubricd.errors import StartupError
from rubricd.launcher.credentials import write_credentials
from rubricd.protos import api_pb2 as api
from rubricd.protos.api_pb2_grpc import RubricdStub
from rubricd.runtime.settings import FrontendSettings
from rubricd.server.frontend import check_frontend_settings
from tests.harness import ROOT, build_environment, parse_json_lines, wait_until
from tests.http.server import RUBRIC, HttpService, get_error, make_record, read_reply
from tests.scripted import HANG, Gate, Model, Scripted

SHORT_TIMEOUTS = {
    "service.RESEND_SECONDS": 0.2,
    "service.REWARD_RETRY_SECONDS": 0.2,
    "body.TRANSFER_TIMEOUT_SECONDS": 2,
    "replies.HEARTBEAT_SECONDS": 0.05,
}


@pytest.fixture(scope="module")
def shared():
    """A service with one slot and 2 MiB for open calls."""
    with Scripted() as model:
        flags = ["--grader-url", model.url, "--workers", 1, "--slots", 1, "--queue-mib", 1]
        with HttpService(*flags, constants=SHORT_TIMEOUTS) as service:
            yield model, service


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"http_listen": "0.0.0.0:8080"}, "--http-listen 0.0.0.0:8080 is not on loopback"),
        ({"http_listen": ":8080", "token": "t"}, "not on loopback"),
        ({"http_listen": "[::]:8080", "no_tls": True}, "not on loopback"),
        ({"http_listen": "8080"}, "must be HOST:PORT"),
        ({"http_listen": "http://127.0.0.1:8080"}, "must be HOST:PORT"),
    ],
)
def test_an_unprotected_or_malformed_address_is_refused(settings, expected_message):
    with pytest.raises(StartupError, match=expected_message):
        check_frontend_settings(FrontendSettings(**settings))


@pytest.mark.parametrize("path", ["/v1/score", "/v1/reward"])
def test_work_without_a_retry_is_aborted(model, service, path):
    record, aborted_count = make_record(), model.aborted
    model.always(record["prompt"], HANG)
    connection = service.start_request(path, record)
    model.wait(lambda: model.find(record["prompt"]))
    connection.close()
    model.wait(lambda: model.aborted > aborted_count)


def test_a_silent_event_stream_has_heartbeats(service):
    headers = {"Accept": "text/event-stream"}
    reply = service.post_json("/v1/score", make_record("[[sleep 0.3]]"), headers)
    assert "\n\n:\n\n" in reply.text


def test_a_stalled_upload_times_out(service):
    status, body = read_reply(service.start_request("/v1/score", b"{", {"Content-Length": "9"}))
    assert (status, body["error"]["code"]) == (408, "body_timeout")


def test_http_and_grpc_share_one_admission_limit(model, service):
    record = make_record(*["Large."] * 600)  # 1.2 MiB of job overhead
    model.always(record["prompt"], gate := Gate())
    admitted = service.start_request("/v1/score", record)
    gate.wait(1)
    reply = service.post_json("/v1/score", record)
    assert get_error(reply) == (429, "overloaded") and reply.headers["Retry-After"]
    with grpc.insecure_channel(service.address) as channel, pytest.raises(grpc.RpcError) as error:
        request = api.ScoreRequest(prompt="p", responses=record["responses"], rubric=RUBRIC)
        list(RubricdStub(channel).Score(request))
    assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    gate.release()
    assert read_reply(admitted)[0] == 200
    assert len(service.score_record(record)) == 600


def test_many_connections_get_one_callers_share(model, service):
    model.always("Backlog", gate := Gate())
    backlog = [service.start_request("/v1/reward", make_record("Backlog")) for _ in range(12)]
    gate.wait(1)
    wait_until(lambda: service.client.info().queued == 11)
    first_call_index = len(model.calls)
    with grpc.insecure_channel(service.address) as channel:
        request = api.ScoreRequest(prompt="Other caller", responses=["a"], rubric=RUBRIC)
        events = RubricdStub(channel).Score(request)
        wait_until(lambda: service.client.info().queued == 12)
        gate.release()
        list(events)
    assert [read_reply(connection)[0] for connection in backlog] == [200] * 12
    assert any("Other caller" in call.prompt for call in model.calls[first_call_index:][:2])


def test_a_run_keeps_its_first_judge(model, service):
    assert service.post_json("/v1/reward?run=a", make_record()).status_code == 200
    model.settings.models = [Model("replacement")]
    wait_until(lambda: service.client.info().backends[0].model == "replacement")
    assert get_error(service.post_json("/v1/reward?run=a", make_record())) == (400, "judge_changed")
    assert service.post_json("/v1/reward?run=b", make_record()).status_code == 200


def test_draining_answers_and_logs_open_requests_and_refuses_new_ones(model, tmp_path):
    with HttpService(
        "--grader-url", model.url, "--workers", 1, "--reward-log", tmp_path
    ) as service:
        record = make_record("[[scores 1]]")
        model.always(record["prompt"], gate := Gate())
        connection = service.start_request("/v1/reward?run=first&step=3", record)
        gate.wait(1)
        service.popen.send_signal(signal.SIGTERM)
        wait_until(lambda: service.send_request("GET", "/openapi.json").status_code == 503)
        assert get_error(service.post_json("/v1/score", make_record())) == (503, "draining")
        gate.release()
        assert read_reply(connection) == (200, 1)
        assert service.popen.wait(30) == 0
    [segment] = tmp_path.rglob("*.jsonl.zst")
    [line] = parse_json_lines(zstd.decompress(segment.read_bytes()).decode())
    assert (line["run"], line["step"], line["score"]) == ("first", 3, 1)


def test_the_token_and_tls_protect_the_port(model, tmp_path):
    write_credentials(directory := tmp_path / "credentials")
    exports = (directory / "frontend.env").read_text().splitlines()
    env = dict(shlex.split(line)[1].split("=", 1) for line in exports if "QUEUE" not in line)
    token, certificate = env["RUBRICD_TOKEN"], env["RUBRICD_TLS_CERT"]
    client_options = {"token": token, "tls_ca": certificate, "tls_name": "rubricd"}
    tls = {"ssl": ssl.create_default_context(cafile=certificate), "server_hostname": "rubricd"}

    async def post_sample(userinfo="", headers=None):
        """Posts as slime's `remote_rm` does: with aiohttp, and credentials only in the URL."""
        url = f"https://{userinfo}127.0.0.1:{service.http_port}/v1/reward"
        sample = {"prompt": "A protected prompt", "response": "[[scores 1]]", "label": RUBRIC}
        async with aiohttp.ClientSession() as session:
            async with session.post(url, json=sample, headers=headers, **tls) as reply:
                return await reply.json() if reply.ok else reply.status

    with HttpService(
        "--grader-url", model.url, "--workers", 1, env=env, **client_options
    ) as service:
        assert asyncio.run(post_sample(f"slime:{token}@")) == 1
        assert asyncio.run(post_sample(headers={"Authorization": f"Bearer {token}"})) == 1
        for userinfo in ("", "slime:wrong@", f"{token}:@"):
            assert asyncio.run(post_sample(userinfo)) == 401
        for header in ("Bearer wrong", "Bearer é", "Basic é", "Basic /w==", token):
            assert asyncio.run(post_sample(headers={"Authorization": header})) == 401
        assert asyncio.run(post_sample(f"slime:{token}@", {"Origin": "null"})) == 403
        with pytest.raises(OSError):
            service.post_json("/v1/score", make_record())  # plain HTTP

        command = (ROOT / "docs/http.md").read_text().split("```sh\n")[-1].partition("```")[0]
        command = command.replace("DIR", str(directory)).replace("FRONTEND_HOST", "127.0.0.1")
        command = command.replace("8080", str(service.http_port))
        output = subprocess.check_output(command, shell=True, env=build_environment(no_proxy="*"))
        assert b'"openapi"' in output
        assert token not in service.log
