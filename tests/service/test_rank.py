"""Ranking through the whole service."""

import asyncio
import uuid
from types import SimpleNamespace

import grpc
import pytest

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.protos.api_pb2_grpc import RubricdStub
from rubricd.rubrics import limits
from rubricd.server.handler import Handler
from tests.harness import Service, build_backend_flags
from tests.scripted import HANG, PLAY, Fail, Scripted

# With one principle, a normalized score is the principle's over 100.
RUBRIC = ["Quality. [Principle]"]


@pytest.fixture
def make_responses():
    """Returns a factory of responses unique to this test, each from a list of successive scores."""
    name = uuid.uuid4().hex

    def make_responses(*scripts):
        return [
            f"{name} {i} [[scores {' | '.join(map(str, script))}]]"
            for i, script in enumerate(scripts)
        ]

    return make_responses


def count_calls(model, responses):
    return [len(model.find(text)) for text in responses]


def get_statuses(ranking):
    assert [episode.index for episode in ranking.episodes] == list(range(len(ranking.episodes)))
    return [episode.status for episode in ranking.episodes]


def test_only_candidates_are_judged_again(client, model, make_responses):
    responses = make_responses([90, *[60] * 5], [85], *[[10]] * 6)
    ranking = client.rank("p", responses, rubric=RUBRIC)
    counts = [episode.valid_samples for episode in ranking.episodes]
    assert (ranking.best, ranking.pair) == (1, None)
    assert counts == count_calls(model, responses)
    assert min(counts[:2]) > 1
    assert counts[2:] == [1] * 6
    overestimated = ranking.episodes[0]
    assert overestimated.normalized == pytest.approx((0.9 + 0.6 * (counts[0] - 1)) / counts[0])
    assert len(overestimated.samples) == overestimated.usage.model_calls == counts[0]


def test_score_never_judges_again(client, model, make_responses):
    responses = make_responses([90, 60], [85], [10])
    client.score("p", responses, rubric=RUBRIC)
    assert count_calls(model, responses) == [1, 1, 1]


def test_with_two_samples_the_pair_is_selected_by_mean(client, model, make_responses):
    responses = make_responses([100, 20], [70, 80], [30, 40], [50])
    ranking = client.rank("p", responses, rubric=RUBRIC, pairs=True, samples=2)
    pair = ranking.pair
    assert count_calls(model, responses) == [2] * 4
    assert (ranking.best, pair.chosen, pair.rejected) == (1, 1, 2)
    assert (pair.chosen_score, pair.rejected_score) == pytest.approx((0.75, 0.35))
    assert (pair.chosen_samples, pair.rejected_samples) == (2, 2)


def test_a_pair_is_measured_on_confirmation_samples(client, model, make_responses):
    responses = make_responses([0, 0, 20, 20, 20], [100, 100, 80, 80, 80])
    ranking = client.rank("p", responses, rubric=RUBRIC, pairs=True)
    pair = ranking.pair
    assert (ranking.best, pair.chosen, pair.rejected) == (1, 1, 0)
    assert (pair.chosen_score, pair.rejected_score) == pytest.approx((0.8, 0.2))
    assert (pair.chosen_samples, pair.rejected_samples) == (3, 3)
    assert (
        [episode.valid_samples for episode in ranking.episodes]
        == count_calls(model, responses)
        == [5, 5]
    )


def test_an_unconfirmed_gap_gives_no_pair(client, make_responses):
    responses = make_responses([90, 90, 50, 50, 50], [10, 10, 50, 50, 50])
    ranking = client.rank("p", responses, rubric=RUBRIC, pairs=True)
    assert (ranking.best, ranking.pair) == (0, None)


def test_identical_answers_are_one_candidate(client, model, make_responses):
    good, bad = make_responses([90, 70], [10])
    responses = [bad, good, f"plan</think>{good}", good, bad]
    ranking = client.rank("p", responses, rubric=RUBRIC, pairs=True)
    assert (ranking.pair.chosen, ranking.pair.rejected) == (1, 0)
    assert get_statuses(ranking) == ["ok"] * 5
    assert len({(episode.score, episode.valid_samples) for episode in ranking.episodes[1:4]}) == 1
    assert count_calls(model, [good]) == [ranking.episodes[1].valid_samples]


@pytest.mark.parametrize("copies", [1, 8])
def test_a_single_distinct_answer_is_best_after_one_judgment(client, model, make_responses, copies):
    responses = make_responses([90, 10])
    ranking = client.rank("p", responses * copies, rubric=RUBRIC, pairs=True)
    assert (ranking.best, ranking.pair, count_calls(model, responses)) == (0, None, [1])


def test_a_deterministic_judge_is_called_once_per_response(client, model, make_responses):
    responses = make_responses([0], [1], [1])
    rubric = [{"criterion": "Is right.", "points": 5}]
    ranking = client.rank("p", responses, rubric=rubric, pairs=True)
    assert count_calls(model, responses) == [1, 1, 1]
    assert (ranking.pair.chosen, ranking.pair.rejected, ranking.pair.chosen_samples) == (1, 0, 1)


