"""The end of ReVeR's last try: close the judge's thinking, and constrain its verdict's format.

The judge continues its own turn, so this needs no raw tokens and works through a gateway.
"""

from typing import Any

from rubricd.protos import api_pb2 as api
from rubricd.rubrics.errors import ModelOutputError, StatusError
from rubricd.rubrics.escaping import escape_assistant_text
from rubricd.rubrics.items import Items
from rubricd.workers.inference.session import Session

ANSWER_PREFIX = "<judge>"
# The characters of one explanation, and of all together.
MAX_EXPLANATION_LENGTH, MAX_TOTAL_LENGTH = 400, 4000
# The tokens of one judgment's JSON, beyond its explanation.
JUDGMENT_TOKENS = 64

_REQUEST_FIELDS = {
    "temperature": 0.0,
    "presence_penalty": 0.0,
    "continue_final_message": True,
    "add_generation_prompt": False,
    # This tells the server's reasoning parser that the output is all answer.
    "chat_template_kwargs": {"enable_thinking": False},
}


async def force_verdict(
    session: Session, messages: list[dict[str, Any]], thinking: str, items: Items
) -> str:
    """Returns the judge's answer. If the context is full, less of its own output is kept."""
    explanation_length = min(MAX_EXPLANATION_LENGTH, MAX_TOTAL_LENGTH // len(items))
    regex = build_verdict_regex(items, explanation_length)
    # A character is at most four tokens.
    max_tokens = len(items) * (4 * explanation_length + JUDGMENT_TOKENS)
    # How many messages and characters of thinking to keep. The first two messages are the input.
    lengths = (len(thinking), len(thinking) // 2, 0)
    options = list(dict.fromkeys([*((len(messages), length) for length in lengths), (2, 0)]))
    for message_count, length in options:
        kept = escape_assistant_text(thinking[:length])
        turn = {"role": "assistant", "content": ANSWER_PREFIX}
        turn |= {"reasoning": kept, "reasoning_content": kept}
        body = {
            "messages": [*messages[:message_count], turn],
            "max_tokens": max_tokens,
            **_REQUEST_FIELDS,
        }
        try:
            reply = await session.chat(body, regex)
        except StatusError as failure:
            if failure.error.code != "too_long" or (message_count, length) == options[-1]:
                raise
        else:
            if not reply.is_truncated:
                return ANSWER_PREFIX + (reply.content or reply.reasoning)
    raise ModelOutputError("the constrained verdict was cut off")


def build_verdict_regex(items: Items, explanation_length: int) -> str:
    """What follows ANSWER_PREFIX. An explanation has no `<`, so no server's parser can cut it."""
    judgments = ", ".join(
        rf'\{{"rubric_id": {number}, "explanation": "[^"\\<\n]{{0,{explanation_length}}}", '
        rf'"score": {"(100|[1-9]?[0-9])" if item.kind == api.KIND_PRINCIPLE else "[01]"}\}}'
        for number, item in enumerate(items, 1)
    )
    return rf'\n\{{"judgments": \[{judgments}\]\}}\n</judge>'
