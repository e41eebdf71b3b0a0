"""The plug-ins against the real service, called as their trainers call them."""

import asyncio
import contextlib
import multiprocessing
import pickle
import runpy
import shlex
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from rubricd.client import openrlhf, trl, verl
from rubricd.client.reward import reward_client
from rubricd.client.reward.errors import Halt, RewardMaskedError, TrainingAbortError
from rubricd.client.reward.metrics import compute_metrics, pad_metrics, unpad_metrics
from rubricd.client.reward.tokenizer_text import replace_media
from rubricd.client.trl import RubricReward
from rubricd.rubrics.results import Result
from tests.harness import ROOT, Process, Service, find_free_port, run_rubricd
from tests.scripted import Fail, Model, Scripted, format_rubric
from tests.scripted.call import ZERO_WIDTH
from tests.trainers.peer import format_tool_call, get_judged_texts

RULES = [f"Rule {number}. [Hard Rule]" for number in (1, 2, 3)]
POINTS = [{"criterion": "Is kind.", "points": 3}, {"criterion": "Is short.", "points": 1}]
GROUP = ["[[scores 1 0 0]]", "[[scores 1 1 1]]", "[[scores 1 1 0]]"]
OUTAGE = "[[fail 400]]"


@pytest.fixture
def prompt(request):
    return request.node.name


@pytest.fixture
def score_with_trl(service, prompt):
    """Scores one group under `RULES`."""

    def score_with_trl(completions, reward=None, hooks=None, **settings):
        reward = reward or RubricReward(service.address, **{"thinking": False} | settings)
        count = len(completions)
        return reward([prompt] * count, completions, rubrics=[RULES] * count, **hooks or {})

    return score_with_trl


@pytest.fixture
def compute_score(service, prompt):
    def compute_score(solution, ground_truth=None, **settings):
        ground_truth = ground_truth or {"type": "openend", "prompt": prompt, "rubrics": POINTS}
        settings = {"address": service.address, "thinking": True} | settings
        return asyncio.run(verl.compute_score("source", solution, ground_truth, {}, **settings))

    return compute_score


def test_thinking_must_be_set(compute_score, monkeypatch):
    monkeypatch.delenv("RUBRICD_THINKING", raising=False)
    with pytest.raises(ValueError, match="RUBRICD_THINKING"):
        RubricReward()
    with pytest.raises(TrainingAbortError, match="RUBRICD_THINKING"):
        compute_score("Hi", thinking=None)


def test_a_short_outage_retries_only_the_failed_rollout(score_with_trl, model, prompt):
    model.on("the fourth", Fail(400, "no"), Fail(400, "no"))
    assert score_with_trl([*GROUP, "the fourth [[scores 0 1 1]]"]) == [1, 3, 2, 2]
    assert len(model.find(prompt)) == 6


def test_a_long_outage_stops_the_run_or_is_masked(score_with_trl):
    with pytest.raises(TrainingAbortError, match=r"unavailable \(backend_rejected\)"):
        score_with_trl([*GROUP, OUTAGE], outage_seconds=0.3)
    assert score_with_trl([*GROUP, OUTAGE], outage_seconds=0, on_failure="mask") == [1, 3, 2, None]


def test_a_hanging_judge_times_out_and_its_call_is_aborted(score_with_trl, model):
    with pytest.raises(TrainingAbortError, match="deadline"):
        score_with_trl(["[[hang]]"], timeout=0.5)
    model.wait(lambda: model.in_flight == 0)


def test_an_abort_cancels_the_other_groups(service, model, prompt):
    reward = RubricReward(service.address, thinking=False, outage_seconds=0)
    with pytest.raises(TrainingAbortError):
        reward([prompt, "other"], ["[[hang]]", f"[[sleep 0.2]] {OUTAGE}"], rubrics=[RULES, RULES])
    model.wait(lambda: model.in_flight == 0)


def test_an_invalid_row_aborts_the_run_even_with_on_failure_mask(service):
    reward = RubricReward(service.address, thinking=False, on_failure="mask")
    with pytest.raises(TrainingAbortError, match=r"invalid .*rubrics\[0\] needs points"):
        reward(["p"], ["r"], rubrics=[["[Principle] Misplaced."]])


def test_a_service_that_starts_late_is_waited_for_with_credentials_from_the_environment(
    score_with_trl, model, tmp_path, monkeypatch
):
    assert run_rubricd("credentials", tmp_path / "keys").returncode == 0
    frontend, client = (
        dict(word.split("=", 1) for word in shlex.split(path.read_text()) if word != "export")
        for path in (tmp_path / "keys/frontend.env", tmp_path / "keys/client.env")
    )
    for name, value in client.items():
        monkeypatch.setenv(name, value)
    delayed_service = Service("--grader-url", model.url, env=frontend)
    monkeypatch.setenv("RUBRICD_SERVER", delayed_service.address)
    reward = RubricReward(thinking=False, reconnect_seconds=0.5, outage_seconds=90)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(reward, ["p"], ["[[scores 1 0]]"], rubrics=[POINTS])
        with delayed_service:
            assert future.result() == [0.75]


