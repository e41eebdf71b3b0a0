"""Compares the simulator's timing with closed-form values and the published figures it fits."""

import random
from statistics import fmean, median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import model_cards, workloads
from benchmarks.engine import (
    DRAFT_STEP_SHARE,
    QWEN3_8B,
    QWEN35_4B,
    Engine,
    PrefixCache,
    Profile,
    Sequence,
    count_tokens,
    run_shared_gpu,
)
from benchmarks.model import Model
from benchmarks.scripts import FIXED_REPLY
from benchmarks.simulator import build_message
from rubricd.prompts import rever

SIMPLE_PROFILE = Profile(
    1, 0.1, 0.01, 0.001, memory_tokens=100_000, state_tokens=0, block_tokens=10
)
MAX_SECONDS = 1e6


def make_sequence(prompt_tokens, output_tokens, letter="a"):
    return Sequence(f"{letter:4}" * prompt_tokens, "four" * output_tokens)


def run_to_completion(gpu, *sequences):
    for sequence in sequences:
        gpu.add(sequence)
    finished, unused_seconds = gpu.run(MAX_SECONDS)
    assert set(finished) == set(sequences)
    return MAX_SECONDS - unused_seconds


def test_a_call_costs_its_prefill_and_a_step_for_each_further_token():
    expected = (1 + 100 * 0.001) + (1 + 0.1 + 101 * 0.01) + (1 + 0.1 + 102 * 0.01)
    assert run_to_completion(Engine(SIMPLE_PROFILE), make_sequence(100, 3)) == pytest.approx(
        expected
    )


def test_long_prompt_is_prefilled_in_chunks():
    assert run_to_completion(Engine(SIMPLE_PROFILE), make_sequence(20_000, 1)) == pytest.approx(
        3 + 20
    )


@pytest.mark.parametrize(
    ("profile", "batch_size", "published"),
    [(QWEN35_4B, 1, 212), (QWEN3_8B, 1, 136), (QWEN3_8B, 32, 2928), (QWEN3_8B, 256, 7719)],
)
def test_throughput_is_near_the_published_figure(profile, batch_size, published):
    seconds = run_to_completion(
        Engine(profile), *(make_sequence(1, 1000) for _ in range(batch_size))
    )
    assert batch_size * 1000 / seconds == pytest.approx(published, rel=0.05)


def test_a_second_turn_finds_the_first_and_its_output_in_the_cache():
    gpu, first = Engine(SIMPLE_PROFILE), make_sequence(100, 25)
    second = Sequence(first.prompt + first.output + "tool" * 5, "four")
    run_to_completion(gpu, first)
    assert run_to_completion(gpu, second) == pytest.approx(1 + 10 * 0.001)
    assert second.cached == gpu.counts.cached_tokens == 120


def test_prefix_cache_matches_prefixes_and_evicts_least_recently_used():
    cache = PrefixCache(SIMPLE_PROFILE._replace(memory_tokens=40))
    texts = ["a" * 80, "b" * 40 + "a" * 40, "a" * 80, "c" * 80, "b" * 80]
    assert [cache.add(text) for text in texts] == [0, 0, 20, 0, 0]


def test_sequence_waits_when_memory_is_full():
    gpu = Engine(SIMPLE_PROFILE._replace(memory_tokens=250))
    for letter in "abc":
        gpu.add(make_sequence(100, 10, letter))
    gpu.run(2)
    assert (len(gpu.running), len(gpu.waiting)) == (2, 1)


@pytest.mark.parametrize(("acceptance_rate", "step_count"), [(0, 21), (0.5, 12), (1, 7)])
def test_speculation_trades_fewer_steps_for_longer_ones(acceptance_rate, step_count):
    gpu = Engine(SIMPLE_PROFILE._replace(per_context_token=0), draft_tokens=2)
    seconds = run_to_completion(gpu, Sequence("four" * 100, "four" * 22, acceptance_rate))
    fixed_seconds = 1 + 2 * DRAFT_STEP_SHARE
    expected = (fixed_seconds + 100 * 0.001) + step_count * (fixed_seconds + 0.1 + 2 * 0.001)
    assert (seconds, gpu.counts.generated_tokens) == pytest.approx((expected, 22))


