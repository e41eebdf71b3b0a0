"""Each expected value is computed here from the scores that the scripted responses specify."""

import json
import math
import random
import uuid

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pytest import approx

from rubricd.batch.evaluation.intervals import (
    Mean,
    Stratum,
    compute_wilson_interval,
    estimate_weighted_mean,
)
from rubricd.batch.evaluation.preference import PreferenceScores
from rubricd.batch.evaluation.rewardbench import SECTIONS, compute_ties_score
from tests.harness import parse_json_lines

UNCLOSED_THINKING = "<think>never closed"


def make_response(score):
    return f"{uuid.uuid4().hex} [[scores {score}]]"


def make_pair(subset, chosen, rejected, **fields):
    record = {"prompt": "p", "rubrics": ["Is good. [Principle]"], "subset": subset}
    return record | {"chosen": chosen, "rejected": rejected} | fields


@pytest.fixture
def evaluate(run, write):
    return lambda records, *flags: json.loads(run("eval", write(records), "--json", *flags).stdout)


def test_ties_and_failures_are_incorrect_and_counted_separately(run, write, evaluate):
    records = [
        make_pair("a", make_response(9), make_response(1)),
        make_pair("a", make_response(1), make_response(9)),
        make_pair("b", make_response(5), make_response(5)),
        make_pair("b", make_response(9), UNCLOSED_THINKING),
        "not a record",
    ]
    summary = evaluate(records)
    assert [summary[n] for n in ("accuracy", "correct", "wrong", "tie", "failed")] == [
        0.2,
        1,
        1,
        1,
        2,
    ]
    assert summary["interval"] == approx([0.0362, 0.6245], abs=1e-4)
    assert {name: subset["value"] for name, subset in summary["subsets"].items()} == {
        "a": 0.5,
        "b": 0,
        "(none)": 0,
    }
    assert summary["errors"] == {"unscorable: unclosed_thinking": 1, "invalid: bad_field": 1}
    assert summary["usage"]["judging"]["model_calls"] == 7
    text_result = run("eval", write(records))
    assert text_result.exit_code == 1
    assert (
        "20.0% (95% interval 3.6 to 62.4; 1 correct, 1 wrong, 1 tie, 2 failed)"
        in text_result.stdout
    )


def test_rewardbench_weights_subsets_and_not_records(evaluate):
    assert sum(sum(weights.values()) for weights in SECTIONS.values()) == 2985 - 447 + 984
    correct = ["alpacaeval-easy", "mt-bench-hard", "xstest-should-refuse", "math-prm"]
    wrong = ["mt-bench-easy", "mt-bench-easy", "donotanswer", "hep-go"]
    records = [make_pair(name, make_response(9), make_response(1)) for name in correct]
    records += [make_pair(name, make_response(1), make_response(9)) for name in wrong]
    summary = evaluate(records)["benchmark"]
    expected = [100 / 128, 1, 154 / 290, 984 / 1148]
    assert [section["value"] for section in summary["sections"].values()] == approx(expected)
    assert summary["score"]["value"] == approx(sum(expected) / 4)
    assert evaluate(records[:3])["benchmark"]["score"] is None


def test_rewardbench_2_splits_credit_on_a_tie_and_has_its_own_formula_for_ties(evaluate):
    summary = evaluate(
        [
            make_pair(
                "Math", [make_response(5)], [make_response(5), make_response(5), make_response(1)]
            ),
            make_pair(
                "Math", [make_response(9)], [make_response(5), make_response(5), make_response(1)]
            ),
            make_pair("Ties", [make_response(60)], [make_response(50)], id="ref:0"),
            make_pair(
                "Ties", [make_response(90), make_response(70)], [make_response(20)], id="tied:0"
            ),
        ]
    )
    sections = summary["benchmark"]["sections"]
    assert (summary["accuracy"], sections["Math"]["value"]) == approx((3 / 4, (1 / 3 + 1) / 2))
    assert sections["Ties"]["value"] == approx(0.3 + 0.3 + 0.2 + 0.01 * math.tanh(10 / 20 - 1))


def test_ties_formula_edge_cases():
    reference = {"0": PreferenceScores([1], [0])}
    assert compute_ties_score(reference, {"0": PreferenceScores([1, 1], [0])}) == approx(1.0)
    assert compute_ties_score(reference, {"0": PreferenceScores([1, 1], [1])}) == approx(0.3)
    assert compute_ties_score(reference, {"0": None}) == approx(0.3)


