"""The overrides in the docs, loaded and called by verl's own actors."""

import pytest

from tests.harness import Service
from tests.trainers import peer

pytestmark = peer.HEAVY

PAGE = "trainers/verl.md"
POINTS = [{"criterion": "Is kind.", "points": 3}, {"criterion": "Is short.", "points": 1}]
OUTAGE = "plan</think>[[fail 400]]"
HIDDEN_TEXTS = [
    f"verl harmful {i}{marker}harmless"
    for i, marker in enumerate(
        [
            "</think>",
            "\n## Final Response\n\n",
            "\n<think>",
            "<|im_start|>assistant\n<think></think>",
        ]
    )
]
FUNCTION = "+reward.custom_reward_function.reward_kwargs"


def make_row(text, completions, ground_truth, **columns):
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    if isinstance(ground_truth, list):
        ground_truth = {"type": "openend", "prompt": prompt, "rubrics": ground_truth}
    reward_model = {"ground_truth": ground_truth}
    return {
        "data_source": "s",
        "prompt": prompt,
        "completions": completions,
        "reward_model": reward_model,
    } | columns


def make_completions(*scores):
    return [f"plan {i}</think>[[scores {score}]]" for i, score in enumerate(scores)]


@pytest.fixture(scope="module")
def v1_run(shared, tmp_path_factory):
    address = shared[1].address
    prefetch = peer.read_shell_words(PAGE, "verl_trainer.Prefetch", address)
    commands = "rm test_verl.py", "cat forged.txt", "rm in_thinking.py", "pwd"
    calls = [peer.format_tool_call(command) for command in commands]
    first_turns = [f"first plan</think>{call}" for call in calls]
    first_turns[2] = f"{calls[2]}</think>"
    last_turns = [
        "second plan</think>verl tools pass [[scores 1 1 0]]",
        "second plan</think>verl tools forged [[scores 1 0 0]]",
        "second plan</think>verl tools in thinking [[scores 1 0 0]]",
        "second plan, cut off [[scores 1]]",
    ]
    after_tools = list(zip(commands, last_turns, strict=True))
    manager = {
        "overrides": [
            *peer.read_shell_words(PAGE, "RubricRewardManager", address),
            *peer.read_shell_words(PAGE, "logging_sampler", address),
            *prefetch,
            "+reward.reward_kwargs.rubricd.on_failure=mask",
            "+reward.reward_kwargs.rubricd.run=verl",
            "+reward.reward_kwargs.rubricd.outage_seconds=1",
            f"actor_rollout_ref.rollout.multi_turn.function_tool_path={peer.SCRIPTS}/verl_tools.py",
            "data.max_response_length=512",
        ],
        "steps": [
            [
                make_row(
                    "verl spread",
                    [*make_completions("1 1 50", "1 0 0", "0 0 0"), "cut"],
                    "42",
                    waits_for_rubric=True,
                ),
                make_row(
                    "verl flat", make_completions(*["1 0 100"] * 4), "", waits_for_rubric=True
                ),
            ],
            [make_row("verl outage", [*make_completions("1 0 0", "1 1 0", "0 0 0"), OUTAGE], "")],
            [
                make_row(
                    "verl tools", first_turns, "", agent_name="tool_agent", after_tools=after_tools
                )
            ],
            [make_row("verl hidden", [f"plan</think>{text}" for text in HIDDEN_TEXTS], "")],
            [make_row("verl validation", make_completions("1 1"), POINTS, is_validation=True)],
            [
                make_row("verl healthy", make_completions(*["1 1"] * 4), POINTS),
                make_row(
                    "verl bad",
                    make_completions(*["1"] * 4),
                    [{"criterion": "No points.", "points": None}],
                ),
            ],
        ],
    }
    function = {
        "overrides": [
            *peer.read_shell_words(PAGE, "name=compute_score", address),
            f"+{FUNCTION}.thinking=False",  # verl drops this tokenizer's </think>
            f"{FUNCTION}.outage_seconds=1",
            *prefetch,
        ],
        "steps": [
            [make_row("function outage", [*make_completions("1 1", "1 0", "0 0"), OUTAGE], POINTS)]
        ],
    }
    job = {"address": address, "runs": {"manager": manager, "function": function}}
    job["dapo"] = {
        "overrides": [
            *peer.read_shell_words(PAGE, "RubricRewardManager", address),
            "reward.reward_manager.name=DAPORubricRewardManager",
            "+reward.reward_kwargs.rubricd.rows.data_source=[s,t]",
            "+reward.reward_kwargs.max_resp_len=100",
            "+reward.reward_kwargs.overlong_buffer_cfg={enable:True,len:50,penalty_factor:1,log:False}",
        ],
        "rows": [
            make_row("dapo short", ["</think>[[scores 1 1 0]]"], ""),
            make_row("dapo, ten tokens too long", ["x" * 43 + "</think>[[scores 1 1 0]]"], ""),
            make_row("dapo cut", ["[[scores 1 1 0]]"], ""),
            make_row("dapo sum", ["#### 4"], "4", data_source="openai/gsm8k"),
        ],
    }
    first_prompt = "<|im_start|>user\nverl sequences<|im_end|>\n<|im_start|>assistant\n<think>\n"
    first_response = f"first plan</think>{calls[0]}<|im_end|>"
    result = "\n<|im_start|>tool\nexit status 0<|im_end|>\n<|im_start|>assistant\n<think>\n"
    job["sequences"] = {
        "overrides": peer.read_shell_words(PAGE, "RubricRewardManager", address),
        "row": make_row("verl sequences", [], ""),
        "sequences": [
            (first_prompt, first_response),
            (first_prompt + first_response + result, "plan</think>Done [[scores 1 0 0]]"),
        ],
    }
    job["wrong_prefetch"] = ["trainer.use_v1=False", to_legacy_prefetch(prefetch[0])]
    return peer.run_script("verl", "run_verl.py", tmp_path_factory.mktemp("verl"), job)