def test_a_response_with_one_unscorable_judgment_has_no_score(client, model, make_responses):
    responses = make_responses([90], [10])
    model.always(responses[0], "no verdict")
    model.on(responses[0], PLAY)
    ranking = client.rank("p", responses, rubric=RUBRIC, samples=2)
    assert (ranking.best, get_statuses(ranking)) == (1, ["unscorable", "ok"])


def test_unscorable_responses_are_neither_chosen_nor_rejected(client, make_responses):
    unscorable = ["<think>never closed", "unranked [[babble]]"]
    ranking = client.rank(
        "p", [*unscorable, *make_responses([20], [90])], rubric=RUBRIC, pairs=True
    )
    assert get_statuses(ranking) == ["unscorable", "unscorable", "ok", "ok"]
    assert (ranking.best, ranking.pair.chosen, ranking.pair.rejected) == (3, 3, 2)
    ranking = client.rank("p", unscorable, rubric=RUBRIC, pairs=True)
    assert (ranking.best, ranking.pair, get_statuses(ranking)) == (None, None, ["unscorable"] * 2)


@pytest.mark.parametrize("answered_count", [0, 1, 2], ids=["first", "again", "confirming"])
def test_a_timeout_in_any_round_chooses_nothing_and_answers_all(
    service, model, make_responses, answered_count
):
    """Uses the gRPC stub, because the client has its own timer."""
    request = api.ScoreRequest(prompt="p", goal=api.GOAL_PAIR, timeout=3, results_only=True)
    request.responses.extend(make_responses([90], [88], [10]))
    request.rubric.add(criterion=RUBRIC[0])
    model.on(request.responses[0], *[PLAY] * answered_count, HANG)
    aborted = model.aborted
    with grpc.insecure_channel(service.address) as channel:
        [event] = RubricdStub(channel).Score(request)
    ranking = event.ranking
    assert get_statuses(ranking) == [api.STATUS_DEADLINE, api.STATUS_OK, api.STATUS_OK]
    assert not ranking.HasField("best")
    assert not ranking.HasField("pair")
    assert not ranking.episodes[0].HasField("score")
    model.wait(lambda: model.aborted > aborted)


def test_a_timeout_at_the_end_of_a_round_is_reported():
    """A real server cannot time this race, so a fake broker delivers outcomes with the timeout."""

    def submit(job, waiter):
        outcome = queue.Outcome(status=api.STATUS_OK, scores=[50 + waiter.index])
        asyncio.get_running_loop().call_soon(waiter.on_outcome, outcome)

    events = []
    request = api.ScoreRequest(prompt="p", responses=["a", "b"], goal=api.GOAL_BEST, timeout=1e-9)
    request.rubric.add(criterion=RUBRIC[0])
    dispatcher = SimpleNamespace(worker_registry=SimpleNamespace(models={}))
    handler = Handler(SimpleNamespace(submit=submit, dispatcher=dispatcher), None)
    asyncio.run(handler.answer(request, "caller", lambda **event: events.append(event)))
    ranking = events[-1]["ranking"]
    assert not ranking.HasField("best")
    assert get_statuses(ranking) == [api.STATUS_DEADLINE] * 2


@pytest.fixture(scope="module")
def short_retry_service():
    with Scripted() as model, Service(*build_backend_flags(model), "--retry-seconds", 1) as service:
        yield model, service.client


@pytest.mark.parametrize(("samples", "answered_count"), [(None, 0), (None, 1), (2, 1)])
def test_an_outage_on_one_judgment_chooses_nothing(
    short_retry_service, make_responses, samples, answered_count
):
    model, client = short_retry_service
    responses = make_responses([88], [90], [10])
    model.always(responses[0], Fail(500))
    model.on(responses[0], *[PLAY] * answered_count)
    ranking = client.rank("p", responses, rubric=RUBRIC, pairs=True, samples=samples)
    assert get_statuses(ranking) == ["unavailable", "ok", "ok"]
    assert (ranking.best, ranking.pair, ranking.episodes[0].score) == (None, None, None)
    assert [sample.status for sample in ranking.episodes[0].samples or []].count(
        "ok"
    ) == answered_count


def test_ranks_the_maximum_number_of_responses(client, make_responses):
    distinct = make_responses(*[[40]] * 62, [5], [95])
    responses = distinct * (limits.MAX_RESPONSES // len(distinct))
    ranking = client.rank("p", responses, rubric=RUBRIC, pairs=True)
    assert get_statuses(ranking) == ["ok"] * limits.MAX_RESPONSES
    assert (ranking.pair.chosen, ranking.pair.rejected) == (63, 62)


def test_a_stream_shows_each_judgment_and_then_one_ranking(client, make_responses):
    record = {"prompt": "p", "responses": make_responses([90], [10]), "rubrics": RUBRIC}
    *events, last = client.stream([record], pairs=True)
    assert {event.type for event in events} == {"rubric", "judgment"}
    numbers = [event.sample for event in events if event.judgment and event.index == 0]
    assert sorted(numbers) == list(range(last.ranking.episodes[0].valid_samples))
