"""Step latency for each GPU count, from the engine's timing model alone, without host overhead."""

from statistics import fmean

from benchmarks import model_cards
from benchmarks.engine import Engine, Sequence
from benchmarks.model import Model
from benchmarks.scorers import Options
from benchmarks.scripts import FIXED_REPLY
from benchmarks.simulator import PROFILES, build_message
from benchmarks.workloads import GRPO, ONEPO, Workload, add_rubrics, make_batch
from rubricd.prompts import rever
from tests.scripted.tokens import render_prompt

GPU_COUNTS = (1, 2, 4, 8, 16, 64)
SLICE_SECONDS = 0.02

# The prompt and the output of each turn.
Turns = list[tuple[str, str]]


def record_turns(conversation: model_cards.Conversation, model: Model) -> Turns:
    turns: Turns = []
    reply = None
    while True:
        try:
            step = conversation.send(reply)
        except StopIteration:
            return turns
        reply = FIXED_REPLY
        if not isinstance(step, str):
            output = model.generate_output(step)
            turns.append(
                (
                    render_prompt(model_cards.build_request_body(step, ""), ["reasoning"]),
                    output.text,
                )
            )
            reply = build_message(output)


def simulate_gpu(workload: Workload, judgments: list[Turns]) -> float:
    gpu, seconds = Engine(PROFILES[workload.judge]), 0.0
    remaining_turns: dict[Sequence, Turns] = {}
    ready = judgments
    while ready or gpu.busy:
        for first_turn, *later_turns in ready:
            gpu.add(sequence := Sequence(*first_turn))
            remaining_turns[sequence] = later_turns
        finished, unused_seconds = gpu.run(SLICE_SECONDS)
        seconds += SLICE_SECONDS - unused_seconds
        ready = [
            later_turns for sequence in finished if (later_turns := remaining_turns.pop(sequence))
        ]
    return seconds


def compute_latencies(workload: Workload, seed: int, options: Options) -> list[float]:
    rever_prompts, model = rever.load_rever_prompts(rever.BUILTIN), Model()
    records = add_rubrics(make_batch(workload, seed, options.groups))
    judgments = [
        record_turns(model_cards.score_response(rever_prompts, record, response), model)
        for record in records
        for response in record["responses"]
    ]
    return [
        max(simulate_gpu(workload, judgments[gpu::count]) for gpu in range(count))
        for count in GPU_COUNTS
    ]


def render_sizing_table(options: Options) -> str:
    lines = [
        f"| Simulated wait in seconds, on this many GPUs | {' | '.join(map(str, GPU_COUNTS))} |",
        "|---" * (len(GPU_COUNTS) + 1) + "|",
    ]
    for base_workload in (GRPO, ONEPO):
        workload = base_workload.resize(options.size)
        steps = [compute_latencies(workload, seed, options) for seed in range(options.steps)]
        means = (f"{fmean(column):.1f}" for column in zip(*steps, strict=True))
        lines.append(f"| {workload} | {' | '.join(means)} |")
    return "\n".join(lines)
