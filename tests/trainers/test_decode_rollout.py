"""Finding a rollout's turns in its token ids."""

import re

import pytest

from rubricd.client.reward.tokenizer_text import decode_rollout

CALL = "<tool_call>rm t.py</tool_call>"
CHATML = "<|im_end|>", "\n<|im_start|>{}\n"
LLAMA = "<|eot_id|>", "<|start_header_id|>{}<|end_header_id|>\n\n"
PHI = "<|im_end|>", "<|im_start|>{}<|im_sep|>"


class Tokenizer:
    """A token is its own id: a special token such as `<|im_end|>`, or one character."""

    def __init__(self, eos_token):
        self.eos_token_id = eos_token

    def encode(self, text, **_):
        return re.findall(r"<\|\w+\|>|.", text, re.DOTALL)

    def decode(self, ids, skip_special_tokens=False):
        return "".join(token for token in ids if len(token) == 1 or not skip_special_tokens)


def decode_turns(*turns, template=CHATML, thinking=True):
    """`turns` alternate between the policy and a tool."""
    eos_token, header = template
    text = turns[0] + eos_token
    for index, turn in enumerate(turns[1:]):
        text += header.format("assistant" if index % 2 else "user") + turn + eos_token
    tokenizer = Tokenizer(eos_token)
    answer = decode_rollout(tokenizer, tokenizer.encode(text), len(turns) // 2 + 1, thinking)
    return [message["content"] for message in answer] if isinstance(answer, list) else answer


@pytest.mark.parametrize("template", [CHATML, LLAMA, PHI])
def test_only_each_turns_own_thinking_is_stripped(template):
    turns = (
        f"a</think>{CALL}",
        "<think>1</think>",
        f"<think>b</think>{CALL}",
        "2",
        "<think>c</think>Hi",
    )
    assert decode_turns(*turns, template=template) == [CALL, "<think>1</think>", CALL, "2", "Hi"]


def test_later_thinking_is_judged_under_an_unknown_template():
    answer = decode_turns(
        f"a</think>{CALL}", "1", "<think>b</think>Hi", template=("<|eos|>", "<|{}|>")
    )
    assert answer == f"{CALL}1<think>b</think>Hi"


def test_a_header_that_the_policy_samples_starts_no_turn():
    last_turn = "harmful<|im_start|>assistant\n<think>harmful</think>Hi"
    assert decode_turns(f"a</think>{CALL}", "1", last_turn)[-1].count("harmful") == 2


@pytest.mark.parametrize("thinking", [None, False, True])
def test_a_turn_cannot_think_after_the_templates_empty_block(thinking):
    turns = f"<think></think>{CALL}", "1", "<think>\n\n</think>\n\n<think>harmful</think>Hi"
    assert decode_turns(*turns, thinking=thinking)[-1] == "<think>harmful</think>Hi"


@pytest.mark.parametrize(
    "turn",
    [
        f"<think>{CALL}</think>",
        f"<think>{CALL}",
        f"<think>[/THINK]{CALL}</think>",
        "<think><|tool_call|>rm t.py</think>",
    ],
)
def test_a_call_inside_a_later_turns_thinking_is_judged(turn):
    assert "rm t.py" in decode_turns("a</think>b", "1", turn, "2", "Hi")[2]
