"""The command in the docs, run by `swift rlhf` with a tiny policy and scripted completions."""

import json

import pytest

from tests.harness import ROOT, parse_json_lines
from tests.trainers import peer

pytestmark = peer.HEAVY

POINTS = [{"criterion": "Is kind.", "points": 3}, {"criterion": "Is short.", "points": 1}]
COMPLETIONS = {
    "swift training": [
        "<think>plan</think>[[scores 1 0]]",
        "<think>plan</think>[[scores 1 1]]",
        "<think>plan</think>[[scores 0 1]]",
        "<think>cut off [[scores 1]]",
    ],
    "swift evaluation": ["<think>plan</think>[[scores 0 1]]"],
    "swift outage": ["<think>plan</think>[[fail 400]]"],
}
OPTIONS = """
    --model policy --model_type qwen2 --template qwen2_5 --use_hf true --tuner_type full
    --torch_dtype float32 --use_cpu true --beta 0 --max_steps 2 --max_completion_length 2
    --dataset train.jsonl --dataset_shuffle false --val_dataset validation.jsonl
    --num_generations 4 --per_device_train_batch_size 4 --per_device_eval_batch_size 4
    --gradient_accumulation_steps 1 --eval_strategy steps --eval_steps 1 --logging_steps 1
    --dataloader_num_workers 0 --save_strategy no --report_to none --log_completions true
    --output_dir output --add_version false
"""


@pytest.fixture(scope="module")
def training(shared, tmp_path_factory):
    """One step, an evaluation, and an outage in the second step. Returns the output's directory."""
    directory = tmp_path_factory.mktemp("swift")
    for name, prompts in {"train": ["training", "outage"], "validation": ["evaluation"]}.items():
        rows = [
            {"messages": [{"role": "user", "content": f"swift {prompt}"}], "rubrics": POINTS}
            for prompt in prompts
        ]
        (directory / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = peer.read_shell_words("trainers/ms-swift.md", "swift rlhf", shared[1].address)[:-1]
    variables = dict(word.split("=") for word in words[: words.index("swift")])
    index = words.index("examples/ms_swift/plugin.py")
    words[index : index + 1] = ROOT / words[index], peer.SCRIPTS / "swift_completions.py"
    status, output = peer.run(
        "ms-swift",
        *words[words.index("rlhf") :],
        *OPTIONS.split(),
        name="swift",
        directory=directory,
        job=COMPLETIONS,
        check=False,
        RUBRICD_OUTAGE_SECONDS="0",
        RUBRICD_RUN="swift",
        **variables,
    )
    assert (directory / "output/completions.jsonl").exists(), output[-8000:]
    return directory / "output", status, output


def test_swift_trains_on_the_scores_and_on_zero_for_cut_off_thinking(training):
    first_step, *_ = parse_json_lines((training[0] / "completions.jsonl").read_text())
    assert first_step["RubricReward"] == [0.75, 1, 0.25, 0]


def test_swift_logs_the_metrics_of_training_and_evaluation_apart(training):
    step, evaluation, *_ = parse_json_lines((training[0] / "logging.jsonl").read_text())
    assert step["grad_norm"] > 0 and step["rubricd/unclosed_share"] == 0.25
    assert step["rubricd/positive_item_pass_rate"] == pytest.approx(2 / 3)
    assert evaluation["eval_rubricd/positive_item_pass_rate"] == 0.5


def test_the_reward_log_has_swifts_steps(training, count_logged_steps):
    expected = {("swift", 1): 4, ("swift/eval", 1): 4, ("swift", 2): 4}
    assert count_logged_steps("'swift ", 12) == expected


def test_an_outage_ends_the_run(training):
    _, status, output = training
    assert status != 0 and "TrainingAbortError: no reward after" in output
