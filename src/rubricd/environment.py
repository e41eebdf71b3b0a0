"""Parsing of environment variables, for the client and the service."""

_BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


def parse_boolean(text: str) -> bool | None:
    """Returns the boolean that `text` spells, in any case, or None if it spells neither."""
    return _BOOLEANS.get(text.strip().lower())
