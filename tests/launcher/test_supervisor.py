"""An engine's supervisor, in this process and with short timeouts."""

import os
import signal

import pytest

from rubricd.errors import StartupError
from rubricd.launcher.engines import fleet, process_group, supervisor
from rubricd.launcher.engines.config import LaunchConfig
from rubricd.launcher.engines.gpus import assume_gpus
from rubricd.launcher.engines.placement import place_engines
from tests.harness import wait_until
from tests.launcher.machine import FakeMachine, is_running


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = FakeMachine(tmp_path)
    monkeypatch.setenv("FAKE_MACHINE", str(machine.directory))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(
        fleet,
        "plan_engines",
        lambda launch: place_engines(launch, assume_gpus(range(len(launch.families)))),
    )
    for name in "UNHEALTHY_TIMEOUT", "PROBE_TIMEOUT", "HEALTH_POLL", "INITIAL_BACKOFF":
        monkeypatch.setattr(supervisor, f"{name}_SECONDS", 0.2)
    monkeypatch.setattr(process_group, "TERMINATE_TIMEOUT_SECONDS", 0.2)
    return machine


def start_engines(machine, *families):
    launch = LaunchConfig(
        families=families,
        vllm=str(machine.directory),
        checkpoints={family: str(machine.directory / family) for family in families},
    )
    return fleet.start_engines(launch)


def test_a_hung_engine_is_replaced_and_a_failed_restart_is_retried(machine):
    with start_engines(machine, "huatuo"):
        [first] = machine.list_starts()
        machine.update(rules=[{"match": "", "error": "CUDA out of memory"}])
        os.kill(first["pid"], signal.SIGSTOP)
        wait_until(lambda: len(machine.list_starts()) >= 3, 60)
        assert not is_running(first["pid"]) and not is_running(first["child_pid"])
    assert not machine.list_running_pids()


def test_a_start_that_never_ends_times_out(machine, monkeypatch):
    monkeypatch.setattr(supervisor, "START_TIMEOUT_SECONDS", 0.2)
    machine.update(rules=[{"match": "", "start_seconds": 600}])
    with pytest.raises(StartupError, match=r"did not pass its health check for 0\.2 s"):
        with start_engines(machine, "huatuo"):
            pass


def test_an_engine_that_does_not_start_gives_its_cause_and_stops_the_others(machine):
    rules = [
        {"match": "--served-model-name huatuo", "error": "No available memory for the cache"},
        {"match": "--served-model-name rever", "start_seconds": 600},
    ]
    machine.update(rules=rules)
    cause = "huatuo on GPU 1 exited with status 1: ValueError: No available memory"
    with pytest.raises(StartupError, match=cause), start_engines(machine, "rever", "huatuo"):
        pass
    assert not machine.list_running_pids()
