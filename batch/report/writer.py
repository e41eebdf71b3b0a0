"""Write a report: one page that holds its style, its script and its content.

Users' text enters only as JSON, the script puts it into the page only as text, and the page's
content security policy allows no other script and no request.
"""

import base64
import hashlib
import json
import os
import string
from collections.abc import Iterable
from importlib import resources
from typing import Any

import orjson

from rubricd.batch.output import check_output_directory, open_atomic_write
from rubricd.batch.progress import print_status
from rubricd.batch.report.content import Group, Report
from rubricd.batch.report.serialization import serialize_group, serialize_report
from rubricd.errors import InputError

# On a page with `max_bytes`, the limit for each text, explanation and program.
MAX_TEXT_LENGTH = 20_000
# Concatenated in this order into one script element.
_SCRIPT_NAMES = ("common", "view", "plot", "overview", "cells", "matrix", "record", "page")
_MAX_NOTE_BYTES = 200
_GENERATOR_OFFSET_LIMIT = 400


def check_page_path(
    path: str, overwrite: bool = False, *, replaces_reports: bool = False, report_id: str = ""
) -> None:
    """Raises `InputError` unless `path` is writable, and either new or allowed to be replaced.

    `replaces_reports` allows replacing a report whose id starts with `report_id`.
    """
    check_output_directory(path)
    if not os.path.exists(path):
        return
    if not os.path.isfile(path):
        raise InputError(f"--html needs a file's name, and {path} is not one")
    with open(path, "rb") as file:
        header = file.read(_GENERATOR_OFFSET_LIMIT)
    is_report = f'name="generator" content="rubricd {report_id}'.encode() in header
    if not (overwrite or (replaces_reports and is_report)):
        raise InputError(
            f"{path} exists. Remove it, name another report, or start over with --overwrite."
        )


def write_page(
    path: str,
    report: Report,
    groups: Iterable[Group],
    *,
    max_bytes: int | None = None,
    as_private_as: str | None = None,
    report_id: str = "report",
) -> None:
    """Replaces `path` atomically, with permissions no wider than those of `as_private_as`.

    With `max_bytes`, long texts are shortened and each group that no longer fits is omitted.
    """
    style = _read_asset("page.css")
    script = "".join(_read_asset(f"{name}.js") for name in _SCRIPT_NAMES)
    page = string.Template(_read_asset("page.html")).substitute(
        report_id=report_id,
        style=style,
        style_hash=_compute_policy_hash(style),
        script_hash=_compute_policy_hash(script),
    )
    prefix, suffix = page.split("<!-- data -->")
    head = prefix.encode() + _encode_data_element("overview", serialize_report(report))
    tail = f"<script>{script}</script>{suffix}".encode()
    byte_count, omitted_count = len(head) + len(tail) + _MAX_NOTE_BYTES, 0
    max_text_length = MAX_TEXT_LENGTH if max_bytes else None
    with open_atomic_write(path, as_private_as=as_private_as) as file:
        file.write(head)
        for group in groups:
            element = _encode_data_element("record", serialize_group(group, max_text_length))
            if max_bytes and byte_count + len(element) > max_bytes:
                omitted_count += 1
            else:
                byte_count += file.write(element)
        if omitted_count:
            note = f"Records omitted to limit the size of this page: {omitted_count:,}."
            file.write(_encode_data_element("note", note))
        file.write(tail)
    print_status(f"Wrote the report to {path}.")


def _encode_data_element(class_name: str, value: Any) -> bytes:
    try:
        text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)  # NaN becomes null
    except orjson.JSONEncodeError:  # a lone surrogate, which only an escape sequence can represent
        text = json.dumps(value, default=float).encode()
    text = text.replace(b"<", b"\\u003c")
    return b'<script type="application/json" class="%s">%s</script>\n' % (class_name.encode(), text)


def _read_asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _compute_policy_hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
