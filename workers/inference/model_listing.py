"""What a server's /models says about the models that it serves."""

import textwrap
from typing import Any

import orjson

from rubricd.workers.inference.errors import MisconfiguredBackendError

ModelEntry = dict[str, Any]

# The `owned_by` values with which inference engines list their models.
ENGINE_OWNERS = ("vllm", "sglang", "llamacpp")


def parse_model_listing(listing: bytes | None) -> dict[str, ModelEntry] | None:
    """Returns the entries of a /models reply by id, or None if it has another form."""
    try:
        return {str(entry["id"]): dict(entry) for entry in orjson.loads(listing or b"")["data"]}
    except KeyError, TypeError, ValueError:
        return None


def is_engine_entry(entry: ModelEntry) -> bool:
    return entry.get("owned_by") in ENGINE_OWNERS or "max_model_len" in entry


def select_model_entry(
    entries: dict[str, ModelEntry] | None, requested_model: str | None, replica_name: str
) -> ModelEntry:
    """Raises `MisconfiguredBackendError` unless `entries` identify one model."""
    if entries is None:
        raise MisconfiguredBackendError(f"{replica_name} is not an OpenAI-compatible server")
    if requested_model in entries:
        return entries[requested_model]
    if requested_model is None and len(entries) == 1:
        return entries.popitem()[1]
    listed = textwrap.shorten(", ".join(entries), 400, placeholder=" ...") or "no model"
    if requested_model:
        raise MisconfiguredBackendError(f"{replica_name} serves {listed}, not {requested_model}")
    raise MisconfiguredBackendError(
        f"{replica_name} serves {listed}; name one with --rubric-model, --judge-model "
        "or --grader-model, or with `model` in --config"
    )
