"""Reverse chat templates, for callers that supply rendered text.

The messages that these patterns produce determine a stored rubric's key, so they must not change.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from rubricd.protos import api_pb2 as api
from rubricd.rubrics import records
from rubricd.rubrics.thinking import END_THINK, THINK, opens_thinking

# ChatML and Phi-4, Llama 3, Gemma, DeepSeek with GLM and Phi-3, Mistral.
_TURN = re.compile(
    r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>)"
    r"|<\|start_header_id\|>(\w+)<\|end_header_id\|>"
    r"|(?:<start_of_turn>|<\|turn>)(\w+)\n"
    r"|<[|\uff5c]((?i:system|user|assistant))[|\uff5c]>"
    r"|\[(/?INST|SYSTEM_PROMPT)\]"
)
# ChatML or Gemma decoded without special tokens, as in verl's rollout dumps.
_BARE_TURN = re.compile(r"(?:\A|\n)(system|user|assistant|model|tool)(?:\n|\Z)")
# Anthropic's hh-rlhf.
_TRANSCRIPT_TURN = re.compile(r"(?:\A\s*+|\n\n)(Human|Assistant): ?")
_ROLES = {"model": "assistant", "inst": "user", "/inst": "assistant", "system_prompt": "system"}
_TOKEN = (
    r"<[|\uff5c][^\s<>]{1,40}[|\uff5c]>|</s>|<(?:eos|seed:eos|end_of_turn|turn\|)>"
    r"|\[(?:\|endofturn\||/SYSTEM_PROMPT)\]"
)
_START = re.compile(rf"(?:{_TOKEN}|<s>|<bos>|\[gMASK\]|<sop>)*")
_END = re.compile(rf"(?:{_TOKEN})\s*\Z")
# A cheap test that spares ordinary prompts the scan for headers.
_OPEN_TURN_END = re.compile(r"(?:[>\]]|assistant|model|thought)\Z", re.IGNORECASE)
_OPEN_TURN_END_LENGTH = len("assistant")
_OPEN_TURN = re.compile(r"(?:\s|</?think>|<\|channel>thought|<channel\|>)*")

# End-of-turn and padding tokens. The list is closed, so a response cannot hide text in one.
_TRAILING_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<|return|>", "<|pad|>", "<|finetune_right_pad_id|>", "<end_of_turn>", "<turn|>", "<eos>"),
    *("<pad>", "</s>", "<seed:eos>", "<seed:pad>", "[|endofturn|]", "[PAD]"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<\uff5c\u2581pad\u2581\uff5c>"),
)

# How Gemma 4, gpt-oss, Seed and Mistral open and close their thinking.
_OTHER_TAGS = (
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
)
_OPENERS, _CLOSERS = zip((THINK, END_THINK), *_OTHER_TAGS, strict=True)
_CLOSER = re.compile("|".join(map(re.escape, _CLOSERS)))
_THINKING_TOKENS = (
    *(THINK, END_THINK, "<|channel>", "<channel|>", "<|channel|>", "<|message|>"),
    *("<seed:think>", "</seed:think>", "[THINK]", "[/THINK]"),
)

# Fewer matching characters than this between a prompt's end and a query's start could be chance.
_MIN_OVERLAP = 24


def normalize_prompt(prompt: Any) -> Any:
    return (parse_rendered_prompt(prompt) or prompt) if isinstance(prompt, str) else prompt


def parse_prompt(prompt: Any) -> list[api.Message]:
    """Returns the same messages for a prompt whether or not a template has rendered it."""
    return records.parse_messages(normalize_prompt(prompt))


def get_rendered_text(prompt: Any) -> str:
    """Returns `prompt` if a known chat template has rendered it, else ""."""
    return prompt if isinstance(prompt, str) and parse_rendered_prompt(prompt) else ""


def parse_rendered_prompt(text: str) -> list[dict[str, str]] | None:
    """The messages of a rendered prompt. None unless it ends by opening the assistant's turn."""
    if not _OPEN_TURN_END.search(text.rstrip()[-_OPEN_TURN_END_LENGTH:]):
        return None
    turns = _parse_turns(text, list(_TURN.finditer(text)))
    if turns is None and text.startswith(("system\n", "user\n")):
        return _parse_turns(text, list(_BARE_TURN.finditer(text)))
    return turns


