"""A timing model of one GPU: continuous batching, chunked prefill and a prefix cache.

It has no clock and no I/O. `run` gives it GPU time, and it returns the sequences that finished.
Speculative decoding and a shared GPU are scenarios for routing. Their constants are assumptions,
so they say nothing about a speed-up.
"""

import heapq
import itertools
import math
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import NamedTuple

CHARACTERS_PER_TOKEN = 4
# vLLM's defaults on an H100.
TOKENS_PER_STEP = 8192
MAX_SEQUENCES = 1024
# Drafting one token for the whole batch costs this share of `Profile.per_step`.
DRAFT_STEP_SHARE = 0.15


class Profile(NamedTuple):
    """One model on one GPU. A step costs the sum of the first four, in seconds."""

    per_step: float
    per_sequence: float
    per_context_token: float
    per_prompt_token: float
    # KV cache capacity, fixed state per sequence and prefix cache block size, in tokens.
    memory_tokens: int
    state_tokens: int
    block_tokens: int


# Estimated from memory traffic at 3 TB/s. At batch 1 it gives the published 212 tokens a second.
QWEN35_4B = Profile(4.7e-3, 3.4e-5, 1.1e-8, 1 / 55_000, 1_800_000, 1500, 576)
# A line through the published 136, 2,928 and 7,719 tokens a second at batches 1, 32 and 256.
QWEN3_8B = Profile(7.25e-3, 1.01e-4, 0, 1 / 35_000, 375_000, 0, 16)


