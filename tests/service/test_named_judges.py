"""Several judges on one service, and the choice among them."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import Service, find_free_port, parse_json_lines, run_rubricd, wait_until
from tests.scripted import Gate, Model, Scripted

POINTS = [{"criterion": "Names a river.", "points": 1}]
TYPED = [{"criterion": "Names a river.", "kind": "hard_rule"}]
KEYS = {"SMALL_KEY": "small-secret", "STRONG_KEY": "strong-secret"}


def write_config(directory, small, strong, small_default='default_for = ["points"]'):
    path = directory / "rubricd.toml"
    path.write_text(f"""
        [judges.small]
        protocol = "huatuo"
        urls = ["{small.url}"]
        api_key_env = "SMALL_KEY"
        {small_default}

        [judges.strong]
        protocol = "huatuo"
        urls = ["{strong.url}"]
        api_key_env = "STRONG_KEY"
    """)
    return path


@pytest.fixture(scope="module")
def judges():
    """Each accepts only its own key. `small` finds the item met, and `strong` does not."""
    with (
        Scripted(api_key="small-secret", models=[Model("small-model")]) as small,
        Scripted(api_key="strong-secret", models=[Model("strong-model")]) as strong,
    ):
        small.always("", "[true]", role="grader")
        strong.always("", "[false]", role="grader")
        yield small, strong


@pytest.fixture(scope="module")
def config_path(judges, tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("config"), *judges)


@pytest.fixture(scope="module")
def service(config_path):
    address = f"127.0.0.1:{find_free_port()}"
    with Service("--config", config_path, "--metrics-listen", address, env=KEYS) as service:
        service.metrics_url = f"http://{address}/metrics"
        yield service


@pytest.mark.parametrize(
    ("judge", "expected"),
    [(None, ("small", 1)), ("small", ("small", 1)), ("strong", ("strong", 0))],
)
def test_a_request_gets_the_judge_that_it_names(service, judge, expected):
    [result] = service.client.score("p", ["r"], rubric=POINTS, judge=judge)
    assert (result.judge_name, result.score) == expected
    assert (result.judge, result.model) == ("huatuo", f"{expected[0]}-model")


def test_identical_requests_to_two_judges_share_no_job(service, judges):
    gate = Gate(then="[true]")
    judges[0].on("shared answer", gate)
    record = {"prompt": "p", "response": "shared answer", "rubrics": POINTS}
    with ThreadPoolExecutor() as executor:
        events = executor.submit(list, service.client.stream([record], results_only=True))
        gate.wait(1)
        [result] = service.client.score("p", ["shared answer"], rubric=POINTS, judge="strong")
        gate.release()
    assert (result.score, events.result()[0].result.score) == (0, 1)


@pytest.mark.parametrize(
    ("options", "field", "expected_text"),
    [
        ({"judge": "stronk"}, "judge", "the judges for points rubrics are: small, strong"),
        ({"judge": "strong", "rubric": TYPED}, "judge", "is not a judge for typed rubrics"),
        ({"judge": "a/b"}, "judge", "letters, digits"),
        ({"run": "r" * 257}, "run", "longer than 256"),
        ({"reference": "r" * (5 << 20)}, "reference", "longer than"),
        ({"step": -1}, "step", "not negative"),
        ({"step": 1.5}, "step", "whole number"),
    ],
)
def test_a_bad_option_is_invalid(service, options, field, expected_text):
    [result] = service.client.score("p", ["r"], **{"rubric": POINTS} | options)
    assert (result.status, result.error.field) == ("invalid", field)
    assert expected_text in result.error.message


def test_info_doctor_and_metrics_show_each_judge(service, config_path):
    backends = service.client.info().backends
    assert [(b.judge_name, b.role, b.model, b.is_default) for b in backends] == [
        ("small", "points", "small-model", True),
        ("strong", "points", "strong-model", False),
    ]
    remote = run_rubricd("doctor", "--server", service.address).stdout
    assert "points judge small (default)" in remote and "points judge strong:" in remote
    local = run_rubricd("doctor", "--config", config_path, env=KEYS).stdout
    assert "judge small http" in local and "judge strong http" in local and "secret" not in local

    for judge in "strong", "typo":
        service.client.score("p", ["r"], rubric=POINTS, judge=judge)

    def read_metrics():
        with urllib.request.urlopen(service.metrics_url) as reply:
            return reply.read().decode()

    wait_until(lambda: 'rubricd_slots{role="strong/points"}' in read_metrics())
    assert 'judge_name="strong"' in read_metrics() and "typo" not in read_metrics()


def test_an_output_is_not_resumed_with_another_judge(service, tmp_path):
    path, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    path.write_text(json.dumps({"prompt": "p", "response": "r", "rubrics": POINTS}))
    command = "score", path, "-o", output, "--server", service.address
    for _ in range(2):
        assert run_rubricd(*command, "--judge-name", "strong").returncode == 0
    [line] = parse_json_lines(output.read_text())
    assert (line["judge_name"], line["score"]) == ("strong", 0)
    run = run_rubricd(*command)
    assert run.returncode == 2 and "strong-model" in run.stderr and "small-model" in run.stderr


def test_with_no_default_among_several_judges_a_request_must_name_one(judges, tmp_path):
    with Service("--config", write_config(tmp_path, *judges, ""), env=KEYS) as service:
        [result] = service.client.score("p", ["r"], rubric=POINTS)
    assert result.status == "invalid"
    assert "default_for" in result.error.message and "small, strong" in result.error.message
