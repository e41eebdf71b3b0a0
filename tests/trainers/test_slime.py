"""The flags in the docs, called in the order and shapes of slime's commit d07f0eb.

slime is on no package registry, so `Sample` and the functions that call the plug-in are mocks of
slime/rollout/{sglang_rollout,sample_hooks,rm_hub}.py and slime/observability/rollout_metrics.py.
"""

import asyncio
import dataclasses
import json
import pkgutil
from types import SimpleNamespace
from typing import Any

import pytest

from rubricd.client import TrainingAbortError
from tests.trainers import peer

POINTS = [{"criterion": "Is kind.", "points": 3}, {"criterion": "Is short.", "points": 1}]
RESPONSES = ["plan</think>[[scores 1 0]]<|im_end|>", "cut off [[scores 1]]"]
WORDS = peer.read_shell_words("trainers/slime.md", "--custom-rm-path", "")


@dataclasses.dataclass
class Sample:
    prompt: Any
    response: str
    label: Any = None
    metadata: Any = dataclasses.field(default_factory=dict)


def load_function(flag):
    return pkgutil.resolve_name(WORDS[WORDS.index(flag) + 1])


def run_rollout(args, samples, rollout_id=7, evaluation=False):
    """Returns the samples' rewards."""
    record_step, compute_reward = map(
        load_function, ("--rollout-sample-hook-path", "--custom-rm-path")
    )

    async def compute_rewards():
        for sample in samples:
            assert record_step(args, sample, rollout_id=rollout_id, evaluation=evaluation) is None
        if args.group_rm:
            return await compute_reward(args, samples)
        return await asyncio.gather(*(compute_reward(args, sample) for sample in samples))

    return asyncio.run(compute_rewards())


def make_args(address, group_rm=False, reward_key=None, **settings):
    settings = {"address": address, "outage_seconds": 0} | settings
    return SimpleNamespace(
        rubricd=settings, group_rm=group_rm, reward_key=reward_key, eval_reward_key=reward_key
    )


def render_prompt(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n<think>\n"


@pytest.fixture
def prompt(request):
    return render_prompt(request.node.name)


@pytest.mark.parametrize("group_rm", [False, True])
def test_a_rollout_is_scored_a_cut_off_one_gets_zero_and_an_outage_raises(
    service, prompt, group_rm
):
    args = make_args(service.address, group_rm)
    samples = [Sample(prompt, text, label=json.dumps(POINTS)) for text in RESPONSES]
    assert run_rollout(args, samples) == [0.75, 0]
    with pytest.raises(TrainingAbortError, match="no reward after"):
        run_rollout(args, [*samples, Sample(prompt, "</think>[[fail 400]]", POINTS)])


@pytest.mark.parametrize("encode", [dict, json.dumps])
def test_metadata_can_hold_the_rubric_and_be_shared_by_a_group(service, prompt, encode):
    args, metadata = make_args(service.address), encode({"rubrics": POINTS, "question": "Other."})
    samples = [Sample(prompt, text, "a reference answer", metadata) for text in RESPONSES]
    assert run_rollout(args, samples) == [0.75, 0]
    metrics = {}
    assert (
        load_function("--custom-rollout-log-function-path")(7, args, samples, metrics, 1) is False
    )
    assert metrics["rubricd/unclosed_share"] == metrics["rubricd/positive_item_pass_rate"] == 0.5
    assert metadata == encode({"rubrics": POINTS, "question": "Other."})


def test_the_hook_gives_the_step_and_separates_evaluation(service, count_logged_steps):
    args, prompt = make_args(service.address), render_prompt("slime steps")
    for evaluation in (False, True):
        run_rollout(args, [Sample(prompt, text, POINTS) for text in RESPONSES], 7, evaluation)
    assert count_logged_steps("slime steps", 4) == {(None, 7): 2, ("eval", 7): 2}


def test_a_reward_key_gets_a_mapping_and_other_rows_go_to_the_fallback(service, prompt):
    async def fallback(args, sample):
        return {"score": float(sample.response == sample.label)}

    args = make_args(service.address, reward_key="score", rows={"task": "chat"}, fallback=fallback)
    samples = [
        Sample(prompt, RESPONSES[0], POINTS, {"task": "chat"}),
        Sample("2+2", "4", "4", {"task": "math"}),
    ]
    assert run_rollout(args, samples) == [{"score": 0.75}, {"score": 1}]


def test_masking_is_rejected_and_a_prompt_of_messages_needs_thinking(service):
    sample = Sample([{"role": "user", "content": "Hi"}], "Hello")
    with pytest.raises(ValueError, match="baseline, so on_failure must be 'stop'"):
        run_rollout(make_args(service.address, on_failure="mask"), [sample])
    with pytest.raises(ValueError, match="thinking is not set"):
        run_rollout(make_args(service.address), [sample])


@pytest.mark.parametrize("metadata", ["free text", ["a list"]])
def test_metadata_that_is_not_an_object_aborts_the_run(service, prompt, metadata):
    compute_reward = load_function("--custom-rm-path")
    sample = Sample(prompt, RESPONSES[0], POINTS, metadata)
    with pytest.raises(TrainingAbortError, match="metadata must be an object"):
        asyncio.run(compute_reward(make_args(service.address), sample))
