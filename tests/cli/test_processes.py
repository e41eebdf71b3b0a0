"""The commands that start processes: start-up errors, restarts and shutdown."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.harness import (
    Process,
    Service,
    build_backend_flags,
    build_environment,
    find_free_port,
    parse_json_lines,
    run_rubricd,
    wait_until,
)
from tests.scripted import HANG, Scripted

RECORD_FLAGS = "--instruction", "p", "--response", "r"


def test_an_unreachable_backend_is_unavailable_and_named():
    url = f"http://127.0.0.1:{find_free_port()}/v1"
    run = run_rubricd("score", *RECORD_FLAGS, *build_backend_flags(url))
    [line] = parse_json_lines(run.stdout)
    assert (run.returncode, line["status"], line["score"]) == (1, "unavailable", None)
    assert url in line["error"]["message"]
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["score", *RECORD_FLAGS], "--local"),
        (["serve"], "--grader-url"),
        (["worker", "--queue", "tcp://127.0.0.1:1"], "--judge-url"),
        (["score", *RECORD_FLAGS, "--grader-url", "localhost:1"], "http://HOST:PORT/v1"),
        (
            ["score", *RECORD_FLAGS, "--grader-url", "http://127.0.0.1:1", "--store", "x.db"],
            "sqlite:///",
        ),
        (
            ["score", *RECORD_FLAGS, "--judge-url", "http://127.0.0.1:1", "--rever-prompts", "/"],
            "--rever-prompts",
        ),
        (["score", *RECORD_FLAGS, "--server", "127.0.0.1:1", "--local"], "one or the other"),
    ],
)
def test_a_command_that_cannot_run_says_what_to_do(args, message):
    run = run_rubricd(*args)
    assert (run.returncode, run.stdout) == (2, "")
    assert message in run.stderr
    assert "Traceback" not in run.stderr


def test_a_port_in_use_is_refused(service, model):
    run = run_rubricd("serve", "--listen", service.address, "--grader-url", model.url)
    assert run.returncode == 2
    assert f"cannot listen on {service.address}" in run.stderr


def test_environment_variables_set_flags(service):
    run = run_rubricd(
        "score", *RECORD_FLAGS, env={"RUBRICD_SERVER": service.address, "RUBRICD_THINKING": "1"}
    )
    assert parse_json_lines(run.stdout)[0]["error"]["code"] == "unclosed_thinking"


def find_worker(command):
    [worker] = [child for child in command.list_process_tree() if child.name() == "rubricd-worker"]
    return worker


def list_running(processes):
    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_running(process)]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_score(model, signal_number):
    model.on("interrupted", HANG)
    with Process(
        "score", "--instruction", "interrupted", "--response", "r", *build_backend_flags(model)
    ) as run:
        model.wait(lambda: model.in_flight)
        process_tree = run.list_process_tree()
        assert len(process_tree) >= 5  # the command, frontend, worker, sandbox and resource tracker
        os.killpg(run.popen.pid, signal_number)
        status = run.popen.wait()
        wait_until(lambda: not list_running(process_tree))
        if signal_number == signal.SIGINT:
            assert status == 130
            assert not list(run.directory.glob("rubricd-*"))


def test_logs_hold_no_key_prompt_or_response_and_ctrl_c_ends_serve():
    key = {"RUBRICD_API_KEY": "the-secret-key"}
    with Scripted(api_key="the-secret-key") as model:
        with Service(*build_backend_flags(model), "--log-level", "debug", env=key) as service:
            results = service.client.score(
                "secret prompt", ["secret [[tool]]", "secret [[babble]]"]
            )
            assert [result.status for result in results] == ["ok", "unscorable"]
            process_tree = service.list_process_tree()
            assert not any("secret" in " ".join(process.cmdline()) for process in process_tree)
            os.killpg(service.popen.pid, signal.SIGINT)
            assert service.popen.wait() == 130
            wait_until(lambda: not list_running(process_tree))
            assert "secret" not in service.log
            lines = parse_json_lines(service.log)
    request_id = next(line["request_id"] for line in lines if line["event"] == "request")
    request_events = {line["event"] for line in lines if line.get("request_id") == request_id}
    assert request_events >= {"request", "job started", "call answered", "result"}
    # The control calls that malformed output triggers belong to no request.
    headers = [str(call.headers) for call in model.calls if "'control-" not in str(call.headers)]
    assert headers and all(request_id in header for header in headers)


def test_a_file_command_logs_the_restart_of_its_worker_as_json(model):
    model.on("restarted", HANG, role="generator")
    flags = "--instruction", "restarted", "--response", "r", "-o", os.devnull
    with Process("score", *flags, *build_backend_flags(model), "--log-level", "warning") as run:
        model.wait(lambda: model.in_flight)
        find_worker(run).kill()
        assert run.popen.wait() == 0
        [line] = [line for line in run.log.splitlines() if "restarting" in line]
    assert parse_json_lines(line)[0]["event"] == "restarting a worker"


@pytest.mark.parametrize("value", ["off", "No", "0"])
def test_a_false_rubricd_local_is_not_a_model_name(value):
    run = run_rubricd("score", *RECORD_FLAGS, env={"RUBRICD_LOCAL": value, "HF_HUB_OFFLINE": "1"})
    assert run.returncode == 2
    assert "no backend is named" in run.stderr


def test_children_do_not_import_modules_from_the_working_directory(model, tmp_path):
    (tmp_path / "multiprocessing.py").write_text("raise SystemExit(9)")
    run = subprocess.run(
        [
            Path(sys.executable).with_name("rubricd"),
            "score",
            *RECORD_FLAGS,
            *build_backend_flags(model),
        ],
        cwd=tmp_path,
        env=build_environment(XDG_DATA_HOME=str(tmp_path), PYTHONSAFEPATH=""),
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr


def test_ctrl_c_while_children_start_prints_no_traceback(model):
    with Process("score", *RECORD_FLAGS, *build_backend_flags(model)) as run:
        while len(run.list_process_tree()) < 3:
            assert run.popen.poll() is None, run.log
        os.killpg(run.popen.pid, signal.SIGINT)
        assert run.popen.wait() == 130
        assert "KeyboardInterrupt" not in run.log
