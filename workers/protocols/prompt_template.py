"""A prompt with named slots, whose delimiters the text in those slots cannot forge."""

import re
from collections.abc import Collection

from rubricd.errors import StartupError
from rubricd.rubrics.escaping import compile_tag_escaper, escape_all_markers
from rubricd.rubrics.transcripts import compile_line_quoter, is_role_prefix

_SLOT = re.compile(r"\{(conversation|items?|reference)\}")
_CLOSING_TAG = re.compile(r"</([\w -]{1,64})>")
_HEADING = re.compile(r"#{1,6} +\S")


class PromptTemplate:
    def __init__(self, text: str, required: Collection[str], optional: Collection[str]) -> None:
        """Raises `StartupError` unless `text` has all `required` slots, and no unsupported one."""
        self.text = text.strip()
        # Literal text at even indexes, and slot names at odd ones.
        self._parts = _SLOT.split(self.text)
        self.slots = frozenset(self._parts[1::2])
        supported = ", ".join(f"{{{name}}}" for name in (*required, *optional))
        for name in required:
            if name not in self.slots:
                raise StartupError(f"has no {{{name}}} slot; this protocol fills {supported}")
        for name in sorted(self.slots - {*required, *optional}):
            raise StartupError(f"has the slot {{{name}}}, but this protocol fills only {supported}")
        self._escape_tags = compile_tag_escaper(_CLOSING_TAG.findall(self.text))
        self._quote_lines = compile_line_quoter(_list_delimiter_lines(self.text))

    def escape(self, text: str) -> str:
        """Returns a user's text without chat markers, or this template's tags and delimiters."""
        return self._quote_lines(self._escape_tags(escape_all_markers(text)))

    def render(self, **escaped_texts: str) -> str:
        """Fills the slots in one pass, so a slot name inside `escaped_texts` stays text."""
        return "".join(
            escaped_texts[part] if index % 2 else part for index, part in enumerate(self._parts)
        )


def _list_delimiter_lines(template: str) -> set[str]:
    """Returns the Markdown headings, and the text that precedes and follows each slot.

    That is the adjacent line, or the label before a slot, such as `Item:` in `Item: {item}`.
    """
    lines = [line.strip() for line in template.splitlines() if line.strip()]
    delimiters = set(filter(_HEADING.match, lines))
    for index, line in enumerate(lines):
        if slot := _SLOT.search(line):
            preceding = [line[: slot.start()].rstrip()] if slot.start() else lines[:index][-1:]
            delimiters.update(preceding, lines[index + 1 : index + 2])
    # `format_transcript` quotes forged turns, and the real ones must stay unquoted.
    return {line for line in delimiters if not (_SLOT.search(line) or is_role_prefix(line))}
