"""Single steps of a real `GRPOTrainer` with scripted completions, and TRL's chat templates."""

import json
import sys
from pathlib import Path

import tiny
import trl
from datasets import Dataset
from shell_tool import shell
from transformers import AutoTokenizer
from trl.chat_template_utils import qwen3_template

from rubricd.client.reward.errors import TrainingAbortError
from rubricd.client.trl import RubricReward, rubric_reward
from rubricd.rubrics.chat_templates import parse_rendered_prompt

RUBRIC = [f"Rule {number}. [Hard Rule]" for number in (1, 2, 3)]
TEMPLATE_DIRECTORY = Path(trl.__file__).parent / "chat_templates"
TEMPLATES = (
    "qwen2_5 qwen3 qwen3_5_think qwen3_5_nothink smollm2 llama3 llama3_1 gemma3 gemma4 "
    "deepseekv3 deepseek_r1_distill glm4moe phi3 phi4 phi4_mini mistral_nemo"
)


def run_step(
    reward_funcs,
    completions,
    response_template=None,
    special=False,
    after_tools=None,
    evaluates=False,
):
    tokenizer, _ = tiny.save_tokenizer("tokenizer", thinking=special)
    tokenizer.response_template = response_template
    if after_tools:
        tokenizer.chat_template = (TEMPLATE_DIRECTORY / "qwen3.jinja").read_text()
    turns = iter([completions, after_tools or completions])

    class Scripted(trl.GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            return [tokenizer.encode(text) for text in next(turns)], None, None

    config = trl.GRPOConfig(
        max_steps=1,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        num_generations=4,
        scale_rewards="none",
        save_strategy="no",
        use_cpu=True,
        bf16=False,
    )
    prompt = "A step with a TRL evaluation." if evaluates else "A TRL step."
    dataset = Dataset.from_list(
        [{"prompt": [{"role": "user", "content": prompt}], "rubrics": RUBRIC}]
    )
    options = {"processing_class": tokenizer, "tools": [shell] if after_tools else None}
    trainer = Scripted("policy", reward_funcs, config, dataset, **options)
    trainer.train()
    if evaluates:
        trainer.evaluate(dataset)
    return trainer._logs


def render_and_parse(name):
    tokenizer = AutoTokenizer.from_pretrained("policy", bos_token="<s>")
    template = TEMPLATE_DIRECTORY / f"{name}.jinja"
    turns = [("user", "One, 1."), ("assistant", "Two."), ("user", "Three?")]
    text = tokenizer.apply_chat_template(
        [{"role": role, "content": content} for role, content in turns],
        chat_template=template.read_text(),
        add_generation_prompt=True,
        tokenize=False,
    )
    return [[turn["role"], turn["content"]] for turn in parse_rendered_prompt(text) or []]


job, report = json.load(sys.stdin), {}
masking = RubricReward(job["address"], thinking=False, on_failure="mask", outage_seconds=0)
completions = ["[[scores 1 0 0]]", "[[scores 1 1 1]]", "[[scores 1 1 0]]", "[[fail 400]]"]
report["masked"] = list(run_step([masking], completions)["advantages"])
try:
    run_step([masking, lambda completions, **_: [1.0] * len(completions)], completions)
except TrainingAbortError as error:
    report["multiple_rewards_error"] = str(error)
completions = [
    "<think>[[scores 1]]</think>\n\n[[scores 1 1 0]]<|im_end|>",
    "<think>[[scores 1]]",
    "[[scores 1]]",
    "<think>\n\n</think>\n\n[[scores 1 0]]<|im_end|>",
]
run_step([RubricReward(run="steps")], completions, evaluates=True)
for name, options in {"raw": (), "parsed": (qwen3_template,), "special": (None, True)}.items():
    report[name] = list(
        run_step([rubric_reward], completions, *options)["rewards"]["rubric_reward"]
    )
    run_step([rubric_reward], job["hidden_texts"][name], *options)
logs = run_step([rubric_reward], job["tool_calls"], qwen3_template, after_tools=job["after_tools"])
report["tools"] = list(logs["rewards"]["rubric_reward"])
report["templates"] = {name: render_and_parse(name) for name in TEMPLATES.split()}
Path("report.json").write_text(json.dumps(report))
