"""Crashes, suspensions and drains of frontends, workers and replicas, one case at a time."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from rubricd import Client
from tests.faults.chaos import Replica
from tests.harness import Process, Service, build_backend_flags, find_free_port, wait_until
from tests.scripted import HANG, PLAY, Fail, Gate, Scripted

RUBRIC = ["Is short. [Hard Rule]"]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def submit_scoring(stack):
    """Returns a function that starts scoring and returns a future of the scores."""
    executor = ThreadPoolExecutor(16)
    stack.callback(executor.shutdown, wait=False)

    def submit_scoring(client, *responses):
        texts = [f"{response} [[scores 1]]" for response in responses]
        return executor.submit(
            lambda: [result.score for result in client.score("p", texts, rubric=RUBRIC)]
        )

    return submit_scoring


def start_two_frontends(stack, model, *store):
    """Starts two frontends and one worker that serves both."""
    queues = [("--queue", f"tcp://127.0.0.1:{find_free_port()}") for _ in range(2)]
    worker = stack.enter_context(
        Process("worker", *queues[0], *queues[1], *build_backend_flags(model))
    )
    return [stack.enter_context(Service(*queue, *store)) for queue in queues], worker


def test_a_frozen_workers_job_runs_on_one_that_joins_later(stack, model, submit_scoring):
    queue = "--queue", f"tcp://127.0.0.1:{find_free_port()}"
    service = stack.enter_context(Service(*queue, *build_backend_flags(model)))
    model.on("on a frozen worker", HANG)
    scores = submit_scoring(service.client, "on a frozen worker")
    model.wait(lambda: model.in_flight)
    [frozen] = service.list_workers()
    frozen.suspend()
    stack.enter_context(Process("worker", *queue, *build_backend_flags(model)))
    assert scores.result() == [1]
    frozen.resume()
    service.wait_for_workers(2)
    model.wait(lambda: model.find("on a frozen worker")[0].aborted)


def test_frontends_share_rubrics_and_a_drain_loses_nothing(stack, model, submit_scoring, tmp_path):
    frontends, worker = start_two_frontends(
        stack, model, "--store", f"sqlite:///{tmp_path}/shared.db"
    )

    model.on("Sent by eight ranks", gate := Gate(), role="generator")
    with ThreadPoolExecutor(8) as executor:
        ranks = executor.map(
            lambda i: frontends[i % 2].client.score("Sent by eight ranks", [f"{i}"]), range(8)
        )
        gate.wait(1)
        gate.release()
        assert len({result.rubric_key for [result] in ranks} - {None}) == 1
    assert len(model.find("Sent by eight ranks", role="generator")) == 1

    client = stack.enter_context(Client([frontend.address for frontend in frontends]))
    model.on("drained frontend", gate := Gate())
    scores = submit_scoring(client, "drained frontend")
    gate.wait(1)
    draining_frontend, remaining_frontend = sorted(
        frontends, key=lambda frontend: -frontend.client.info().running
    )
    draining_frontend.popen.terminate()
    wait_until(lambda: "draining" in draining_frontend.log)
    assert submit_scoring(client, "goes to the other").result() == [1]
    assert draining_frontend.popen.poll() is None
    gate.release()
    assert (scores.result(), draining_frontend.popen.wait(30)) == ([1], 0)

    model.on("drained worker", gate := Gate())
    scores = submit_scoring(client, "drained worker")
    gate.wait(1)
    worker.popen.terminate()
    wait_until(
        lambda: not any(backend.slots for backend in remaining_frontend.client.info().backends)
    )
    gate.release()
    assert (scores.result(), worker.popen.wait(30)) == ([1], 0)
    assert len(model.find("drained ")) == 2
    assert "lost a worker" not in remaining_frontend.log


def test_after_a_frontend_crash_only_unanswered_responses_are_resent(stack, model):
    frontends, _ = start_two_frontends(stack, model)
    client = stack.enter_context(Client([frontend.address for frontend in frontends]))
    model.on("unanswered", HANG)
    record = {"prompt": "p", "responses": ["was answered", "unanswered"], "rubrics": RUBRIC}
    events = client.stream([record], results_only=True)
    assert next(events).index == 0
    model.wait(lambda: model.in_flight)
    max(frontends, key=lambda frontend: frontend.client.info().running).kill()
    assert [(event.index, event.result.status) for event in events] == [(1, "ok")]
    assert [len(model.find(text)) for text in record["responses"]] == [1, 2]


def test_a_failing_or_frozen_replica_is_excluded_and_then_readmitted(stack, model, submit_scoring):
    other, third = stack.enter_context(Scripted()), stack.enter_context(Replica())
    wait_until(third.is_listening)
    service = stack.enter_context(Service(*build_backend_flags(model, other, third)))

    def score_batch(name):
        assert (
            submit_scoring(service.client, *(f"{name} {i}" for i in range(30))).result() == [1] * 30
        )

    other.always("", Fail(500))
    score_batch("while one fails")
    assert "replica is ejected" in service.log
    other.always("", PLAY)
    wait_until(lambda: score_batch(f"back {len(model.calls)}") or other.find("back "), 60)

    third.signal_all(signal.SIGSTOP)
    score_batch("while one is frozen")
    wait_until(lambda: "did not answer within" in service.log)
    up_count = service.log.count("replica is up")
    third.signal_all(signal.SIGCONT)
    wait_until(lambda: service.log.count("replica is up") > up_count)
