"""The embedded model's engine: mistralrs on the CPU, in a child of the model server.

mistralrs holds the GIL while it loads and cannot be interrupted, so it gets a process that can be
killed. Its argument is the model's directory. It writes JSON lines: first `{"max_model_len": N}`,
then one chat completion for each request. Either may be replaced by `{"error": MESSAGE}`.
"""

import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import mistralrs

# vLLM's substitute for minus infinity, which JSON cannot represent.
MIN_LOGPROB = -9999.0


def main(model_directory: str) -> None:
    reply_stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keep mistralrs's own output out of the replies

    def send_reply(reply: dict[str, Any]) -> None:
        print(json.dumps(reply), file=reply_stream, flush=True)

    try:
        model_spec: Any = mistralrs.Which.Plain(model_id=model_directory)
        # On the CPU, mistralrs 0.9 never evicts a cached prefix, and each call adds 100 MB or more.
        runner = mistralrs.Runner(
            model_spec, in_situ_quant=select_quantization(), prefix_cache_n=0, token_source="none"
        )
    except ValueError as error:
        send_reply({"error": str(error)})
        return
    send_reply({"max_model_len": runner.max_sequence_length()})
    for line in sys.stdin:
        try:
            send_reply(complete_chat(runner, json.loads(line)))
        except (ValueError, TypeError, OverflowError) as error:
            send_reply({"error": str(error)})


def select_quantization() -> str | None:
    """8 bits, except on x86 without VNNI, where mistralrs is far slower with them than without."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "Q8_0"
    has_vnni = "_vnni" in Path("/proc/cpuinfo").read_text()
    return "Q8_0" if has_vnni and os.environ.get("MISTRALRS_FORCE_AVX2") != "1" else None


def complete_chat(runner: Any, body: dict[str, Any]) -> dict[str, Any]:
    """Returns the `choices` and `usage` that answer a request, both in vLLM's form."""
    match body:
        case {"structured_outputs": {"regex": str(regex)}}:
            grammar: dict[str, Any] = {"grammar": regex, "grammar_type": "regex"}
        case _:
            grammar = {}
    logprobs = bool(body.get("logprobs"))
    top_k = body.get("top_k")
    request = mistralrs.ChatCompletionRequest(
        model="default",
        messages=body["messages"],
        max_tokens=body.get("max_tokens"),
        # Unlike vLLM's, these logprobs are scaled by a temperature other than 0 or 1.
        temperature=body.get("temperature", 1.0),
        top_p=body.get("top_p"),
        top_k=None if top_k in (0, -1) else top_k,
        logprobs=logprobs,
        top_logprobs=body.get("top_logprobs"),
        enable_thinking=False,
        **grammar,
    )
    completion = runner.send_chat_completion_request(request)
    choice, usage = completion.choices[0], completion.usage
    tokens = (choice.logprobs.content or []) if logprobs and choice.logprobs else []
    content = [
        _format_logprob(token.token, token.logprob)
        | {
            "top_logprobs": [
                _format_logprob(candidate.bytes, candidate.logprob)
                for candidate in token.top_logprobs
            ]
        }
        for token in tokens
    ]
    return {
        "choices": [
            {
                "index": 0,
                "message": {"role": "assistant", "content": choice.message.content},
                "logprobs": {"content": content} if logprobs else None,
                "finish_reason": choice.finish_reason,
            }
        ],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
        },
    }


def _format_logprob(token: str | None, logprob: float) -> dict[str, Any]:
    return {"token": token or "", "logprob": max(MIN_LOGPROB, logprob)}


if __name__ == "__main__":
    main(sys.argv[1])
