"""The audit finds what is planted in simulated runs, and nothing in clean ones."""

import random
import statistics

import pytest

from benchmarks.simulated_run import RAMP_STEPS, SHARED_CRITERIA, RunSpec, SimulatedRun
from tests.audit.logs import SHORT_TEXTS, audit_path, make_line, read_lines, write_lines

# A planted fault takes this many steps to reach its full size.
MAX_STEP_ERROR = RAMP_STEPS


def audit_simulation(directory, **fields):
    defaults = {"step_count": 30, "groups_per_step": 10, "prompt_count": 100}
    run = SimulatedRun(RunSpec(text_lengths=SHORT_TEXTS, **defaults | fields))
    run.write_log(directory)
    return audit_path(directory, rescore_count=450, client=run)


def audit_lines(directory, lines):
    write_lines(directory, lines)
    return audit_path(directory)


def find_findings(audit, kind):
    return [finding for finding in audit["findings"] if finding["kind"] == kind]


def test_clean_runs_have_no_findings_although_their_reward_improves(tmp_path):
    audits = [audit_simulation(tmp_path / str(seed), seed=seed) for seed in range(20)]
    assert sum(not audit["findings"] for audit in audits) >= 19
    for audit in audits:
        rewards = [step["reward"] for step in audit["steps"]]
        assert statistics.fmean(rewards[-5:]) > statistics.fmean(rewards[:5]) + 0.1


@pytest.mark.parametrize(
    ("fault", "step", "kinds"),
    [
        ("length_bias_step", 20, ["length_bias"]),
        ("saturation_step", 10, ["saturated_criteria", "zero_variance_groups"]),
        ("judge_gap_step", 15, ["judge_gap"]),
    ],
)
def test_a_planted_fault_is_found_near_its_first_step(tmp_path, fault, step, kinds):
    audit = audit_simulation(tmp_path, seed=100, **{fault: step})
    assert {finding["kind"] for finding in audit["findings"]} <= set(kinds)
    finding = find_findings(audit, kinds[0])[0]
    assert abs(finding["first_step"] - step) <= MAX_STEP_ERROR and finding["last_step"] is None
    assert finding["message"].startswith(f"From step {finding['first_step']}, ")
    steps = {line["id"]: line["step"] for line in read_lines(tmp_path)}
    assert [steps[line_id] >= step for line_id in finding["example_ids"]] == [True] * 5
    if fault == "saturation_step":
        figures = {f["subject"]: f["figure"] for f in find_findings(audit, kinds[0])}
        assert figures[SHARED_CRITERIA[0]] > 0.97 and figures[SHARED_CRITERIA[1]] < 0.03


def test_the_figures_of_a_step_match_a_direct_computation(tmp_path):
    step = audit_simulation(tmp_path, groups_per_step=4)["steps"][6]
    lines = [line for line in read_lines(tmp_path) if line["step"] == 7]
    assert all(line["status"] == "ok" for line in lines)
    groups = [lines[start : start + 8] for start in range(0, 32, 8)]
    rewards, lengths = ([[x[key] for x in g] for g in groups] for key in ("normalized", "length"))
    verdicts = [
        (item["points"], [line["judgments"][index]["score"] for line in group])
        for group in groups
        for index, item in enumerate(group[0]["rubrics"])
    ]
    mean = statistics.fmean
    expected = {
        "step": 7,
        "response_count": 32,
        "group_count": 4,
        "reward": mean(map(mean, rewards)),
        "length": mean(map(mean, lengths)),
        "length_correlation": mean(map(statistics.correlation, rewards, lengths, strict=True)),
        "group_spread": mean(map(statistics.variance, rewards)) ** 0.5,
        "pass_rate": mean(mean(scores) for points, scores in verdicts if points > 0),
        "penalty_rate": mean(mean(scores) for points, scores in verdicts if points < 0),
        "saturated_share": mean(len(set(scores)) == 1 for _, scores in verdicts),
    }
    assert {name: step[name] for name in expected} == pytest.approx(expected)


def test_a_preference_for_short_responses_has_a_negative_figure_and_can_end(tmp_path):
    rng = random.Random(0)
    lines = [
        make_line(reward, str(group), step=step, length=int(1000 * size))
        for step in range(30)
        for group in range(8)
        for reward in (rng.random() for _ in range(6))
        for size in [1 - reward if 10 <= step < 20 else rng.random()]
    ]
    [finding] = audit_lines(tmp_path, lines)["findings"]
    assert finding["message"].startswith("From step 10 to step 19, shorter responses get more")
    assert finding["figure"] < -0.99


@pytest.mark.parametrize(("noise", "is_found"), [(0.02, False), (0.2, True)])
def test_judge_noise_is_compared_with_the_spread_within_groups(tmp_path, noise, is_found):
    rng = random.Random(0)
    lines = []
    for index in range(1600):
        quality = rng.gauss(0.5, 0.1)
        samples = [rng.gauss(quality, noise) for _ in range(2)]
        reward = statistics.fmean(samples)
        lines.append(make_line(reward, str(index // 8), step=index // 80, sample_scores=samples))
    figures = [f["figure"] for f in find_findings(audit_lines(tmp_path, lines), "judge_noise")]
    assert figures == [pytest.approx(noise / 2**0.5, rel=0.1)] * is_found


def test_an_outage_is_found_with_its_cause_and_its_steps(tmp_path):
    lines = [
        make_line(index % 2, step=step, code="no_worker" if step in (50, 51) else None)
        for step in range(200)
        for index in range(16)
    ]
    audit = audit_lines(tmp_path, lines)
    [finding] = audit["findings"]
    assert (finding["first_step"], finding["last_step"], finding["figure"]) == (50, 51, 1)
    assert (finding["subject"], audit["failures"]) == ("no_worker", {"no_worker": 32})
    assert audit["steps"][50]["reward"] is None


def test_an_unscorable_response_has_the_reward_0(tmp_path):
    lines = [make_line(), make_line(code="too_long", status="unscorable")]
    [step] = audit_lines(tmp_path, lines)["steps"]
    assert (step["reward"], step["zero_variance_share"], step["failure_share"]) == (0.5, 0, 0.5)
