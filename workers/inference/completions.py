"""The JSON of a chat completion, in the dialects of vLLM, SGLang and the gateways before them."""

import re
from dataclasses import dataclass
from typing import Any

from rubricd.protos import api_pb2 as api
from rubricd.workers.inference.errors import ContentFilterError, RetryableBackendError

Body = dict[str, Any]

# The finish reasons of vLLM and SGLang, of gateways, and of DeepSeek's API.
_ABORT_REASON = re.compile(r"abort|aborted|error|insufficient_system_resource")
# OpenAI's finish reason, and Gemini's.
_CONTENT_FILTER_REASON = re.compile(
    r"content_filter|SAFETY|RECITATION|BLOCKLIST|PROHIBITED_CONTENT|SPII"
)


@dataclass(frozen=True)
class Reply:
    """The first choice of a chat completion, under the same names for every server."""

    content: str
    reasoning: str
    tool_calls: list[Any]
    is_truncated: bool
    # For each generated token, its alternatives as {"token", "logprob"}. Empty unless asked for.
    top_logprobs: list[list[dict[str, Any]]]
    token_ids: list[int]
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # OpenAI's field for the text with which a model declines to follow a JSON schema.
    refusal: str = ""


def build_regex_fields(regex: str) -> Body:
    """Under vLLM's name and SGLang's. Each ignores the other's."""
    return {"structured_outputs": {"regex": regex}, "regex": regex}


def _join_text_parts(content: Any) -> str:
    """Some hosted reasoning models send a list of thinking parts and text parts."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    return str(content or "")


def parse_completion(completion: Any, replica_name: str) -> tuple[Reply, api.Usage]:
    """Raises `BackendError` if the server ended the generation, and not the model."""
    try:
        choice = completion["choices"][0]
        # LiteLLM reports a finish reason that it does not know as `stop`, and keeps the original.
        native_reason = (choice.get("provider_specific_fields") or {}).get("native_finish_reason")
        finish_reasons = str(choice.get("finish_reason")), str(native_reason)
        if any(map(_ABORT_REASON.fullmatch, finish_reasons)):
            raise RetryableBackendError(f"{replica_name} aborted the generation")
        if any(map(_CONTENT_FILTER_REASON.search, finish_reasons)):
            raise ContentFilterError(f"{replica_name} withheld its reply (content_filter)")
        message = choice["message"]
        tokens = (choice.get("logprobs") or {}).get("content") or []
        counts = completion.get("usage") or {}
        reply = Reply(
            content=_join_text_parts(message.get("content")),
            reasoning=str(message.get("reasoning") or message.get("reasoning_content") or ""),
            tool_calls=list(message.get("tool_calls") or []),
            is_truncated="length" in finish_reasons,
            top_logprobs=[token.get("top_logprobs") or [] for token in tokens],
            token_ids=choice.get("token_ids") or choice.get("response_token_ids") or [],
            prompt_tokens=counts.get("prompt_tokens") or 0,
            completion_tokens=counts.get("completion_tokens") or 0,
            refusal=str(message.get("refusal") or ""),
        )
        usage = api.Usage(
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
            cached_tokens=(counts.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
            model_calls=1,
        )
    except LookupError, TypeError, ValueError, AttributeError:
        message = f"{replica_name} sent a reply that is not a chat completion"
        raise RetryableBackendError(message) from None
    return reply, usage