def count_tokens(text: str) -> int:
    return -(-len(text) // CHARACTERS_PER_TOKEN)


@dataclass(eq=False)
class Sequence:
    prompt: str
    output: str
    # The probability that a draft token is accepted if all earlier ones of its step were.
    acceptance_rate: float = 0.75
    cached: int = 0
    pending_prefill_tokens: int = 0
    # The step that generated the first output token.
    first_step: int | None = None
    # The mean for each later step.
    tokens_per_step: float = 1


@dataclass
class Counts:
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: float = 0
    drafts: int = 0
    accepted_tokens: float = 0


class PrefixCache:
    def __init__(self, profile: Profile) -> None:
        self._block_tokens = profile.block_tokens
        self._max_blocks = profile.memory_tokens // profile.block_tokens
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def add(self, text: str) -> int:
        """Cache the complete blocks of `text`. Return the number of tokens already cached."""
        size = self._block_tokens * CHARACTERS_PER_TOKEN
        key = hit_count = 0
        for index in range(len(text) // size):
            key = hash((key, text[index * size : (index + 1) * size]))
            if hit_count == index and key in self._blocks:
                hit_count += 1
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)
        return hit_count * self._block_tokens


class Engine:
    """A FIFO scheduler. A sequence is admitted only if it fits in full, so none is evicted."""

    def __init__(self, profile: Profile, draft_tokens: int = 0) -> None:
        """With `draft_tokens`, each step drafts and verifies that many tokens per sequence."""
        self.profile = profile
        self._draft_tokens = draft_tokens
        self.counts = Counts()
        self.waiting: deque[Sequence] = deque()
        self.running: set[Sequence] = set()
        self._cache = PrefixCache(profile)
        self._prefilling: deque[Sequence] = deque()
        self._last_steps: list[tuple[int, int, Sequence]] = []
        self._order = itertools.count()
        self._decoding_count = 0
        self._tokens_per_step = 0.0
        self._context_tokens = 0.0
        self._reserved_tokens = 0
        # The time left in the current step, and the sequences whose prefill it completes.
        self._remaining_step_seconds: float | None = None
        self._prefill_completing: list[Sequence] = []

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release_sequence(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def run(self, seconds: float) -> tuple[list[Sequence], float]:
        """Simulate up to `seconds`. Return the finished sequences and the unused seconds."""
        finished: list[Sequence] = []
        while self.busy:
            if self._remaining_step_seconds is None:
                self._remaining_step_seconds = self._begin_step()
            if self._remaining_step_seconds > seconds:
                self._remaining_step_seconds -= seconds
                return finished, 0
            seconds, self._remaining_step_seconds = seconds - self._remaining_step_seconds, None
            finished += self._end_step()
        self._remaining_step_seconds = None
        return finished, seconds

    def format_metrics(self, model_name: str = "judge") -> str:
        """Return the lines of vLLM's /metrics that a worker reads."""
        values = {
            "num_requests_running": len(self.running),
            "num_requests_waiting": len(self.waiting),
            "iteration_tokens_total_count": self.counts.steps,
            "prompt_tokens_total": self.counts.prompt_tokens,
            "prompt_tokens_cached_total": self.counts.cached_tokens,
            "generation_tokens_total": self.counts.generated_tokens,
        }
        if self._draft_tokens:
            values["spec_decode_num_drafts_total"] = self.counts.drafts
            values["spec_decode_num_accepted_tokens_total"] = self.counts.accepted_tokens
        labels = f'{{engine="0",model_name="{model_name}"}}'
        return "".join(f"vllm:{name}{labels} {value:.1f}\n" for name, value in values.items())

    def _begin_step(self) -> float:
        verified_tokens = self._draft_tokens * self._decoding_count
        budget = remaining_budget = max(TOKENS_PER_STEP - self._decoding_count - verified_tokens, 0)
        while remaining_budget and (self._prefilling or self._admit_sequence()):
            sequence = self._prefilling[0]
            chunk = min(remaining_budget, sequence.pending_prefill_tokens)
            remaining_budget -= chunk
            sequence.pending_prefill_tokens -= chunk
            if not sequence.pending_prefill_tokens:
                self._prefill_completing.append(self._prefilling.popleft())
        profile = self.profile
        return (
            profile.per_step * (1 + DRAFT_STEP_SHARE * self._draft_tokens)
            + profile.per_sequence * self._decoding_count
            + profile.per_context_token * self._context_tokens
            + profile.per_prompt_token * (budget - remaining_budget + verified_tokens)
        )

    def _end_step(self) -> list[Sequence]:
        counts = self.counts
        counts.steps += 1
        new_tokens = self._tokens_per_step
        if self._draft_tokens:
            counts.drafts += self._decoding_count
            counts.accepted_tokens += max(new_tokens - self._decoding_count, 0)
        for sequence in self._prefill_completing:
            if sequence in self.running:
                sequence.first_step = counts.steps
                last_step = counts.steps + self._plan_decoding(sequence)
                heapq.heappush(self._last_steps, (last_step, next(self._order), sequence))
                self._decoding_count += 1
                self._tokens_per_step += sequence.tokens_per_step
                new_tokens += 1
                self._context_tokens += count_tokens(sequence.prompt)
                counts.prompt_tokens += count_tokens(sequence.prompt)
                counts.cached_tokens += sequence.cached
        self._prefill_completing.clear()
        self._context_tokens += new_tokens
        counts.generated_tokens += new_tokens
        finished = []
        while self._last_steps and self._last_steps[0][0] <= counts.steps:
            sequence = heapq.heappop(self._last_steps)[2]
            if sequence in self.running:
                self._release_sequence(sequence)
                self._cache.add(sequence.prompt + sequence.output)
                finished.append(sequence)
        return finished

    def _plan_decoding(self, sequence: Sequence) -> int:
        """Set `sequence.tokens_per_step`. Return the number of steps after its first token."""
        token_count = count_tokens(sequence.output) - 1
        expected_tokens = sum(sequence.acceptance_rate**n for n in range(self._draft_tokens + 1))
        step_count = math.ceil(token_count / expected_tokens)
        sequence.tokens_per_step = token_count / step_count if step_count > 0 else 1
        return step_count

    def _admit_sequence(self) -> bool:
        if not self.waiting or len(self.running) >= MAX_SEQUENCES:
            return False
        required_tokens = self._get_memory_tokens(self.waiting[0])
        if self.running and self._reserved_tokens + required_tokens > self.profile.memory_tokens:
            return False
        sequence = self.waiting.popleft()
        self._reserved_tokens += required_tokens
        # The last prompt token is always computed, because it produces the first output token.
        sequence.cached = min(self._cache.add(sequence.prompt), count_tokens(sequence.prompt) - 1)
        sequence.pending_prefill_tokens = count_tokens(sequence.prompt) - sequence.cached
        self.running.add(sequence)
        self._prefilling.append(sequence)
        return True

    def _release_sequence(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._reserved_tokens -= self._get_memory_tokens(sequence)
        if sequence.first_step is not None:
            self._decoding_count -= 1
            self._tokens_per_step -= sequence.tokens_per_step
            later_tokens = (self.counts.steps - sequence.first_step) * sequence.tokens_per_step
            self._context_tokens -= count_tokens(sequence.prompt) + 1 + later_tokens
        elif sequence in self._prefilling:
            self._prefilling.remove(sequence)

    def _get_memory_tokens(self, sequence: Sequence) -> int:
        return (
            count_tokens(sequence.prompt)
            + count_tokens(sequence.output)
            + self.profile.state_tokens
        )


def run_shared_gpu(engines: list[Engine], seconds: float) -> list[Sequence]:
    """Time-slice `seconds` equally between the busy `engines`. Return the finished sequences."""
    finished: list[Sequence] = []
    while seconds and (busy_engines := [engine for engine in engines if engine.busy]):
        share, seconds = seconds / len(busy_engines), 0
        for engine in busy_engines:
            sequences, unused_seconds = engine.run(share)
            finished += sequences
            seconds += unused_seconds
    return finished
