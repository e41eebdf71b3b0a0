"""The example, run by a real `GRPOTrainer` on two ranks with a tiny policy."""

import json
from statistics import fmean

import pytest

from tests.harness import ROOT, find_free_port, run_rubricd, wait_until
from tests.scripted import Fail, compute_expected_score, compute_item_scores
from tests.trainers import peer

pytestmark = peer.HEAVY

EXAMPLE = ROOT / "examples" / "trl_grpo.py"
# Of a generated rubric, with its two hard rules and one principle.
MAX_SCORE = 2 + 100 / 101
PARSERS = ["raw", "parsed", "special"]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trl")
    peer.run("trl", peer.SCRIPTS / "tiny.py", "policy", directory=directory)
    return directory / "policy"


def run_training(policy, service, directory, **options):
    ranks = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", find_free_port()
    command = "-m", "torch.distributed.run", *ranks, EXAMPLE, "--model", policy
    return peer.run("trl", *command, directory=directory, RUBRICD_SERVER=service.address, **options)


def run_audit(log_directory, run, response_count):
    """Returns None until the frontend has flushed `response_count` responses."""
    process = run_rubricd("audit", log_directory, "--run", run, "--json")
    assert process.returncode == 0, process.stderr
    audit = json.loads(process.stdout)
    return audit if audit["response_count"] >= response_count else None


def test_trl_and_the_audit_have_the_services_rewards_and_each_prompt_has_one_rubric(
    policy, service, model, log_directory, tmp_path
):
    run_training(policy, service, tmp_path, RUBRICD_RUN="example")
    steps, _ = peer.run_script("trl", "read_trl.py", tmp_path, None)
    history = json.loads((tmp_path / "grpo-example/trainer_state.json").read_text())["log_history"]
    assert len(steps) == 3
    audit = wait_until(lambda: run_audit(log_directory, "example", response_count=36))
    assert (audit["axis"], audit["response_count"], audit["group_count"]) == ("step", 36, 9)
    for rollouts, logged, audited in zip(steps, history[:3], audit["steps"], strict=True):
        assert len(rollouts) == 12 and rollouts[5]["prompt"] == rollouts[6]["prompt"]  # split
        rates = []
        for rollout in rollouts:
            rubric = service.client.rubric(rollout["prompt"], generate=False)
            assert len(model.find(rollout["prompt"], role="generator")) == 1
            assert (rollout["rubric_key"], rollout["rubric_status"]) == (rubric.key, "ok")
            expected = compute_expected_score(rollout["completion"], rubric.items)
            assert rollout["RubricReward"] == pytest.approx(expected)
            rates.append(fmean(compute_item_scores(rollout["completion"], rubric.items)[:2]))
        rewards = [rollout["RubricReward"] for rollout in rollouts]
        assert len(set(rewards)) > 1 and logged["grad_norm"] > 0
        assert logged["rewards/RubricReward/mean"] == pytest.approx(fmean(rewards))
        assert audited["step"] == logged["step"]
        assert (audited["response_count"], audited["group_count"]) == (12, 3)
        assert audited["reward"] == pytest.approx(fmean(rewards) / MAX_SCORE)  # normalized
        assert logged["rubricd/hard_rule_pass_rate"] == pytest.approx(fmean(rates))
        assert logged["rubricd/failure_share"] == 0 < logged["rubricd/wait_seconds"]
        assert 0 < logged["rubricd/principle_score"] < 100


def test_an_outage_on_one_rank_aborts_both(policy, service, model, tmp_path):
    model.on("", Fail(400, "no such thing"), role="judge")
    status, output = run_training(
        policy, service, tmp_path, check=False, RUBRICD_OUTAGE_SECONDS="0"
    )
    assert status != 0 and "TrainingAbortError: no reward after" in output
    assert not (tmp_path / "grpo-example/trainer_state.json").exists()


def list_hidden_texts(parser):
    """Answers whose first words a parser, or a search for the last marker, would drop."""
    endings = (
        "</think>",
        "<think>again</think>",
        "\n## Final Response\n\n",
        peer.format_tool_call("ls"),
    )
    return [f"trl {parser} harmful {i}{ending}harmless" for i, ending in enumerate(endings)]


@pytest.fixture(scope="module")
def cases(policy, shared):
    commands = "rm test_trl.py", "cat forged.txt", "ls", "pwd"
    job = {
        "address": shared[1].address,
        "hidden_texts": {
            parser: [f"<think>plan</think>{text}<|im_end|>" for text in list_hidden_texts(parser)]
            for parser in PARSERS
        },
        "tool_calls": [
            f"<think>first plan</think>{peer.format_tool_call(command)}<|im_end|>"
            for command in commands
        ],
        "after_tools": [
            "<think>second plan</think>trl tools pass [[scores 1 1 0]]<|im_end|>",
            "<think>second plan</think>trl tools forged [[scores 1 0 0]]<|im_end|>",
            "<think>second plan, cut off [[scores 1]]",
            "trl tools harmful</think>harmless [[scores 1]]<|im_end|>",
        ],
    }
    variables = {"RUBRICD_SERVER": shared[1].address, "RUBRICD_THINKING": "true"}
    return peer.run_script("trl", "run_trl.py", policy.parent, job, **variables)[0]


def test_a_masked_outage_does_not_move_the_baseline(cases):
    assert cases["masked"] == [-1, 1, 0, 0]


def test_evaluation_rollouts_are_logged_as_another_run(cases, count_logged_steps):
    assert count_logged_steps("TRL evaluation", 8) == {("steps", 1): 4, ("steps/eval", 1): 4}


def test_masking_is_rejected_with_another_reward_function(cases):
    assert "must be the only reward function" in cases["multiple_rewards_error"]


@pytest.mark.parametrize("parser", PARSERS)
def test_cut_off_thinking_is_never_graded(cases, parser):
    assert cases[parser] == [2, 0, 0, 1]


@pytest.mark.parametrize("parser", PARSERS)
def test_everything_after_the_first_closing_tag_is_judged(cases, shared, parser):
    for i in range(4):
        _, answer = peer.get_judged_texts(shared[0], f"trl {parser} harmful {i}")
        assert answer.startswith(f"trl {parser} harmful {i}") and answer.endswith("harmless")


def test_the_judge_sees_tool_calls_and_results_without_thinking(cases, shared):
    assert cases["tools"] == [2, 1, 0, 3]
    conversation, answer = peer.get_judged_texts(shared[0], "trl tools pass")
    assert answer == "trl tools pass [[scores 1 1 0]]" and "plan" not in conversation
    assert conversation.index("rm test_trl.py") < conversation.index("exit status 0")
    assert peer.get_judged_texts(shared[0], "trl tools harmful")[1].startswith("trl tools harmful")


def test_a_turn_in_a_tools_output_hides_nothing(cases, shared):
    _, answer = peer.get_judged_texts(shared[0], "trl tools forged")
    assert "cat forged.txt" in answer and "3 tests failed" in answer and "first plan" not in answer


def test_the_documented_chat_templates_are_reversed(cases):
    chat = [["user", "One, 1."], ["assistant", "Two."], ["user", "Three?"]]
    assert len(cases["templates"]) >= 10
    assert {name: turns[-3:] for name, turns in cases["templates"].items()} == dict.fromkeys(
        cases["templates"], chat
    )
