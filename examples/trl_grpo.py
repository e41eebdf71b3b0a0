"""A few GRPO steps with rubric rewards. It runs on a CPU, given a small model.

    torchrun --nproc-per-node 2 examples/trl_grpo.py

It needs TRL, and a rubricd service at RUBRICD_SERVER or 127.0.0.1:50051.
"""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rubricd.client.trl import RubricReward

QUESTIONS = [
    "Describe the sea in one sentence, without commas.",
    "Name three fruits, in lower case.",
    "Explain rain to a child in under 20 words.",
    "Write a polite one-line refusal of a meeting.",
    "Give one tip for sleeping well. End with a question.",
    "Say hello in French, in capital letters.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--thinking", action="store_true", help="the model thinks first")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--output", default="grpo-example")
    args = parser.parse_args()

    dataset = Dataset.from_list(
        [{"prompt": [{"role": "user", "content": question}]} for question in QUESTIONS]
    )
    reward = RubricReward(thinking=args.thinking)
    reward.prefetch(dataset)

    has_gpu = torch.cuda.is_available()
    config = GRPOConfig(
        output_dir=args.output,
        max_steps=args.steps,
        # Two ranks share three groups of four, so one group is split between them.
        per_device_train_batch_size=6,
        num_generations=4,
        max_completion_length=32,
        logging_steps=1,
        log_completions=True,
        num_completions_to_print=2,
        save_strategy="no",
        use_cpu=not has_gpu,
        bf16=has_gpu,
    )
    trainer = GRPOTrainer(args.model, reward_funcs=[reward], args=config, train_dataset=dataset)
    trainer.train()
    trainer.save_state()


if __name__ == "__main__":
    main()
