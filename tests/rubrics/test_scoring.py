import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics import items, records
from rubricd.rubrics.errors import StatusError
from rubricd.rubrics.scoring import ResultBuilder, compute_score


def score_typed_rubric(rules, principles):
    kinds = [api.KIND_HARD_RULE] * len(rules) + [api.KIND_PRINCIPLE] * len(principles)
    rubric = [api.RubricItem(criterion="c", kind=kind) for kind in kinds]
    return compute_score(rubric, queue.Outcome(scores=rules + principles))


def make_points_rubric(*values):
    return items.validate_rubric(
        records.parse_rubric_items([{"criterion": "c", "points": value} for value in values])
    )


rule_scores = st.lists(st.integers(0, 1), min_size=1, max_size=8)
principle_scores = st.lists(st.integers(0, 100), max_size=8)


@given(rule_scores, principle_scores, principle_scores)
def test_hard_rule_outweighs_all_principles(met, low, high):
    assert score_typed_rubric([1, *met], low).score > score_typed_rubric([0, *met], high).score


@given(rule_scores, principle_scores)
def test_normalized_is_the_score_over_its_maximum(met, grades):
    result = score_typed_rubric(met, grades)
    assert 0 <= result.normalized <= 1
    best = score_typed_rubric([1] * len(met), [100] * len(grades))
    assert best.normalized == 1
    assert result.normalized * best.score == pytest.approx(result.score)


@given(
    st.lists(
        st.tuples(st.floats(-10, 10).map(lambda x: round(x, 6)), st.integers(0, 1)), min_size=1
    ),
    st.randoms(),
)
def test_points_are_clipped_and_do_not_depend_on_order(rows, random):
    assume(any(value > 0 for value, _ in rows))

    def score_rows():
        verdict = queue.Outcome(scores=[met for _, met in rows])
        return compute_score(make_points_rubric(*(value for value, _ in rows)).items, verdict)

    first = score_rows()
    random.shuffle(rows)
    assert score_rows() == first
    assert first.score == first.normalized == min(max(first.raw_score, 0), 1)


@pytest.mark.parametrize(("protocol", "expected"), [("huatuo", 0.75), ("onepo", 0)])
def test_without_positive_points_the_score_is_the_share_of_points_kept(protocol, expected):
    verdict = queue.Outcome(status=api.STATUS_OK, scores=[1, 0, 1], model={"protocol": protocol})
    result = ResultBuilder(make_points_rubric(-2, -6, 0)).build_result(0, [verdict])
    assert result.score == result.normalized == expected
    assert result.raw_score == result.training_reward == 0


def test_a_rubric_of_only_zero_points_is_invalid():
    with pytest.raises(StatusError, match="0 points on every item"):
        make_points_rubric(0, 0)


def make_outcome(status, *scores):
    error = None if status == api.STATUS_OK else api.Error(code="why")
    return queue.Outcome(status=status, scores=scores, error=error, usage=api.Usage(model_calls=1))


def test_the_score_is_the_mean_of_the_samples():
    samples = [make_outcome(api.STATUS_OK, 1, 0), make_outcome(api.STATUS_OK, 0, 1)]
    result = ResultBuilder(make_points_rubric(2, -4)).build_result(0, samples)
    assert (result.score, result.raw_score, result.training_reward) == (0.5, -0.5, 0.5)


@pytest.mark.parametrize("status", [api.STATUS_UNSCORABLE, api.STATUS_DEADLINE])
def test_one_failed_sample_leaves_no_score(status):
    samples = [
        make_outcome(api.STATUS_OK, 1, 0),
        make_outcome(status),
        make_outcome(api.STATUS_OK, 0, 1),
    ]
    result = ResultBuilder(make_points_rubric(2, -4)).build_result(0, samples)
    assert (result.status, result.HasField("score"), result.valid_samples) == (status, False, 2)
    assert [sample.HasField("score") for sample in result.samples] == [True, False, True]
    assert result.usage.model_calls == 3


def test_unavailable_takes_precedence_over_unscorable():
    samples = [make_outcome(api.STATUS_UNSCORABLE), make_outcome(api.STATUS_UNAVAILABLE)]
    result = ResultBuilder(make_points_rubric(1)).build_result(0, samples)
    assert result.status == api.STATUS_UNAVAILABLE
    assert not result.HasField("score")
