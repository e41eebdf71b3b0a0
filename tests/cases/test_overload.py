"""A backend that is full is not a dead one."""

import email.utils
import time

import pytest

from rubricd.workers.inference.concurrency_limit import RESET_SECONDS, ConcurrencyLimit
from rubricd.workers.inference.errors import MAX_RETRY_AFTER_SECONDS, parse_retry_after
from tests.cases.judging import get_failure
from tests.cases.rewards import RULE, Trainer, make_good_responses, serve_replicas
from tests.scripted import PLAY, Fail


@pytest.mark.parametrize("retry_after", [None, "1"])
def test_j11_every_job_finishes_on_a_full_backend(retry_after):
    """The work takes several times as long as --retry-seconds."""
    settings = {"capacity": 4, "delay": 0.25, "retry_after": retry_after}
    with serve_replicas(1, "--retry-seconds", 2, **settings) as (service, [replica]):
        trainer = Trainer(service, outage_seconds=0)
        assert trainer.get_rewards(make_good_responses(100)) == [1] * 100
        rejection_count = sum(call.status == 503 for call in replica.calls)
        assert 0 < rejection_count < 130  # the first burst, and a probe now and then
        assert "ejected" not in service.log


def test_j11_no_call_is_sent_before_retry_after_has_passed():
    with serve_replicas(1, "--retry-seconds", 4) as (service, [replica]):
        replies, call_times = iter([Fail(429, retry_after="2")]), []
        replica.always("", lambda call: call_times.append(time.monotonic()) or next(replies, PLAY))
        assert Trainer(service).get_rewards(make_good_responses(1)) == [1]
        assert call_times[1] - call_times[0] >= 2

        replica.always("", Fail(429, retry_after="300"))
        [result] = service.client.score("p", ["r"], rubric=RULE)
        assert get_failure(result) == ("unavailable", "backend_down")
        assert "Retry-After" in result.error.message


@pytest.mark.parametrize(
    ("header", "expected"),
    [("3", 3), (None, 0), ("soon", 0), ("-1", 0), ("nan", 0), ("1e99", MAX_RETRY_AFTER_SECONDS)],
)
def test_retry_after_in_seconds(header, expected):
    assert parse_retry_after(header) == expected


def test_retry_after_as_a_date():
    header = email.utils.formatdate(time.time() + 100, usegmt=True)
    assert 40 < parse_retry_after(header) <= 100


def test_the_limit_falls_to_what_the_server_holds_and_then_grows():
    limit = ConcurrencyLimit()
    limit.record_rejection(in_flight=8, retry_after_seconds=1, now=0)
    assert not limit.admits_call(0, now=0.9)
    assert [limit.get_limit(now) for now in (1, 3, 11)] == [8, 9, 133]
    assert limit.admits_call(10**6, now=1 + RESET_SECONDS)


def test_one_replicas_retry_after_does_not_delay_calls_to_another():
    with serve_replicas(2, "--retry-seconds", 600) as (service, [full, _]):
        full.settings.fault = "nonsense"
        trainer = Trainer(service, timeout=60)
        trainer.get_rewards(make_good_responses(16))
        full.settings.capacity, full.settings.retry_after = 0, "600"
        full.wait(lambda: any(call.status == 503 for call in full.calls))
        time.sleep(2)  # for a control request to start waiting
        assert trainer.get_rewards(make_good_responses(8)) == [1] * 8