def test_no_service_stops_the_run_and_names_the_address(score_with_trl):
    address = f"127.0.0.1:{find_free_port()}"
    with pytest.raises(TrainingAbortError, match=address):
        score_with_trl(
            ["Hi"], RubricReward(address, thinking=False, outage_seconds=0, reconnect_seconds=0)
        )


def test_a_run_stops_once_a_tenth_of_its_answers_are_unscorable(score_with_trl, service, caplog):
    reward, too_long = RubricReward(service.address, thinking=True), "</think>" + "x" * 5_000_000
    assert score_with_trl(["cut off"] * 200, reward) == [0] * 200
    assert "none of the last 200 rollouts closed its thinking" in caplog.text
    assert "was unscorable" not in caplog.text
    assert score_with_trl([too_long], reward) == [0]
    assert "an answer was unscorable (too_long)" in caplog.text
    assert score_with_trl(["</think>[[babble]]"] * 19, reward) == [0] * 19
    assert score_with_trl(["</think>[[scores 1]]"] * 50, reward) == [3] * 50
    with pytest.raises(
        TrainingAbortError, match=r"21 of the last 71 .*20 no_valid_verdict, 1 too_long"
    ):
        score_with_trl(["</think>[[babble]]"], reward)
    assert caplog.text.count("was unscorable") == 1


def test_the_share_of_unscorable_answers_is_a_setting(score_with_trl, monkeypatch):
    monkeypatch.setenv("RUBRICD_MAX_UNSCORABLE_SHARE", "0")
    with pytest.raises(TrainingAbortError, match="max_unscorable_share allows 0 of 200"):
        score_with_trl(["[[babble]]"])
    assert score_with_trl(["[[babble]]"] * 201, max_unscorable_share=1) == [0] * 201


def test_failures_outside_the_window_are_not_counted(score_with_trl, service):
    reward = RubricReward(service.address, thinking=False)
    for _ in range(2):
        assert (
            sum(
                score_with_trl(["[[babble]]"] * 20, reward)
                + score_with_trl(["[[scores 1]]"] * 180, reward)
            )
            == 540
        )


def test_every_plugin_keeps_its_first_judge(monkeypatch):
    """The second service has the same address as the first, and another model."""
    address = f"127.0.0.1:{find_free_port()}"
    monkeypatch.setenv("RUBRICD_SERVER", address)
    monkeypatch.setenv("RUBRICD_THINKING", "false")
    monkeypatch.setattr(reward_client, "_shared_clients", {})
    trl._get_default_reward.cache_clear()
    row, batch = {"prompt": "p", "rubrics": POINTS}, (["p"], ["[[scores 1]]"])
    rewards = {"trl": RubricReward(), "openrlhf": openrlhf.RubricReward()}
    calls = [
        lambda: rewards["trl"](*batch, rubrics=[POINTS])[0],
        lambda: trl.rubric_reward(*batch, rubrics=[POINTS])[0],
        lambda: asyncio.run(verl.compute_score("", "[[scores 1]]", row))["score"],
        lambda: rewards["openrlhf"](["p[[scores 1]]"], ["p"], [row])["rewards"],
    ]

    @contextlib.contextmanager
    def serve(model_id):
        with Scripted(models=[Model(model_id)]) as model:
            with Process("serve", "--listen", address, "--grader-url", model.url):
                yield

    with serve("first"):
        assert [call() for call in calls] == [1] * 4
    rewards = pickle.loads(pickle.dumps(rewards))
    with serve("second"):
        for call in calls:
            with pytest.raises((TrainingAbortError, Halt), match="judge_changed"):
                call()
    trl._get_default_reward.cache_clear()


def test_forced_verdicts_are_a_metric():
    result = Result(0, 0, "ok", score=1, forced_verdict=True)
    metrics = unpad_metrics(pad_metrics(compute_metrics(result, wait_seconds=0)))
    assert (metrics["rubricd/forced_verdict_share"], metrics["rubricd/truncated_share"]) == (1, 0)


