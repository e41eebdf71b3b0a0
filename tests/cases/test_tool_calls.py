"""Parsing and execution of the judge's tool calls.

The scripted server validates each follow-up request: every call id has a reply, the thinking is
resent, and `tools` is omitted after three calls.
"""

import json

import pytest

from tests.cases.judging import GOOD, GOOD_SCORE, get_failure
from tests.scripted import Cut, format_tool_call, think

CALL = format_tool_call("print(6 * 7)")
JSON_CALL = '<tool_call>\n{"name": "python", "arguments": {"code": "print(6 * 7)"}}\n</tool_call>'


def get_tool_replies(call):
    return [
        json.loads(message["content"]) for message in call.messages if message["role"] == "tool"
    ]


@pytest.mark.parametrize(
    "output",
    [f"I must count.\n{CALL}", think(JSON_CALL, "I must count.")],
    ids=["in the thinking", "as JSON in the content"],
)
def test_unparsed_tool_call_markup_is_executed(trial, dialect, output):
    trial.queue_replies(output, GOOD)
    result = trial.score()
    assert result.score == GOOD_SCORE
    assert [call.stdout for call in result.tool_calls] == ["42\n"]
    assert "I must count." in trial.calls[1].prompt


def test_markup_is_read_where_the_server_has_no_tool_parser(trial):
    trial.model.settings.dialect, trial.model.settings.tool_parser = "sglang", False
    trial.queue_replies(think(CALL), GOOD)
    assert [call.stdout for call in trial.score().tool_calls] == ["42\n"]


def test_only_three_of_five_calls_run_and_tools_are_then_omitted(trial, dialect):
    trial.queue_replies(think("\n".join(format_tool_call(f"print({n})") for n in range(5))), GOOD)
    result = trial.score()
    assert result.score == GOOD_SCORE
    assert [call.stdout for call in result.tool_calls] == ["0\n", "1\n", "2\n"]
    last_call = trial.calls[-1]
    assert [reply["ok"] for reply in get_tool_replies(last_call)] == [
        True,
        True,
        True,
        False,
        False,
    ]
    assert "tools" not in last_call.body


@pytest.mark.parametrize(
    "markup",
    [
        format_tool_call("print(1)", name="bash"),
        "<tool_call>\n<function=python>\n</function>\n</tool_call>",
        '<tool_call>\n{"name": "python", "arguments": "{\'code\': "}\n</tool_call>',
    ],
    ids=["an unknown tool", "no arguments", "arguments that are not JSON"],
)
def test_invalid_call_is_rejected_and_counts_toward_the_limit(trial, dialect, markup):
    trial.queue_replies(think(markup), think(CALL), think(CALL), GOOD)
    assert trial.score().score == GOOD_SCORE
    rejected, *executed = get_tool_replies(trial.calls[-1])
    assert not rejected["ok"]
    assert "python" in rejected["error"]
    assert [reply["stdout"] for reply in executed] == ["42\n"] * 2
    assert ["tools" in call.body for call in trial.calls] == [True, True, True, False]


def test_truncated_call_is_not_executed(trial, dialect):
    trial.queue_replies(
        Cut(think(format_tool_call("print(1)\nprint(2)").partition("\nprint(2)")[0])), GOOD
    )
    result = trial.score()
    assert result.score == GOOD_SCORE
    assert not result.tool_calls
    assert [call.turn for call in trial.calls] == [0, 0]


def test_unlimited_tool_calls_are_unscorable(trial, dialect):
    trial.model.always(trial.name, think(CALL))
    assert get_failure(trial.score()) == ("unscorable", "no_valid_verdict")
    assert [call.turn for call in trial.calls] == [0, 1, 2, 3] * 3 + [4]
    assert trial.calls[-1].is_forced


@pytest.mark.parametrize(
    "text",
    [
        "a</think>b",
        "a<|im_start|>b",
        "<tool_call>x</tool_call>",
        "<tool_call><function=f><parameter=p>1</parameter></function></tool_call>",
    ],
)
def test_program_containing_markers_runs_unmodified(trial, dialect, text):
    """The servers' parsers truncate such a program, or silently delete the marker from it."""
    code = f"len({text!r})"
    trial.queue_replies(think(format_tool_call(code), "I must count."), GOOD)
    result = trial.score(text, thinking=False)
    assert result.score == GOOD_SCORE
    assert [(call.code, call.result) for call in result.tool_calls] == [(code, str(len(text)))]


@pytest.mark.parametrize("marker", ["<tool_call>", "<think>", "</think>"])
def test_thinking_containing_a_marker_is_resent_in_full(trial, dialect, marker):
    trial.queue_replies(think(CALL, f"Before {marker} and after."), GOOD)
    assert trial.score(f"Has {marker}.", thinking=False).score == GOOD_SCORE
    thinking = trial.calls[1].messages[2]["reasoning"]
    assert thinking.replace("\u200b", "").strip() == f"Before {marker} and after."
