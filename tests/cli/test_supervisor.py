"""The supervisor's rules for hung children and failed restarts, with a real frontend process."""

import shutil

import psutil
import pytest

from rubricd.launcher import supervisor
from rubricd.runtime.settings import FrontendSettings
from tests.harness import wait_until


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "store").mkdir()
    return FrontendSettings(
        listen=f"unix:{tmp_path}/grpc",
        queue=(f"ipc://{tmp_path}/queue",),
        store=f"sqlite:///{tmp_path}/store/rubrics.db",
        log_level="error",
    )


@pytest.fixture
def restart_errors(monkeypatch):
    """The start-up error that is logged with each restart, or None after a ready child."""
    errors = []
    monkeypatch.setattr(supervisor.Supervisor, "_log_restart", staticmethod(errors.append))
    return errors


def list_frontends():
    return [child for child in psutil.Process().children() if "rubricd-front" in child.name()]


def test_a_hung_child_is_killed_and_replaced(settings, restart_errors, monkeypatch):
    monkeypatch.setattr(supervisor, "HEARTBEAT_TIMEOUT_SECONDS", 3)
    with supervisor.Supervisor(settings) as frontend:
        frontend.wait_until_ready()
        [hung] = list_frontends()
        hung.suspend()
        wait_until(lambda: restart_errors)
        assert not hung.is_running()
        wait_until(list_frontends)
    assert restart_errors == [None]
    assert not list_frontends()


def test_a_failed_restart_is_retried(settings, restart_errors, tmp_path):
    with supervisor.Supervisor(settings) as frontend:
        frontend.wait_until_ready()
        shutil.rmtree(tmp_path / "store")
        list_frontends()[0].kill()
        wait_until(lambda: len(restart_errors) >= 2)
        (tmp_path / "store").mkdir()
        wait_until((tmp_path / "store" / "rubrics.db").exists)
    assert restart_errors[0] is None
    assert "--store" in restart_errors[1]