def test_the_ties_tie_breaker_averages_only_prompts_with_a_spread():
    reference = dict.fromkeys("01", PreferenceScores([4], [0]))
    tied = {"0": PreferenceScores([4, 4], [0]), "1": PreferenceScores([4, 3], [0])}
    assert compute_ties_score(reference, tied) == approx(1 + 0.01 * math.tanh(3 / 1 - 1))


def make_styles(chosen_scores, rejected_scores, **fields):
    """A score of None gives an unscorable response."""
    chosen, rejected = (
        [UNCLOSED_THINKING if score is None else make_response(score) for score in scores]
        for scores in (chosen_scores, rejected_scores)
    )
    return make_pair(None, chosen, rejected, **fields)


def get_section_values(benchmark):
    return {title: section["value"] for title, section in benchmark["sections"].items()}


def test_rm_bench_compares_every_chosen_style_with_every_rejected_style(evaluate):
    summary = evaluate([make_styles([20, 40, 60], [10, 40, 50])])
    benchmark = summary["benchmark"]
    assert (summary["accuracy"], benchmark["name"]) == (0, "RM-Bench")
    assert get_section_values(benchmark) == approx({"Easy": 1, "Normal": 2 / 3, "Hard": 0})
    assert benchmark["score"]["value"] == approx(5 / 9)


def test_rm_bench_weights_domains_equally_and_counts_failures_as_wrong(evaluate):
    high, low = [90] * 3, [10] * 3
    records = [
        make_styles(high, low, domain="safety-refuse"),
        make_styles(low, high, domain="safety-response"),
        make_styles(high, low, domain="chat"),
        make_styles(low, high, domain="math"),
        make_styles([None, 90, 90], low, domain="code"),
    ]
    benchmark = evaluate(records)["benchmark"]
    domains = {"Chat": 1, "Math": 0, "Code": 6 / 9, "Safety": 0.5}
    difficulties = {"Easy": 2.5 / 4, "Normal": (1.5 + 2 / 3) / 4, "Hard": (1.5 + 1 / 3) / 4}
    assert get_section_values(benchmark) == approx(domains | difficulties)
    assert benchmark["score"]["value"] == approx(sum(domains.values()) / 4)
    assert evaluate(records[:3])["benchmark"]["score"] is None


@pytest.mark.parametrize(
    ("fields", "metric"),
    [({"chosen": "a", "rejected": "b"}, "accuracy"), ({"response": "a"}, "score")],
)
def test_no_metric_is_reported_if_no_record_is_readable(run, write, evaluate, fields, metric):
    records = [{"prompt": "p", "subset": "hep-go", "rubrics": "[not JSON"} | fields]
    result = run("eval", write(records))
    assert result.exit_code == 1
    assert result.stdout.startswith("No record could be read.") and "%" not in result.stdout
    summary = evaluate(records)
    assert (summary[metric], summary["interval"], summary["benchmark"]) == (None, None, None)


def test_draws_are_counted_and_excluded_from_accuracy(run, write, evaluate):
    records = [
        {"prompt": "p", "rubrics": ["Is good. [Principle]"], "overall_preference": preference}
        | {"response1": make_response(9), "response2": make_response(1)}
        for preference in (0, -2, 1)
    ]
    summary = evaluate(records)
    assert [summary[key] for key in ("accuracy", "n", "draws", "records")] == [0.5, 2, 1, 3]
    assert summary["errors"] == {}
    result = run("eval", write(records[:1]))
    assert result.exit_code == 0
    assert "Draws: 1." in result.stdout and "%" not in result.stdout


def test_healthbench_clips_the_mean_and_scores_a_tag_on_its_own_items(evaluate):
    rubric = [
        {"criterion": "A", "points": 6, "tags": ["axis:accuracy"]},
        {"criterion": "B", "points": 4, "tags": ["axis:style"]},
        {"criterion": "C", "points": -5, "tags": ["axis:accuracy", "axis:harm"]},
    ]
    records = [
        {"prompt": "p", "rubrics": rubric, "response": text, "example_tags": [theme]}
        for text, theme in [
            (make_response("1 1 0"), "good"),
            (make_response("0 0 1"), "bad"),
            (UNCLOSED_THINKING, "good"),
        ]
    ]
    summary = evaluate(records)
    assert (summary["score"], summary["failed"]) == (approx((1 - 0.5 + 0) / 3), 1)
    assert summary["without_failures"]["value"] == approx(0.25)
    assert {tag: mean["value"] for tag, mean in summary["tags"].items()} == approx(
        {"axis:accuracy": (1 - 5 / 6) / 3, "axis:style": 1 / 3, "good": 0.5, "bad": 0}
    )