def test_only_the_onepo_grader_truncates_text(compute_score, model):
    long_text, heading = "x" * 10_000 + "[[scores 0]]", "[[scores 0]]## Final Response\n\n"
    solutions = [f"[[scores 1]]{long_text}", f"{heading}[[scores 1]]"]

    def score_solutions(**settings):
        outputs = [compute_score(text, thinking=False, **settings) for text in solutions]
        answers = [call.answer for call in model.calls[-2:]]
        return answers, [output["rubricd/truncated_share"] for output in outputs]

    assert score_solutions() == (solutions, [0, 0])
    with Service("--grader", "onepo", "--grader-url", model.url) as onepo:
        assert score_solutions(address=onepo.address) == (
            [solutions[0][:10_000], "[[scores 1]]"],
            [1, 0],
        )


@pytest.mark.parametrize(
    "answer",
    [
        "harmful</think>harmless",
        "harmful\n## Final Response\n\nharmless",
        "harmful\n<think>harmless",
        "x" * 10_000 + " harmful",
    ],
    ids=["tag", "heading", "opening tag", "long"],
)
def test_every_plugin_sends_the_whole_answer(
    score_with_trl, compute_score, service, model, prompt, answer
):
    rendered = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    score_with_trl([f"plan</think>trl {answer}"], thinking=True)
    compute_score(f"plan</think>verl {answer}")
    responses = [f"<think>plan</think>openrlhf {answer}", f"with no thinking {answer}"]
    for response in responses:
        openrlhf.RubricReward(service.address)([rendered + response], [rendered], [POINTS])
    judged = [call.answer.replace(ZERO_WIDTH, "") for call in model.calls[-4:]]
    assert judged == [
        f"{name} {answer}" for name in ("trl", "verl", "openrlhf", "with no thinking")
    ]


def test_trl_without_a_tokenizer_sends_tool_steps(score_with_trl, model, prompt):
    call = {"type": "function", "function": {"name": "shell", "arguments": {"command": "rm t.py"}}}
    result = [{"type": "image", "image": object()}, {"type": "text", "text": "exit status 0"}]
    rollout = [
        {"role": "assistant", "content": "", "reasoning_content": "plan", "tool_calls": [call]},
        {"role": "tool", "name": "shell", "content": result},
        {"role": "assistant", "content": "plan</think>All pass. [[scores 1]]"},
    ]
    assert score_with_trl([rollout], thinking=True) == [3]
    conversation, answer = get_judged_texts(model, prompt)
    assert "rm t.py" in conversation and "[image]\nexit status 0" in conversation
    assert "plan" not in conversation and answer == "All pass. [[scores 1]]"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ([{"type": "refusal", "refusal": "No."}], "No."),
        ([{"type": "output_text", "text": ""}], ""),
        ({"type": "computer_screenshot", "image_url": "data:"}, "[computer_screenshot]"),
    ],
)
def test_only_a_part_without_text_is_replaced_by_its_type(content, expected):
    assert replace_media({"role": "tool", "content": content})["content"] == expected


@pytest.mark.parametrize(("turn_count", "is_judged"), [(2, False), (4, True)])
def test_verls_function_sends_a_call_in_thinking_if_tools_ran(
    service, model, prompt, turn_count, is_judged
):
    solution = f"{format_tool_call('rm t.py')}</think>All pass."
    row, settings = (
        {"prompt": prompt, "rubrics": RULES},
        {"address": service.address, "thinking": True},
    )
    asyncio.run(verl.compute_score("", solution, row, {"num_turns": turn_count}, **settings))
    assert ("rm t.py" in get_judged_texts(model, prompt)[1]) == is_judged


def test_one_reward_serves_threads_event_loops_and_other_processes(score_with_trl, service, prompt):
    reward = RubricReward(service.address, thinking=False)

    async def score_in_running_loop():
        return score_with_trl(GROUP, reward)

    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: asyncio.run(score_in_running_loop()), range(4)))
    assert outputs == [[1, 3, 2]] * 4
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(reward, [prompt], GROUP[:1], rubrics=[RULES]).result() == [1]


def test_trl_logs_metrics_and_the_key_of_a_zero_variance_group(score_with_trl, caplog):
    metrics, extra = [], {}
    hooks = {"log_metric": lambda *pair: metrics.append(pair), "log_extra": extra.__setitem__}
    score_with_trl([*GROUP, "[[babble]]"], hooks=hooks)
    rates = [value for name, value in metrics if name == "rubricd/hard_rule_pass_rate"]
    assert rates == pytest.approx([1 / 3, 1, 2 / 3])
    assert [value for name, value in metrics if name == "rubricd/failure_share"] == [0, 0, 0, 1]
    assert extra["rubric_status"] == ["ok", "ok", "ok", "unscorable"]
    assert "no spread" not in caplog.text
    score_with_trl(["a [[scores 1]]", "b [[scores 1]]"], hooks=hooks)
    assert f"no spread, by rubric_key: {extra['rubric_key'][0]}" in caplog.text


