"""The decisions of `compare` on seeded simulated judges. `power.py` uses more seeds."""

import numpy as np
import pytest
from pytest import approx

from rubricd.batch.comparison.summary import DETERMINISTIC_PROTOCOLS, compare_files
from rubricd.workers.protocols import list_protocol_names, load_protocol_class
from tests.comparison.judges import Run, Simulation, build_result_file
from tests.comparison.power import compare_runs, count_outcomes

SEEDS = range(20)
# One sample cannot separate the `uniform` judge's noise from added flips.
DECIDABLE = [
    ("uniform", (2, 1)),
    ("uniform", (1, 2)),
    ("borderline", (1, 1)),
    ("points", (1, 1)),
    ("principles", (1, 1)),
]


def compare_simulated(a, b):
    return compare_files(build_result_file(a), build_result_file(b))


def get_outcomes(comparison):
    return {check.name: check.outcome for check in comparison.checks}


@pytest.mark.parametrize(("judge", "samples"), DECIDABLE)
def test_a_rerun_is_equivalent_19_times_in_20(judge, samples):
    outcomes = count_outcomes(judge, "rerun", samples, SEEDS)
    assert outcomes["equivalent"] >= 19
    assert not outcomes["different"]


@pytest.mark.parametrize(("judge", "samples"), [*DECIDABLE, ("uniform", (1, 1))])
def test_neither_a_shift_nor_flipped_rules_are_equivalent(judge, samples):
    shifts = count_outcomes(judge, "shift", samples, SEEDS)
    assert not shifts["equivalent"]
    assert shifts["different"] >= 18
    if judge != "principles":
        assert not count_outcomes(judge, "flips", samples, SEEDS)["equivalent"]


@pytest.mark.parametrize("judge", ["precise", "borderline"])
def test_flips_that_are_concentrated_on_some_criteria_are_not_taken_for_noise(judge):
    for seed in SEEDS:
        simulation = Simulation(judge, seed)
        a, b = simulation.judge_input(), simulation.judge_input()
        is_inverted = simulation.rng.permutation(225).reshape(75, 1, 1, 3) < 12
        comparison = compare_simulated(a, b._replace(rules=b.rules ^ is_inverted))
        assert get_outcomes(comparison)["verdicts"] != "equivalent"


@pytest.mark.parametrize("random_share", [0.35, 1])
def test_samples_in_b_do_not_excuse_random_scores(random_share):
    """The random scores keep the mean and the spread, and B agrees with A as with itself."""
    equivalent_count = 0
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        quality = rng.normal(50, 12, (75, 8, 1, 1))
        a, b = (quality + rng.normal(0, 6, (75, 8, count, 1)) for count in (1, 2))
        b = np.where(rng.random(b.shape) < random_share, rng.normal(50, 13.4, b.shape), b)
        runs = (Run(np.zeros((*one.shape[:3], 0), bool), one, "rever") for one in (a, b))
        equivalent_count += compare_simulated(*runs).outcome == "equivalent"
    assert equivalent_count == 0


def test_an_undecidable_rerun_asks_for_samples_and_is_never_different():
    comparisons = [compare_runs("uniform", "rerun", (1, 1), seed) for seed in SEEDS]
    assert all(one.outcome == "equivalent" or one.needs_samples for one in comparisons)
    assert sum(one.outcome == "cannot_tell" for one in comparisons) > 10


@pytest.mark.parametrize("judge", ["borderline", "points", "principles"])
def test_the_stated_number_of_responses_decides(judge):
    small = [compare_runs(judge, "rerun", (1, 1), seed, response_count=64) for seed in SEEDS]
    assert {one.outcome for one in small} == {"cannot_tell"}
    counts = [one.required_response_count for one in small]
    assert 160 <= np.median(counts) <= 1200
    larger = [
        compare_runs(judge, "rerun", (1, 1), seed + 100, response_count=count + 7)
        for seed, count in enumerate(counts)
    ]
    assert sum(one.outcome == "equivalent" for one in larger) >= 16


def test_identical_files_are_undecided_until_they_are_large_enough():
    for group_count, group_size, expected in [
        (1, 1, "cannot_tell"),
        (1, 600, "cannot_tell"),
        (19, 32, "cannot_tell"),
        (20, 2, "cannot_tell"),
        (20, 8, "equivalent"),
    ]:
        run = Simulation("borderline", 0, group_count, group_size).judge_input()
        assert compare_simulated(run, run).outcome == expected


