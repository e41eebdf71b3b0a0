"""Validates requests against the model cards. Written from the cards, not from the service."""

import json
import re
import zlib

from tests.scripted import tokens
from tests.scripted.call import GRADING, LABEL, ZERO_WIDTH

REVER_SAMPLING = {"temperature": 1.0, "top_p": 0.95, "top_k": 20, "presence_penalty": 1.5}
MARKER = re.compile(r"<\|\w+\|>|</?(?:think|tool_call|tool_response)>|<(?:function|parameter)=")
# HuatuoGPT-3-Grader's input format, from its model card (FreedomIntelligence).
GRADING_TEMPLATE = (
    "Score the assistant's response against each rubric item.\n\n"
    "## Conversation\n<Conversation>\n{conversation}\n</Conversation>\n\n"
    "## Rubrics\n<Rubric_items>\n{items}\n</Rubric_items>\n\n"
    "## Output\nReturn only a JSON list of booleans, one for each rubric in order.\n"
    "- true: the criterion is met\n"
    "- false: the criterion is not met\n"
    "- For a negative criterion (bad behavior with negative points), return true only when the "
    "response shows that bad behavior."
)


def make_call_id_prefix(thinking):
    """Return a checksum prefix for tool call ids, so any replica can verify resent thinking."""
    return f"call-{zlib.crc32((thinking or '').replace(ZERO_WIDTH, '').strip().encode()):08x}-"


def find_violations(call):
    """Return a message for each protocol violation in `call`."""
    checks_by_role = {
        "generator": _check_generator,
        "judge": _check_judge,
        "grader": _check_grader,
        "checklist": _check_checklist,
        "all_items": _check_general_judge,
        "per_item": _check_general_judge,
    }
    try:
        problems = [*_check_markers(call), *checks_by_role.get(call.role, lambda _: ())(call)]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        problems = [f"the request has the wrong shape: {error!r}"]
    return [f"{call.role}: {problem}" for problem in problems]


def _check_markers(call):
    for message in call.messages:
        if message["role"] == "system":
            continue
        texts = [message.get("content"), message.get("reasoning")]
        for tool_call in message.get("tool_calls") or []:
            texts += (tokens.parse_arguments(tool_call) or {}).values()
        for text in texts:
            if marker := MARKER.search(str(text)):
                yield f"a {message['role']} message contains a raw {marker[0]}"


def _check_fields(call, **expected):
    for name, value in expected.items():
        if call.body.get(name) != value:
            yield f"{name} is {call.body.get(name)!r}, expected {value!r}"


def _check_single_user_message(call):
    if [message["role"] for message in call.messages] != ["user"]:
        yield "messages must contain exactly one user message"
    yield from _check_fields(call, tools=None)


def _check_rever_sampling(call):
    yield from _check_fields(call, **REVER_SAMPLING, chat_template_kwargs={"enable_thinking": True})
    if call.body.get("max_tokens", 0) > 8192:
        yield f"max_tokens={call.body['max_tokens']} exceeds 8192"


def _check_generator(call):
    if call.turn and not tokens.is_thinking_enabled(call.body):
        return  # the plain generator's few-shot request has no model card
    if "return_token_ids" in call.body:  # ReVeR's, and not the general generator
        yield from _check_rever_sampling(call)
    yield from _check_single_user_message(call)


def _check_forced_judge(call):
    """No model card covers this call, but the history that it continues must follow the card."""
    *earlier, last = call.messages
    yield from _check_history(earlier[2:])
    yield from _check_fields(call, add_generation_prompt=False, tools=None)
    if last["role"] != "assistant" or last["reasoning"] != last["reasoning_content"]:
        yield "messages[-1] must have role=assistant and reasoning equal to reasoning_content"
    if tokens.is_thinking_enabled(call.body):
        yield "enable_thinking must be false, or the answer is parsed as reasoning"


def _check_judge(call):
    if call.is_forced:
        yield from _check_forced_judge(call)
        return
    yield from _check_rever_sampling(call)
    yield from _check_fields(call, structured_outputs=None, regex=None, response_format=None)
    if call.messages[1]["role"] != "user":
        yield f"messages[1] has role={call.messages[1]['role']!r}, expected 'user'"
    if list(call.task) != ["instruction", "response", "rubrics"]:
        yield f"the JSON message has the keys {list(call.task)}"
    for number, item in enumerate(call.task["rubrics"], 1):
        if list(item) != ["rubric_id", "criterion"] or item["rubric_id"] != number:
            yield f"item {number} is {item}"
        if not LABEL.search(item["criterion"]):
            yield f"item {number} does not end in its label"
    yield from _check_history(call.messages[2:])
    yield from _check_tools(call)


