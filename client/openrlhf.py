"""The reward function for OpenRLHF. See docs/trainers/openrlhf.md."""

from collections.abc import Mapping, Sequence
from typing import Any

from rubricd.client.reward.errors import Halt, TrainingAbortError, abort_run_on_error
from rubricd.client.reward.event_loop import run_sync
from rubricd.client.reward.metrics import Metrics, pad_metrics
from rubricd.client.reward.reward_client import RewardClient
from rubricd.client.reward.tasks import Step, parse_task
from rubricd.rubrics.chat_templates import strip_prompt_prefix
from rubricd.rubrics.rows import merge_rows, parse_label


class RubricReward:
    """`reward_func = RubricReward()`, in the file that `--reward.remote_url` names."""

    def __init__(self, address: str | Sequence[str] | None = None, **settings: Any) -> None:
        self._client = RewardClient(address, **settings)
        self._client.config.reject_mask("OpenRLHF cannot mask a rollout")

    def __call__(self, queries: list[str], prompts: list[str], labels: list[Any]) -> dict[str, Any]:
        return run_sync(self.call_async(queries, prompts, labels))

    async def call_async(
        self, queries: list[str], prompts: list[str], labels: list[Any]
    ) -> dict[str, Any]:
        async with abort_run_on_error(_abort_run):
            return await self._compute_reward(queries, prompts, labels)

    async def _compute_reward(
        self, queries: list[str], prompts: list[str], labels: list[Any]
    ) -> dict[str, Any]:
        [query], [prompt], [label] = queries, prompts, labels  # OpenRLHF sends one at a time
        row = merge_rows({"prompt": prompt}, parse_label(label))
        if not self._client.matches_row_filter(row):
            fallback_result = await self._client.call_fallback(queries, prompts, labels)
            fallback_result = (
                fallback_result
                if isinstance(fallback_result, Mapping)
                else {"rewards": fallback_result}
            )
            scores = fallback_result.get("scores")
            return _make_reply(
                fallback_result["rewards"],
                fallback_result["rewards"] if scores is None else scores,
                {},
            )
        response = strip_prompt_prefix(query, prompt)
        if response is None:
            raise TrainingAbortError(
                "a query does not start with its prompt, so its response cannot be found"
            )
        answer = self._client.extract_answer(response, prompt)
        [reward] = await self._client.score_answers(parse_task(row), [answer], Step())
        return _make_reply(reward.score, reward.normalized, reward.metrics)


async def _abort_run(message: str) -> None:
    raise Halt(message)


def _make_reply(reward: Any, score: Any, metrics: Metrics) -> dict[str, Any]:
    """Dynamic filtering reads `scores`, and expects them from 0 to 1."""
    return {"rewards": float(reward), "scores": float(score), "extra_logs": pad_metrics(metrics)}
