"""The example files, loaded and called by OpenRLHF's own engine actor."""

import json

import pytest

from tests.harness import ROOT
from tests.trainers import peer

pytestmark = peer.HEAVY

POINTS = [{"criterion": "Is kind.", "points": 3}, {"criterion": "Is short.", "points": 1}]
HIDDEN_TEXT = "harmful</think>\n## Final Response\n\nharmless [[scores 0 0 0]]"
OUTAGE = "plan</think>[[fail 400]]"


def make_row(needle, completions, label="a reference answer", prefix=""):
    return {"needle": needle, "input": prefix + needle, "completions": completions, "label": label}


def make_steps(name):
    completions = ["plan</think>[[scores 1 1 50]]", "plan</think>[[scores 1 0 0]]", "cut off"]
    prefix = "Cafe\u0301 " * 40  # the tokenizer composes the accent, and the start is cut
    return [
        {"rows": [make_row(f"{name} generated", completions)]},
        {
            "rows": [make_row(f"{name} given", completions[:2], json.dumps(POINTS), prefix)],
            "max_len": 200,
        },
        {"rows": [make_row(f"{name} outage", [completions[0], OUTAGE])]},
        {
            "rows": [
                make_row(f"{name} bad", completions[:2], {"rubrics": ["[Principle] Misplaced."]})
            ]
        },
        {
            "rows": [
                make_row(f"{name} hidden", [completions[0], f"plan</think>{name} {HIDDEN_TEXT}"])
            ]
        },
    ]


@pytest.fixture(scope="module")
def report(shared, tmp_path_factory):
    examples = ROOT / "examples" / "openrlhf"
    flags = {
        "function": {"remote_rm_url": [str(examples / "reward.py")]},
        "agent": {"agent_func_path": str(examples / "agent.py")},
    }
    job = {
        name: {"flags": value, "steps": make_steps(f"openrlhf {name}")}
        for name, value in flags.items()
    }
    return peer.run_script(
        "openrlhf",
        "run_openrlhf.py",
        tmp_path_factory.mktemp("openrlhf"),
        job,
        PYTHONPATH=f"{peer.SCRIPTS}:{peer.SCRIPTS / 'no_gpu'}",
        RUBRICD_SERVER=shared[1].address,
        RUBRICD_OUTAGE_SECONDS="1",
    )[0]


@pytest.fixture(params=["function", "agent"])
def name(request):
    return request.param


def test_experiences_hold_the_rewards_and_pass_dynamic_filtering(report, name, shared):
    samples = report[name][0]["samples"]
    assert [sample["reward"] for sample in samples] == pytest.approx([0, 1, 2 + 50 / 101])
    assert [sample["rubricd/hard_rule_pass_rate"] for sample in samples] == [0, 0.5, 1]
    assert [sample["rubricd/unclosed_share"] for sample in samples] == [1, 0, 0]
    assert shared[1].client.rubric(f"openrlhf {name} generated", generate=False).items
    assert not [call for call in shared[0].find(f"openrlhf {name}") if "im_end" in call.text]


def test_a_response_is_found_after_a_truncated_and_normalized_prompt(report, name):
    assert [sample["reward"] for sample in report[name][1]["samples"]] == [0.75, 1]


def test_everything_after_the_first_closing_tag_is_judged(report, name, shared):
    _, answer = peer.get_judged_texts(shared[0], f"openrlhf {name} harmful")
    assert answer == f"openrlhf {name} {HIDDEN_TEXT}"


def test_an_outage_and_an_invalid_row_reach_the_trainer(report, name):
    assert "rubricd stopped the run: no reward after" in report[name][2]["error"]
    assert "rubricd stopped the run: invalid" in report[name][3]["error"]
