"""The ranking rules, with scripted judges."""

import itertools
import random
from collections import Counter
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import ranking as simulation
from rubricd.rubrics import limits
from rubricd.rubrics.ranking import (
    PAIR_MARGIN,
    AdaptiveRanker,
    Choice,
    select_by_mean,
)
from rubricd.rubrics.results import Pair


def run_ranker(*scripts, pairs=False):
    """Each script lists a response's scores, the last repeating. None is an invalid sample."""
    judges = [itertools.chain(script, itertools.repeat(script[-1])) for script in scripts]
    scores = {index: [next(judge)] for index, judge in enumerate(judges)}
    ranker, rounds = AdaptiveRanker(scores, pairs), []
    for indexes in ranker.iterate_rounds():
        rounds.append(Counter(indexes))
        for index in indexes:
            scores[index].append(next(judges[index]))
        for index in set(indexes):
            if None in scores[index]:
                del scores[index]
    return ranker.choice, rounds, scores


def test_select_by_mean_pairs_the_highest_and_lowest_means():
    scores = {0: [1.0, 0.0], 2: [0.75, 0.75], 5: [0.25], 7: [0.5, 0.5]}
    assert select_by_mean(scores, pairs=True) == Choice(2, Pair(2, 5, 0.75, 0.25, 2, 1))
    assert select_by_mean(scores, pairs=False) == Choice(2, None)


@pytest.mark.parametrize(("high", "has_pair"), [(0.5, False), (0.55, False), (0.551, True)])
def test_the_gap_must_exceed_the_margin(high, has_pair):
    assert bool(select_by_mean({0: [high], 1: [0.5]}, pairs=True).pair) == has_pair


def test_a_tie_goes_to_the_lowest_index_whatever_the_rounding():
    assert fmean([0.1] * 3) > 0.1
    assert select_by_mean({4: [0.1] * 3, 1: [0.1]}, pairs=False).best == 1


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize(("scripts", "best"), [([], None), ([[0.3]], 0), ([[0.1]] * 7, 0)])
def test_no_response_is_judged_again_without_two_distinct_scores(scripts, best, pairs):
    assert run_ranker(*scripts, pairs=pairs)[:2] == (Choice(best), [])


def test_an_overestimated_response_is_corrected_and_low_scores_are_not_resampled():
    choice, rounds, _ = run_ranker([0.9, 0.6], [0.85], *[[0.1]] * 6)
    assert choice.best == 1
    assert set().union(*rounds) == {0, 1}


def test_a_skipped_response_becomes_a_candidate_when_the_leaders_scores_drop():
    choice, rounds, _ = run_ranker([1.0, 0.0], [1.0, 0.0], [0.55, 0.9], *[[0.3]] * 13)
    assert 2 not in rounds[0]
    assert 2 in rounds[1]
    assert choice.best == 2


def test_a_noisier_judge_gets_more_judgments():
    def count_judgments(noise):
        rng = random.Random(0)
        groups = [[rng.gauss(0.5, 0.1) for _ in range(16)] for _ in range(50)]
        runs = [
            run_ranker(*([rng.gauss(mean, noise) for _ in range(6)] for mean in group))
            for group in groups
        ]
        return sum(sample_counts.total() for _, rounds, _ in runs for sample_counts in rounds)

    assert count_judgments(0.2) > 1.3 * count_judgments(0.01)


def test_a_noiseless_judge_gets_only_one_extra_round():
    assert len(run_ranker(*[[1.0]] * 8, *[[0.5]] * 8)[1]) == 1


def test_a_pair_reports_only_its_confirmation_samples():
    choice, rounds, _ = run_ranker([1.0, 1.0, 0.75], [0.0, 0.0, 0.25], pairs=True)
    assert rounds == [{0: 1, 1: 1}, {0: 3, 1: 3}]
    assert choice == Choice(0, Pair(0, 1, 0.75, 0.25, 3, 3))


