"""Handles `ImportRubrics`: validates every rubric, and then stores them in one transaction."""

import asyncio

from rubricd.protos import api_pb2 as api
from rubricd.rubrics.errors import InvalidError, StatusError
from rubricd.rubrics.stored_rubrics import MAX_IMPORT_COUNT, validate_stored_rubric
from rubricd.server.store.async_store import AsyncStore
from rubricd.server.store.sql_store import compute_prompt_key


async def import_rubrics(
    store: AsyncStore, namespace: str, request: api.ImportRubricsRequest
) -> api.ImportRubricsReply:
    """Raises `StatusError`."""
    rubrics = await asyncio.to_thread(_validate_rubrics, namespace, request)
    return await store.call_with_retry(
        store.store.import_rubrics, namespace, rubrics, request.replace
    )


def _validate_rubrics(
    namespace: str, request: api.ImportRubricsRequest
) -> dict[str, api.StoredRubric]:
    """Returns the rubrics by prompt key, in the order of `request.rubrics`."""
    if (count := len(request.rubrics)) > MAX_IMPORT_COUNT:
        problem = f"has {count:,} elements; the limit is {MAX_IMPORT_COUNT:,}"
        raise InvalidError("rubrics", problem)
    rubrics: dict[str, api.StoredRubric] = {}
    for index, stored in enumerate(request.rubrics):
        try:
            validated = validate_stored_rubric(stored.messages, stored.rubric.items)
        except StatusError as error:
            raise InvalidError(f"rubrics[{index}]", f"is invalid: {error}") from None
        if (key := compute_prompt_key(namespace, validated.messages)) in rubrics:
            problem = f"has the same prompt as rubrics[{list(rubrics).index(key)}]"
            raise InvalidError(f"rubrics[{index}]", problem)
        rubrics[key] = validated
    return rubrics
