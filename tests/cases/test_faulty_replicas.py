"""Replicas that are up but faulty. No response may lose its reward to one."""

import itertools
import json
import random
import threading
import time

import pytest

from rubricd.client.reward.errors import TrainingAbortError
from tests.cases.judging import get_failure
from tests.cases.rewards import (
    POINT,
    RULE,
    Trainer,
    list_warnings,
    make_good_responses,
    serve_replicas,
)
from tests.harness import build_backend_flags, run_rubricd, wait_until
from tests.scripted import PLAY, Finish, Model, format_verdict, think


@pytest.mark.parametrize(
    ("fault", "rubric"), [("nonsense", RULE), ("nonsense", POINT), ("abort", RULE)]
)
def test_j1_j7_faulty_replicas_are_ejected_and_later_readmitted(fault, rubric):
    with serve_replicas(4, delay=0.3) as (service, replicas):
        trainer, faulty = Trainer(service), replicas[:2]
        for replica in faulty:
            replica.settings.fault = fault
        assert trainer.get_rewards(make_good_responses(96), rubric) == [1] * 96
        wait_until(lambda: len(set(list_warnings(service))) == 2)
        assert all(replica.url in str(list_warnings(service)) for replica in faulty)
        assert service.log.count("replica is ejected") == 2

        assert not any(call.body.get("regex") for replica in faulty for call in replica.calls)

        later_responses = make_good_responses(32, " later")
        assert trainer.get_rewards(later_responses, rubric) == [1] * 32
        assert not any(replica.find("later") for replica in faulty)

        for replica in faulty:
            replica.settings.fault = None
        wait_until(lambda: not list_warnings(service))
        trainer.get_rewards(make_good_responses(32, " repaired"), rubric)
        assert all(replica.find("repaired") for replica in faulty)


@pytest.mark.parametrize("fault", ["nonsense", "empty"])
def test_j2_a_lone_faulty_replica_is_an_outage(fault):
    with serve_replicas(1, "--retry-seconds", 1) as (service, [replica]):
        trainer = Trainer(service)
        assert trainer.get_rewards(make_good_responses(8)) == [1] * 8
        replica.settings.fault = fault
        [result] = service.client.score("p", ["r"], rubric=RULE)
        assert get_failure(result) == ("unavailable", "backend_down")
        assert "malformed" in result.error.message
        threading.Timer(3, setattr, [replica.settings, "fault", None]).start()
        assert trainer.get_rewards(make_good_responses(96)) == [1] * 96


def test_a_replica_that_is_faulty_half_of_the_time_costs_no_reward():
    with serve_replicas(1) as (service, [replica]):
        generator = random.Random(0)
        replica.always("", lambda call: generator.choice(["!!!!", PLAY]))
        assert Trainer(service).get_rewards(make_good_responses(96), POINT) == [1] * 96


def test_a_constrained_verdict_from_a_faulty_replica_is_never_used():
    with serve_replicas(1, "--retry-seconds", 1) as (service, [replica]):
        tries = itertools.count()

        def fail_on_the_last_try(call):
            if next(tries) == 2:
                forced = format_verdict(0).removeprefix("<judge>")
                replica.always("", lambda call: forced if call.is_forced else "!!!!")
            return think("No verdict.")

        replica.always("unlucky", fail_on_the_last_try)
        [result] = service.client.score("p", ["unlucky"], rubric=RULE)
        assert replica.find("unlucky")[-1].is_forced
        assert get_failure(result) == ("unavailable", "backend_down")


def test_a_constrained_verdict_from_one_faulty_engine_behind_a_gateway_is_never_used():
    with serve_replicas(1) as (service, [gateway]):
        faulty_sessions = set()

        def route(call):
            session_id = {name.lower(): value for name, value in call.headers.items()}[
                "x-session-id"
            ]
            if "unlucky" in call.text:
                faulty_sessions.add(session_id)
            if session_id not in faulty_sessions:
                return PLAY
            return format_verdict(0).removeprefix("<judge>") if call.is_forced else "!!!!"

        gateway.always("", route)
        [result] = service.client.score("p", ["unlucky"], rubric=RULE)
        assert get_failure(result) == ("unavailable", "backend_down")


