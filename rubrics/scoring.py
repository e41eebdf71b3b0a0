"""From item scores to a response's result. A rubric's kind fixes how."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.items import Items
from rubricd.rubrics.judge_identity import JudgeIdentity

# The protocol that reproduces OnePO, which gives 0 under a rubric with no positive points.
ONEPO = "onepo"


class Score(NamedTuple):
    score: float
    normalized: float
    raw_score: float | None = None


def compute_mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def compute_score(items: Items, outcome: queue.Outcome) -> Score:
    pairs = list(zip(items, outcome.scores, strict=True))
    if items[0].kind == api.KIND_POINTS:
        positive_points = math.fsum(item.points for item in items if item.points > 0)
        earned = math.fsum(item.points for item, met in pairs if met)
        if positive_points:
            raw = earned / positive_points
            return Score(_clip(raw), _clip(raw), raw)
        if outcome.model.protocol == ONEPO:
            return Score(0.0, 0.0, 0.0)
        kept_share = 1 - earned / math.fsum(item.points for item in items)
        return Score(kept_share, kept_share, 0.0)
    rules = [value for item, value in pairs if item.kind == api.KIND_HARD_RULE]
    principles = [value for item, value in pairs if item.kind == api.KIND_PRINCIPLE]
    total = sum(rules) + (compute_mean(principles) / 101 if principles else 0.0)
    return Score(total, total / (len(rules) + (100 / 101 if principles else 0)))


def get_judge_identity(model: queue.Model) -> JudgeIdentity:
    return JudgeIdentity(model.protocol, model.name, model.root, model.prompt)


def _clip(value: float) -> float:
    return min(max(value, 0.0), 1.0)


class ResultBuilder:
    """Builds the results of the responses that share one rubric."""

    def __init__(self, rubric: api.Rubric) -> None:
        self._key = rubric.key
        self._items = list(rubric.items)
        self._templates = [
            api.Judgment(
                rubric_id=number,
                criterion=item.criterion,
                kind=item.kind,
                points=item.points if item.HasField("points") else None,
            )
            for number, item in enumerate(self._items, 1)
        ]

    def build_judgments(
        self, scores: Sequence[float], explanations: Sequence[str]
    ) -> list[api.Judgment]:
        judgments = []
        for i, template in enumerate(self._templates):
            explanation = explanations[i] if explanations else ""
            judgment = api.Judgment(score=scores[i], explanation=explanation)
            judgment.MergeFrom(template)
            judgments.append(judgment)
        return judgments

    def build_result(self, index: int, outcomes: Sequence[queue.Outcome]) -> api.Result:
        """One outcome for each sample. The score is their mean, so it needs all of them."""
        valid = [outcome for outcome in outcomes if outcome.status == api.STATUS_OK]
        # An outage outranks a bad text, so that it never poses as a bad answer.
        worst = max(outcomes, key=lambda outcome: outcome.status)
        result = api.Result(
            index=index,
            status=worst.status,
            rubric_key=self._key,
            valid_samples=len(valid),
            judge=worst.model.protocol,
            model=worst.model.name,
            model_root=worst.model.root,
            prompt_hash=worst.model.prompt,
            judge_name=worst.model.judge_name,
            truncated=worst.truncated,
            forced_verdict=any(outcome.forced_verdict for outcome in valid),
        )
        if worst.status == api.STATUS_OK:
            self._add_means(result, valid)
        else:
            result.error.CopyFrom(worst.error)
        for sample, outcome in enumerate(outcomes):
            add_usage(result.usage, outcome.usage)
            for call in outcome.tool_calls:
                result.tool_calls.add(index=index, sample=sample).MergeFrom(call)
            if len(outcomes) > 1:
                result.samples.append(self._build_sample(outcome))
        return result

    def _add_means(self, result: api.Result, valid: Sequence[queue.Outcome]) -> None:
        scores = [compute_score(self._items, outcome) for outcome in valid]
        by_item = [
            compute_mean(column)
            for column in zip(*(sample.scores for sample in valid), strict=True)
        ]
        result.score = compute_mean([sample.score for sample in scores])
        result.normalized = compute_mean([sample.normalized for sample in scores])
        result.judgments.extend(self.build_judgments(by_item, valid[0].explanations))
        if raw := [sample.raw_score for sample in scores if sample.raw_score is not None]:
            result.raw_score = compute_mean(raw)
            result.training_reward = compute_mean([_clip(value) for value in raw])
            result.criteria_met.extend(share >= 0.5 for share in by_item)

    def _build_sample(self, outcome: queue.Outcome) -> api.Sample:
        if outcome.status != api.STATUS_OK:
            return api.Sample(status=outcome.status, error=outcome.error)
        return api.Sample(
            status=outcome.status,
            judgments=self.build_judgments(outcome.scores, outcome.explanations),
            **compute_score(self._items, outcome)._asdict(),
        )


def add_usage(total: api.Usage, more: api.Usage) -> None:
    total.prompt_tokens += more.prompt_tokens
    total.completion_tokens += more.completion_tokens
    total.cached_tokens += more.cached_tokens
    total.model_calls += more.model_calls
