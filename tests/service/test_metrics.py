"""The metrics, probes and logs of a real frontend and worker."""

import collections
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import (
    ROOT,
    Process,
    Service,
    build_backend_flags,
    find_free_port,
    parse_json_lines,
    wait_until,
)
from tests.scripted import Fail, Gate, Scripted

RUBRIC = ["Is so. [Hard Rule]"]


class Deployment:
    def __init__(self, model, service, worker, ports):
        self.model, self.client, self.ports = model, service.client, ports
        self.frontend, self.worker = service, worker

    def fetch_path(self, path):
        """Yields the frontend's response body for `path`, and then the worker's."""
        for port in self.ports:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=30) as reply:
                yield reply.read().decode()

    def read_metrics(self):
        """Returns both processes' samples summed, keyed by name and label values in label order."""
        totals = collections.Counter()
        for text in self.fetch_path("/metrics"):
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    labels = [value for _, value in sorted(sample.labels.items())]
                    totals[" ".join([sample.name.removeprefix("rubricd_"), *labels])] += (
                        sample.value
                    )
        return totals


@pytest.fixture(scope="module")
def deployment():
    ports = find_free_port(), find_free_port()
    common_flags = [
        "--queue",
        f"tcp://127.0.0.1:{find_free_port()}",
        "--log-level",
        "debug",
        "--metrics-listen",
    ]
    with (
        Scripted() as model,
        Process(
            "worker",
            *build_backend_flags(model),
            "--slots",
            2,
            *common_flags,
            f"127.0.0.1:{ports[1]}",
        ) as worker,
        Service(*common_flags, f"127.0.0.1:{ports[0]}") as service,
    ):
        yield Deployment(model, service, worker, ports)


def test_the_counters_match_the_requests(deployment):
    before, calls_before = deployment.read_metrics(), len(deployment.model.calls)
    deployment.model.on("retried", Fail(503, "busy"))
    responses = ["[[tool]] [[scores 1 1 100]]", "retried [[scores 0]]", "[[babble]]"]
    results = deployment.client.score("Count.", responses)
    deployment.client.score("Count.", ["again [[scores 0]]"])
    delta, replica = deployment.read_metrics() - before, deployment.model.url
    assert [result.status for result in results] == ["ok", "ok", "unscorable"]
    expected = {
        "results_total  ok": 3,
        "results_total no_valid_verdict unscorable": 1,
        "result_seconds_count": 4,
        "normalized_score_count rever rever": 3,
        "normalized_score_bucket rever rever 0.0": 2,
        "normalized_score_sum rever rever": 1,
        "rubrics_total generated": 1,
        "rubrics_total stored": 1,
        "queue_wait_seconds_count generator": 1,
        "queue_wait_seconds_count typed": 4,
        "resamples_total typed": 3,
        "tool_calls_total ok": 1,
        f"model_calls_total transient {replica}": 1,
        f"model_calls_total ok {replica}": len(deployment.model.calls) - calls_before - 1,
    }
    assert {name: delta[name] for name in expected} == expected


def test_tokens_agree_with_the_result(deployment):
    before = deployment.read_metrics()
    [result] = deployment.client.score("Tokens.", ["[[tool]]"], rubric=RUBRIC)
    delta = deployment.read_metrics() - before
    assert result.usage.prompt_tokens and result.usage.completion_tokens
    for kind in "prompt", "completion", "cached":
        counted = delta[f"tokens_total {kind} {deployment.model.url}"]
        assert counted == getattr(result.usage, f"{kind}_tokens")


def test_the_gauges_follow_the_queue(deployment):
    def read_gauges():
        samples = deployment.read_metrics()
        return [samples[f"{name} typed"] for name in ("slots", "jobs_running", "jobs_queued")]

    gate = Gate()
    deployment.model.always("held", gate)
    with ThreadPoolExecutor() as executor:
        executor.submit(
            deployment.client.score, "Wait.", [f"held {n}" for n in range(5)], rubric=RUBRIC
        )
        try:
            wait_until(lambda: read_gauges() == [2, 2, 3])
        finally:
            gate.release()
    wait_until(lambda: read_gauges() == [2, 0, 0])
    samples = deployment.read_metrics()
    assert (samples["workers"], samples[f"replica_up {deployment.model.url}"]) == (1, 1)


def test_the_probes_answer(deployment):
    assert [*deployment.fetch_path("/healthz"), *deployment.fetch_path("/readyz")] == [""] * 4


def test_the_request_id_propagates_to_the_backend_and_no_text_is_logged(deployment):
    deployment.client.score("Private prompt.", ["Private response. [[tool]]"])
    frontend, worker = (
        parse_json_lines(deployment.frontend.log),
        parse_json_lines(deployment.worker.log),
    )
    request_id = [line for line in frontend if line["event"] == "request"][-1]["request_id"]
    events = {line["event"] for line in frontend + worker if line.get("request_id") == request_id}
    assert events == {"request", "job started", "call answered", "result"}
    calls = deployment.model.find("Private prompt.")
    headers = [{name.lower(): value for name, value in call.headers.items()} for call in calls]
    assert [request_id in call_headers["x-request-id"] for call_headers in headers] == [True] * 3
    assert "Private" not in deployment.frontend.log + deployment.worker.log + "".join(
        deployment.fetch_path("/metrics")
    )


def test_the_operations_page_lists_every_metric(deployment):
    served = re.findall(r"# TYPE (rubricd_\w+)", "".join(deployment.fetch_path("/metrics")))
    listed = re.findall(r"^\| `(rubricd_\w+)`", (ROOT / "docs/operations.md").read_text(), re.M)
    assert set(listed) == {name for name in served if not name.endswith("_created")}
