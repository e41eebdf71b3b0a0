"""verl's rollout and reward path, from a data set to a batch with advantages.

The policy is scripted, and no weights are updated. The rest is verl's: its configuration, data set,
agent loop and reward actors, queue and sampler.
"""

import asyncio
import contextlib
import json
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

from local_ray import local_ray  # isort: skip

import hydra
import numpy as np
import ray
import tiny
import torch
import transfer_queue as tq
from verl import DataProto
from verl.experimental.agent_loop import AgentLoopOutput, AgentLoopWorker
from verl.experimental.reward_loop import RewardLoopManager, RewardLoopWorker
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.utils import tensordict_utils as tu
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.utils.import_utils import load_class_from_fqn
from verl.workers.rollout.replica import TokenOutput

from rubricd import Client

TEMPLATE_OPTIONS = {"tokenize": False, "add_generation_prompt": True}


class Policy:
    """Returns each row's `completions` in order. `waits_for_rubric` waits for the prefetch.

    `after_tools` pairs a tool call with the turn that follows its result.
    """

    def __init__(self, tokenizer, rows, address):
        self.tokenizer, self.client = tokenizer, Client(address)
        self.rows = {row["prompt"][-1]["content"]: row for row in rows}

    async def generate(self, prompt_ids, **_):
        prompt = self.tokenizer.decode(prompt_ids)
        row = next(row for text, row in self.rows.items() if text in prompt)
        continuation = [text for call, text in row.get("after_tools", []) if call in prompt]
        text = continuation[0] if continuation else row["completions"].pop(0)
        deadline = time.monotonic() + 60
        while (
            row.get("waits_for_rubric")
            and not self.client.rubric(row["prompt"], generate=False).items
        ):
            assert time.monotonic() < deadline, "the rubric was not prefetched"
            await asyncio.sleep(0.1)
        return TokenOutput(token_ids=self.tokenizer.encode(text + "<|im_end|>"))


def build_config(overrides):
    fixed = [
        "actor_rollout_ref.model.path=policy",
        "actor_rollout_ref.rollout.name=vllm",
        "actor_rollout_ref.rollout.n=4",
        "actor_rollout_ref.rollout.agent.num_workers=1",
        "data.filter_overlong_prompts=False",
        "data.max_response_length=128",
        "reward.num_workers=1",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    ]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", fixed + overrides)


def load_batch(rows, config, tokenizer):
    path = Path(f"{uuid.uuid4()}.json")
    script_columns = "completions", "after_tools"
    path.write_text(
        json.dumps(
            [
                {key: value for key, value in row.items() if key not in script_columns}
                for row in rows
            ]
        )
    )
    batch = collate_fn(list(RLHFDataset([str(path)], tokenizer, config.data)))
    return batch | {"uid": np.array([uuid.uuid4().hex for _ in rows], dtype=object)}


def run_v1_step(trainer, columns, is_validation):
    batch = tu.get_tensordict(columns)
    tu.assign_non_tensor_data(batch, "global_steps", trainer.global_steps)
    if is_validation:  # as `PPOTrainer._validate` submits a batch
        tu.assign_non_tensor_data(batch, "validate", True)
        tags = [{"is_prompt": True, "status": "pending", "global_steps": trainer.global_steps}]
        tq.kv_batch_put(keys=list(batch["uid"]), partition_id="val", tags=tags * len(batch))
        trainer.agent_loop_manager.generate_sequences(batch)
        trainer.sampler.sample(trainer.global_steps, "val", len(batch))
        return {}
    PPOTrainer._submit_batch_to_rollout(trainer, batch)
    meta, metrics = trainer.sampler.sample(
        global_steps=trainer.global_steps, partition_id="train", batch_size=len(batch)
    )
    data = tq.kv_batch_get(meta.keys, "train", ["rm_scores", "extra_fields"])
    tq.kv_clear(meta.keys, "train")
    rewards = data["rm_scores"].to_padded_tensor(0.0)
    uids = np.array([key.split("_")[0] for key in meta.keys])
    infos = [getattr(item, "data", item)["reward_extra_info"] for item in data["extra_fields"]]
    return build_report(columns, uids, rewards, infos) | {"metrics": metrics}


def run_legacy_step(trainer, columns, is_validation):
    batch = DataProto.from_single_dict(columns).repeat(4)
    batch.meta_info = {"global_steps": trainer.global_steps, "validate": is_validation}
    output = trainer.agent_loop_manager.generate_sequences(batch)
    rewards = output.batch["rm_scores"]
    extra = {name: output.non_tensor_batch[name] for name in output.meta_info["reward_extra_keys"]}
    infos = [{name: extra[name][i].item() for name in extra} for i in range(len(output))]
    return build_report(columns, batch.non_tensor_batch["uid"], rewards, infos)


def build_report(columns, uids, rewards, infos):
    advantages, _ = compute_grpo_outcome_advantage(
        rewards, rewards.new_ones(rewards.shape), uids, norm_adv_by_std_in_grpo=False
    )
    groups = {uid: [] for uid in columns["uid"]}
    for uid, reward, advantage, info in zip(uids, rewards, advantages, infos, strict=True):
        groups[uid].append(info | {"reward": reward.sum().item(), "advantage": advantage[0].item()})
    return {"groups": [sorted(group, key=lambda info: info["reward"]) for group in groups.values()]}


