"""The reward function for verl. See docs/trainers/verl.md."""

import asyncio
import importlib
import sys
import threading
from collections.abc import Mapping
from typing import Any

from rubricd.client.reward.errors import TrainingAbortError, abort_run_on_error
from rubricd.client.reward.hook_checks import read_source, require_source
from rubricd.client.reward.metrics import Metrics, pad_metrics
from rubricd.client.reward.reward_client import RewardClient, get_shared_client
from rubricd.client.reward.tasks import Step, parse_task
from rubricd.client.reward.tokenizer_text import Answer, has_call_in_thinking
from rubricd.rubrics.rows import (
    Row,
    extract_completion_answer,
    find_prompt,
    is_multiple_choice,
    merge_rows,
    parse_label,
)

# The key of a row's `extra_info` under which `verl_trainer` stores the fields of its `Step`.
STEP_KEY = "rubricd_step"
# verl adds these when it serves a reward model of its own.
_REWARD_MODEL_ARGUMENTS = ("reward_router_address", "reward_model_tokenizer")

# Many rollouts fail at once, and the queue's client is not safe to set up from several threads.
_queue_lock = threading.Lock()


def has_legacy_trainer() -> bool:
    """verl 0.10.0 removed it, and ignores `trainer.use_v1`."""
    return bool(read_source("verl", "trainer/ppo/ray_trainer.py"))


# `_abort_v1_trainer` depends on these. Every verl that has both trainers has them.
if "verl" in sys.modules and not has_legacy_trainer():
    require_source("verl", "trainer/ppo/v1/replay_buffer.py", "Unknown status: {tag['status']}")
    require_source(
        "transfer_queue", "interface.py", '"TransferQueueController", namespace="transfer_queue"'
    )


async def compute_score(
    data_source: Any, solution_str: str, ground_truth: Any, extra_info: Any = None, **settings: Any
) -> dict[str, Any]:
    """verl passes no prompt, so `ground_truth` or `extra_info` must hold it."""
    fallback_arguments = {
        name: settings.pop(name) for name in _REWARD_MODEL_ARGUMENTS if name in settings
    }
    fallback_arguments |= {"data_source": data_source, "solution_str": solution_str}
    fallback_arguments |= {"ground_truth": ground_truth, "extra_info": extra_info}
    async with abort_run_on_error(abort_run):
        client = get_shared_client(settings)
        client.config.require_thinking()
        columns = {"data_source": data_source, "extra_info": extra_info}
        columns["reward_model"] = {"ground_truth": ground_truth}
        # Only verl's default manager passes `num_turns`, which counts the prompt too.
        is_multi_turn = ((extra_info or {}).get("num_turns") or 2) > 2
        has_hidden_call = is_multi_turn and has_call_in_thinking(solution_str)
        answer = extract_completion_answer(
            solution_str, client.config.thinking and not has_hidden_call
        )
        return await score_rollout(client, columns, answer, fallback_arguments)


def build_row(columns: Row) -> Row:
    """Merges `extra_info`, the columns, `ground_truth` and `raw_prompt` into one row."""
    ground_truth = (columns.get("reward_model") or {}).get("ground_truth")
    prompt = {"prompt": columns.get("raw_prompt")}
    extra_info = parse_label(columns.get("extra_info"))
    return merge_rows(extra_info, columns, parse_label(ground_truth), prompt)


def should_score_row(client: RewardClient, row: Row) -> bool:
    """OnePO's multiple-choice rows have an answer key, and need no generated rubric."""
    return not is_multiple_choice(row) and client.matches_row_filter(row)


async def score_rollout(
    client: RewardClient, columns: Row, answer: Answer | None, fallback_arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """verl makes a column of each key, so every path gives the same ones, in the same order."""
    row = build_row(columns)
    if not should_score_row(client, row):
        fallback_result = await client.call_fallback(**fallback_arguments)
        fallback_result = (
            fallback_result if isinstance(fallback_result, Mapping) else {"score": fallback_result}
        )
        return _make_columns(
            fallback_result["score"],
            fallback_result.get("acc", fallback_result["score"]),
            "fallback",
            None,
            {},
        )
    if find_prompt(row) is None:
        raise TrainingAbortError(
            "verl gives a reward function no prompt. Put `prompt` in ground_truth or extra_info, "
            "or use rubricd's reward manager, which needs no change to the data."
        )
    step = Step(*(columns.get("extra_info") or {}).get(STEP_KEY, ()))
    [reward] = await client.score_answers(parse_task(row), [answer], step)
    result = reward.result
    return _make_columns(
        reward.score, reward.normalized, result.status, result.rubric_key, reward.metrics
    )


async def abort_run(message: str) -> None:
    """Raising ends the legacy trainer. The V1 trainer only drops the rollout, which is its mask."""
    await asyncio.to_thread(_abort_v1_trainer, message)


def _abort_v1_trainer(message: str) -> None:
    """The V1 trainer polls its queue before each step, and raises on a status it does not know.

    So `message` is enqueued as a status, before the failed rollout's group is.
    """
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized()):
        return
    try:
        ray.get_actor("TransferQueueController", namespace="transfer_queue")
    except ValueError:  # the legacy trainer has no queue
        return
    queue = importlib.import_module("transfer_queue")
    tag = {"is_prompt": True, "global_steps": 0, "status": message}
    with _queue_lock:
        queue.init()
        queue.kv_put(key="rubricd", partition_id="train", tag=tag)


def _make_columns(
    score: Any, acc: Any, status: str, rubric_key: str | None, metrics: Metrics
) -> dict[str, Any]:
    rubric_columns = {"rubric_status": status, "rubric_key": rubric_key or ""}
    return {"score": float(score), "acc": float(acc), **rubric_columns, **pad_metrics(metrics)}
