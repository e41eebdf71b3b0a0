"""The checks of a server's features from which protocols compose their `check_replica`."""

import asyncio
import contextlib
import re
from typing import NamedTuple

from rubricd.prompts.rever import BUILTIN_TOOLS
from rubricd.runtime.engines import REASONING_ARGS, TOOL_ARGS, VLLM_VERSION
from rubricd.runtime.findings import FAIL, OK, WARN
from rubricd.workers.inference.completions import Body, Reply, build_regex_fields, parse_completion
from rubricd.workers.inference.errors import BackendError, RequestRejectedError
from rubricd.workers.inference.replica import Replica

CHECK_TIMEOUT = 120
MAX_CHECK_TOKENS = 1024
MIN_FAST_VLLM_VERSION = (0, 33)
NO_THINKING = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}

_THINKING_FIX = f"add `{' '.join(REASONING_ARGS)}` to `vllm serve`"
_TOOLS_FIX = f"add `{' '.join(TOOL_ARGS)}` to `vllm serve`"


class CheckResult(NamedTuple):
    # OK, WARN or FAIL, from `runtime.findings`.
    level: str
    text: str
    fix: str = ""


async def ask_question(replica: Replica, question: str, fields: Body) -> Reply:
    """`fields` must have `max_tokens`. Raises `BackendError` or `TimeoutError`."""
    messages = [{"role": "user", "content": question}]
    body = {"model": replica.model_entry["id"], "messages": messages, **fields}
    body["max_tokens"] = min(body["max_tokens"], MAX_CHECK_TOKENS)
    async with asyncio.timeout(CHECK_TIMEOUT):
        return parse_completion(await replica.post("/chat/completions", body, {}), replica.name)[0]


async def check_vllm_version(replica: Replica) -> CheckResult:
    try:
        async with asyncio.timeout(CHECK_TIMEOUT):
            version = str((await replica.get(f"{replica.root_url}/version"))["version"])
    except BackendError, LookupError, TypeError:
        return CheckResult(OK, "not vLLM, or /version is not served")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= MIN_FAST_VLLM_VERSION:
        return CheckResult(OK, f"vLLM {version}")
    return CheckResult(
        WARN,
        f"vLLM {version} may be slow for ReVeR: 0.18 applies the presence penalty slowly, and has "
        "prefix caching off for this model",
        f"upgrade to vLLM {VLLM_VERSION}",
    )


def check_reasoning_parser(reply: Reply) -> CheckResult:
    if "</think>" in reply.content:
        return CheckResult(FAIL, "thinking comes back inside the answer", _THINKING_FIX)
    if reply.reasoning:
        return CheckResult(OK, "thinking comes back parsed")
    return CheckResult(WARN, "no thinking came back", f"if the model thinks, {_THINKING_FIX}")


async def check_raw_tokens(replica: Replica, reply: Reply) -> CheckResult:
    if reply.token_ids:
        body = {"model": replica.model_entry["id"], "tokens": reply.token_ids}
        with contextlib.suppress(BackendError):
            async with asyncio.timeout(CHECK_TIMEOUT):
                await replica.post(f"{replica.root_url}/detokenize", body, {})
            return CheckResult(OK, "output that its parsers lose is recovered from the raw tokens")
    fix = "point at vLLM itself, or let the proxy pass `return_token_ids` and /detokenize"
    return CheckResult(WARN, "no raw tokens, so output that its parsers lose is resampled", fix)


async def check_tool_parser(replica: Replica, sampling: Body) -> CheckResult:
    question = "Use the python tool to count the words in 'one two three'. Call it right away."
    try:
        reply = await ask_question(replica, question, {**sampling, "tools": BUILTIN_TOOLS})
    except RequestRejectedError as error:
        return CheckResult(FAIL, f"a request with a tool is rejected: {error}", _TOOLS_FIX)
    if reply.tool_calls:
        return CheckResult(OK, "tool calls come back parsed")
    if "<tool_call>" in reply.content:
        return CheckResult(FAIL, "tool calls come back as text", _TOOLS_FIX)
    fix = f"if this repeats, {_TOOLS_FIX}"
    return CheckResult(WARN, "the model made no tool call when asked to", fix)


async def check_regex_support(replica: Replica) -> CheckResult:
    question, pattern = "Is the sea wet?", r"\[(true|false)\]"
    fields = {**NO_THINKING, "max_tokens": 16}
    try:
        reply = await ask_question(replica, question, fields | build_regex_fields(pattern))
        if re.fullmatch(pattern, reply.content.strip()):
            return CheckResult(OK, "server supports structured_outputs.regex")
    except RequestRejectedError:
        reply = await ask_question(replica, question, fields)
    if reply.reasoning and not reply.content:
        fix = "serve it without `--reasoning-parser`"
        return CheckResult(FAIL, "the answer comes back as thinking", fix)
    text = "server does not support structured_outputs.regex; malformed output is retried"
    return CheckResult(WARN, text, "use vLLM or SGLang")