def test_engines_share_a_gpu_only_while_both_are_busy():
    short, long = make_sequence(10, 5), make_sequence(10, 50)
    durations = [
        run_to_completion(Engine(SIMPLE_PROFILE), make_sequence(10, length)) for length in (5, 50)
    ]
    engines = [Engine(SIMPLE_PROFILE) for _ in range(3)]
    engines[0].add(short)
    engines[1].add(long)
    assert run_shared_gpu(engines, 2 * durations[0] - 0.01) == []
    assert run_shared_gpu(engines, durations[1] - durations[0]) == [short]
    assert run_shared_gpu(engines, 0.02) == [long]


CALLS = st.lists(st.tuples(st.integers(1, 9000), st.integers(1, 40)), min_size=1, max_size=8)


@given(CALLS, st.floats(0.7, 30))
def test_total_time_is_independent_of_slice_length(calls, slice_seconds):
    unsliced, sliced = Engine(SIMPLE_PROFILE), Engine(SIMPLE_PROFILE)
    expected = run_to_completion(
        unsliced, *(make_sequence(*call, str(n)) for n, call in enumerate(calls))
    )
    for n, call in enumerate(calls):
        sliced.add(make_sequence(*call, str(n)))
    used = 0
    while sliced.busy:
        used += slice_seconds - sliced.run(slice_seconds)[1]
    assert used == pytest.approx(expected)
    assert sliced.counts.generated_tokens == sum(output for _, output in calls)


@given(CALLS, st.floats(0, 300), st.sampled_from([0, 3]))
def test_aborted_calls_release_all_state(calls, seconds, draft_tokens):
    gpu = Engine(SIMPLE_PROFILE._replace(memory_tokens=12_000), draft_tokens)
    aborted = [make_sequence(*call, str(n)) for n, call in enumerate(calls)]
    for sequence in aborted:
        gpu.add(sequence)
    gpu.run(seconds)
    for sequence in aborted:
        gpu.abort(sequence)
    gpu.run(0)
    expected = run_to_completion(Engine(SIMPLE_PROFILE, draft_tokens), make_sequence(50, 60))
    assert run_to_completion(gpu, make_sequence(50, 60)) == pytest.approx(expected)


def run_judgment(model, record, response):
    """Return the judgment's score, generated token count and programs."""
    conversation, reply = model_cards.score_response(PROMPTS, record, response), None
    token_count, programs = 0, []
    while True:
        try:
            step = conversation.send(reply)
        except StopIteration as stop:
            return stop.value, token_count, programs
        if isinstance(step, str):
            programs.append(step)
            reply = FIXED_REPLY
        else:
            output = model.generate_output(step)
            token_count += count_tokens(output.text)
            reply = build_message(output)


PROMPTS = rever.load_rever_prompts("builtin")


def test_the_model_has_the_papers_lengths_and_tool_use():
    records = workloads.add_rubrics(workloads.make_batch(workloads.GRPO.resize(4), 0))
    model = Model()
    judgments = [
        run_judgment(model, record, text) for record in records for text in record["responses"]
    ]
    programs = [program for _, _, judgment_programs in judgments for program in judgment_programs]
    assert None not in [score for score, _, _ in judgments]
    assert median(token_count for _, token_count, _ in judgments) == pytest.approx(3100, rel=0.05)
    assert fmean(bool(judgment_programs) for _, _, judgment_programs in judgments) == pytest.approx(
        0.589, abs=0.04
    )
    assert fmean("10**6" in program for program in programs) == pytest.approx(0.291, abs=0.04)


def test_judge_is_deterministic_across_instances_and_varies_across_samples():
    record = {"prompt": "p", "rubrics": workloads.generate_typed_rubric(random.Random(1))}
    model = Model()
    first, second = (run_judgment(model, record, "a response") for _ in range(2))
    assert first == run_judgment(Model(), record, "a response") and first[1] != second[1]


def test_a_small_file_fills_a_workload_with_distinct_texts(tmp_path):
    path = tmp_path / "texts.jsonl"
    path.write_text('{"prompt": "p", "response": "a"}\n{"prompt": "q", "responses": ["b", "c"]}\n')
    records = workloads.make_batch(workloads.GRPO, 0, workloads.read_groups(path))
    responses = [text for record in records for text in record["responses"]]
    assert len(set(responses)) == 240 and {text[-1] for text in responses} == set("abc")
