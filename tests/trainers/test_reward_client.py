"""`RewardClient` against the real service. `test_plugins.py` covers its retries and limits."""

import asyncio

import pytest

from rubricd.client import RewardClient, RewardMaskedError, TrainingAbortError, trl
from tests.harness import Service, find_free_port
from tests.scripted import Model, Scripted
from tests.trainers import peer

POINTS = [{"criterion": "Is kind.", "points": 3}, {"criterion": "Is short.", "points": 1}]


@pytest.fixture
def row(request):
    return {"prompt": request.node.name, "rubrics": POINTS}


def get_scores(rewards):
    return [reward.score for reward in rewards]


def test_the_example_in_the_docs_runs(service, capsys):
    code = peer.read_code_block("trainers/reward-client.md", "RewardClient(", "python")
    exec(code.replace("127.0.0.1:50051", service.address), {})
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [
        "ok",
        "unscorable",
    ]


def test_sync_and_async_calls_give_a_score_a_floor_and_a_mask(service, row):
    client = RewardClient(service.address, thinking=True, on_failure="mask", outage_seconds=0)
    completions = ["plan</think>[[scores 1 0]]", "cut off [[scores 1]]", "</think>[[fail 400]]"]
    for *rewards, masked in (
        client.score(row, completions),
        asyncio.run(client.score_async(row, completions)),
    ):
        assert get_scores(rewards) == [0.75, 0] and masked.is_masked
        with pytest.raises(RewardMaskedError, match="backend_rejected"):
            _ = masked.score
    assert client.score(row, []) == []
    client.close()


def test_the_log_has_the_whole_group_with_its_run_step_and_reference(service, row, read_log):
    client = RewardClient(service.address, thinking=True, run="chat")
    row["extra_info"] = {"reference": "The Nile."}
    client.score(row, ["</think>[[scores 1]]", "cut off", "cut off"], step=0)
    client.score(row, ["</think>[[scores 0]]"], step=0, evaluation=True)
    *group, evaluation = lines = read_log(row["prompt"], 4)
    assert sorted(line["status"] for line in group) == ["ok", "unscorable", "unscorable"]
    assert len({line["group_key"] for line in group} - {evaluation["group_key"]}) == 1
    assert [line["run"] for line in lines] == ["chat"] * 3 + ["chat/eval"]
    assert {(line["step"], line["reference"]) for line in lines} == {(0, "The Nile.")}


def test_cut_off_thinking_gets_zero_without_a_service(row):
    client = RewardClient(f"127.0.0.1:{find_free_port()}", thinking=True, reconnect_seconds=0)
    assert get_scores(client.score(row, ["cut off"])) == [0]


def test_thinking_is_required_unless_the_prompt_is_rendered(service, row):
    client = RewardClient(service.address)
    with pytest.raises(ValueError, match="RUBRICD_THINKING"):
        client.score(row, ["[[scores 1]]"])
    row["prompt"] = f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n<think>"
    assert get_scores(client.score(row, ["[[scores 1]]", "</think>[[scores 1]]"])) == [0, 1]


def test_a_completion_that_repeats_the_prompt_is_split_as_in_a_file(service, model, row):
    turns = [("user", row["prompt"]), ("assistant", "[[scores 0 1]]")]
    chat = [{"role": role, "content": content} for role, content in turns]
    assert get_scores(RewardClient(service.address, thinking=False).score(row, [chat])) == [0.25]
    [call] = model.find(row["prompt"])
    assert call.answer == "[[scores 0 1]]" and call.prompt.count(row["prompt"]) == 1


@pytest.mark.parametrize(
    ("row", "completions", "message"),
    [
        ("A prompt.", ["r"], "row must be a mapping"),
        ({"prompt": "p"}, "r", "completions must be a list"),
        ({"prompt": "p"}, [None], "completion is missing"),
        ({"rubrics": POINTS}, ["r"], "prompt is missing"),
        ({"prompt": "p", "rubrics": "Be kind."}, ["r"], "rubrics is text"),
    ],
)
def test_invalid_input_aborts_the_run_and_names_the_field(service, row, completions, message):
    with pytest.raises(TrainingAbortError, match=message):
        RewardClient(service.address, thinking=False, on_failure="mask").score(row, completions)


def test_a_plugin_reads_an_empty_rubric_and_a_quoted_question_as_the_client_does(service, client):
    prompt, response = "Answer briefly. Name a desert.", "[[scores 1 1 0]]"
    record = {"prompt": prompt, "response": response, "rubrics": [], "question": "Name a desert."}
    [event] = client.stream([record], results_only=True)
    reward = trl.RubricReward(service.address, thinking=False)
    scores = reward([prompt], [response], rubrics=[[]], question=["Name a desert."])
    assert scores == [event.result.score] == [2]


def test_points_rubrics_have_a_pass_rate_for_each_sign(service, row):
    client = RewardClient(service.address, thinking=False)
    negative_items = [{"criterion": f"Has fault {i}.", "points": -1} for i in range(4)]
    [mixed] = client.score(row | {"rubrics": POINTS + negative_items}, ["[[scores 1 0 1 0]]"])
    assert mixed.metrics["rubricd/positive_item_pass_rate"] == 0.5
    assert mixed.metrics["rubricd/negative_item_pass_rate"] == 0.75
    [positive] = client.score(row, ["[[scores 1]]"])
    assert [name for name in positive.metrics if "pass_rate" in name] == [
        "rubricd/positive_item_pass_rate"
    ]


def test_training_and_evaluation_each_keep_their_named_judge(row, tmp_path, monkeypatch):
    with Scripted(models=[Model("first")]) as first, Scripted(models=[Model("second")]) as second:
        (tmp_path / "rubricd.toml").write_text(
            f'[judges.small]\nprotocol = "huatuo"\nurls = ["{first.url}"]\n'
            f'default_for = ["points"]\n'
            f'[judges.strong]\nprotocol = "huatuo"\nurls = ["{second.url}"]\n'
        )
        with Service("--config", tmp_path / "rubricd.toml") as service:

            def list_models(**settings):
                client = RewardClient(service.address, thinking=False, **settings)
                calls = (client.score(row, ["r"], evaluation=flag) for flag in (False, True, False))
                return [reward.result.model for [reward] in calls]

            assert list_models(evaluation_judge="strong") == ["first", "second", "first"]
            with pytest.raises(TrainingAbortError, match=r"invalid.*small.*strong"):
                list_models(judge="absent")
            monkeypatch.setenv("RUBRICD_JUDGE", "rever")
            monkeypatch.setenv("RUBRICD_JUDGE_NAME", "strong")
            assert list_models() == ["second"] * 3