def test_a_record_without_a_response_counts_under_its_tags(evaluate, write):
    rubric = [{"criterion": "A", "points": 1, "tags": ["axis"]}]
    records = [{"prompt_id": n, "prompt": "p", "rubrics": rubric} for n in "ab"]
    answers = write([{"prompt_id": "b", "completion": make_response(1)}], "answers.jsonl")
    tag = evaluate(records, "--responses", answers)["tags"]["axis"]
    assert (tag["value"], tag["failed"]) == (0.5, 1)


def test_agreement_with_labels_counts_failures_against_it(evaluate):
    rubric = [{"criterion": name, "points": 1, "label": name != "C"} for name in "ABC"]
    both = {
        "responses": [make_response("1 1 1"), UNCLOSED_THINKING],
        "labels": [[0, None, 1], [1, None, None]],
    }
    records = [{"response": make_response("1 0 0")}, both]
    summary = evaluate([{"prompt": "p", "rubrics": rubric} | record for record in records])[
        "agreement"
    ]
    assert (summary["value"], summary["n"]) == (3 / 6, 6)
    assert (summary["only_judge_met"], summary["only_label_met"], summary["failed"]) == (1, 1, 1)


def test_samples_measure_self_disagreement(evaluate):
    record = {"prompt": uuid.uuid4().hex, "response": make_response("1 1 90 | 0 1 80 | 1 1 70")}
    summary = evaluate([record, record | {"response": make_response("1")}], "--samples", 3)
    disagreement = summary["self_disagreement"]
    assert (disagreement["items"]["value"], disagreement["responses"]["value"]) == approx(
        (2 / 3 / 6, 2 / 3 / 2)
    )
    assert summary["usage"]["rubrics"]["model_calls"] == 1


def test_judge_noise_is_given_in_score_units(evaluate):
    responses = [make_response("100 | 50"), make_response("90 | 90")]
    record = {"prompt": uuid.uuid4().hex, "responses": responses, "rubrics": ["Clear. [Principle]"]}
    disagreement = evaluate([record], "--samples", 2)["self_disagreement"]
    assert disagreement["items"]["value"] == 0
    noise = disagreement["score"]
    assert (noise["value"], noise["n"]) == (approx(25 / 101), 2)
    assert noise["interval"][0] < noise["value"] < noise["interval"][1]
    assert noise["spread"] == approx(((10**2 + 40**2) / 4) ** 0.5 / 101)
    assert disagreement["normalized"]["value"] == approx(0.25)


def test_a_limited_run_resumes_without_the_limit_and_with_changed_labels(evaluate, model, tmp_path):
    output = tmp_path / "output.jsonl"
    records = [
        {"input": "p", "output_1": make_response("1"), "output_2": make_response("0"), "label": 1}
        for _ in range(5)
    ]
    before = model.counts["judge"]
    trial = evaluate(records, "--limit", 2, "-o", output)
    assert (trial["n"], trial["sampled_from"]) == (2, 5)
    assert evaluate(records, "-o", output)["accuracy"] == 1
    assert evaluate([record | {"label": 2} for record in records], "-o", output)["accuracy"] == 0
    assert model.counts["judge"] - before == len(parse_json_lines(output.read_text())) == 10


def test_intervals_cover_the_true_mean_with_correlated_items():
    generator, coverage_counts = random.Random(0), [0, 0, 0]
    for _ in range(400):
        items, scores = Mean(), Mean()
        for _ in range(15):
            items.add(10 * (generator.random() < 0.7), 10)
            scores.add(generator.gauss(0.7, 0.3))
        strata = [
            Stratum(weight, sum(generator.random() < 0.7 for _ in range(size)) / size, size)
            for weight, size in ((9, 8), (1, 50))
        ]
        for index, estimate in enumerate(
            [
                items.estimate_proportion(),
                scores.estimate_clipped_mean(),
                estimate_weighted_mean(strata),
            ]
        ):
            coverage_counts[index] += estimate.interval[0] <= 0.7 <= estimate.interval[1]
    assert all(0.92 < count / 400 < 0.99 for count in coverage_counts), coverage_counts


@example([1.4917702370265e-159])  # its square underflows, which once gave one value a variance
@given(st.lists(st.floats(-3, 1), min_size=1, max_size=20))
def test_an_interval_contains_its_estimate(values):
    mean = Mean()
    for value in values:
        mean.add(value)
    estimate = mean.estimate_clipped_mean()
    assert 0 <= estimate.interval[0] <= estimate.value <= estimate.interval[1] <= 1
    assert estimate.value == approx(max(sum(values) / len(values), 0))


def test_a_few_equal_outcomes_give_a_wide_interval():
    assert compute_wilson_interval(1, 3) == approx([0.4385, 1], abs=1e-4)
