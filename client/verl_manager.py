"""Reward managers for verl, which see the prompt and so need no change to the data set."""

import itertools
from contextvars import ContextVar
from typing import Any

from verl.experimental.reward_loop import reward_manager  # type: ignore[import-not-found]

from rubricd.client.reward.errors import HookError, abort_run_on_error
from rubricd.client.reward.hook_checks import require_attributes
from rubricd.client.reward.reward_client import RewardClient
from rubricd.client.reward.tokenizer_text import Answer, decode_rollout
from rubricd.client.verl import abort_run, score_rollout
from rubricd.rubrics.chat_templates import decode_with_thinking_tags

# verl's managers do not pass the rollout to a reward function. Each rollout runs in its own task.
_current_rollout: ContextVar[Any] = ContextVar("rollout")

require_attributes(reward_manager.NaiveRewardManager, "run_single")
require_attributes(reward_manager.DAPORewardManager, "run_single")


def create_client(config: Any, default_fallback: Any) -> RewardClient:
    """`default_fallback` is used if the run sets `custom_reward_function` or `rows`."""
    settings = dict(config.reward.get("reward_kwargs", {}).get("rubricd", {}))
    client = RewardClient(**settings)
    needs_fallback = config.reward.custom_reward_function.path or client.config.rows
    if needs_fallback and not client.config.fallback:
        return RewardClient(**settings | {"fallback": default_fallback})
    return client


class _RubricRewardMixin:
    """Precedes one of verl's managers in the MRO, and replaces its reward function."""

    tokenizer: Any

    def __init__(self, config: Any, tokenizer: Any, compute_score: Any, **kwargs: Any) -> None:
        super().__init__(config, tokenizer, self._compute_score, **kwargs)  # type: ignore[call-arg]
        self._config, self._default_fallback = config, compute_score
        self._client: RewardClient | None = None

    async def run_single(self, data: Any) -> Any:
        # A manager that cannot be built only fails each rollout, so errors are raised from here.
        async with abort_run_on_error(abort_run):
            self._client = self._client or create_client(self._config, self._default_fallback)
            _current_rollout.set(data)
            result = await super().run_single(data)  # type: ignore[misc]
            if "rubric_status" not in result["reward_extra_info"]:
                raise HookError("verl's reward manager did not return its compute_score's result")
            return result

    async def _compute_score(self, **fallback_arguments: Any) -> dict[str, Any]:
        assert self._client
        rollout = _current_rollout.get()
        answer = self._decode_sequences(rollout, self._client.config.thinking)
        return await score_rollout(
            self._client, rollout[-1].non_tensor_batch, answer, fallback_arguments
        )

    def _decode_sequences(self, rollout: Any, thinking: bool | None) -> Answer | None:
        """An agent loop may return several sequences, each with the history in its prompt."""
        messages: list[dict[str, str]] = []
        history: list[int] = []
        for index in range(len(rollout)):
            prompt, response = _get_token_ids(rollout[index])
            pairs = enumerate(itertools.zip_longest(history, prompt))
            start = next((i for i, (old, new) in pairs if old != new), len(prompt))
            if history and (reply := decode_with_thinking_tags(self.tokenizer, prompt[start:])):
                messages.append({"role": "tool", "content": reply})
            history = prompt + response
            # `__num_turns__` counts the prompt, the policy's turns and the replies between them.
            turn_count = rollout[index].non_tensor_batch["__num_turns__"] // 2
            prompt_end = self.tokenizer.decode(prompt[-16:])
            answer = decode_rollout(self.tokenizer, response, turn_count, thinking, prompt_end)
            if answer is None:
                if index == len(rollout) - 1:
                    return None
                answer = decode_with_thinking_tags(self.tokenizer, response)
            messages += (
                [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
            )
        return messages


def _get_token_ids(sequence: Any) -> tuple[list[int], list[int]]:
    """The prompt and the response, without padding."""
    prompt, response = sequence.batch["prompts"], sequence.batch["responses"]
    columns = sequence.non_tensor_batch
    if "prompt_len" in columns:  # from an agent loop, which pads its attention mask as one row
        prompt, response = prompt[: columns["prompt_len"]], response[: columns["response_len"]]
    else:
        mask = sequence.batch["attention_mask"].bool()
        prompt, response = prompt[mask[: len(prompt)]], response[mask[len(prompt) :]]
    return prompt.tolist(), response.tolist()


class RubricRewardManager(_RubricRewardMixin, reward_manager.NaiveRewardManager):  # type: ignore[misc]
    """Replaces verl's default manager."""


class DAPORubricRewardManager(_RubricRewardMixin, reward_manager.DAPORewardManager):  # type: ignore[misc]
    """Replaces verl's `dapo` manager, with its penalty for overlong responses."""
