"""The metrics that plug-ins log, and the limit on the share of unscorable answers."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from statistics import fmean

from rubricd.rubrics.results import Result

# Has its own level, so that INFO records appear even if the root logger's level is WARNING.
log = logging.getLogger("rubricd.rewards")
log.setLevel(logging.INFO)

WINDOW_SIZE = 200
UNCLOSED_THINKING = "unclosed_thinking"

_HARD_RULES, _PRINCIPLES = "rubricd/hard_rule_pass_rate", "rubricd/principle_score"
_POSITIVE, _NEGATIVE = "rubricd/positive_item_pass_rate", "rubricd/negative_item_pass_rate"
_FAILED, _UNCLOSED = "rubricd/failure_share", "rubricd/unclosed_share"
_FORCED, _TRUNCATED = "rubricd/forced_verdict_share", "rubricd/truncated_share"
_WAIT = "rubricd/wait_seconds"
# Each flag is 1 if a rollout has the metric, and 0 if `pad_metrics` filled it in.
_PRESENCE_FLAGS = {
    _HARD_RULES: "rubricd/has_hard_rules",
    _PRINCIPLES: "rubricd/has_principles",
    _POSITIVE: "rubricd/has_positive_items",
    _NEGATIVE: "rubricd/has_negative_items",
}

Metrics = Mapping[str, float]


def compute_metrics(result: Result, wait_seconds: float) -> dict[str, float]:
    metrics = {
        _FAILED: float(result.status != "ok"),
        _UNCLOSED: float(_has_unclosed_thinking(result)),
        _FORCED: float(result.forced_verdict),
        _TRUNCATED: float(result.truncated),
    }
    item_scores = defaultdict(list)
    for judgment in result.judgments:
        points = judgment.points or 0
        if judgment.kind == "hard_rule":
            item_scores[_HARD_RULES].append(judgment.score)
        elif judgment.kind == "principle":
            item_scores[_PRINCIPLES].append(judgment.score)
        elif points > 0:
            item_scores[_POSITIVE].append(judgment.score)
        elif points < 0:  # such an item is met when the bad behaviour occurs
            item_scores[_NEGATIVE].append(1 - judgment.score)
    metrics |= {name: fmean(scores) for name, scores in item_scores.items()}
    return metrics | {_WAIT: wait_seconds}


def pad_metrics(metrics: Metrics) -> dict[str, float]:
    """For trainers that need the same keys, in the same order, from every rollout."""
    names = (*_PRESENCE_FLAGS, _FAILED, _UNCLOSED, _FORCED, _TRUNCATED, _WAIT)
    present = {flag: float(name in metrics) for name, flag in _PRESENCE_FLAGS.items()}
    return {name: metrics.get(name, 0.0) for name in names} | present


def unpad_metrics(metrics: Metrics) -> dict[str, float]:
    names = [name for name in pad_metrics({}) if name not in _PRESENCE_FLAGS.values()]
    return {
        name: metrics[name]
        for name in names
        if name not in _PRESENCE_FLAGS or metrics[_PRESENCE_FLAGS[name]]
    }


def average_metrics(rollouts: Iterable[Metrics]) -> dict[str, float]:
    """Averages each metric over the rollouts that have it."""
    columns = defaultdict(list)
    for metrics in rollouts:
        for name, value in metrics.items():
            columns[name].append(value)
    return {name: fmean(values) for name, values in sorted(columns.items())}


def has_zero_variance(scores: list[float | None]) -> bool:
    """`scores` are one group's, with None for each rollout that was not judged."""
    return len(scores) > 1 and None not in scores and len(set(scores)) == 1


def log_zero_variance_groups(rubric_keys: list[str]) -> None:
    if rubric_keys:
        log.warning("rubricd: groups with no spread, by rubric_key: %s", " ".join(rubric_keys))


class RewardMetrics:
    def __init__(self, max_unscorable_share: float) -> None:
        self._max_unscorable_share = max_unscorable_share
        self._has_warned = False
        # For each recently judged answer, its error code if it was unscorable, else None.
        self._error_codes: deque[str | None] = deque(maxlen=WINDOW_SIZE)
        self._unlogged_metrics: list[Metrics] = []

    def add(self, result: Result, metrics: Metrics) -> str | None:
        """Returns the reason to abort if `max_unscorable_share` is exceeded, else None."""
        self._unlogged_metrics.append(metrics)
        if len(self._unlogged_metrics) >= WINDOW_SIZE:
            self._log_averages()
        if result.status == "ok":
            self._error_codes.append(None)
        elif result.status == "unscorable" and result.error and not _has_unclosed_thinking(result):
            self._error_codes.append(result.error.code)
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "rubricd: an answer was unscorable (%s) and got reward 0: %s. Further ones "
                    "are counted in %s.",
                    result.error.code,
                    result.error.message,
                    _FAILED,
                )
            code_counts = Counter(filter(None, self._error_codes))
            if code_counts.total() / WINDOW_SIZE > self._max_unscorable_share:
                summary = ", ".join(f"{count} {code}" for code, count in code_counts.most_common())
                return (
                    f"{code_counts.total()} of the last {len(self._error_codes)} answers were "
                    f"unscorable ({summary}), and max_unscorable_share allows "
                    f"{self._max_unscorable_share:g} of {WINDOW_SIZE}. "
                    f"The latest: {result.error.message}"
                )
        return None

    def _log_averages(self) -> None:
        averages, self._unlogged_metrics = average_metrics(self._unlogged_metrics), []
        summary = " ".join(f"{name}={value:.4g}" for name, value in averages.items())
        log.info("last %d rollouts: %s", WINDOW_SIZE, summary)
        if averages[_UNCLOSED] == 1:
            log.warning(
                "rubricd: none of the last %d rollouts closed its thinking, so all got 0. Raise "
                "the limit on their length, or set thinking to false if they have no </think>.",
                WINDOW_SIZE,
            )


def _has_unclosed_thinking(result: Result) -> bool:
    return result.error is not None and result.error.code == UNCLOSED_THINKING
