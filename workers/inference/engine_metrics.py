"""What a model server's /metrics says about its engine, under vLLM's names or SGLang's."""

import re
from collections import Counter
from typing import NamedTuple

_FIELDS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:iteration_tokens_total_count": "steps",
    "vllm:generation_tokens_total": "generated",
    "vllm:prompt_tokens_total": "prefilled",
    "vllm:prompt_tokens_cached_total": "cached",  # these are among the line above
    "vllm:spec_decode_num_drafts_total": "drafts",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted",
    "sglang:num_running_reqs": "running",
    "sglang:num_queue_reqs": "waiting",
    "sglang:cuda_graph_passes_total": "steps",
    # Not sglang:generation_tokens_total, which moves only when a request ends.
    "sglang:realtime_tokens_total": "by mode",
}
_MODES = {"decode": "generated", "prefill_compute": "prefilled"}
# The page has hundreds of lines, and a full parser would take milliseconds over each reading.
_SAMPLE = re.compile(rf"\n({'|'.join(_FIELDS)})(?:\{{(.*)\}})? (\S+)")
_MODE = re.compile(r'\bmode="(\w+)"')
# SGLang repeats a gauge for each priority, and for each shard of one engine if asked to.
_REPEAT = re.compile(r'\bpriority="[^"]|\bpp_rank="[1-9]')
_SHARD = re.compile(r'\btp_rank="[1-9]')


class EngineCounters(NamedTuple):
    """Done since the server started."""

    steps: float
    generated: float
    prefilled: float
    # Speculative decoding makes one draft per sequence and step. `accepted` counts their tokens.
    drafts: float = 0
    accepted: float = 0


class MetricsSnapshot(NamedTuple):
    running: float
    waiting: float
    # How many data-parallel engines answer at this address. The other fields are their sums.
    engines: int
    work: EngineCounters | None

    @property
    def requests(self) -> float:
        return self.running + self.waiting


def parse_metrics(page: str) -> MetricsSnapshot | None:
    """None if the page does not say how many requests are running."""
    sums: dict[str, float] = {}
    series: Counter[str] = Counter()
    for name, labels, text in _SAMPLE.findall(f"\n{page}"):
        field = _FIELDS[name]
        if mode := _MODE.search(labels) if field == "by mode" else None:
            field = _MODES.get(mode[1], field)
        if _REPEAT.search(labels) or (_SHARD.search(labels) and "dp_rank=" not in labels):
            continue
        try:
            value = float(text)
        except ValueError:
            return None
        if not 0 <= value < 2**63:
            return None
        sums[field] = sums.get(field, 0) + value
        series[field] += 1
    if "running" not in sums:
        return None
    work = None
    if "steps" in sums and "generated" in sums:
        prefilled = sums.get("prefilled", 0) - sums.get("cached", 0)
        speculation = sums.get("drafts", 0), sums.get("accepted", 0)
        work = EngineCounters(sums["steps"], sums["generated"], prefilled, *speculation)
    return MetricsSnapshot(sums["running"], sums.get("waiting", 0), series["running"], work)