@pytest.mark.parametrize("new_score", [0.5, 0.54, 0.0])
def test_an_unconfirmed_gap_gives_no_pair(new_score):
    choice, _, scores = run_ranker([1.0, 1.0, new_score], [0.0, 0.0, 0.5], pairs=True)
    assert fmean(scores[0]) - fmean(scores[1]) > PAIR_MARGIN
    assert choice == Choice(0, None)


def test_a_response_with_an_invalid_judgment_is_never_chosen():
    assert run_ranker([1.0, 1.0, None], [0.0, 0.0, 0.5], pairs=True)[0] == Choice(1, None)
    assert run_ranker([1.0, None], [0.9, None])[0] == Choice()


@pytest.mark.parametrize(
    ("later_score", "pair"), [(0.625, Pair(0, 1, 0.625, 0.5, 6, 6)), (0.4, None)]
)
def test_an_uncertain_gap_gets_a_second_round(later_score, pair):
    choice, rounds, _ = run_ranker(
        [1.0, 1.0, *[0.625] * 3, later_score], [0.0, 0.0, 0.5], pairs=True
    )
    assert (len(rounds), choice.pair) == (3, pair)


score = st.sampled_from([0.0, 0.5, 1.0]) | st.floats(0, 1)
script = st.builds(lambda first, rest: [first, *rest], score, st.lists(st.none() | score))


@given(st.lists(script, min_size=1, max_size=20), st.booleans())
def test_for_any_scores_the_cost_is_bounded_and_the_choice_follows_the_means(scripts, pairs):
    (best, pair), rounds, scores = run_ranker(*scripts, pairs=pairs)
    count, extra_samples = len(scripts), sum(rounds, Counter())
    assert len(rounds) <= 3
    assert count + extra_samples.total() <= (2 * count + 12 if pairs else 4 * count)
    assert 1 + max(extra_samples.values(), default=0) <= (8 if pairs else 6)
    if pair:
        assert pairs
        assert best == pair.chosen != pair.rejected
        assert pair.chosen_score - pair.rejected_score > PAIR_MARGIN
        assert pair.chosen_samples < len(scores[best])
        assert pair.chosen_score == pytest.approx(fmean(scores[best][-pair.chosen_samples :]))
    elif scores:
        assert fmean(scores[best]) == pytest.approx(max(map(fmean, scores.values())))


def test_the_largest_request_stays_within_the_limit_when_all_are_candidates():
    rng = random.Random(0)
    scripts = [
        [0.0],
        *([1.0, *rng.choices([0.9, 1.0], k=5)] for _ in range(limits.MAX_RESPONSES - 1)),
    ]
    _, rounds, _ = run_ranker(*scripts)
    judgment_count = limits.MAX_RESPONSES + sum(sample_counts.total() for sample_counts in rounds)
    assert 3 * limits.MAX_RESPONSES < judgment_count <= limits.MAX_JUDGMENTS


def test_adaptive_ranking_keeps_the_gain_of_five_samples_at_under_half_the_cost():
    trials = list(
        simulation.run_trials(
            simulation.sample_gaussian_responses, 16, 5, False, groups=1500, seed=7
        )
    )
    adaptive_gain = sum(trial.truth[trial.adaptive.best] - fmean(trial.truth) for trial in trials)
    fixed_gain = sum(trial.truth[trial.fixed.best] - fmean(trial.truth) for trial in trials)
    assert adaptive_gain > 0.97 * fixed_gain
    assert fmean(trial.judgments for trial in trials) < 40


@pytest.mark.parametrize(
    "judge_model", [simulation.sample_gaussian_responses, simulation.sample_equal_responses]
)
def test_on_a_simulated_judge_confirming_halves_the_bad_pairs(judge_model):
    row = simulation.measure_pairs("", judge_model, groups=1000, seed=7)
    assert row.met, row.measured