def test_the_interval_covers_a_shift_that_is_shared_within_each_prompt():
    """An interval that treats responses as independent would cover about half the time."""
    covered_count = 0
    for seed in range(100):
        simulation = Simulation("principles", seed, 25, 8)
        a, b = simulation.judge_input(), simulation.judge_input()
        b = b._replace(principles=b.principles + simulation.rng.normal(0, 15, (25, 1, 1, 1)))
        low, high = compare_simulated(a, b).scores.difference.interval
        covered_count += low < 0 < high
    assert 82 <= covered_count <= 97


def test_a_compressed_scale_with_the_same_mean_and_order_is_different():
    a = Simulation("principles", 0).judge_input()
    b = a._replace(principles=(a.principles + a.principles.mean()) / 2)
    outcomes = get_outcomes(compare_simulated(a, b))
    assert (outcomes["mean"], outcomes["order"]) == ("equivalent", "equivalent")
    assert outcomes["spread"] == "different"


@pytest.mark.parametrize(("samples", "expected"), [(1, "cannot_tell"), (2, "different")])
def test_scores_of_the_wrong_responses_are_not_equivalent(samples, expected):
    simulation = Simulation("principles", 0)
    a, b = simulation.judge_input(samples), simulation.judge_input()
    b = b._replace(principles=np.roll(b.principles, 1, axis=1))
    assert compare_simulated(a, b).outcome == expected


@pytest.mark.parametrize(
    ("judge", "samples", "model", "expected"),
    [
        ("points", 1, "judge", "different"),
        ("precise", 2, "judge", "different"),
        ("precise", 1, "other", "cannot_tell"),
        ("precise", 1, "judge", "equivalent"),  # the documented limit of single samples
    ],
)
def test_two_equally_plausible_judges_that_disagree(judge, samples, model, expected):
    simulation = Simulation(judge, 0, 150)
    latent, runs = simulation.latent, []
    for sample_count in (samples, 1):
        simulation.latent = latent + simulation.rng.normal(0, 0.4, latent.shape)
        runs.append(build_result_file(simulation.judge_input(sample_count)))
    runs[1].judges = {one._replace(model=model) for one in runs[1].judges}
    comparison = compare_files(*runs)
    assert (comparison.outcome, comparison.assumes_noise) == (expected, expected == "equivalent")


def test_one_response_per_prompt_uses_the_spread_across_prompts():
    rerun = compare_runs("precise", "rerun", (1, 1), 0, group_size=1)
    assert (rerun.outcome, rerun.pairing.is_pooled) == ("equivalent", True)
    assert compare_runs("precise", "flips", (1, 1), 0, group_size=1).outcome != "equivalent"


def test_the_figures_equal_their_definitions():
    simulation = Simulation("borderline", 0)
    a, b = simulation.judge_input(3), simulation.judge_input(2)
    figures = compare_simulated(a, b).to_dict()
    assert figures["mean_difference"]["value"] == approx(b.scores.mean() - a.scores.mean())
    assert figures["a"]["spread"] == approx(np.sqrt(a.scores.var(1, ddof=1).mean()))
    assert figures["a"]["noise"]["spread"] == approx(figures["a"]["spread"])
    assert figures["a"]["noise"]["value"] == approx(np.sqrt(a.scores.var(2, ddof=1).mean()))
    rules = figures["flips"][0]
    assert rules["flipped"] == approx((a.rules[:, :, :, None] != b.rules[:, :, None]).mean())
    assert rules["noise_b"] == approx((b.rules[:, :, 0] != b.rules[:, :, 1]).mean())
    signs_a, signs_b = (np.sign(run.scores[:, None] - run.scores[:, :, None]) for run in (a, b))
    untied = (np.abs(signs_a).mean() + np.abs(signs_b).mean()) / 2
    tau = (signs_a.mean(-1) * signs_b.mean(-1)).mean() / untied
    assert figures["order_agreement"]["value"] == approx(tau)


def test_the_deterministic_protocols_are_those_that_declare_it():
    declared = {
        name
        for flag in ("judge", "grader")
        for name in list_protocol_names(flag)
        if load_protocol_class(flag, name).is_deterministic
    }
    assert declared == DETERMINISTIC_PROTOCOLS