def kill_actor(actor):
    """`ray.kill` does not wait, and a late write to the queue would reach the next run."""
    ray.kill(actor)
    with contextlib.suppress(ray.exceptions.ActorDiedError):
        while True:
            with contextlib.suppress(ray.exceptions.ActorUnavailableError):
                ray.get(actor.__ray_ready__.remote())


def run_steps(overrides, steps, address, tokenizer):
    """Each step's report, up to the error that ends the run."""
    config = build_config(overrides)
    trainer = SimpleNamespace(config=config, trainer_mode="sync", global_steps=0)
    if config.trainer.use_v1:
        tq.init(config.transfer_queue)
        trainer._add_prompts_to_generate = None
        trainer._resolve_filter_groups_metric = lambda: None
        trainer.sampler = PPOTrainer._build_replay_buffer(trainer)
    rewards = RewardLoopManager(config)
    manager = load_class_from_fqn(config.actor_rollout_ref.rollout.agent.agent_loop_manager_class)
    trainer.agent_loop_manager = manager.create(
        config=config,
        llm_client=Policy(tokenizer, [row for rows in steps for row in rows], address),
        reward_loop_worker_handles=rewards.reward_loop_worker_handles,
    )
    reports, step = [], run_v1_step if config.trainer.use_v1 else run_legacy_step
    try:
        for rows in steps:
            is_validation = rows[0].get("is_validation", False)
            trainer.global_steps += not is_validation
            reports.append(step(trainer, load_batch(rows, config, tokenizer), is_validation))
    except Exception as error:
        reports.append({"error": f"{type(error).__name__}: {error}"})
    time.sleep(1)  # for Ray to pass on the actors' logs
    for actor in (*rewards.reward_loop_workers, *trainer.agent_loop_manager.agent_loop_workers):
        kill_actor(actor)
    for partition, keys in (tq.kv_list() if config.trainer.use_v1 else {}).items():
        if keys:  # the next run shares the queue, which is slow to start
            tq.kv_clear(list(keys), partition)
    return reports


async def score_without_actors(overrides, rows, tokenizer):
    """The reward for each row's first completion, in a padded batch."""
    config = build_config(overrides)
    worker = RewardLoopWorker(config)
    batch = DataProto.from_single_dict(load_batch(rows, config, tokenizer))
    prompts = [tokenizer.apply_chat_template(row["prompt"], **TEMPLATE_OPTIONS) for row in rows]
    prompt_tokens = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    response_tokens = tokenizer(
        [row["completions"][0] for row in rows], padding=True, return_tensors="pt"
    )
    batch.batch["prompts"], batch.batch["responses"] = (
        prompt_tokens.input_ids,
        response_tokens.input_ids,
    )
    batch.batch["attention_mask"] = torch.cat(
        [prompt_tokens.attention_mask, response_tokens.attention_mask], dim=1
    )
    batch.non_tensor_batch["__num_turns__"] = np.full(len(rows), 2)
    return [float(result["reward_score"]) for result in await worker.compute_score_batch(batch)]


async def score_sequences(overrides, row, sequences, tokenizer):
    """The reward for a rollout that an agent loop returns as several (prompt, response) pairs."""
    config = build_config(overrides)
    handle = SimpleNamespace(
        compute_score=SimpleNamespace(remote=RewardLoopWorker(config).compute_score)
    )
    worker = object.__new__(AgentLoopWorker)
    worker.reward_loop_worker_handles, worker.processor = [handle], None
    worker._get_mm_processor_kwargs = lambda _: {}
    outputs = [
        AgentLoopOutput(
            prompt_ids=tokenizer.encode(prompt),
            response_ids=tokenizer.encode(response),
            response_mask=[],
            num_turns=2,
            metrics={},
        )
        for prompt, response in sequences
    ]
    columns = load_batch([row], config, tokenizer)
    await worker._compute_score(
        outputs, {name: columns[name][0] for name in ("raw_prompt", "data_source", "reward_model")}
    )
    return outputs[-1].reward_score


def get_prefetch_error(overrides):
    config = build_config(overrides)
    manager = load_class_from_fqn(config.actor_rollout_ref.rollout.agent.agent_loop_manager_class)
    try:
        manager(config=config, llm_client=None)
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    job = json.load(sys.stdin)
    tokenizer, _ = tiny.save_tokenizer("policy", thinking=True)
    with local_ray():
        report = {
            name: run_steps(run["overrides"], run["steps"], job["address"], tokenizer)
            for name, run in job["runs"].items()
        }
    for name, function in {"dapo": score_without_actors, "sequences": score_sequences}.items():
        if name in job:
            report[name] = asyncio.run(function(**job[name], tokenizer=tokenizer))
    report["prefetch_error"] = get_prefetch_error(job["wrong_prefetch"])
    Path("report.json").write_text(json.dumps(report))
