"""Finding the prompt, the rubric and the answer, and reading the settings."""

import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rubricd.client.reward.config import RewardConfig
from rubricd.rubrics.chat_templates import (
    parse_rendered_prompt,
    starts_in_thinking,
    strip_end_token,
    strip_prompt_prefix,
    strip_trailing_tokens,
)
from rubricd.rubrics.errors import StatusError
from rubricd.rubrics.rows import extract_completion_answer, find_prompt, find_rubric, parse_label

ITEM = {"criterion": "Is kind.", "points": 3}
CHAT = [{"role": "user", "content": "Hi"}]
STEPS = [{"role": "assistant", "content": "Hi"}, {"role": "tool", "content": "4"}]
plain_texts = st.text(
    st.characters(exclude_characters="<[", exclude_categories=["Cs"]), max_size=60
)


def render_chatml(turns, opening=""):
    body = "".join(f"<|im_start|>{t['role']}\n{t['content']}<|im_end|>\n" for t in turns)
    return f"{body}<|im_start|>assistant\n{opening}"


@pytest.mark.parametrize(
    "row",
    [
        {"rubrics": [ITEM | {"tags": ["a"]}]},
        {"rubrics": None, "Rubrics": (ITEM,)},
        {"rubrics": json.dumps([ITEM])},
    ],
)
def test_a_rubric_is_found_in_each_storage_format(row):
    assert find_rubric(row) == [ITEM]


def test_weights_are_points():
    rubric = [{"title": "Kindness", "description": "Is kind.", "weight": 3}]
    assert find_rubric({"rubric": rubric}) == [{"criterion": "Is kind.", "points": 3}]


@pytest.mark.parametrize("missing", [None, float("nan"), [], "", " ", "[]", "null"])
def test_an_empty_cell_is_no_rubric(missing):
    assert find_rubric({"rubrics": missing}) is None


def test_a_rubric_that_cannot_be_read_is_never_replaced_by_a_generated_one():
    for broken in ("Be kind.", 3, ITEM):
        with pytest.raises(StatusError, match="rubrics"):
            find_rubric({"rubrics": broken})
    with pytest.raises(StatusError, match="not JSON"):
        parse_label(repr([ITEM]))


@pytest.mark.parametrize("encode", [lambda label: label, json.dumps])
def test_a_label_is_a_row_messages_a_rubric_or_an_answer(encode):
    assert parse_label(encode({"prompt": CHAT})) == {"prompt": CHAT}
    assert parse_label(encode(CHAT)) == {"prompt": CHAT}
    assert parse_label(encode([ITEM])) == {"rubrics": [ITEM]}
    assert parse_label(encode(["Short. [Hard Rule]"])) == {"rubrics": ["Short. [Hard Rule]"]}
    for answer in ("42", 42, None, ["Paris", "paris"], "[0, 1)", []):
        assert parse_label(encode(answer)) == {}


@pytest.mark.parametrize(
    ("completion", "thinking", "answer"),
    [
        ("plan</think>Hi", True, "Hi"),
        ("<think>plan", True, None),
        ("plan", True, None),
        ("plan</think>Hi", False, "plan</think>Hi"),
        ("plan</think>", True, ""),
        ([{"role": "assistant", "content": "plan"}], True, None),
        ([{"role": "assistant", "content": "Hi", "reasoning_content": "plan"}], True, "Hi"),
        ([{"role": "assistant", "content": "Hi", "reasoning_content": ""}], True, "Hi"),
        ([{"role": "assistant", "content": "", "reasoning_content": "plan"}], True, None),
        ([{"role": "assistant", "content": None, "thinking": "plan"}], False, None),
        (STEPS, False, [*STEPS, {"role": "assistant", "content": ""}]),
    ],
)
def test_only_the_answer_is_judged(completion, thinking, answer):
    assert extract_completion_answer(completion, thinking) == answer


