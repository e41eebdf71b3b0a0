"""The rules for a prompt and a rubric that a caller imports into the store."""

from collections.abc import Sequence
from typing import Any

from rubricd.protos import api_pb2 as api
from rubricd.rubrics import items, records, rows, validation
from rubricd.rubrics.chat_templates import parse_prompt
from rubricd.rubrics.errors import InvalidError

# The rubrics in one `ImportRubricsRequest`.
MAX_IMPORT_COUNT = 1000


def parse_stored_rubric(prompt: Any, rubric: Any) -> api.StoredRubric:
    """Accepts a record's `prompt` and `rubrics` in any of their forms. Raises `StatusError`."""
    rubric_items = records.parse_rubric_items(rows.find_rubric({"rubrics": rubric}))
    return validate_stored_rubric(parse_prompt(prompt), rubric_items)


def validate_stored_rubric(
    messages: Sequence[api.Message], rubric_items: items.Items
) -> api.StoredRubric:
    """Returns the messages, and the rubric with its key. Raises `StatusError`."""
    if not rubric_items:
        raise InvalidError("rubrics", "is missing or empty")
    return api.StoredRubric(
        messages=validation.get_prompt_messages(api.RubricRequest(messages=messages)),
        rubric=items.validate_rubric(rubric_items, "rubrics"),
    )
