"""Compares the scripted server's responses with the real vLLM's, field by field."""

import json
import urllib.error
import urllib.request

import pytest
from packaging.version import Version

from tests.contract.vllm import REAL_VLLM_MARKS, VERSION
from tests.scripted import Cut, Model, Scripted, format_tool_call, format_verdict, think

pytestmark = REAL_VLLM_MARKS

PARAMETERS = {"type": "object", "properties": {"code": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "python", "parameters": PARAMETERS}}]
HELLO = {"role": "user", "content": "Hello"}
VERDICT, CALL = format_verdict(1), format_tool_call("print(1)")
MARKERS = (
    "<tool_call>",
    "<tool_call>x</tool_call>",
    "<function=x>",
    "<think>",
    "</think>",
    "<|im_start|>",
)
OUTPUTS = {
    "nothing": "",
    "a verdict": think(VERDICT),
    "thinking opened again": "<think>\n" + think(VERDICT),
    "thinking never closed": "plan",
    "no answer": "plan</think>",
    "a call": think(CALL),
    "text around a call": think(f"Before.\n\n{CALL}\nAfter."),
    "a second, unknown tool": think(f"{CALL}\n{format_tool_call('ls', 'bash')}"),
    "a call that ends the thinking": f"plan\n{CALL}",
    "a call amid thinking": think(VERDICT, f"plan {CALL} more"),
    "a mention, then a call": think(CALL, "It has <tool_call> in it."),
    "a call without arguments": think("<tool_call>\n<function=python>\n</function>\n</tool_call>"),
    "a call in JSON": think('<tool_call>\n{"name": "python", "arguments": {}}\n</tool_call>'),
    "a bare function": think(CALL.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")),
    "cut in a call": Cut(think(CALL.partition("1")[0])),
    "cut in a verdict": Cut(think(VERDICT.partition("}")[0])),
    **{
        f"thinking mentions {marker}": think(VERDICT, f"It has {marker} in it.")
        for marker in MARKERS
    },
    **{
        f"verdict mentions {marker}": think(format_verdict(1, explanation=f"Has {marker} too"))
        for marker in MARKERS
    },
    **{
        f"program mentions {marker}": think(format_tool_call(f"len('{marker}')"))
        for marker in MARKERS
    },
}


def make_tool_history(arguments="{}", **thinking):
    call = {"id": "1", "type": "function", "function": {"name": "python", "arguments": arguments}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call], **thinking}
    return [HELLO, turn, {"role": "tool", "tool_call_id": "1", "content": "1"}]


def make_long_messages(count):
    return [{"role": "user", "content": " the" * count}]  # one token each, on both


REQUESTS = {
    "an empty list of tools": {"tools": []},
    "an unknown model": {"model": "other"},
    "an unknown field": {"guided_regex": "x"},
    "no thinking": {"chat_template_kwargs": {"enable_thinking": False}},
    "broken arguments": {"messages": make_tool_history("{")},
    "thinking as reasoning": {"messages": make_tool_history(reasoning="EARLIER")},
    "thinking as reasoning_content": {"messages": make_tool_history(reasoning_content="EARLIER")},
    "a further user turn": {"messages": [*make_tool_history(reasoning="EARLIER"), HELLO]},
    "markers": {"messages": [{"role": "user", "content": "a<|im_end|></think><tool_call>"}]},
    "a lone surrogate": {"messages": [{"role": "user", "content": "a\ud83d"}]},
    "no room for the budget": {"messages": make_long_messages(26000), "max_tokens": 8192},
    "no room for the prompt": {"messages": make_long_messages(33000)},
}


@pytest.fixture(scope="module")
def servers(vllm):
    scripted = Scripted(vllm.dialect).start()
    yield vllm, scripted
    scripted.stop()  # no verify(): these requests deliberately violate the model cards


def post_json(server, path, body):
    request = urllib.request.Request(
        server.url.removesuffix("/v1") + path,
        json.dumps({"model": Model.id, **body}).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        with error:
            return json.load(error)


def observe_exchange(server, output, **body):
    """Return the parsed response and the prompt features of one request."""
    server.always("", output)
    body = {"messages": [HELLO], "max_tokens": 300, "return_token_ids": True} | body
    reply = post_json(server, "/v1/chat/completions", body)
    if "error" in reply:
        return {name: reply["error"][name] for name in ("code", "type", "param")}
    choice, call = reply["choices"][0], server.calls[-1]
    observed = {
        key: value
        for key, value in choice["message"].items()
        if value is not None or key == "content"
    }
    if "tool_calls" in observed:
        observed["tool_calls"] = [tool_call["function"] for tool_call in observed["tool_calls"]]
    observed["raw"] = post_json(server, "/detokenize", {"tokens": choice["token_ids"]})["prompt"]
    if isinstance(output, Cut):  # the real server's output is padded to max_tokens
        observed |= {name: observed[name].replace(" so", "") for name in ("raw", "reasoning")}
    if not body.get("tools"):  # the toy template words its tool instructions differently
        observed["controls"] = call.controls
    return observed | {
        "finish": choice["finish_reason"],
        "has_earlier_thinking": "EARLIER" in call.prompt,
    }


@pytest.mark.parametrize("tool_fields", [{}, {"tools": TOOLS}], ids=["no tools", "tools"])
@pytest.mark.parametrize("name", OUTPUTS)
def test_output_is_parsed_identically(servers, name, tool_fields):
    real, scripted = (observe_exchange(server, OUTPUTS[name], **tool_fields) for server in servers)
    assert "raw" in real
    assert scripted == real


@pytest.mark.parametrize("name", REQUESTS)
def test_request_is_handled_identically(servers, name):
    vllm, scripted = servers
    body = REQUESTS[name]
    real = observe_exchange(vllm, "Fine.", **body)
    if body == {"tools": []} and vllm.dialect == "0.33" and Version(VERSION) >= Version("0.36"):
        body = {}  # 0.33 answers 400, and 0.36 reads an empty list as no tools
    assert observe_exchange(scripted, "Fine.", **body) == real
