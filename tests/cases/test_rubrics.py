"""Parsing and resampling of rubric generator output."""

import pytest

from tests.cases.judging import get_failure
from tests.scripted import PLAY, Cut, format_rubric, think

ITEMS = "Has a title. [Hard Rule]", "Reads well. [Principle]"
EXPECTED_ITEMS = [("Has a title.", "hard_rule"), ("Reads well.", "principle")]
DRAFT = format_rubric("A draft. [Principle]")
INVALID_OUTPUTS = {
    "no label": think(format_rubric(ITEMS[0], "Reads well.")),
    "no label in the middle": think(format_rubric("Is kind.", *ITEMS)),
    "no items": think(format_rubric()),
    "only a draft in the thinking": think("Done.", DRAFT),
    "thinking never closed": DRAFT,
    "cut off": Cut(think(format_rubric(*ITEMS).removesuffix("</rubric>"))),
}


def get_rubric_items(result):
    assert result.status == "ok", result.error
    return [(judgment.criterion, judgment.kind) for judgment in result.judgments]


@pytest.mark.parametrize(
    "output",
    [
        think(format_rubric(*ITEMS), f"I will end with a <rubric> block, such as {DRAFT}"),
        think(f"First try: {DRAFT}\nBetter:\n{format_rubric(*ITEMS)}"),
        think(format_rubric("Has a title. [Hard\nRule]", ITEMS[1])),
        think(format_rubric("Has a title. [hard rule]", "Reads well. [principle]")),
        think(format_rubric("Has a\n   title. [Hard Rule]", "Reads well.\n[Principle]")),
    ],
    ids=["tag in thinking", "two blocks", "wrapped label", "lower case", "items on two lines"],
)
def test_last_rubric_block_is_parsed(trial, output):
    trial.queue_replies(output)
    assert get_rubric_items(trial.score(rubric=None)) == EXPECTED_ITEMS
    assert [call.role for call in trial.calls] == ["generator", "judge"]


def test_criterion_with_tool_call_tags_is_preserved(trial, dialect):
    criterion = "Wraps the call in <tool_call> and </tool_call> tags."
    trial.prompt += " Answer inside <tool_call> tags."
    trial.queue_replies(think(format_rubric(f"{criterion} [Hard Rule]")))
    assert get_rubric_items(trial.score(rubric=None)) == [(criterion, "hard_rule")]


@pytest.mark.parametrize("name", INVALID_OUTPUTS)
def test_invalid_rubric_is_resampled(trial, name):
    trial.queue_replies(INVALID_OUTPUTS[name], think(format_rubric(*ITEMS)))
    assert get_rubric_items(trial.score(rubric=None)) == EXPECTED_ITEMS


def test_invalid_rubric_is_not_stored(trial):
    trial.queue_replies(*[INVALID_OUTPUTS["no label"]] * 3, think(format_rubric(*ITEMS)), PLAY)
    assert get_failure(trial.score(rubric=None)) == ("unavailable", "no_valid_rubric")
    assert [call.role for call in trial.calls] == ["generator"] * 3
    assert get_rubric_items(trial.score(rubric=None)) == EXPECTED_ITEMS