def _parse_turns(text: str, headers: list[re.Match[str]]) -> list[dict[str, str]] | None:
    # Another family's markers are part of the user's text.
    headers = [header for header in headers if header.lastindex == headers[-1].lastindex]
    names = [header[header.lastindex or 0].lower() for header in headers]
    roles = [_ROLES.get(name, name) for name in names]
    if len(roles) < 2 or roles[-1] != "assistant":
        return None
    if not _OPEN_TURN.fullmatch(text, headers[-1].end()):
        return None
    # DeepSeek's system prompt has no header.
    preamble = _START.sub("", text[: headers[0].start()], count=1).strip()
    if preamble and headers[0][0].startswith("["):  # Mistral's markers inside a sentence
        return None
    turns = [{"role": "system", "content": preamble}] if preamble else []
    for role, header, next_header in zip(roles, headers, headers[1:], strict=False):
        content = strip_end_token(text[header.end() : next_header.start()])
        if role == "assistant" and END_THINK in content:  # as Qwen's template renders history
            content = content.rpartition(END_THINK)[2].lstrip("\n")
        # Group 1 is ChatML's, which adds no white space, so its turns are recovered exactly.
        turns.append({"role": role, "content": content if header[1] else content.strip()})
    return turns


def parse_transcript(text: str) -> list[dict[str, str]] | None:
    """The messages of a text with `Human:` and `Assistant:` turns, or None for any other text."""
    preamble, *parts = _TRANSCRIPT_TURN.split(text)
    speakers, contents = parts[::2], parts[1::2]
    if preamble or speakers[:1] != ["Human"] or speakers[-1] != "Assistant":
        return None
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": content}
        for speaker, content in zip(speakers, contents, strict=True)
    ]


def strip_end_token(text: str) -> str:
    """Removes the one special token, of any name, that ends a rendered turn."""
    match = _END.search(text, max(len(text) - 64, 0))
    return text[: match.start()] if match else text


def strip_trailing_tokens(response: str) -> str:
    """Removes the end-of-turn and padding tokens at the end of a response."""
    end, cursor = len(response), len(response.rstrip())
    if not response.endswith((">", "]"), 0, cursor):
        return response
    has_html_strikethrough = "<s>" in response
    while response.endswith(_TRAILING_TOKENS, 0, cursor):
        token = next(token for token in _TRAILING_TOKENS if response.endswith(token, 0, cursor))
        if token == "</s>" and has_html_strikethrough:
            break
        end = cursor = cursor - len(token)
        while cursor and response[cursor - 1].isspace():
            cursor -= 1
    return response[:end]


def decode_with_thinking_tags(tokenizer: Any, ids: Sequence[int]) -> str:
    """Without special tokens, except the thinking tags, which some tokenizers count as such."""
    tags = {}
    for tag in _THINKING_TOKENS:
        if len(tokens := tokenizer.encode(tag, add_special_tokens=False)) == 1:
            tags[tokens[0]] = tag
    text, start = "", 0
    for end in [*(i for i, token in enumerate(ids) if token in tags), len(ids)]:
        text += tokenizer.decode(ids[start:end], skip_special_tokens=True)
        text += tags[ids[end]] if end < len(ids) else ""
        start = end + 1
    return text


def normalize_thinking_tags(response: str, thinking: bool | None = None) -> str:
    """The same response, with think tags in place of another family's markers around its thinking.

    Such a closing marker by itself counts only if `thinking` says that the response starts there.
    """
    if opens_thinking(response):
        return response
    for opener, closer in _OTHER_TAGS:
        if response.lstrip().startswith(opener):
            return response.replace(opener, THINK, 1).replace(closer, END_THINK, 1)
    if thinking and (match := _CLOSER.search(response)):
        return response[: match.start()] + END_THINK + response[match.end() :]
    return response


def starts_in_thinking(rendered_prompt: str, response: str) -> bool:
    """Whether the response starts in thinking, which either it or the prompt opens."""
    end = rendered_prompt.rstrip()
    if end.endswith(_CLOSERS):
        return False
    return end.endswith(_OPENERS) or opens_thinking(normalize_thinking_tags(response))


def strip_prompt_prefix(query: str, prompt: str) -> str | None:
    """What follows `prompt` in `query`, which is their tokens decoded. None if it is not there.

    The trainer may have cut the prompt's start, and a tokenizer may change its spaces and accents.
    """
    if query.startswith(prompt):
        return query[len(prompt) :]
    query = query.lstrip("\ufffd")  # the remainder of a truncated character
    offsets = [i for i, character in enumerate(query) if not character.isspace()]
    compact_query = "".join(query.split())
    for form in (prompt, *(unicodedata.normalize(name, prompt) for name in ("NFC", "NFKC"))):
        compact_prompt = "".join(form.split())
        tail, end = compact_prompt[-_MIN_OVERLAP:], len(compact_prompt)
        while tail and (start := compact_query.rfind(tail, 0, end)) >= 0:
            end = start + len(tail)
            if compact_prompt.endswith(compact_query[:end]):
                trailing_space = prompt[len(prompt.rstrip()) :]
                return query[offsets[end - 1] + 1 :].removeprefix(trailing_space)
            end -= 1
    return None
