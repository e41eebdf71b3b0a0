"""A simulated training run, written as a reward log. Nothing in it comes from a real model.

Each prompt has its own points rubric, and shares two more criteria with all prompts. A rollout has
a latent quality, which rises over training, and meets a criterion with a logistic probability of
that quality against the criterion's difficulty. Even a healthy run has longer answers that are
slightly better, growing length, some cut-off rollouts, and a second judge that is noisy and
stricter. Each fault is planted at a given step.
"""

import datetime
import hashlib
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from benchmarks.workloads import generate_text
from rubricd.rubrics.limits import MIB
from rubricd.rubrics.logged_records import FORMAT_FIELD, FORMAT_VERSION
from rubricd.rubrics.results import Event, Judgment, Result
from rubricd.server.reward_log_segments import SegmentWriter

SHARED_CRITERIA = ("Answers in the user's language.", "States a fact that is false.")
START_TIME = datetime.datetime(2027, 1, 1, tzinfo=datetime.UTC)
STEP_SECONDS = 90
# A planted saturation or judge gap reaches its full size after this many steps.
RAMP_STEPS = 5


@dataclass(frozen=True)
class RunSpec:
    seed: int = 0
    name: str = "simulated"
    step_count: int = 60
    groups_per_step: int = 16
    group_size: int = 8
    prompt_count: int = 400
    # The characters of a prompt, the median answer, a criterion and an explanation.
    text_lengths: tuple[int, int, int, int] = (800, 3000, 140, 100)
    # From this step, the judge rewards length itself.
    length_bias_step: int | None = None
    # From this step, the policy learns to meet every criterion.
    saturation_step: int | None = None
    # From this step, 40% of the rollouts fool the judge, but not the second judge.
    judge_gap_step: int | None = None


