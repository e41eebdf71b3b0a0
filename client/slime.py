"""The reward function and hooks for slime. See docs/trainers/slime.md."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from rubricd.client.reward.errors import abort_on_invalid
from rubricd.client.reward.event_loop import gather_or_cancel
from rubricd.client.reward.metrics import average_metrics
from rubricd.client.reward.reward_client import RewardClient, get_shared_client
from rubricd.client.reward.tasks import Step, parse_task
from rubricd.rubrics.records import make_type_error
from rubricd.rubrics.rows import merge_rows, parse_label

# Keys that this module adds to a sample's `metadata`.
_STEP_KEY, _RESULT_KEY = "rubricd_step", "rubricd_result"


async def compute_reward(args: Any, samples: Any, **_: Any) -> Any:
    """For `--custom-rm-path`. slime passes one sample or a list, and expects the same shape."""
    client = get_shared_client(getattr(args, "rubricd", None) or {})
    client.config.reject_mask("slime keeps a removed sample's reward in its group's baseline")
    with abort_on_invalid():
        if isinstance(samples, list):
            return await gather_or_cancel(_score_sample(client, args, sample) for sample in samples)
        return await _score_sample(client, args, samples)


def record_step(
    args: Any, sample: Any, *, rollout_id: int | None = None, evaluation: bool = False
) -> None:
    """For `--rollout-sample-hook-path`. slime passes these two values to no reward function."""
    _update_metadata(sample, _STEP_KEY, [rollout_id, evaluation])


def log_metrics(
    rollout_id: int, args: Any, samples: list[Any], extra_metrics: Any, rollout_time: float
) -> bool:
    """For `--custom-rollout-log-function-path`. False makes slime log, with `extra_metrics`."""
    if extra_metrics is not None:
        results = (_get_metadata(sample).get(_RESULT_KEY) for sample in samples)
        extra_metrics.update(average_metrics(result["metrics"] for result in results if result))
    return False


async def _score_sample(client: RewardClient, args: Any, sample: Any) -> Any:
    prompt, label = {"prompt": sample.prompt}, parse_label(sample.label)
    row = merge_rows(parse_label(sample.metadata), prompt, label)
    if not client.matches_row_filter(row):
        return await client.call_fallback(args, sample)
    # slime tokenizes a text prompt as it is, so that is the rendered prompt whatever its template.
    rendered_prompt = sample.prompt if isinstance(sample.prompt, str) else ""
    answer = client.extract_answer(sample.response, rendered_prompt)
    step = Step(*_get_metadata(sample).get(_STEP_KEY, ()))
    [reward] = await client.score_answers(parse_task(row), [answer], step)
    result = {"status": reward.result.status, "rubric_key": reward.result.rubric_key}
    _update_metadata(sample, _RESULT_KEY, result | {"metrics": reward.metrics})
    reward_keys = [key for key in (args.reward_key, args.eval_reward_key) if key]
    return dict.fromkeys(reward_keys, reward.score) if reward_keys else reward.score


def _get_metadata(sample: Any) -> Mapping[str, Any]:
    """slime copies the data set's column as it is, so it may be JSON text."""
    metadata = sample.metadata or {}
    if isinstance(metadata, str):
        with contextlib.suppress(ValueError):
            metadata = json.loads(metadata)
    if not isinstance(metadata, Mapping):
        raise make_type_error(sample.metadata, "metadata", "an object, or its JSON text")
    return metadata


def _update_metadata(sample: Any, key: str, value: Any) -> None:
    """Replaces the mapping, which other samples may share."""
    sample.metadata = {**_get_metadata(sample), key: value}
