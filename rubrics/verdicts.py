"""Read the verdicts out of a judge's answer.

A verdict is taken as the model wrote it or not at all: nothing is completed, clamped or defaulted.
"""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from rubricd.protos import api_pb2 as api
from rubricd.rubrics.errors import ModelOutputError
from rubricd.rubrics.escaping import remove_control_markers
from rubricd.rubrics.items import Items
from rubricd.rubrics.thinking import replace_lone_surrogates

# Each block costs a pass over the text, so their number is bounded. No real answer comes near it.
MAX_BLOCKS = 16

_BLOCK_START = re.compile(r"<judge>\s*+(?:```\w*+\s*+)?(?=\{)")
_BLOCK_END = re.compile(r"\s*+(?:```\s*+)?</judge>")
_BACKSLASH = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')
_ESCAPE = re.compile(r"\\++(?:[nrt]|u([0-9a-fA-F]{4}))?")
_INCIDENTAL = re.compile(r"[^\w{}\[\]]++|[\U00010000-\U0010ffff]")
_BOOLEAN_LIST = re.compile(
    r"\[\s*+(?:true|false)(?:\s*+,\s*+(?:true|false))*+\s*+(?:,\s*+)?\]", re.IGNORECASE | re.ASCII
)
_OBJECT_START = re.compile(r'\{\s*+"')
_VERDICT_KEY = re.compile(r'"(?:criteria_met|score)"\s*+:')
# vLLM's tool parser deletes such a span from an answer.
_TOOL_CALL_SPAN = re.compile(r"<tool_call>.*?(?:</tool_call>|\Z)", re.DOTALL)

# None for one that is broken.
Block = dict[str, object] | None


@dataclass(frozen=True)
class Verdict:
    scores: list[int]
    explanations: list[str]


class QuoteDetector:
    """Recognizes a JSON object that the judge has copied from `shown`, which is the users' text."""

    def __init__(self, shown: str) -> None:
        self._shown = shown

    @functools.cached_property
    def normalized_text(self) -> str:
        if "{" not in self._shown:
            return ""
        variants = {self._shown, _TOOL_CALL_SPAN.sub("", self._shown)}
        return "\n".join(map(_normalize_for_comparison, variants))

    def is_quote(self, source: str) -> bool:
        text = self.normalized_text
        return bool(text) and _normalize_for_comparison(source) in text


def parse_verdict(answer: str, items: Items, shown: str, is_lossy: bool = False) -> Verdict:
    """ReVeR's `<judge>` block. `shown` is the users' text: a block found there is a quote.

    `is_lossy` means that a server may have deleted parts of `answer`, and so disguised a quote.
    """
    blocks = _find_blocks(answer)
    quotes = QuoteDetector(shown)
    if blocks and is_lossy and "rubric_id" in quotes.normalized_text:
        raise ModelOutputError(
            "the <judge> block may be a quote from which the server deleted a marker"
        )
    return _select_verdict(
        blocks, lambda block: _parse_block(block, items), quotes, "<judge> block"
    )


def parse_json_verdict(
    answer: str, items: Items, is_numbered: bool, quotes: QuoteDetector
) -> Verdict:
    """A general judge's object, in the form of `build_verdict_schema`, amid any prose."""
    return _select_verdict(
        _find_verdict_objects(answer),
        lambda block: _parse_object(block or {}, items, is_numbered),
        quotes,
        "JSON verdict",
    )


def build_verdict_schema(
    items: Items, is_numbered: bool, has_explanations: bool
) -> dict[str, object]:
    """The JSON schema of one item's judgment, or if `is_numbered` of all, by item number.

    An array would not do, because OpenAI's strict mode cannot give each element its own type.
    """

    def build_object(properties: dict[str, object]) -> dict[str, object]:
        closed = {"required": list(properties), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}

    def build_judgment(item: api.RubricItem) -> dict[str, object]:
        explanation = {"explanation": {"type": "string"}} if has_explanations else {}
        if item.kind == api.KIND_PRINCIPLE:
            score = {"type": "integer", "minimum": 0, "maximum": 100}
            return build_object({**explanation, "score": score})
        return build_object({**explanation, "criteria_met": {"type": "boolean"}})

    if not is_numbered:
        return build_judgment(items[0])
    return build_object({str(n): build_judgment(item) for n, item in enumerate(items, 1)})


def _select_verdict(
    blocks: list[tuple[str, Block]],
    parse: Callable[[Block], Verdict],
    quotes: QuoteDetector,
    name: str,
) -> Verdict:
    """The last block that is no quote must be valid, and no valid earlier one may disagree."""
    if not blocks:
        raise ModelOutputError(f"the answer has no {name}")
    own_blocks = [value for source, value in blocks if not quotes.is_quote(source)]
    if not own_blocks:
        raise ModelOutputError(f"the {name} is a quote from the response")
    verdict = parse(own_blocks.pop())
    for draft in own_blocks:
        try:
            scores = parse(draft).scores
        except ModelOutputError:
            continue
        if scores != verdict.scores:
            raise ModelOutputError(f"the answer has {name}s that disagree")
    return verdict