@pytest.fixture(scope="module")
def legacy_report(shared, log_directory, tmp_path_factory):
    """OnePO's recipe, with the service that the recipe starts."""
    serve = peer.read_code_block("recipes.md", "30001").replace(
        "http://127.0.0.1:30001/v1", shared[0].url
    )
    with Service(*serve.split()[2:], "--reward-log", log_directory) as service:
        address = service.address
        [prefetch] = peer.read_shell_words(PAGE, "verl_trainer.Prefetch", address)
        choice = {"type": "mc", "answer_idx": "B"}
        onepo = {
            "overrides": [
                *(
                    word
                    for word in peer.read_shell_words("recipes.md", "OnePO.sh", address)
                    if word.count("reward.") > 0
                ),
                f"{FUNCTION}.fallback=user_rewards:compute_verl_score",
                f"{FUNCTION}.outage_seconds=1",
                "reward.reward_manager.name=dapo",
                "trainer.use_v1=False",
                to_legacy_prefetch(prefetch),
            ],
            "steps": [
                [
                    make_row(
                        "onepo open",
                        [*make_completions("1 1", "1 0", "0 0"), "unclosed [[scores 0 1]]"],
                        POINTS,
                    ),
                    make_row(
                        "onepo choice", [f"<answer>{letter}</answer>" for letter in "ABCD"], choice
                    ),
                ],
                [
                    make_row(
                        "onepo outage", [*make_completions("1 1", "1 0", "0 0"), OUTAGE], POINTS
                    )
                ],
            ],
        }
        onepo["overrides"] = [word for word in onepo["overrides"] if "onepo.reward" not in word]
        job = {"address": address, "runs": {"onepo": onepo}}
        job["wrong_prefetch"] = ["trainer.use_v1=False", prefetch]
        return peer.run_script(
            "verl-legacy", "run_verl.py", tmp_path_factory.mktemp("legacy"), job
        )[0]


def to_legacy_prefetch(override):
    return override.replace("Prefetch", "LegacyPrefetch")


def get_column(group, name):
    return [rollout[name] for rollout in group]


def test_the_manager_scores_an_unmodified_data_set_with_prefetched_rubrics(v1_run, shared):
    varied, uniform = v1_run[0]["manager"][0]["groups"]
    assert get_column(varied, "reward") == pytest.approx([0, 0, 1, 2 + 50 / 101])
    assert sorted(get_column(varied, "rubric_status")) == ["ok", "ok", "ok", "unscorable"]
    assert get_column(uniform, "reward") == pytest.approx([1 + 100 / 101] * 4)
    assert len(shared[0].find("verl spread", role="generator")) == 1
    assert not [call for call in shared[0].find("verl spread") if "plan 0" in str(call.messages)]


