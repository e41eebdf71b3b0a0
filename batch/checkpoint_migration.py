"""Convert the records of a format 1 resume file, whose scores follow earlier rules.

A record is kept only if its saved results show that the judge would get the same text now, and
that its verdicts would give the same scores. Every other record is judged again.
"""

import dataclasses
from typing import NamedTuple

from rubricd.batch.checkpoint import Entry
from rubricd.batch.dataset.examples import Example, list_present_responses
from rubricd.batch.judged_text import read_judged_text
from rubricd.batch.tasks import Line, count_scores_with, encode_lines
from rubricd.rubrics.chat_templates import (
    normalize_thinking_tags,
    parse_prompt,
    strip_trailing_tokens,
)
from rubricd.rubrics.conversations import is_chat, split_trailing_rollout
from rubricd.rubrics.errors import StatusError
from rubricd.rubrics.scoring import ONEPO
from rubricd.rubrics.thinking import END_THINK, apply_onepo_markers, list_visible_turns
from rubricd.rubrics.transcripts import format_instruction, format_transcript

# In format 1, this protocol had the preprocessing that `onepo` has now.
_HUATUO = "huatuo"


class Rules(NamedTuple):
    """How the resumed run judges."""

    command: str
    thinking: bool | None
    is_onepo: bool


def get_old_setting(value: str) -> str:
    """A pinned setting's value as format 1 would have stored it."""
    return value.replace(f" ({ONEPO})", f" ({_HUATUO})")


def is_parsed_differently(example: Example) -> bool:
    """Whether format 1 read the record differently, so that its fingerprint may differ."""
    return _has_new_sources(example) or _has_rollout_steps(example) or bool(example.reference)


def _has_new_sources(example: Example) -> bool:
    """Format 1 ignored columns such as `system`, and rubrics outside the `rubrics` column."""
    return example.has_indirect_rubric or example.prompt != example.fields.get("prompt")


def _has_rollout_steps(example: Example) -> bool:
    """Format 1 dropped steps or treated them as the prompt."""
    responses = [response for _, response in list_present_responses(example.fields)]
    has_earlier_steps = any(
        split_trailing_rollout(response[:-1])[1] for response in responses if is_chat(response)
    )
    return has_earlier_steps or any(map(is_chat, example.responses))


def convert_entry(entry: Entry, example: Example, rules: Rules) -> Entry | None:
    """Returns None if the record must be judged again."""
    if _has_new_sources(example):
        return None
    if rules.command == "rubrics":
        return entry if entry.fingerprint == example.compute_fingerprint(whole=True) else None
    if rules.command == "rank --pairs":  # its lines do not hold the results to check
        return None
    # No judge of format 1 sees the reference.
    old_fingerprint = dataclasses.replace(example, reference="").compute_fingerprint()
    if entry.fingerprint != old_fingerprint or _has_rollout_steps(example):
        return None
    lines = entry.parse_lines()
    results = [result for line in lines for result in line.get("episodes", [line])]
    for result in results:
        if rules.is_onepo and result.get("judge") == _HUATUO:
            result["judge"] = ONEPO
        if result["status"] == "unscorable":
            return None
        if result["status"] == "ok" and not (
            _has_same_score(result) and _has_same_text(result, example, rules.thinking)
        ):
            return None
    truncated_count = count_scores_with(results, "truncated")
    return entry._replace(
        fingerprint=example.compute_fingerprint(),
        lines=encode_lines(lines),
        truncated_count=truncated_count,
    )


def _has_same_score(result: Line) -> bool:
    if any(sample["status"] != "ok" for sample in result.get("samples", [])):
        return False
    items = result["judgments"]
    if "raw_score" not in result:
        return any(item["kind"] == "principle" for item in items)
    if result["judge"] == ONEPO:
        return any(item["points"] for item in items)
    return not result["truncated"] and any(item["points"] > 0 for item in items)


def _has_same_text(result: Line, example: Example, thinking: bool | None) -> bool:
    try:
        _, last_turn, answer = read_judged_text(example, result["index"], thinking)
        messages = parse_prompt(example.prompt)
    except StatusError:
        return False
    response = example.responses[result["index"]]
    if strip_trailing_tokens(response) != response:  # the judge saw them
        return False
    if normalize_thinking_tags(answer, thinking=True) != answer:  # another family's marker hid text
        return False
    old_answer = last_turn.rpartition(END_THINK)[2]
    if result["judge"] == ONEPO:
        return apply_onepo_markers(old_answer) == apply_onepo_markers(answer)
    if result["judge"] == _HUATUO:
        old_answer = apply_onepo_markers(old_answer)
    if old_answer.strip() != answer.strip():
        return False
    if any(END_THINK in turn.content for turn in messages if turn.role == "assistant"):
        return False
    # A turn that is now quoted, or has lost its thinking, is not in the transcript verbatim.
    texts = [turn.content for turn in messages]
    if result["judge"] == "rever":
        transcript = format_instruction(messages)
    else:
        texts.append(answer)
        transcript = format_transcript([*list_visible_turns(messages), ("assistant", answer)], "\n")
    return all(text in transcript for text in texts)
