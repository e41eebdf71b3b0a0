"""`--launch` with real processes, and stand-ins for the GPUs and vLLM."""

import json
import os
import signal

import pytest

from rubricd.runtime.engines import REPOSITORIES, get_flag_value
from tests.deploy.hub import COMMIT, Hub
from tests.harness import Process, Service, parse_json_lines, run_rubricd, wait_until
from tests.launcher.machine import REVER_FILES, FakeMachine, is_running
from tests.scripted import Scripted

POINTS_RUBRIC = [{"criterion": "Is kind.", "points": 2}]


def test_one_command_serves_every_model_and_survives_a_killed_engine(tmp_path):
    machine = FakeMachine(tmp_path, rules=[{"match": "", "start_seconds": 0.3}])
    config = tmp_path / "rubricd.toml"
    with Scripted(api_key="own-key") as model:
        config.write_text(
            f'[judges.other]\nprotocol = "onepo"\nurls = ["{model.url}"]\napi_key_env = "OWN_KEY"'
        )
        flags = "--launch", "rever", "--launch", "huatuo", "--config", config
        variables = {"OWN_KEY": "own-key", "RUBRICD_API_KEY": "unused-key"}
        with Service(*flags, env=machine.environment | variables) as service:
            [typed] = service.client.score("A prompt", ["A response"])
            [named] = service.client.score("A prompt", ["A"], rubric=POINTS_RUBRIC, judge="other")
            assert typed.status == named.status == "ok" and len(model.find("A prompt")) == 1

            starts = machine.list_starts()
            keys = {start["environment"]["VLLM_API_KEY"] for start in starts}
            command_lines = str([process.cmdline() for process in service.list_process_tree()])
            assert len(keys) == 3 and not any(key in command_lines + service.log for key in keys)
            assert not any("RUBRICD_API_KEY" in start["environment"] for start in starts)
            times = [start["time"] for start in starts]
            assert times[1] - times[0] >= 0.3 <= times[2] - times[1]  # they share a GPU

            [grader] = [start for start in starts if "huatuo-grader" in start["argv"]]
            os.kill(grader["pid"], signal.SIGKILL)
            [points] = service.client.score("A prompt", ["B"], rubric=POINTS_RUBRIC)
            assert points.status == "ok" and len(model.find("A prompt")) == 1
            assert machine.list_starts()[3]["argv"] == grader["argv"]
            assert not is_running(grader["child_pid"])
            assert "huatuo on GPU 0 was killed by signal 9" in service.log

            service.popen.terminate()
            assert service.popen.wait() == 0
            assert not machine.list_running_pids()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_no_process_outlives_rubricd(tmp_path, signal_number):
    machine = FakeMachine(tmp_path, rules=[{"match": "", "start_seconds": 600}])
    with Process("serve", "--launch", "huatuo", env=machine.environment) as process:
        wait_until(machine.list_starts, 60)
        descendants = process.list_process_tree()
        assert machine.list_starts()[0]["child_pid"] in [each.pid for each in descendants]
        process.popen.send_signal(signal_number)
        wait_until(lambda: not any(is_running(each.pid) for each in descendants))


def test_an_engine_that_fails_its_checks_never_serves(tmp_path):
    machine = FakeMachine(tmp_path, rules=[{"match": "", "settings": {"api_key": "another"}}])
    run = run_rubricd("serve", "--launch", "huatuo", env=machine.environment)
    assert run.returncode == 2 and "failed their checks" in run.stderr
    assert not machine.list_running_pids()


def test_doctor_downloads_the_weights_and_the_prompts_of_one_commit(tmp_path):
    weights = {
        f"{name}/model.safetensors": "w" for name in ("judge-sft", "rubric-rl", "rubric-sft")
    }
    machine, cache = FakeMachine(tmp_path), tmp_path / "cache"
    with Hub({REPOSITORIES["rever"]: REVER_FILES | weights}) as hub:
        run = run_rubricd(
            *("doctor", "--launch", "rever", "--checkpoint", f"rever=@{COMMIT}"),
            env=machine.environment | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache)},
        )
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"/snapshots/{COMMIT}; the tool has" in run.stdout
    assert "tool calls come back parsed" in run.stdout
    downloaded = sorted(path.parent.name for path in cache.rglob("*.safetensors"))
    assert downloaded == ["judge-sft", "rubric-rl"]
    names = {
        get_flag_value(start["argv"], "--served-model-name") for start in machine.list_starts()
    }
    assert names == {f"rever-judge@{COMMIT}", f"rever-rubric@{COMMIT}"}
    assert not machine.list_running_pids()


def test_a_failed_download_names_the_fix(tmp_path):
    machine = FakeMachine(tmp_path)
    with Hub({}) as hub:
        variables = {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_CACHE": str(tmp_path),
            "RUBRICD_CHECKPOINT": "",
        }
        run = run_rubricd("serve", "--launch", "huatuo", env=machine.environment | variables)
    assert run.returncode == 2 and "cannot download FreedomIntelligence/" in run.stderr
    assert "--checkpoint huatuo=DIRECTORY" in run.stderr and not machine.list_starts()


def test_a_file_command_starts_a_replica_on_each_gpu(tmp_path):
    machine, path = FakeMachine(tmp_path, gpu_gib=[40, 40]), tmp_path / "input.jsonl"
    path.write_text(json.dumps({"prompt": "A", "response": "B", "rubrics": POINTS_RUBRIC}))
    flags = "--launch", "huatuo", "--grader", "onepo"
    run = run_rubricd("score", path, *flags, env=machine.environment)
    assert run.returncode == 0, run.stderr
    [line] = parse_json_lines(run.stdout)
    assert (line["status"], line["judge_name"]) == ("ok", "onepo")
    gpus = {start["environment"]["CUDA_VISIBLE_DEVICES"] for start in machine.list_starts()}
    assert gpus == {"0", "1"} and not machine.list_running_pids()