def parse_booleans(answer: str, count: int, shown: str) -> list[bool]:
    """The grader's list. Amid prose, a list that also occurs in `shown` is a quote."""
    lists = _find_boolean_lists(answer)
    if not _BOOLEAN_LIST.fullmatch(answer.strip().removeprefix("```json").strip("`\n ")):
        lists -= _find_boolean_lists(shown)
    if len(lists) != 1:
        raise ModelOutputError(f"the answer has {len(lists)} lists of booleans of its own, not one")
    [values] = lists
    if len(values) != count:
        raise ModelOutputError(f"the answer has {len(values)} booleans for {count} items")
    return list(values)


def _find_boolean_lists(text: str) -> set[tuple[bool, ...]]:
    return {
        tuple(word == "true" for word in re.findall("true|false", source.lower()))
        for source in _BOOLEAN_LIST.findall(text)
    }


def _normalize_for_comparison(text: str) -> str:
    """`text` without the spacing, escaping and markers that can change when it is quoted."""
    unescaped = _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else "", text)
    return _INCIDENTAL.sub("", remove_control_markers(unescaped))


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        raise ValueError("a key is repeated")
    return mapping


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_reject_duplicate_keys)


def _escape_stray_backslashes(answer: str) -> str:
    """LaTeX in an explanation is no valid escape. Keep such a backslash as a character."""
    return _BACKSLASH.sub(lambda match: match[1] or "\\\\", answer)


def _find_verdict_objects(answer: str) -> list[tuple[str, Block]]:
    """The source and value of each outermost JSON object that has a verdict's key.

    Such a key outside of them belongs to a broken object, whose verdict may be the real one.
    """
    text = _escape_stray_backslashes(answer)
    objects: list[tuple[str, Block]] = []
    prose_start = position = 0
    for _ in range(4 * MAX_BLOCKS):
        start = _OBJECT_START.search(text, position)
        if _VERDICT_KEY.search(text, prose_start, start.start() if start else len(text)):
            raise ModelOutputError("the verdict is not valid JSON, or repeats a key")
        if not start:
            return objects
        try:
            value, prose_start = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            position = start.start() + 1
            continue
        position = prose_start
        if _VERDICT_KEY.search(source := text[start.start() : position]):
            objects.append((source, value))
    raise ModelOutputError(f"the answer has {4 * MAX_BLOCKS} or more JSON objects")


def _parse_object(block: dict[str, object], items: Items, is_numbered: bool) -> Verdict:
    judgments: list[object] = [block]
    if is_numbered:
        numbers = [str(number) for number in range(1, len(items) + 1)]
        if block.keys() != set(numbers):
            raise ModelOutputError(f'the verdict\'s keys are not "1" to "{len(items)}"')
        judgments = [block[number] for number in numbers]
    verdict = Verdict([], [])
    for number, (item, judgment) in enumerate(zip(items, judgments, strict=True), 1):
        prefix = f"item {number}: " if is_numbered else ""
        fields = judgment if isinstance(judgment, dict) else {}
        if item.kind == api.KIND_PRINCIPLE:
            score = _parse_integer(fields.get("score"))
            if score is None or not 0 <= score <= 100:
                raise ModelOutputError(f"{prefix}`score` is not an integer from 0 to 100")
        elif isinstance(is_met := fields.get("criteria_met"), bool):
            score = int(is_met)
        else:
            raise ModelOutputError(f"{prefix}`criteria_met` is not true or false")
        verdict.scores.append(score)
        verdict.explanations.append(_parse_explanation(fields.get("explanation")))
    return verdict


def _parse_explanation(value: object) -> str:
    return replace_lone_surrogates(value) if isinstance(value, str) else ""


def _find_blocks(answer: str) -> list[tuple[str, Block]]:
    """Each block's source and value. JSON decides where it ends, so it may mention the tags."""
    text = _escape_stray_backslashes(answer)
    blocks: list[tuple[str, Block]] = []
    position = 0
    for _ in range(MAX_BLOCKS + 1):
        start = _BLOCK_START.search(text, position)
        if not start:
            return blocks
        try:
            value, position = _DECODER.raw_decode(text, start.end())
        except (ValueError, RecursionError):
            position = start.end()
            blocks.append((text[position:].partition("</judge>")[0], None))
        else:
            closed = _BLOCK_END.match(text, position)
            blocks.append((text[start.end() : position], value if closed else None))
    raise ModelOutputError(f"the answer has more than {MAX_BLOCKS} <judge> blocks")


def _parse_block(block: Block, items: Items) -> Verdict:
    if block is None:
        raise ModelOutputError("the <judge> block is not closed, or is not JSON")
    judgments = block.get("judgments")
    if not isinstance(judgments, list) or not all(
        isinstance(judgment, dict) for judgment in judgments
    ):
        raise ModelOutputError("`judgments` is not a list of objects")
    by_id = {_parse_integer(judgment.get("rubric_id")): judgment for judgment in judgments}
    if len(judgments) != len(items) or by_id.keys() != set(range(1, len(items) + 1)):
        raise ModelOutputError(f"the ids are not 1 to {len(items)}, once each")
    verdict = Verdict([], [])
    for number, item in enumerate(items, 1):
        score = _parse_integer(by_id[number].get("score"))
        max_score = 100 if item.kind == api.KIND_PRINCIPLE else 1
        if score is None or not 0 <= score <= max_score:
            raise ModelOutputError(
                f"the score of item {number} is not an integer from 0 to {max_score}"
            )
        verdict.scores.append(score)
        verdict.explanations.append(_parse_explanation(by_id[number].get("explanation")))
    return verdict


def _parse_integer(value: object) -> int | None:
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    return None
