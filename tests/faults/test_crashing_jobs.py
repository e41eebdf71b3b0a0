"""Jobs that crash `rubricd serve`'s worker, through a trainer plug-in. `-s` shows the figures."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rubricd.client.trl import RubricReward
from tests.harness import Service, build_backend_flags
from tests.scripted import HANG, Sleep

RUBRIC = ["Is short. [Hard Rule]"]
CRASHING_INDEXES = (7, 16, 25)


def kill_workers(service):
    with contextlib.suppress(psutil.NoSuchProcess):
        for worker in service.list_workers():
            worker.kill()
    return HANG


def compute_rewards(reward_function, responses):
    count = len(responses)
    return reward_function(["p"] * count, responses, rubrics=[RUBRIC] * count)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("crash_after", [0, pytest.param(3, marks=pytest.mark.heavy)])
def test_crashing_jobs_are_masked_and_healthy_jobs_get_their_scores(model, crash_after):
    responses = [
        f"{'crashing' if index in CRASHING_INDEXES else 'healthy'} {index} [[scores 1]] [[sleep 3]]"
        for index in range(32)
    ]
    with Service(*build_backend_flags(model)) as service, ThreadPoolExecutor(1) as executor:
        model.always("crashing ", Sleep(crash_after, then=lambda call: kill_workers(service)))
        settings = {"thinking": False, "on_failure": "mask"}
        reward_function = RubricReward(service.address, outage_seconds=0, **settings)
        started_at = time.monotonic()
        rewards = compute_rewards(reward_function, responses)
        crash_count = service.log.count("lost a worker")
        print(f"{time.monotonic() - started_at:.0f} s and {crash_count} crashes")
        assert rewards == [None if index in CRASHING_INDEXES else 1 for index in range(32)]

        # A plug-in resends the job that failed last, while another scores new responses.
        last_call = model.find("crashing ")[-1]
        [resent] = [text for text in responses if text in last_call.text]
        resending_function = RubricReward(service.address, outage_seconds=5, **settings)
        resent_rewards = executor.submit(compute_rewards, resending_function, [resent])
        assert compute_rewards(reward_function, ["new [[scores 1]] [[sleep 3]]"]) == [1]
        assert resent_rewards.result() == [None]
        [result] = service.client.score("p", [resent], rubric=RUBRIC)
        assert (result.status, result.error.code) == ("unavailable", "kills_workers")
        assert service.log.count("lost a worker") == crash_count
