"""Recent outcomes, so that a resent request does not repeat finished jobs."""

from collections.abc import MutableMapping

import cachetools

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue

# How long the jobs and outcomes of a disconnected stream are kept for a resend.
RESEND_SECONDS = 30.0
# How long the valid samples of an incomplete response are kept. Plug-ins retry for this long.
PARTIAL_TTL_SECONDS = 600.0
MAX_CACHE_BYTES = 24 << 20


class OutcomeCache:
    def __init__(self) -> None:
        # Any outcome may be lost in transit, so all are cached, by request id and job key.
        self._outcomes_by_request: MutableMapping[tuple[str, bytes], bytes] = cachetools.TTLCache(
            MAX_CACHE_BYTES, RESEND_SECONDS, getsizeof=_estimate_size
        )
        # A retry has a new request id, so these are cached by job key and removed on use.
        self._partial_outcomes: MutableMapping[bytes, bytes] = cachetools.TTLCache(
            MAX_CACHE_BYTES, PARTIAL_TTL_SECONDS, getsizeof=_estimate_size
        )

    def add_outcome(self, request_id: str, key: bytes, outcome: queue.Outcome) -> None:
        if request_id and outcome.status in (api.STATUS_OK, api.STATUS_UNSCORABLE):
            data = outcome.SerializeToString()
            if len(data) < MAX_CACHE_BYTES // 2:
                self._outcomes_by_request[request_id, key] = data

    def add_partial_outcome(self, key: bytes, outcome: queue.Outcome) -> None:
        """Caches a sample of a response that has no score because of an outage or a deadline."""
        if outcome.status == api.STATUS_OK and outcome.ByteSize() < MAX_CACHE_BYTES // 2:
            self._partial_outcomes[key] = outcome.SerializeToString()

    def find_outcome(
        self, request_id: str, key: bytes, model: queue.Model | None
    ) -> queue.Outcome | None:
        """Returns the cached outcome for `key`, only if the current judge `model` produced it."""
        data = self._partial_outcomes.pop(key, None) or self._outcomes_by_request.get(
            (request_id, key)
        )
        outcome = queue.Outcome.FromString(data) if data else None
        return outcome if outcome and outcome.model == model else None


def _estimate_size(data: bytes) -> int:
    return len(data) + 500
