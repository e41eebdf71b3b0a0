"""Hooks in verl's trainer process: rubric prefetch, the step, and each step's reward metrics."""

import contextlib
from collections import defaultdict
from typing import Any

import transfer_queue  # type: ignore[import-not-found]
from verl.experimental.agent_loop import AgentLoopManager  # type: ignore[import-not-found]
from verl.trainer.ppo import reward, v1  # type: ignore[import-not-found]
from verl.trainer.ppo.v1 import replay_buffer  # type: ignore[import-not-found]
from verl.utils.import_utils import load_extern_object  # type: ignore[import-not-found]

from rubricd.client.reward.hook_checks import require_attributes
from rubricd.client.reward.metrics import (
    average_metrics,
    has_zero_variance,
    log_zero_variance_groups,
    unpad_metrics,
)
from rubricd.client.reward.reward_client import RewardClient
from rubricd.client.reward.tasks import Step
from rubricd.client.verl import (
    STEP_KEY,
    build_row,
    compute_score,
    has_legacy_trainer,
    should_score_row,
)
from rubricd.client.verl_manager import create_client
from rubricd.rubrics.errors import StatusError

require_attributes(AgentLoopManager, "generate_sequences")
require_attributes(replay_buffer.ReplayBuffer, "sample")
require_attributes(replay_buffer.ReplayBufferAsync, "sample")


class _PrefetchMixin:
    """Prefetches a batch's rubrics as its rollouts start, with the reward's own settings.

    It also adds the step to each row, because verl does not tell a reward that it is validating.
    """

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        is_v1 = not has_legacy_trainer() or config.trainer.use_v1
        if is_v1 != isinstance(self, v1.AgentLoopManagerTQ):
            trainer, expected = ("V1", "Prefetch") if is_v1 else ("legacy", "LegacyPrefetch")
            raise ValueError(
                f"this run uses verl's {trainer} trainer, so agent_loop_manager_class must be "
                f"rubricd.client.verl_trainer.{expected}, not {type(self).__name__}. From 0.10.0, "
                "verl has only the V1 trainer, and ignores trainer.use_v1."
            )
        super().__init__(config, *args, **kwargs)  # type: ignore[call-arg]
        function_config = config.reward.custom_reward_function
        function = (
            load_extern_object(function_config.path, function_config.name)
            if function_config.path
            else None
        )
        self._uses_compute_score = function is compute_score
        if self._uses_compute_score:
            self._client = RewardClient(**function_config.get("reward_kwargs", {}))
        else:
            self._client = create_client(config, function or reward.get_default_compute_score(None))

    def generate_sequences(self, prompts: Any) -> Any:
        rows, step = [], self._get_step(prompts)
        for index in range(len(prompts)):
            columns = self._get_columns(prompts[index])
            if isinstance(extra_info := columns.get("extra_info"), dict):
                extra_info[STEP_KEY] = list(step)
            if self._uses_compute_score:  # it never sees the trainer's own prompt
                columns = {
                    name: columns.get(name)
                    for name in ("data_source", "extra_info", "reward_model")
                }
            with contextlib.suppress(StatusError):  # scoring the row reports it
                if should_score_row(self._client, row := build_row(columns)):
                    rows.append(row)
        self._client.prefetch(rows)
        return super().generate_sequences(prompts)  # type: ignore[misc]

    def _get_columns(self, item: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _get_step(self, prompts: Any) -> Step:
        raise NotImplementedError


class Prefetch(_PrefetchMixin, v1.AgentLoopManagerTQ):  # type: ignore[misc]
    """The agent loop manager of the default (V1) trainer."""

    def _get_columns(self, item: Any) -> dict[str, Any]:
        return {name: item[name] for name in item.keys()}  # noqa: SIM118  a TensorDict

    def _get_step(self, prompts: Any) -> Step:
        return Step(prompts["global_steps"], "validate" in prompts and prompts["validate"])


class LegacyPrefetch(_PrefetchMixin, AgentLoopManager):  # type: ignore[misc]
    """The agent loop manager for `trainer.use_v1=False`."""

    def _get_columns(self, item: Any) -> dict[str, Any]:
        return dict(item.non_tensor_batch)

    def _get_step(self, prompts: Any) -> Step:
        return Step(prompts.meta_info.get("global_steps"), prompts.meta_info.get("validate", False))


class _MetricsMixin:
    """verl logs a reward's extra keys only in validation, but a sampler's metrics at each step."""

    _has_seen_reward = False

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> Any:
        batch, metrics = super().sample(  # type: ignore[misc]
            global_steps=global_steps, partition_id=partition_id, batch_size=batch_size
        )
        if partition_id != "train":
            return batch, metrics
        queued = transfer_queue.kv_batch_get(batch.keys, partition_id, ["extra_fields"])
        groups = defaultdict(list)
        for key, fields in zip(batch.keys, queued["extra_fields"], strict=True):
            info = getattr(fields, "data", fields).get("reward_extra_info", {})
            self._has_seen_reward |= "rubric_status" in info
            if info.get("rubric_status") in ("ok", "unscorable"):
                groups[key.rsplit("_", 2)[0]].append(info)  # the key is uid_session_index
        if not self._has_seen_reward:
            raise RuntimeError(
                "logging_sampler found no rubric_status in any rollout's "
                "extra_fields['reward_extra_info']. Either rubricd's reward is not configured, or "
                "this version of verl stores a reward's keys elsewhere."
            )
        zero_variance_keys = [
            group[0]["rubric_key"]
            for group in groups.values()
            if has_zero_variance(
                [info["score"] if info["rubric_status"] == "ok" else None for info in group]
            )
        ]
        log_zero_variance_groups(zero_variance_keys)
        reward_metrics = average_metrics(
            unpad_metrics(info) for group in groups.values() for info in group
        )
        return batch, metrics | reward_metrics


class _SyncSampler(_MetricsMixin, replay_buffer.ReplayBuffer):  # type: ignore[misc]
    pass


class _AsyncSampler(_MetricsMixin, replay_buffer.ReplayBufferAsync):  # type: ignore[misc]
    pass


def logging_sampler(**arguments: Any) -> Any:
    """The V1 trainer's own sampler, with rubricd's metrics added."""
    require_attributes(arguments["sampler_kwargs"], "_get_root")
    config = arguments["sampler_kwargs"]._get_root()
    is_filtering = (config.algorithm.get("filter_groups") or {}).get("enable")
    if is_filtering or config.trainer.v1.sampler.sync_refill_failed_groups:
        raise ValueError(
            "verl ignores algorithm.filter_groups and sync_refill_failed_groups with a custom "
            "sampler. Remove rubricd's logging_sampler to use them."
        )
    return (_SyncSampler if arguments["trainer_mode"] == "sync" else _AsyncSampler)(**arguments)
