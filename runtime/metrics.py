"""Every Prometheus metric. No label takes its value from a caller."""

import math

from prometheus_client import Counter, Gauge, Histogram

_SECONDS_BUCKETS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 900)
_SCORE_BUCKETS = [tenth / 10 for tenth in range(11)]

# The frontend.
WORKERS = Gauge("rubricd_workers", "Connected workers")
QUEUED = Gauge("rubricd_jobs_queued", "Jobs that wait for a slot", ["role"])
RUNNING = Gauge("rubricd_jobs_running", "Jobs on workers", ["role"])
SLOTS = Gauge("rubricd_slots", "Concurrent jobs that the workers accept", ["role"])
QUEUE_WAIT = Histogram(
    "rubricd_queue_wait_seconds", "From queueing to dispatch", ["role"], buckets=_SECONDS_BUCKETS
)
WORKER_DEATHS = Counter("rubricd_worker_deaths", "Workers lost without a drain")
RESULTS = Counter("rubricd_results", "Results by status and reason", ["status", "code"])
LATENCY = Histogram("rubricd_result_seconds", "From request to result", buckets=_SECONDS_BUCKETS)
SCORES = Histogram(
    "rubricd_normalized_score", "Normalized scores", ["judge", "judge_name"], buckets=_SCORE_BUCKETS
)
FORCED_VERDICTS = Counter(
    "rubricd_forced_verdicts", "Scores for which the judge's thinking was closed", ["judge"]
)
TRUNCATED_ANSWERS = Counter(
    "rubricd_truncated_answers", "Scores for which the judge saw only the answer's start", ["judge"]
)
RUBRICS = Counter("rubricd_rubrics", "Rubrics served, by source", ["source"])
STORE_ERRORS = Counter("rubricd_store_errors", "Failed attempts to use the rubric store")
ZERO_VARIANCE_SHARE = Gauge(
    "rubricd_zero_variance_share", "The share of recent groups whose rewards are all equal"
)
LENGTH_CORRELATION = Gauge(
    "rubricd_length_correlation", "The mean correlation of reward with length in recent groups"
)
for _gauge in (ZERO_VARIANCE_SHARE, LENGTH_CORRELATION):
    _gauge.set(math.nan)  # a worker serves them too, and 0 would be a plausible value
REWARD_LOG_WRITTEN = Counter("rubricd_reward_log_written", "Records written to the reward log")
REWARD_LOG_DROPPED = Counter(
    "rubricd_reward_log_dropped", "Records that the reward log lost, by reason", ["reason"]
)
REWARD_LOG_DELETED_FILES = Counter(
    "rubricd_reward_log_deleted_files", "Files of the reward log deleted to keep its size cap"
)

# The worker.
REPLICA_UP = Gauge("rubricd_replica_up", "1 if the replica accepts calls", ["replica"])
CALLS = Counter("rubricd_model_calls", "Model calls by outcome", ["replica", "outcome"])
CALL_SECONDS = Histogram(
    "rubricd_model_call_seconds",
    "Duration of answered calls",
    ["replica"],
    buckets=_SECONDS_BUCKETS,
)
TOKENS = Counter("rubricd_tokens", "Tokens: prompt, completion or cached", ["replica", "kind"])
EJECTIONS = Counter("rubricd_replica_ejections", "Times that a replica was ejected", ["replica"])
BY_REPLICA = (REPLICA_UP, EJECTIONS, CALLS, CALL_SECONDS, TOKENS)
RESAMPLES = Counter("rubricd_resamples", "Malformed model outputs", ["role"])
TOOL_CALLS = Counter("rubricd_tool_calls", "Tool calls: ok, failed or rejected", ["outcome"])
