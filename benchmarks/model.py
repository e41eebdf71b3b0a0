"""Simulated model output. Its length depends only on the request, not on the client.

The medians, the share of judgments that call the tool, the share of programs that fail and the
size of a rubric are the ReVeR paper's. The spread of lengths, the number of calls and the judge's
noise are assumptions.
"""

import json
import math
import random
import zlib
from collections import Counter
from typing import Any, NamedTuple

from benchmarks.engine import CHARACTERS_PER_TOKEN
from benchmarks.workloads import generate_text, generate_typed_rubric
from tests.scripted import Call, format_rubric, format_tool_call, format_verdict, think

JUDGMENT_TOKENS = 3100
RUBRIC_TOKENS = 2000
# Log-normal lengths: one judgment in 35 exceeds 8,000 tokens.
LOG_LENGTH_STDDEV = 0.5
# Just below max_tokens, so that no output is truncated and resampled.
MAX_TURN_TOKENS = 8000
TOOL_RATE = 0.589
ANOTHER_CALL_RATE = 0.25
PROGRAM_FAILURE_RATE = 0.291
FLIP_RATE = 0.05

_THINKING = generate_text(random.Random(0), MAX_TURN_TOKENS * CHARACTERS_PER_TOKEN)


class Output(NamedTuple):
    content: str
    thinking: str = ""
    code: str | None = None

    @property
    def text(self) -> str:
        """The raw output, before the server's parsers split it."""
        if self.code is not None:
            return think(format_tool_call(self.code), self.thinking)
        return think(self.content, self.thinking) if self.thinking else self.content


class Model:
    def __init__(self, tool_calls: int | None = None) -> None:
        """If set, `tool_calls` is the number of tool calls in every judgment."""
        self._tool_calls = tool_calls
        self._sample_counts: Counter[tuple[int, int]] = Counter()

    def generate_output(self, body: dict[str, Any]) -> Output:
        call = Call(body, {})
        if call.role == "grader":
            rng = random.Random(_compute_seed(call.answer))
            return Output(json.dumps([rng.random() < 0.6 for _ in call.criteria]))
        if call.role == "judge":
            return self._generate_judge_output(call)
        rng = random.Random(_compute_seed(call.text))
        length = min(_sample_length(rng, RUBRIC_TOKENS), MAX_TURN_TOKENS)
        return _pad_thinking(Output(format_rubric(*generate_typed_rubric(rng))), length)

    def _generate_judge_output(self, call: Call) -> Output:
        seed = _compute_seed(call.answer)
        sample = self._sample_counts[seed, call.turn]  # a repeated judgment gets a new seed
        self._sample_counts[seed, call.turn] += 1
        rng = random.Random(seed + (sample << 32))
        total, call_count = _sample_length(rng, JUDGMENT_TOKENS), _sample_tool_call_count(rng)
        call_count = call_count if self._tool_calls is None else self._tool_calls
        fails = [rng.random() < PROGRAM_FAILURE_RATE for _ in range(3)]
        length = min(total // (call_count + 1), MAX_TURN_TOKENS)
        if call.turn < call_count and call.body.get("tools"):
            return _pad_thinking(
                Output("", code=generate_program(call.answer, fails[call.turn])), length
            )
        truth_rng = random.Random(seed ^ 1)
        scores = [_sample_score(criterion, truth_rng, rng) for criterion in call.criteria]
        return _pad_thinking(Output(format_verdict(*scores, explanation=_THINKING[:160])), length)


def generate_program(response: str, fails: bool = False) -> str:
    """Return a typical judge program, which embeds `response` and counts words and sentences."""
    literal = repr(response[:4000]).replace("<", r"\x3c")
    return (
        f"import re\ntext = {literal}\n"
        "print(len(text.split()), len(re.findall(r'[.!?]', text)))\n"
        + ("text.split()[10**6]\n" if fails else "")
    )


def _compute_seed(text: str) -> int:
    return zlib.crc32(text.strip().encode())


def _sample_length(rng: random.Random, median: int) -> int:
    return round(rng.lognormvariate(math.log(median), LOG_LENGTH_STDDEV))


def _sample_tool_call_count(rng: random.Random) -> int:
    quantile = rng.random()
    return sum(quantile < TOOL_RATE * ANOTHER_CALL_RATE**earlier for earlier in range(3))


def _sample_score(criterion: str, truth_rng: random.Random, noise_rng: random.Random) -> int:
    if criterion.endswith("[Hard Rule]"):
        return int((truth_rng.random() < 0.7) != (noise_rng.random() < FLIP_RATE))
    return min(max(round(truth_rng.uniform(30, 95) + noise_rng.gauss(0, 10)), 0), 100)


def _pad_thinking(output: Output, length: int) -> Output:
    """Pad the thinking of `output` to a total of `length` tokens."""
    padding_length = length * CHARACTERS_PER_TOKEN - len(output._replace(thinking=".").text)
    return output._replace(thinking=_THINKING[: max(padding_length, 0)] + ".")
