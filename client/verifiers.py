"""The reward function for verifiers. See docs/trainers/verifiers.md."""

import functools
import inspect
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from rubricd.client.reward.errors import Halt, abort_run_on_error
from rubricd.client.reward.hook_checks import require_attributes, require_source
from rubricd.client.reward.reward_client import MIN_REWARD, RewardClient
from rubricd.client.reward.tasks import Step, parse_task
from rubricd.client.reward.tokenizer_text import replace_media
from rubricd.rubrics.rows import Row


class RubricReward:
    """Keep one in a module, and name it in `rewards.<name>.fn`."""

    def __init__(self, address: str | Sequence[str] | None = None, **settings: Any) -> None:
        self._client = RewardClient(address, **settings)
        self._client.config.require_thinking()

    def prefetch(self, tasks: Iterable[Any]) -> Future[int]:
        """Generate the rubrics of these `Task`s in the background."""
        return self._client.prefetch(_build_row(task.data) for task in tasks)

    async def __call__(self, task: Any, trace: Any) -> Any:
        """A number, because verifiers adds every key of a mapping to the reward."""
        async with abort_run_on_error(_abort_run):
            _get_prime_worker()  # checks at the first rollout that the run can be stopped
            row, config = _build_row(task), self._client.config
            if not self._client.matches_row_filter(row):
                fallback = config.fallback
                return (
                    await self._client.call_fallback(task=task, trace=trace)
                    if fallback
                    else MIN_REWARD
                )
            answer = self._client.extract_answer(_list_messages(trace))
            [reward] = await self._client.score_answers(parse_task(row), [answer], Step())
            trace.record_metrics(reward.metrics)
            trace.info["rubric_key"] = reward.result.rubric_key
            return reward.score


async def rubric_reward(task: Any, trace: Any) -> Any:
    """`RubricReward` with its settings from the environment."""
    async with abort_run_on_error(_abort_run):
        reward = _get_default_reward()
    return await reward(task, trace)


_get_default_reward = functools.cache(RubricReward)


def _build_row(task: Any) -> Row:
    row: dict[str, Any] = task.model_dump()
    if task.system_prompt and (prompt := row["prompt"]):
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        row["prompt"] = [{"role": "system", "content": task.system_prompt}, *turns]
    return row


def _list_messages(trace: Any) -> list[Row]:
    """The policy's turns and the replies to them, on every branch, and then the final reply.

    A harness that rewrites its history starts a branch, which repeats the earlier messages. A
    repeated message has the same depth as its original.
    """
    messages: list[Row] = []
    depths: list[int] = []
    seen_keys = set()
    for node in trace.nodes:
        depths.append(0 if node.parent is None else depths[node.parent] + 1)
        message = replace_media(node.message.model_dump(include={"role", "content"}))
        key = depths[-1], *message.values(), getattr(node.message, "tool_call_id", None)
        if node.sampled:
            calls = node.message.tool_calls or []
            parsed_fields = {
                "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in calls],
                "reasoning_content": node.message.reasoning_content,
            }
            messages.append({**message, **parsed_fields})
        elif messages and message["role"] in ("tool", "user") and key not in seen_keys:
            messages.append(message)
        seen_keys.add(key)
    # With sub-agents, the reply that the user sees need not be the last sampled message.
    last_assistant_message = next(
        (message for message in reversed(messages) if message["role"] == "assistant"), {}
    )
    if (
        not last_assistant_message
        or (last_assistant_message["content"] or "").strip() != trace.last_reply
    ):
        reply = {"role": "assistant", "content": trace.last_reply, "tool_calls": None}
        messages.append({**last_assistant_message, **reply})
    return messages


@functools.cache
def _get_prime_worker() -> Any:
    """prime-rl's worker module, or None outside prime-rl. Raises `HookError`."""
    if "prime_rl" not in sys.modules:
        return None
    require_source("prime_rl", "orchestrator/dispatcher.py", "does not match dispatched task")
    require_source("prime_rl", "env/worker.py", "episode_head(episode)")
    worker = sys.modules.get("prime_rl.env.worker")
    if worker:
        require_attributes(worker, "episode_head")
    return worker


async def _abort_run(message: str) -> None:
    """An `Exception` only fails its rollout, which is verifiers' mask.

    Under prime-rl, `Halt` would leave a request unanswered, and a worker that exits is replaced.
    Its orchestrator does raise on an episode whose task key differs from the one it dispatched,
    and prints both. So from now on this worker's replies have `message` as their key.
    """
    if not (worker := _get_prime_worker()):
        raise Halt(message)
    make_head = inspect.unwrap(worker.episode_head)

    @functools.wraps(make_head)
    def make_rejected_head(episode: Any) -> Any:
        head = make_head(episode)
        head.task.key = message
        return head

    worker.episode_head = make_rejected_head