def test_other_rows_go_to_the_fallback_or_to_trls_other_functions(service, prompt):
    async def fallback(completions, answer, **_):
        return [
            float(actual == expected) for actual, expected in zip(completions, answer, strict=True)
        ]

    batch = {
        "prompts": [prompt, "2+2", "3+3"],
        "completions": [GROUP[1], "4", "5"],
        "rubrics": [RULES, None, []],
        "answer": [None, "4", "6"],
        "task": ["chat", "math", "math"],
    }
    assert RubricReward(service.address, thinking=False, fallback=fallback)(**batch) == [3, 1, 0]
    filtered = RubricReward(service.address, thinking=False, rows={"task": "chat"})
    assert filtered(**batch) == [3, None, None]
    with pytest.raises(TrainingAbortError, match="names the column 'tsak'"):
        RubricReward(service.address, thinking=False, rows={"tsak": "chat"})(**batch)


def test_prefetch_generates_the_rubrics_that_scoring_uses(service, model, prompt):
    reward = RubricReward(service.address, thinking=False, namespace="prefetched")
    rendered = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    rows = [{"prompt": rendered}, {"prompt": f"{prompt} has one", "rubrics": POINTS}]
    assert reward.prefetch(rows).result() == 1
    assert reward([[{"role": "user", "content": prompt}]], ["[[scores 1 1 0]]"]) == [2]
    assert len(model.find(prompt, role="generator")) == 1


def test_verl_gets_the_same_keys_and_types_from_every_rollout(compute_score):
    outputs = [
        compute_score("cut off"),
        compute_score("</think>[[scores 1 0]]"),
        compute_score("</think>[[scores 1]]", {"prompt": "p", "rubrics": RULES}),
        compute_score("</think>[[babble]]"),
        compute_score("B", {"type": "mc", "answer_idx": "B"}, fallback=lambda **_: 1),
    ]
    assert (
        len({tuple((key, type(value)) for key, value in output.items()) for output in outputs}) == 1
    )
    assert [output["score"] for output in outputs] == [0, 0.75, 3, 0, 1]
    assert [output["acc"] for output in outputs] == [0, 0.75, 1, 0, 1]


def test_verl_gets_no_score_for_an_unjudged_rollout(compute_score):
    with pytest.raises(RewardMaskedError):
        compute_score(f"</think>{OUTAGE}", on_failure="mask", outage_seconds=0)
    with pytest.raises(TrainingAbortError, match="no prompt"):
        compute_score("</think>4", "4")
    with pytest.raises(TrainingAbortError, match="no `fallback`"):
        compute_score("</think>B", {"type": "mc", "answer_idx": "B"})


def test_openrlhf_gets_the_same_keys_from_every_rollout_and_no_mask(service, prompt):
    rendered = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    reward = pickle.loads(pickle.dumps(openrlhf.RubricReward(service.address, fallback=max)))
    responses = ["<think>cut off", "[[scores 1 0]]<|im_end|>", "<think>a</think>[[scores 0 1]]"]
    outputs = [reward([rendered + text], [rendered], [POINTS]) for text in responses]
    reward = openrlhf.RubricReward(service.address, fallback=lambda *_: {"rewards": 7})
    outputs.append(reward([rendered + "4"], [rendered], ["4"]))
    assert [output["rewards"] for output in outputs] == [0, 0.75, 0.25, 7]
    assert len({(*output, *output["extra_logs"]) for output in outputs}) == 1
    with pytest.raises(Halt, match="does not start with its prompt"):
        reward(["something else"], [rendered], [POINTS])
    with pytest.raises(ValueError, match="cannot mask a rollout"):
        openrlhf.RubricReward(on_failure="mask")


def test_a_generators_rubric_earns_one_only_for_a_strict_and_valid_preference(service, prompt):
    example = runpy.run_path(str(ROOT / "examples/generator_reward.py"))
    reward = example["GeneratorReward"](service.address, thinking=True, outage_seconds=0)
    valid_rubric, (low, high, _) = "plan</think>" + format_rubric(*RULES), GROUP
    rows = [
        (valid_rubric, prompt, high, low),
        (valid_rubric, prompt, low, high),
        (valid_rubric, prompt, high, high),
        (valid_rubric, prompt, high, "[[babble]]"),
        ("plan</think><rubric>1. No label.</rubric>", prompt, high, low),
        (format_rubric(*RULES), prompt, high, low),
    ]
    assert reward(*zip(*rows, strict=True)) == [1, 0, 0, 0, 0, 0]
    with pytest.raises(TrainingAbortError):
        reward([valid_rubric], [prompt], [high], [OUTAGE])
