"""Converts rollouts to rewards, with the retry, floor, stop and mask policy of every plug-in."""

import asyncio
import contextlib
import inspect
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from rubricd.backoff import iterate_delays
from rubricd.client.async_client import AsyncClient
from rubricd.client.reward.config import RewardConfig
from rubricd.client.reward.errors import RewardMaskedError, TrainingAbortError, abort_on_invalid
from rubricd.client.reward.event_loop import gather_or_cancel, run_sync
from rubricd.client.reward.metrics import UNCLOSED_THINKING, RewardMetrics, compute_metrics, log
from rubricd.client.reward.tasks import Step, Task
from rubricd.client.reward.tokenizer_text import Answer
from rubricd.rubrics.chat_templates import starts_in_thinking
from rubricd.rubrics.errors import StatusError
from rubricd.rubrics.judge_pin import JudgePin
from rubricd.rubrics.records import make_type_error, require_list
from rubricd.rubrics.results import Error, Result
from rubricd.rubrics.rows import (
    Row,
    complete_prompt,
    extract_completion_answer,
    find_answered_prompt,
    find_prompt,
    find_reference,
    find_rubric,
)
from rubricd.rubrics.thinking import THINK

MIN_REWARD = 0.0
INITIAL_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 15.0
WARNING_INTERVAL_SECONDS = 30.0
REPORT_TIMEOUT_SECONDS = 5.0
EVALUATION_RUN = "eval"
_RETRYABLE_STATUSES = ("unavailable", "deadline")


@dataclass(frozen=True)
class Reward:
    """One rollout's reward. `score` and `normalized` raise `RewardMaskedError` if `is_masked`."""

    result: Result
    metrics: dict[str, float]

    @property
    def is_masked(self) -> bool:
        return self.result.status in _RETRYABLE_STATUSES

    @property
    def score(self) -> float:
        return self._get_value_or_minimum(self.result.score)

    @property
    def normalized(self) -> float:
        return self._get_value_or_minimum(self.result.normalized)

    def _get_value_or_minimum(self, value: float | None) -> float:
        if self.is_masked:
            raise RewardMaskedError(f"rubricd masked a rollout: {_format_error(self.result)}")
        return MIN_REWARD if value is None else value