@pytest.mark.parametrize(
    "fields",
    [
        {"finish_reason": "stop", "provider_specific_fields": {"native_finish_reason": "abort"}},
        {"finish_reason": "content_filter"},
    ],
    ids=["abort as stop", "content filter"],
)
def test_j8_a_reply_that_a_gateway_ended_is_never_scored(service, model, fields):
    [response] = make_good_responses(1)
    model.on(response, *[Finish(fields)] * 4, Finish(fields, think(format_verdict(0))))
    assert Trainer(service).get_rewards([response]) == [1]


def test_j4_a_small_context_is_the_servers_fault():
    with serve_replicas(1, models=[Model(max_model_len=4096)]) as (service, [replica]):
        trainer = Trainer(service, outage_seconds=0)
        assert trainer.get_rewards(make_good_responses(1)) == [1]
        assert "--max-model-len 32768" in list_warnings(service)[0]
        replica.always("thinks long", think(format_verdict(1), " the" * 4000))
        too_long = [(" the" * 5000, RULE), (" the" * 5000, POINT), (" the" * 50_000, RULE)]
        for response, rubric in [*too_long, ("thinks long", RULE)]:
            with pytest.raises(
                TrainingAbortError, match=r"backend_misconfigured.*--max-model-len 32768"
            ):
                trainer.get_rewards([response], rubric)


@pytest.mark.parametrize("swapped", [Model(id="other"), Model(root="/models/other")])
def test_j6_a_replica_that_restarts_with_another_model_stops_the_run(swapped):
    with serve_replicas(1) as (service, [replica]):
        trainer = Trainer(service)
        assert trainer.get_rewards(make_good_responses(2)) == [1, 1]
        replica.stop()
        time.sleep(0.3)
        replica.settings.models = [swapped]
        replica.start()
        with pytest.raises(TrainingAbortError, match=r"judge_changed.*scripted.*other"):
            trainer.get_rewards(make_good_responses(2))


@pytest.mark.parametrize("call", ["score", "rank", "stream"])
def test_j6_a_call_keeps_the_judge_of_its_first_result(call):
    with serve_replicas(1, "--slots", 1) as (service, [replica]):
        first, second = make_good_responses(2)

        def swap_model(_):
            replica.clear()
            replica.settings.models = [Model(root="/models/other")]
            return Finish({"finish_reason": "abort"})

        replica.always(second, lambda call: time.sleep(0.3) or swap_model(call))
        if call == "stream":
            records = [{"prompt": "p", "response": r, "rubrics": RULE} for r in (first, second)]
            results = [event.result for event in service.client.stream(records) if event.result]
        elif call == "rank":
            ranking = service.client.rank("p", [first, second], rubric=RULE)
            assert ranking.best is None
            results = ranking.episodes
        else:
            results = service.client.score("p", [first, second], rubric=RULE)
        assert (results[0].score, results[0].model_root) == (1, "scripted")
        assert get_failure(results[1]) == ("invalid", "judge_changed")


def test_j14_every_command_warns_of_a_replica_with_another_model(tmp_path):
    path = tmp_path / "records.jsonl"
    path.write_text(json.dumps({"prompt": "p", "responses": ["a", "b"], "rubrics": RULE}))
    with serve_replicas(2) as (service, replicas):
        replicas[1].settings.models = [Model(id="other")]
        warning = f"{replicas[1].url} is unused: it serves other"
        wait_until(lambda: warning in str(list_warnings(service)))
        assert warning in service.log
        assert warning in run_rubricd("doctor", "--server", service.address).stdout
        assert warning in run_rubricd("rank", path, "--server", service.address).stderr
        assert warning in run_rubricd("score", path, *build_backend_flags(*replicas)).stderr