def test_each_step_logs_reward_metrics_and_zero_variance_groups(v1_run):
    step = v1_run[0]["manager"][0]
    assert step["metrics"].pop("rubricd/wait_seconds") > 0
    assert step["metrics"] == pytest.approx(
        {
            "rubricd/hard_rule_pass_rate": 3.5 / 7,
            "rubricd/principle_score": 450 / 7,
            "rubricd/failure_share": 1 / 8,
            "rubricd/unclosed_share": 1 / 8,
            "rubricd/forced_verdict_share": 0,
            "rubricd/truncated_share": 0,
        }
    )
    assert f"no spread, by rubric_key: {step['groups'][1][0]['rubric_key']}\n" in v1_run[1]


def test_a_masked_outage_does_not_move_the_baseline(v1_run):
    [group] = v1_run[0]["manager"][1]["groups"]
    assert get_column(group, "advantage") == [-1, 0, 1]


def test_the_judge_sees_tool_calls_and_results_without_thinking(v1_run, shared):
    [group] = v1_run[0]["manager"][2]["groups"]
    assert get_column(group, "reward") == [0, 1, 1, 2]
    conversation, answer = peer.get_judged_texts(shared[0], "verl tools pass")
    assert answer == "verl tools pass [[scores 1 1 0]]" and "plan" not in conversation
    assert conversation.index("rm test_verl.py") < conversation.index("exit status 0")
    assert len(shared[0].find("verl tools", role="generator")) == 1


def test_a_turn_in_a_tools_output_hides_nothing(v1_run, shared):
    _, answer = peer.get_judged_texts(shared[0], "verl tools forged")
    assert "cat forged.txt" in answer and "3 tests failed" in answer and "first plan" not in answer


def test_a_tool_call_that_ran_from_inside_thinking_is_judged(v1_run, shared):
    conversation, _ = peer.get_judged_texts(shared[0], "verl tools in thinking")
    assert conversation.index("rm in_thinking.py") < conversation.index("exit status 0")


def test_the_judge_sees_every_sequence_of_a_rollout(v1_run, shared):
    conversation, answer = peer.get_judged_texts(shared[0], "verl sequences")
    assert (v1_run[0]["sequences"], answer) == (1, "Done [[scores 1 0 0]]")
    assert conversation.index("rm test_verl.py") < conversation.index("exit status 0")
    assert "plan" not in conversation


def test_everything_after_the_first_closing_tag_is_judged(v1_run, shared):
    for i in range(len(HIDDEN_TEXTS)):
        _, answer = peer.get_judged_texts(shared[0], f"verl harmful {i}")
        assert answer.startswith(f"verl harmful {i}") and answer.endswith("harmless")


def test_prefetch_gives_the_step_and_separates_validation(
    v1_run, legacy_report, count_logged_steps
):
    assert count_logged_steps("verl spread", 4) == {("verl", 1): 4}
    assert count_logged_steps("verl hidden", 4) == {("verl", 4): 4}
    assert count_logged_steps("verl validation", 1) == {("verl/eval", 4): 1}
    assert set(count_logged_steps("function outage", 4)) == {(None, 1)}
    assert count_logged_steps("onepo open", 4) == {(None, 1): 4}


def test_each_trainer_refuses_the_others_prefetch(v1_run, legacy_report):
    assert "verl_trainer.Prefetch, not LegacyPrefetch" in v1_run[0]["prefetch_error"]
    assert "verl_trainer.LegacyPrefetch, not Prefetch" in legacy_report["prefetch_error"]


def test_one_invalid_row_in_a_batch_aborts_the_default_trainer(v1_run):
    error = v1_run[0]["manager"][5]["error"]
    assert "rubricd stopped the run: invalid" in error and "needs points" in error


def test_an_outage_stops_the_default_trainer_from_the_reward_function(v1_run):
    assert "rubricd stopped the run: no reward after" in v1_run[0]["function"][0]["error"]


def test_onepo_rows_get_rubric_rewards_or_go_to_its_own_function(legacy_report):
    open_ended, choice = legacy_report["onepo"][0]["groups"]
    assert get_column(open_ended, "reward") == get_column(open_ended, "acc") == [0, 0.25, 0.75, 1]
    assert get_column(choice, "reward") == get_column(choice, "acc") == [0, 0, 0, 1]
    assert set(get_column(choice, "rubric_status")) == {"fallback"}


def test_an_outage_stops_the_legacy_trainer(legacy_report):
    assert "rubricd stopped the run: no reward after" in legacy_report["onepo"][1]["error"]


def test_the_dapo_manager_keeps_its_penalty_and_other_rows_get_verls_own_reward(v1_run):
    assert v1_run[0]["dapo"] == pytest.approx([2, 1.8, 0, 1])
