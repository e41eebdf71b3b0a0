"""A rubric's items: their labels, their rules and their key."""

import hashlib
import json
import re
from collections.abc import Sequence

from rubricd.protos import api_pb2 as api
from rubricd.rubrics import limits
from rubricd.rubrics.errors import InvalidError

Items = Sequence[api.RubricItem]

# The three worker roles. The last two are also the two kinds of rubric.
GENERATOR, TYPED, POINTS = "generator", "typed", "points"

KINDS = {
    "hard_rule": api.KIND_HARD_RULE,
    "principle": api.KIND_PRINCIPLE,
    "points": api.KIND_POINTS,
}
KIND_NAMES = {kind: name for name, kind in KINDS.items()}
LABELS = {api.KIND_HARD_RULE: "[Hard Rule]", api.KIND_PRINCIPLE: "[Principle]"}
# A label in any letter case and spacing. Group 1 matches only in a hard rule's.
KIND_LABEL = re.compile(r"\[\s*+(?:(hard[\s_-]*+rule)|principle)\s*+\]", re.IGNORECASE)


def get_rubric_kind(items: Items) -> str:
    return POINTS if items[0].kind == api.KIND_POINTS else TYPED


def format_labelled_item(item: api.RubricItem) -> str:
    return f"{item.criterion} {LABELS[item.kind]}"


def parse_labelled_item(text: str) -> api.RubricItem | None:
    """Returns None unless `text` ends in a label."""
    match = KIND_LABEL.match(text, max(text.rfind("["), 0))
    if not match or (suffix := text[match.end() :]).strip(" \t\r\n.*"):
        return None
    criterion = text[: match.start()]
    if "*" in suffix:  # the label is in bold
        criterion = criterion.rstrip("*")
    kind = api.KIND_HARD_RULE if match[1] else api.KIND_PRINCIPLE
    return api.RubricItem(criterion=criterion.strip(), kind=kind)


def validate_rubric(items: Items, field: str = "rubric") -> api.Rubric:
    """Returns the rubric with its key and every kind set. Raises `invalid` for a bad one.

    If no item has points, a kind or a label, each is worth one point.
    """
    if len(items) > limits.MAX_RUBRIC_ITEMS:
        raise InvalidError(
            field, f"has {len(items):,} items; the limit is {limits.MAX_RUBRIC_ITEMS}"
        )
    if sum(limits.count_bytes(item.criterion) for item in items) > limits.MAX_RUBRIC_BYTES:
        raise InvalidError(field, f"has more than {limits.MAX_RUBRIC_BYTES:,} bytes of text")
    if all(map(_is_plain_item, items)):
        items = [api.RubricItem(criterion=item.criterion, points=1) for item in items]
    validated = [_validate_item(item, f"{field}[{i}]") for i, item in enumerate(items)]
    if len({item.kind == api.KIND_POINTS for item in validated}) > 1:
        raise InvalidError(field, "mixes items that have points with hard rules or principles")
    if all(item.kind == api.KIND_POINTS and not item.points for item in validated):
        raise InvalidError(
            field, "has 0 points on every item, so every response would score the same"
        )
    content = json.dumps([[item.criterion, item.kind, item.points] for item in validated])
    return api.Rubric(key=hashlib.sha256(content.encode()).hexdigest()[:32], items=validated)


def _is_plain_item(item: api.RubricItem) -> bool:
    return not (item.HasField("points") or item.kind or KIND_LABEL.search(item.criterion))


def _validate_item(item: api.RubricItem, field: str) -> api.RubricItem:
    if item.HasField("points"):
        if item.kind not in (api.KIND_UNSPECIFIED, api.KIND_POINTS):
            raise InvalidError(field, "has both points and a kind; give one")
        if item.points and not limits.MIN_POINTS <= abs(item.points) <= limits.MAX_POINTS:
            bounds = f"{limits.MIN_POINTS:g} <= abs(points) <= {limits.MAX_POINTS:g}"
            problem = f"must be 0 or satisfy {bounds}, got {item.points:g}"
            raise InvalidError(f"{field}.points", problem)
        item = api.RubricItem(criterion=item.criterion, kind=api.KIND_POINTS, points=item.points)
    elif labelled_item := parse_labelled_item(item.criterion):
        if item.kind not in (api.KIND_UNSPECIFIED, labelled_item.kind):
            raise InvalidError(f"{field}.kind", "contradicts the label that the criterion ends in")
        item = labelled_item
    elif item.kind not in LABELS:
        raise InvalidError(field, "needs points, a kind, or [Hard Rule] or [Principle] at its end")
    if not item.criterion.strip():
        raise InvalidError(f"{field}.criterion", "is empty")
    return item