def test_a_final_tool_call_is_part_of_the_answer():
    call = {"type": "function", "function": {"name": "search", "arguments": '{"q": "Nile"}'}}
    answer = extract_completion_answer(
        [{"role": "assistant", "content": "Looking.", "tool_calls": [call]}], False
    )
    assert answer.startswith("Looking.") and "search" in answer and "Nile" in answer


def test_a_rendered_prompt_shows_whether_the_response_starts_in_thinking():
    assert starts_in_thinking(render_chatml(CHAT, "<think>\n"), "plan") is True
    assert starts_in_thinking(render_chatml(CHAT, "<think>\n\n</think>\n\n"), "<think>Hi") is False
    prompt = render_chatml([{"role": "user", "content": "What is <think>"}])
    assert starts_in_thinking(prompt, "Hi</think>Bye") is False
    assert starts_in_thinking(prompt, "<think>plan") is True


@given(
    st.lists(st.tuples(st.sampled_from(["system", "user", "assistant"]), plain_texts), min_size=1)
)
def test_chatml_turns_are_recovered_exactly(pairs):
    turns = [{"role": role, "content": content} for role, content in pairs]
    assert parse_rendered_prompt(render_chatml(turns, "<think>\n")) == turns


def test_a_prompt_that_only_mentions_a_template_stays_as_it_is():
    prompt = "What does <|im_start|>assistant\n mean, and [INST]?"
    assert find_prompt({"prompt": prompt}) == prompt


def test_only_the_token_that_ended_a_response_is_dropped():
    assert strip_end_token("a <|im_end|> <b>c</b><|im_end|>") == "a <|im_end|> <b>c</b>"
    assert strip_end_token("<b>c</b>") == "<b>c</b>"


@pytest.mark.parametrize(
    "response", ["<s>old</s>", "Done.<|hidden_text|>", "Use <|im_end|> here.", "Done.\n"]
)
def test_only_known_trailing_tokens_are_stripped(response):
    assert strip_trailing_tokens(response) == response
    assert strip_trailing_tokens(f"{response}<|im_end|>\n<pad>") == response


@given(plain_texts, plain_texts, st.integers(0, 60), st.booleans(), st.booleans())
def test_a_response_is_found_whatever_the_tokenizer_did_to_the_prompt(
    content, response_text, truncated_length, is_normalized, repeats_prompt
):
    prompt = render_chatml([{"role": "user", "content": f"e\u0301 {content}"}])
    response = response_text + (prompt + "more" if repeats_prompt else "")
    decoded = unicodedata.normalize("NFC", prompt) if is_normalized else prompt
    decoded = decoded.replace("<|im_end|>", "<|im_end|> ")[
        min(truncated_length, len(decoded) - 33) :
    ]
    assert strip_prompt_prefix(decoded + response, prompt) == response


def test_another_prompts_query_has_no_response():
    assert (
        strip_prompt_prefix(
            render_chatml(CHAT) + "Hello", render_chatml([{"role": "user", "content": "Bye"}])
        )
        is None
    )


def test_settings_come_from_arguments_and_then_from_the_environment(monkeypatch):
    variables = {
        "THINKING": "False",
        "SAMPLES": "3",
        "ROWS": '{"set": 1}',
        "FALLBACK": "json:dumps",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"RUBRICD_{name}", value)
    arguments = {"samples": 2, "token": "t"}
    expected = RewardConfig(thinking=False, samples=2, rows={"set": ["1"]}, fallback=json.dumps)
    assert RewardConfig.pop_from_arguments(arguments) == expected and arguments == {"token": "t"}


@pytest.mark.parametrize(
    "bad",
    [
        {"thinking": "maybe"},
        {"samples": 0},
        {"samples": 1.5},
        {"timeout": "inf"},
        {"outage_seconds": "nan"},
        {"on_failure": "zero"},
        {"max_unscorable_share": 10},
        {"rows": "chat"},
        {"fallback": "no_such:function"},
    ],
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        RewardConfig.pop_from_arguments(bad)
