"""Request validation and response bodies for each server dialect."""

import math
import time
import uuid

from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from tests.scripted import tokens
from tests.scripted.checks import make_call_id_prefix
from tests.scripted.parsers import parse_output
from tests.scripted.script import Cut, Fail, Finish, YesProbability

# The message fields from which the chat template reads earlier thinking.
THINKING_FIELDS = {
    "0.33": ("reasoning", "reasoning_content"),
    "0.18": ("reasoning",),
    "sglang": ("reasoning_content",),
}
# The fields of OpenAI's Chat Completions request, as its own client lists them.
STANDARD_FIELDS = {*CompletionCreateParamsBase.__annotations__, "stream"}
ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 503: "ServiceUnavailableError"}


def build_error_body(failure, settings):
    error = {
        "message": failure.message,
        "type": ERROR_TYPES.get(failure.status, "InternalServerError"),
        "param": failure.param,
        "code": failure.code or failure.status,
    }
    return {"error": error} if settings.is_vllm else {"object": "error", **error}


def validate_request(body, settings):
    """Return the HTTP 400 failure for an invalid `body`, or None."""
    if settings.hosted and (unknown := sorted(body.keys() - STANDARD_FIELDS)):
        return Fail(400, f"Unrecognized request argument supplied: {', '.join(unknown)}")
    for name in body.keys() & settings.unsupported_fields:
        message = f"Unsupported parameter: '{name}' is not supported with this model."
        return Fail(400, message, name, code="unsupported_parameter")
    if body.get("tools") == [] and settings.dialect == "0.33":
        return Fail(400, "`tools` must not be an empty array.", "tools")
    if body.get("tools") and settings.is_vllm and not settings.tool_parser:
        flags = "--enable-auto-tool-choice and --tool-call-parser"
        return Fail(400, f'"auto" tool choice requires {flags} to be set')
    if not settings.constraints and ("regex" in body or "structured_outputs" in body):
        return Fail(400, "Unrecognized request arguments supplied: regex, structured_outputs")
    history = [call for message in body["messages"] for call in message.get("tool_calls") or []]
    if settings.dialect != "0.33" and None in map(tokens.parse_arguments, history):
        return Fail(400, "Expecting value: line 1 column 1 (char 0)")
    return None


def get_token_limit(body):
    return body.get("max_completion_tokens") or body.get("max_tokens") or 0


def check_context_length(prompt_length, max_tokens, max_model_len, settings):
    """Return an HTTP 400 failure if the prompt and `max_tokens` exceed `max_model_len`."""
    if settings.dialect == "0.33":
        max_tokens = 0  # vLLM 0.33 clamps max_tokens instead of rejecting the request
    if prompt_length < max_model_len and prompt_length + max_tokens <= max_model_len:
        return None
    if settings.hosted:
        message = "Your input exceeds the context window of this model."
        return Fail(400, message, "messages", code="context_length_exceeded")
    if settings.is_vllm:
        min_input_tokens = min(prompt_length, max_model_len - max_tokens + 1)
        message = (
            f"This model's maximum context length is {max_model_len} tokens. However, you "
            f"requested {max_tokens} output tokens and your prompt contains at least "
            f"{min_input_tokens} input tokens, for a total of at least "
            f"{min_input_tokens + max_tokens} tokens. Please reduce the length of the input "
            "prompt or the number of requested output tokens."
        )
        return Fail(400, message, "input_tokens")
    if prompt_length >= max_model_len:
        message = f"The input ({prompt_length} tokens) is longer than the model's context length"
        return Fail(400, f"{message} ({max_model_len} tokens).")
    message = (
        f"Requested token count exceeds the model's maximum context length of {max_model_len} "
        f"tokens. You requested a total of {prompt_length + max_tokens} tokens: {prompt_length} "
        f"tokens from the input messages and {max_tokens} tokens for the completion."
    )
    return Fail(400, message)


def build_completion(reply, body, prompt_ids, max_model_len, settings):
    """Build the response body for `reply`: a str, `Cut`, `Finish` or `YesProbability`."""
    logprobs, fields = None, {}
    if isinstance(reply, Finish):
        reply, fields = reply.text, reply.fields
    if isinstance(reply, YesProbability):
        logprobs = _build_logprobs(reply.yes)
        reply = Cut(logprobs["content"][0]["token"])
    token_budget = min(get_token_limit(body) or max_model_len, max_model_len - len(prompt_ids))
    if isinstance(reply, Cut):
        ids = tokens.encode(reply.text)
        ids = [tokens.BLANK] * (token_budget - len(ids)) + ids + tokens.encode("more")
    else:
        ids = tokens.encode(reply + tokens.END)
    ids, is_truncated = ids[:token_budget], len(ids) > token_budget
    tools = [tool["function"]["name"] for tool in body.get("tools") or []]
    thinking = tokens.is_thinking_enabled(body) and not settings.hosted
    parsed = parse_output(tokens.decode(ids), settings, thinking=thinking, tools=tools)

    finish_reason = "length" if is_truncated else "stop"
    if parsed.calls and (not is_truncated or settings.dialect == "0.18"):
        finish_reason = "tool_calls"
    choice = {
        "index": 0,
        "message": _build_message(parsed, settings),
        "logprobs": logprobs,
        "finish_reason": finish_reason,
        **fields,
    }
    response_body = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": body["model"],
        "choices": [choice],
        "usage": {
            "prompt_tokens": len(prompt_ids),
            "completion_tokens": len(ids),
            "total_tokens": len(prompt_ids) + len(ids),
            "prompt_tokens_details": None,
        },
    }
    if body.get("return_token_ids") and settings.token_ids:
        if settings.is_vllm:
            choice["token_ids"], response_body["prompt_token_ids"] = ids, prompt_ids
        else:
            choice["response_token_ids"], choice["prompt_token_ids"] = ids, prompt_ids
    return response_body


def _build_message(parsed, settings):
    calls = [
        {
            "id": make_call_id_prefix(parsed.reasoning) + uuid.uuid4().hex[:8],
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        for name, arguments in parsed.calls
    ]
    message = {"role": "assistant", "content": parsed.content}
    if not settings.is_vllm:
        return message | {"reasoning_content": parsed.reasoning, "tool_calls": calls or None}
    if calls or settings.dialect == "0.18":
        message["tool_calls"] = calls
    return message | {"reasoning": parsed.reasoning}


def _build_logprobs(yes_probability):
    # 10% of the probability is on a third token, so the client must normalize.
    probabilities = sorted(
        [(0.9 * yes_probability, "Yes"), (0.9 * (1 - yes_probability), "No"), (0.1, "The")],
        reverse=True,
    )
    top_logprobs = [
        {"token": token, "logprob": math.log(probability), "bytes": list(token.encode())}
        for probability, token in probabilities
    ]
    return {"content": [top_logprobs[0] | {"top_logprobs": top_logprobs}]}