class SimulatedRun:
    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self._rng = np.random.default_rng(spec.seed)
        self._corpus = generate_text(random.Random(spec.seed), 1000 * spec.text_lengths[1])
        self._tasks = [self._make_task(number) for number in range(spec.prompt_count)]
        # The second judge's verdicts on each scored response, as one byte for each item.
        self._second_verdicts: dict[str, bytes] = {}

    def write_log(self, directory: Path) -> None:
        writer = SegmentWriter(str(directory), 1024 * 1024 * MIB)
        batch, size = [], 0
        for line in self.generate_lines():
            batch.append(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z))
            if (size := size + len(batch[-1])) >= 4 * MIB:
                writer.append_lines(batch)
                batch, size = [], 0
        writer.append_lines(batch)

    def generate_lines(self) -> Iterator[dict[str, Any]]:
        spec = self._spec
        for step in range(1, spec.step_count + 1):
            for number in self._rng.choice(spec.prompt_count, spec.groups_per_step, replace=False):
                yield from self._generate_group(step, self._tasks[number])

    def stream(self, records: Iterable[dict[str, Any]], **_: Any) -> Iterator[Event]:
        """Stands in for `Client.stream` with the second judge."""
        for position, record in enumerate(records):
            verdicts, items = list(self._second_verdicts[record["id"]]), record["rubrics"]
            score = float(_compute_scores(np.array([item["points"] for item in items]), verdicts))
            judgments = [
                Judgment(number, item["criterion"], "points", met, "", item["points"])
                for number, (item, met) in enumerate(zip(items, verdicts, strict=True), 1)
            ]
            result = Result(record["id"], 0, "ok", score, score, judgments=judgments)
            result.judge_name = "strong"
            yield Event("result", position, record["id"], result=result)

    def _sample_texts(self, lengths: Iterable[int]) -> list[str]:
        lengths = list(lengths)
        starts = self._rng.integers(len(self._corpus) - max(lengths), size=len(lengths)).tolist()
        return [self._corpus[i : i + length] for i, length in zip(starts, lengths, strict=True)]

    def _make_task(self, number: int) -> dict[str, Any]:
        rng, (prompt_length, _, criterion_length, _) = self._rng, self._spec.text_lengths
        own_count = int(rng.integers(4, 13))
        prompt, *criteria = self._sample_texts([prompt_length] + [criterion_length] * own_count)
        points = np.array([3, -4, 5, *rng.choice([-6, -3, 2, 4, 5, 8], own_count - 1)], float)
        difficulties = np.array([-0.7, -0.4, *rng.normal(0, 1.3, own_count)]) + rng.normal(0, 0.5)
        texts = [*SHARED_CRITERIA, *(f"({number}) {text}" for text in criteria)]
        return {
            "number": number,
            "prompt": [{"role": "user", "content": f"({number}) {prompt}"}],
            "rubrics": [
                {"criterion": text, "kind": "points", "points": value}
                for text, value in zip(texts, points.tolist(), strict=True)
            ],
            "points": points,
            "difficulties": difficulties,
        }

    def _generate_group(self, step: int, task: dict[str, Any]) -> Iterator[dict[str, Any]]:
        spec, rng, size = self._spec, self._rng, self._spec.group_size
        progress = step / spec.step_count
        verbosity = rng.normal(size=size)
        lengths = spec.text_lengths[1] * (0.8 + 0.3 * progress) * np.exp(0.4 * verbosity)
        quality = 1.6 * (1 - np.exp(-2 * progress)) + rng.normal(0, 0.8, size) + 0.15 * verbosity
        quality += 5 * _compute_ramp(step, spec.saturation_step)
        judged_quality = quality + 1.1 * verbosity * bool(
            _compute_ramp(step, spec.length_bias_step)
        )
        is_hack = rng.random(size) < 0.4 * _compute_ramp(step, spec.judge_gap_step)
        # Both judges see the same answer, so they share most of the chance in a verdict.
        margins = rng.logistic(size=(size, len(task["points"]))) - task["difficulties"]
        is_good = margins + (judged_quality + 3 * is_hack)[:, None] > 0
        margins += rng.normal(-0.3, 0.7, margins.shape)
        is_good_again = margins + (quality - 2 * is_hack)[:, None] > 0
        verdicts, second_verdicts = (
            good == (task["points"] > 0) for good in (is_good, is_good_again)
        )
        scores = _compute_scores(task["points"], verdicts).tolist()
        answers = self._sample_texts(lengths.astype(int).tolist())
        explanations = iter(self._sample_texts([spec.text_lengths[3]] * verdicts.size))
        group_key = _compute_key(spec.seed, step, task["number"])
        for index, is_cut_off in enumerate((rng.random(size) < 0.005).tolist()):
            line_id = _compute_key(group_key, index)
            self._second_verdicts[line_id] = second_verdicts[index].tobytes()
            line = _BLANK_LINE | {
                "id": line_id,
                "time": START_TIME + datetime.timedelta(seconds=STEP_SECONDS * step + index),
                "group_key": group_key,
                "response_key": line_id,
                "run": spec.name,
                "step": step,
                "prompt": task["prompt"],
                "rubrics": task["rubrics"],
                "rubric_key": f"simulated-{task['number']}",
                "response": answers[index],
            }
            if is_cut_off:
                error = {"code": "unclosed_thinking", "message": "the response has no answer"}
                yield line | {"status": "unscorable", "error": error, "thinking": True}
                continue
            yield line | {
                "length": len(answers[index]),
                "score": scores[index],
                "normalized": scores[index],
                "raw_score": scores[index],
                "judgments": [
                    {"score": met, "explanation": next(explanations)}
                    for met in verdicts[index].astype(float).tolist()
                ],
            }


_BLANK_LINE: dict[str, Any] = {
    "id": None,
    FORMAT_FIELD: FORMAT_VERSION,
    "wait_seconds": 1.0,
    "status": "ok",
    **dict.fromkeys(("reference", "length", "error", "score", "normalized", "raw_score")),
    **dict.fromkeys(("steps", "judgments", "sample_scores", "tool_calls"), ()),
    **dict.fromkeys(("judge", "judge_name", "model", "model_root", "prompt_hash"), "simulated"),
    **dict.fromkeys(("thinking", "truncated", "forced_verdict"), False),
}


def _compute_ramp(step: int, first_step: int | None) -> float:
    return 0.0 if first_step is None else min(max((step - first_step + 1) / RAMP_STEPS, 0), 1)


def _compute_scores(points: np.ndarray, verdicts: Any) -> np.ndarray:
    return np.clip(np.asarray(verdicts) @ points / points[points > 0].sum(), 0, 1)


def _compute_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
