"""The request sequences that the two model cards specify, with no I/O.

A conversation is a generator. It yields a request body or a program, and receives the reply's
message or the tool's result. Every baseline runs these same conversations.
"""

import json
import re
from collections.abc import Generator
from statistics import fmean
from typing import Any

from benchmarks.workloads import Record
from rubricd import prompts
from rubricd.prompts.rever import ReverPrompts

Body = dict[str, Any]
Conversation = Generator[Body | str, Any, Any]

MAX_ATTEMPTS = 3
SAMPLING = {
    "temperature": 1.0,
    "top_p": 0.95,
    "presence_penalty": 1.5,
    "max_tokens": 8192,
    "extra_body": {"top_k": 20, "chat_template_kwargs": {"enable_thinking": True}},
}
GRADING_TEMPLATE = prompts.read_prompt("huatuo_grading")


def build_request_body(body: Body, model: str) -> Body:
    """Convert the `openai` client's arguments in `body` to the JSON body that it sends."""
    fields = {name: value for name, value in body.items() if name != "extra_body"}
    return {"model": model, **fields, **body["extra_body"]}


def generate_rubric(rever_prompts: ReverPrompts, prompt: str) -> Conversation:
    content = rever_prompts.generator.format(instruction=prompt, context="")
    for _ in range(MAX_ATTEMPTS):
        message = yield {"messages": [{"role": "user", "content": content}], **SAMPLING}
        block = (message["content"] or "").rpartition("<rubric>")[2]
        if items := re.findall(r"^\d+\. (.+\[(?:Hard Rule|Principle)\])", block, re.MULTILINE):
            return items
    raise ValueError(f"no valid rubric in {MAX_ATTEMPTS} attempts")


def score_response(rever_prompts: ReverPrompts, record: Record, response: str) -> Conversation:
    """Return the score, or None if no attempt produced a valid verdict."""
    for _ in range(MAX_ATTEMPTS):
        try:
            if isinstance(record["rubrics"][0], str):
                return (yield from _run_judge(rever_prompts, record, response))
            return (yield from _run_grader(record, response))
        except ValueError, LookupError, TypeError:
            continue
    return None


def _run_judge(rever_prompts: ReverPrompts, record: Record, response: str) -> Conversation:
    rubric = record["rubrics"]
    items = [{"rubric_id": i, "criterion": item} for i, item in enumerate(rubric, 1)]
    task = {"instruction": record["prompt"], "response": response, "rubrics": items}
    messages: list[Body] = [
        {"role": "system", "content": rever_prompts.judge},
        {"role": "user", "content": json.dumps(task, ensure_ascii=False)},
    ]
    for turn in range(4):
        tools = {"tools": rever_prompts.tools} if turn < 3 else {}
        message = yield {"messages": messages, **tools, **SAMPLING}
        if not message.get("tool_calls"):
            break
        thinking = message.get("reasoning") or message.get("reasoning_content")
        messages.append(
            {
                "role": "assistant",
                "content": message["content"] or "",
                "reasoning": thinking,
                "reasoning_content": thinking,
                "tool_calls": message["tool_calls"],
            }
        )
        for call in message["tool_calls"]:
            reply = yield str(json.loads(call["function"]["arguments"])["code"])
            messages.append(
                {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(reply)}
            )
    block = (message["content"] or "").rpartition("<judge>")[2].partition("</judge>")[0]
    scores = [judgment["score"] for judgment in json.loads(block)["judgments"]]
    pairs = list(zip(scores, rubric, strict=True))
    principles = [value for value, item in pairs if item.endswith("[Principle]")]
    hard_rules = [value for value, item in pairs if item.endswith("[Hard Rule]")]
    return sum(hard_rules) + fmean(principles or [0]) / 101


def _run_grader(record: Record, response: str) -> Conversation:
    rubric = record["rubrics"]
    items = (
        f"{i}. ({item['points']:+g}pts) {item['criterion']}" for i, item in enumerate(rubric, 1)
    )
    # Not truncated, as with rubricd's default grader protocol, so that both do the same work.
    conversation = f"user: {record['prompt']}\nassistant: {response.strip()}"
    content = GRADING_TEMPLATE.format(conversation=conversation, rubrics="\n".join(items))
    message = yield {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 256,
        "temperature": 0,
        "extra_body": {"chat_template_kwargs": {"enable_thinking": False}},
    }
    verdicts = zip(json.loads(message["content"]), rubric, strict=True)
    earned = sum(item["points"] for is_met, item in verdicts if is_met)
    return min(max(earned / sum(max(item["points"], 0) for item in rubric), 0), 1)