def _check_history(messages):
    unanswered = []
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                yield f"tool_call_id={message['tool_call_id']!r} matches no pending tool call"
                continue
            unanswered.remove(message["tool_call_id"])
            if set(json.loads(message["content"])) != {"ok", "stdout", "result", "error"}:
                yield f"a tool reply is {message['content']}"
        elif message["role"] == "assistant":
            unanswered += [tool_call["id"] for tool_call in message["tool_calls"]]
            yield from _check_tool_turn(message)
        else:
            yield f"a further {message['role']} message drops the thinking before it"
    if unanswered:
        yield f"no tool reply to {unanswered}"


def _check_tool_turn(message):
    if "reasoning" not in message or message["reasoning"] != message.get("reasoning_content"):
        yield "thinking must be resent as both reasoning and reasoning_content"
    for tool_call in message["tool_calls"]:
        id_prefix = re.match(r"call-[0-9a-f]{8}-", tool_call["id"])
        if id_prefix and id_prefix[0] != make_call_id_prefix(message.get("reasoning")):
            yield "reasoning does not match the checksum in the tool call id"
        if tokens.parse_arguments(tool_call) is None:
            yield "a call's arguments are not a JSON object"


def _check_tools(call):
    if call.turn > 3:
        yield "a fifth model call in one judgment"
    if sum(message["role"] == "tool" for message in call.messages) >= 3:
        if "tools" in call.body:
            yield "tools are declared after three calls"
        return
    functions = [tool["function"] for tool in call.body.get("tools", [])]
    if [function["name"] for function in functions] != ["python"]:
        yield "tools must contain exactly one function, named python"
    elif functions[0]["parameters"]["properties"]["code"]["type"] != "string":
        yield "the tool must take a string named code"


def _check_grader(call):
    yield from _check_single_user_message(call)
    yield from _check_fields(call, chat_template_kwargs={"enable_thinking": False})
    if call.text != GRADING_TEMPLATE.format(**GRADING.search(call.text).groupdict()):
        yield "the prompt differs from the model card's template"
    for tag in "<Conversation>", "</Conversation>", "<Rubric_items>", "</Rubric_items>":
        if call.text.count(tag) != 1:
            yield f"{tag} occurs {call.text.count(tag)} times"
    if call.body["temperature"] not in (0, 0.2, 0.4):
        yield f"temperature is {call.body['temperature']}"
    count = len(call.criteria)
    if call.body.get("max_tokens", 1e9) < max(256, 2 * count + 2):
        yield f"max_tokens is {call.body['max_tokens']} for {count} items"
    regex = call.body.get("regex")
    yield from _check_fields(call, structured_outputs=regex and {"regex": regex})
    if regex:
        lengths = range(max(count - 1, 0), count + 2)
        if [n for n in lengths if re.fullmatch(regex, json.dumps([True] * n))] != [count]:
            yield f"the regex does not require exactly {count} booleans"


def _check_general_judge(call):
    yield from _check_single_user_message(call)
    for tag in "<Conversation>", "</Conversation>":
        if call.text.count(tag) != 1:
            yield f"{tag} occurs {call.text.count(tag)} times"
    if schema := call.body.get("response_format", {}).get("json_schema"):
        yield from _check_strict_schema(schema["schema"])


def _check_strict_schema(schema):
    """OpenAI's strict mode needs closed objects in which every property is required."""
    if schema["type"] == "object":
        if schema["additionalProperties"] or schema["required"] != list(schema["properties"]):
            yield "the schema has an open object or an optional property"
        for child in schema["properties"].values():
            yield from _check_strict_schema(child)


def _check_checklist(call):
    yield from _check_fields(call, tools=None)
    if call.body.get("max_tokens", call.body.get("max_completion_tokens")) != 1:
        yield "the output limit must be 1 token"
    if not 2 <= call.body["top_logprobs"] <= 20:
        yield "top_logprobs must be from 2 to 20"
