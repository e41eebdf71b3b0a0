"""Which fields go into a request: the protocol's, the user's, and those that a server accepts.

A server reveals an unsupported field only by rejecting a request, which costs no tokens. So a
protocol marks the fields that it can do without, and a rejected one is left out for a while.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from rubricd.errors import StartupError
from rubricd.workers.inference.completions import Body

# How long a replica that rejected an optional field gets calls without it.
REJECTED_FIELD_SECONDS = 60.0

# Each name of the output limit, and its other name. OpenAI's reasoning models accept only the
# second, and some other servers only the first.
TOKEN_LIMIT_FIELDS = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
REGEX_FIELDS = frozenset({"structured_outputs", "regex"})
CONSTRAINT_FIELDS = REGEX_FIELDS | {"response_format"}

# These change what the model is shown, or the form of its reply, under every protocol.
_RESERVED_FIELD = re.compile(
    r"model|models|messages|n|stream|stream_options|stop|stop_token_ids|echo|ignore_eos"
    r"|tools|tool_choice|functions|function_call|structured_outputs|regex|grammar|guided_\w+"
    r"|continue_final_message|add_generation_prompt|truncate_prompt_tokens|transforms"
)


def check_request_fields(request: Mapping[str, Any], protocol_fields: Collection[str]) -> None:
    """Raises `StartupError` if the user's `request` sets a field that the protocol depends on."""
    for name in request:
        if name in protocol_fields or _RESERVED_FIELD.fullmatch(name):
            raise StartupError(f"must not set {name}, which the protocol depends on")
    if "extra_body" in request:
        raise StartupError("must not have extra_body: put its fields in `request` itself")


def select_optional_fields(optional: Body, request: Body, rejected: Collection[str]) -> Body:
    """Returns the `optional` fields that are neither overridden by `request` nor `rejected`."""
    selected = {}
    for name, value in optional.items():
        names = [name, TOKEN_LIMIT_FIELDS[name]] if name in TOKEN_LIMIT_FIELDS else [name]
        accepted_names = [candidate for candidate in names if candidate not in rejected]
        if accepted_names and request.keys().isdisjoint(names):
            selected[accepted_names[0]] = value
    return selected


def find_rejected_fields(
    message: str, sent: Collection[str], required: Collection[str]
) -> set[str]:
    """Returns the fields of `sent` to leave out after a rejection with `message`.

    A message that names no field may be about a constraint, whose errors vary the most.
    """
    words = set(re.findall(r"\w+", message))
    if not words.isdisjoint(TOKEN_LIMIT_FIELDS):  # a gateway may have renamed the field
        words.update(TOKEN_LIMIT_FIELDS)
    if named := words.intersection(sent):
        return named | REGEX_FIELDS.intersection(sent) if named & REGEX_FIELDS else named
    if words.intersection(required) - {"model", "messages"}:
        return set()
    return set(CONSTRAINT_FIELDS.intersection(sent)) or {"reasoning_effort"}.intersection(sent)