class RewardClient:
    """Rewards for a trainer. See docs/trainers/reward-client.md.

    An unscorable rollout gets 0. An outage is retried, and then masks the rollout or raises
    `TrainingAbortError`, as an invalid row does at once. It takes the fields of `RewardConfig` and
    the arguments of `Client`. It can be pickled, and shared between threads and event loops.
    """

    def __init__(self, address: str | Sequence[str] | None = None, **settings: Any) -> None:
        self.config = RewardConfig.pop_from_arguments(settings)
        settings.setdefault("reconnect_seconds", min(max(self.config.outage_seconds, 5), 60))
        self._client = AsyncClient(address, **settings)
        self._metrics = RewardMetrics(self.config.max_unscorable_share)
        self._judge_pins: defaultdict[str | None, JudgePin] = defaultdict(JudgePin)
        self._next_warning_at = 0.0

    def score(
        self,
        row: Row,
        completions: Iterable[Any],
        *,
        step: int | None = None,
        evaluation: bool = False,
    ) -> list[Reward]:
        """One reward for each completion, in order. `row` has a prompt, and may have a rubric."""
        return run_sync(self.score_async(row, completions, step=step, evaluation=evaluation))

    async def score_async(
        self,
        row: Row,
        completions: Iterable[Any],
        *,
        step: int | None = None,
        evaluation: bool = False,
    ) -> list[Reward]:
        """As `score`. Cancelling it aborts the judge's work."""
        with abort_on_invalid():
            if not isinstance(row, Mapping):
                raise make_type_error(row, "row", 'a mapping such as {"prompt": ...}')
            completions = require_list(completions, "completions", "a list")
            answered = find_answered_prompt(
                row, [(f"completions[{i}]", value) for i, value in enumerate(completions)]
            )
            task = Task(
                complete_prompt(answered.prompt, row), find_rubric(row), find_reference(row)
            )
            answers = [
                self.extract_answer(completion, answered.rendered_prompt)
                for completion in answered.responses
            ]
        return await self.score_answers(task, answers, Step(step, evaluation))

    def prefetch(self, rows: Iterable[Row]) -> Future[int]:
        """As `Client.prefetch`, for the rows that match the filter and have no rubric."""
        prompts = []
        for row in rows:
            with contextlib.suppress(StatusError):  # scoring the row reports it
                if self.matches_row_filter(row) and find_rubric(row) is None:
                    prompts.append(find_prompt(row))
        return run_sync(self._client.prefetch(prompts, namespace=self.config.namespace))

    def close(self) -> None:
        run_sync(self._client.close())

    # The remaining methods are for plug-ins.

    def extract_answer(self, completion: Any, rendered_prompt: str = "") -> Answer | None:
        """Without `thinking`, the text that the policy continued decides whether it thinks."""
        thinking = self.config.thinking
        if thinking is None and rendered_prompt and isinstance(completion, str):
            thinking = starts_in_thinking(rendered_prompt, completion)
        else:
            self.config.require_thinking()
        return extract_completion_answer(completion, thinking)

    def matches_row_filter(self, row: Row) -> bool:
        """Whether rubricd scores `row`, rather than the fallback."""
        if self.config.rows is None:
            return self.config.fallback is None or find_rubric(row) is not None
        if missing := [column for column in self.config.rows if column not in row]:
            raise TrainingAbortError(
                f"`rows` names the column {missing[0]!r}, but a row has only {list(row)}"
            )
        return all(str(row[column]) in values for column, values in self.config.rows.items())

    async def call_fallback(self, *args: Any, **kwargs: Any) -> Any:
        if self.config.fallback is None:
            raise TrainingAbortError(
                "a row is excluded from rubric scoring, and no `fallback` is set"
            )
        value = await asyncio.to_thread(self.config.fallback, *args, **kwargs)
        return await value if inspect.isawaitable(value) else value

    async def score_answers(
        self, task: Task, answers: Sequence[Answer | None], step: Step
    ) -> list[Reward]:
        """An answer is None if its thinking never closed. Raises `TrainingAbortError`."""
        started_at = time.monotonic()
        pending_answers = {
            index: answer for index, answer in enumerate(answers) if answer is not None
        }
        requests = [self._score_with_retries(task, pending_answers, step)]
        if unclosed_count := len(answers) - len(pending_answers):
            requests.append(self._report_unclosed(task, unclosed_count, step))
        results = (await gather_or_cancel(requests))[0]
        wait_seconds = time.monotonic() - started_at
        rewards = []
        for index in range(len(answers)):
            result = results.get(index) or _make_unclosed_result(index)
            reward = Reward(result, compute_metrics(result, wait_seconds))
            if reward.is_masked and self.config.on_failure == "stop":
                raise TrainingAbortError(
                    f"no reward after {wait_seconds:.0f} s of retries: {_format_error(result)}"
                )
            if reason := self._metrics.add(result, reward.metrics):
                raise TrainingAbortError(reason)
            rewards.append(reward)
        if masked := [reward.result for reward in rewards if reward.is_masked]:
            log.warning("rubricd: masking %d rollouts: %s", len(masked), _format_error(masked[0]))
        return rewards

    async def _report_unclosed(self, task: Task, count: int, step: Step) -> dict[int, Result]:
        """Completes the group in the service's reward log. The reward is 0 even if this fails."""
        timeout = min(self.config.timeout, REPORT_TIMEOUT_SECONDS)
        await self._send_request(task, [THINK] * count, step, thinking=True, timeout=timeout)
        return {}

    async def _send_request(
        self, task: Task, responses: list[Answer], step: Step, *, thinking: bool, timeout: float
    ) -> list[Result]:
        config = self.config
        judge, run = config.judge, config.run
        if step.is_evaluation:
            judge = config.evaluation_judge or judge
            run = f"{run}/{EVALUATION_RUN}" if run else EVALUATION_RUN
        results = await self._client.score(
            task.prompt,
            responses,
            rubric=task.rubric,
            reference=task.reference,
            samples=config.samples,
            thinking=thinking,
            namespace=config.namespace,
            timeout=timeout,
            judge=judge,
            run=run,
            step=step.number,
        )
        return [self._judge_pins[judge].check(result) for result in results]

    async def _score_with_retries(
        self, task: Task, pending_answers: dict[int, Answer], step: Step
    ) -> dict[int, Result]:
        """Retries `unavailable` and `deadline` results, within `outage_seconds` and `timeout`."""
        results: dict[int, Result] = {}
        config = self.config
        delays = iterate_delays(INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
        deadline = retry_deadline = time.monotonic() + config.timeout
        while pending_answers:
            attempt_results = await self._send_request(
                task,
                list(pending_answers.values()),
                step,
                thinking=False,  # these are answers already
                timeout=max(deadline - time.monotonic(), 0.001),
            )
            results |= dict(zip(pending_answers, attempt_results, strict=True))
            for result in attempt_results:
                if result.status == "invalid":
                    raise TrainingAbortError(_format_error(result))
            pending_answers = {
                index: text
                for index, text in pending_answers.items()
                if results[index].status in _RETRYABLE_STATUSES
            }
            retry_deadline = min(retry_deadline, time.monotonic() + config.outage_seconds)
            delay = next(delays)
            if not pending_answers or time.monotonic() + delay >= retry_deadline:
                break
            if time.monotonic() >= self._next_warning_at:
                self._next_warning_at = time.monotonic() + WARNING_INTERVAL_SECONDS
                log.warning(
                    "rubricd: retrying after %s", _format_error(results[min(pending_answers)])
                )
            await asyncio.sleep(delay)
        return results


_shared_clients: dict[str, RewardClient] = {}


def get_shared_client(settings: Mapping[str, Any]) -> RewardClient:
    """This process's client for `settings`, for a trainer that passes them with each rollout."""
    if (key := repr(settings)) not in _shared_clients:
        _shared_clients[key] = RewardClient(**settings)
    return _shared_clients[key]


def _make_unclosed_result(index: int) -> Result:
    error = Error(UNCLOSED_THINKING, "the response never closes its thinking")
    return Result(0, index, "unscorable", error=error)


def _format_error(result: Result) -> str:
    assert result.error
    return f"{result.status} ({result.error.code}): {result.error.message}"
