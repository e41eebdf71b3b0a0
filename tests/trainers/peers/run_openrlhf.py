"""OpenRLHF's rollout path, from a data set to experiences: its engine actor and sample generator.

Only vLLM is replaced, by `no_gpu/vllm`.
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace as Namespace

from local_ray import local_ray  # isort: skip

import ray
import tiny
from openrlhf.datasets.prompts_dataset import PromptDataset
from openrlhf.trainer.ppo_utils.samples_generator import SamplesGenerator
from openrlhf.trainer.ray.vllm_engine import RolloutRayActor


def run_step(engine, tokenizer, rows, max_len=512):
    args = Namespace(
        data=Namespace(input_key="input", label_key="label", apply_chat_template=True),
        rollout=Namespace(batch_size=len(rows), n_samples_per_prompt=len(rows[0]["completions"])),
        vllm=Namespace(enable_sleep=False),
        algo=Namespace(
            dynamic_filtering_enable=True,
            dynamic_filtering_range=(0, 1),
            advantage=Namespace(is_correction_level="off"),
        ),
    )
    strategy = Namespace(args=args, is_rank_0=lambda: False)
    dataset = PromptDataset(rows, tokenizer, strategy)
    loader = [dataset.collate_fn([dataset[i]]) for i in range(len(rows))]
    generator = SamplesGenerator(strategy, loader, None, tokenizer, [engine])
    try:
        samples, *_ = generator.generate_samples(max_new_tokens=64, max_len=max_len)
    except BaseException as error:
        return {"error": f"{type(error).__name__}: {error}"}
    infos = [{name: value.item() for name, value in sample.info.items()} for sample in samples]
    return {"samples": sorted(infos, key=lambda info: info["reward"])}


def run_steps(flags, steps, tokenizer):
    script = {row["needle"]: row["completions"] for step in steps for row in step["rows"]}
    engine = RolloutRayActor.remote(num_gpus=0, script=script, tokenizer=tokenizer, **flags)
    reports = [run_step(engine, tokenizer, **step) for step in steps]
    time.sleep(1)  # for Ray to pass on the actor's logs
    ray.kill(engine)
    return reports


if __name__ == "__main__":
    tokenizer, _ = tiny.save_tokenizer("policy", thinking=True)
    with local_ray():
        runs = json.load(sys.stdin).items()
        report = {name: run_steps(job["flags"], job["steps"], tokenizer) for name, job in runs}
    Path("report.json").write_text(json.dumps(report))
