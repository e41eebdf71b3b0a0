"""The limits on a request, which the client and the frontend both apply."""

from collections.abc import Sequence

from rubricd.protos import api_pb2 as api
from rubricd.rubrics.errors import UnscorableError

MIB = 1 << 20
MAX_MESSAGE_BYTES = 64 * MIB
MAX_PROMPT_BYTES = 4 * MIB
MAX_RESPONSE_BYTES = 4 * MIB
MAX_RUBRIC_BYTES = MIB // 4
MAX_RUBRIC_ITEMS = 500
# The bounds on abs(points) for nonzero points, so that no ratio of points overflows.
MIN_POINTS, MAX_POINTS = 1e-9, 1e9
MAX_RESPONSES = 4096
MAX_SAMPLES = 64
# Responses times samples, in one request.
MAX_JUDGMENTS = 16384
MAX_ID_LENGTH = 256

# The frontend's approximate memory use per request and per job, in bytes, excluding text.
REQUEST_OVERHEAD = 8192
JOB_OVERHEAD = 2048
# The approximate mean number of samples per response in adaptive ranking.
RANKING_SAMPLES = 3

Request = api.ScoreRequest | api.RubricRequest


def estimate_request_cost(request: Request) -> int:
    """Returns the bytes of a stream's flow-control window that `request` uses while in flight."""
    total = request.ByteSize() + REQUEST_OVERHEAD
    if isinstance(request, api.ScoreRequest):
        sample_count = request.samples or (RANKING_SAMPLES if request.goal else 1)
        job_count = len(request.responses) * min(max(sample_count, 1), MAX_SAMPLES)
        # Every result repeats the criteria, and is buffered until the caller reads it.
        total += job_count * (JOB_OVERHEAD + sum(item.ByteSize() for item in request.rubric))
    return total


def count_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def measure_response(steps: Sequence[api.Message], text: str) -> int:
    """Returns the size that is compared with MAX_RESPONSE_BYTES."""
    return count_bytes(text) + sum(step.ByteSize() + 4 for step in steps)


def check_size(name: str, byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise UnscorableError(
            "too_long", f"the {name} has {byte_count:,} bytes; the limit is {max_bytes:,}"
        )
