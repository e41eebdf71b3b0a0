"""One faulty replica among healthy ones must never change a reward."""

import pytest

from tests.harness import Service, build_backend_flags, wait_until
from tests.scripted import DROP, PLAY, Fail, Model, Scripted, Sleep

RUBRIC = ["Is short. [Hard Rule]"]


@pytest.fixture(scope="module")
def two_replicas():
    with Scripted() as first, Scripted() as second:
        with Service(*build_backend_flags(first, second), "--retry-seconds", 2) as service:
            yield first, second, service


def score_batch(service, text):
    responses = [f"{text} {i} [[scores 1]]" for i in range(20)]
    return [result.score for result in service.client.score("p", responses, rubric=RUBRIC)]


def test_a_long_call_that_disconnects_does_not_exhaust_the_retry_budget(two_replicas):
    first, second, service = two_replicas
    replies = iter([Fail(503), Sleep(2.5, then=DROP)])
    for model in (first, second):
        model.always("breaks late", lambda call: next(replies, PLAY))
    assert service.client.score("p", ["breaks late [[scores 1]]"], rubric=RUBRIC)[0].score == 1


@pytest.mark.parametrize(
    "mismatched_model", [Model(max_model_len=1000), Model(root="/models/other")]
)
def test_a_replica_with_less_context_or_another_model_gets_no_calls(two_replicas, mismatched_model):
    _, second, service = two_replicas
    warning_count = service.log.count("replicas differ")
    second.settings.models = [mismatched_model]
    wait_until(lambda: service.log.count("replicas differ") > warning_count)
    text = f"{mismatched_model} " * 100
    assert score_batch(service, text) == [1] * 20
    assert not second.find(text)
