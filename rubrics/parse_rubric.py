"""Parses the rubric in a generator's answer."""

import re

from rubricd.protos import api_pb2 as api
from rubricd.rubrics import items
from rubricd.rubrics.errors import ModelOutputError, StatusError

_NUMBERED = re.compile(r"([ \t]*+)(\d{1,4})[.)][ \t]")
_RUN_ON = re.compile(items.KIND_LABEL.pattern + r"[ *.]{0,8}\d{1,4}[.)] ", re.IGNORECASE)
_UNCLOSED_LIST = re.compile(r"<rubric>\s*+1[.)]")


def parse_rubric(answer: str) -> list[api.RubricItem]:
    """Returns all items of the last `<rubric>` block, or raises `ModelOutputError`."""
    before, closing_tag, after = answer.rpartition("</rubric>")
    _, opening_tag, block = before.rpartition("<rubric>")
    if not (opening_tag and closing_tag) or _UNCLOSED_LIST.search(after):
        raise ModelOutputError("the answer has no complete <rubric> block")
    parsed_items = []
    for number, text in enumerate(_split_entries(block), 1):
        item = items.parse_labelled_item(text)
        if item is None:
            raise ModelOutputError(f"item {number} has no label")
        if _RUN_ON.search(text):
            raise ModelOutputError(f"item {number} is on the same line as the next item")
        parsed_items.append(item)
    if not parsed_items:
        raise ModelOutputError("the rubric is empty")
    try:
        return list(items.validate_rubric(parsed_items).items)
    except StatusError as error:
        raise ModelOutputError(str(error)) from None


def _split_entries(block: str) -> list[str]:
    """Returns the entries of a numbered list, each joined into one line with its sub-lists."""
    entries: list[list[str]] = []
    indent = 0
    for line in filter(str.strip, block.split("\n")):
        number_match = _NUMBERED.match(line)
        if not entries:
            if not number_match or number_match[2] != "1":
                raise ModelOutputError("the rubric is not a list numbered from 1")
            indent = len(number_match[1])
        follows_label = bool(entries) and items.parse_labelled_item(entries[-1][-1]) is not None
        if number_match and (follows_label or len(number_match[1]) <= indent + 1):
            entries.append([line[number_match.end() :].strip()])
        elif follows_label:
            raise ModelOutputError(f"text follows the label of item {len(entries)}")
        else:
            entries[-1].append(line.strip())
    return [" ".join(lines) for lines in entries]
