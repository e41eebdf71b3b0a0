"""Convert a report's content to the JSON values that the page's script reads."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rubricd.batch.report.content import Group, Plot, Report, Response
from rubricd.rubrics.results import Result, to_plain_data

# An item's criterion, kind and points, and the number of equal items before it in its rubric.
type _ItemKey = tuple[str, str, float | None, int]


def serialize_report(report: Report) -> dict[str, Any]:
    fields = dataclasses.asdict(dataclasses.replace(report, plots=()))
    return fields | {"plots": [_serialize_plot(plot) for plot in report.plots]}


def serialize_group(group: Group, max_text_length: int | None) -> dict[str, Any]:
    """The group's rubric is the union of its results' items, and the verdicts are aligned to it."""
    item_keys = list(
        dict.fromkeys(
            key
            for response in group.responses
            for result in _list_results(response)
            for key in _list_item_keys(result)
        )
    )
    record = {
        "id": str(group.id),
        "location": group.location,
        "subset": group.subset,
        "outcome": group.outcome,
        "prompt": list(group.prompt),
        "responses": [_serialize_response(response, item_keys) for response in group.responses],
    }
    if max_text_length:
        record = {name: _shorten_texts(value, max_text_length) for name, value in record.items()}
    return record | {"rubric": [key[:3] for key in item_keys]}


def _serialize_plot(plot: Plot) -> dict[str, Any]:
    series = [
        {
            "name": series.name,
            "points": [
                (float(x), float(y)) for x, y in series.points if y is not None and math.isfinite(y)
            ],
        }
        for series in plot.series
    ]
    return dataclasses.asdict(dataclasses.replace(plot, series=())) | {"series": series}


def _list_results(response: Response) -> list[Result]:
    return [response.result, response.other_result] if response.other_result else [response.result]


def _list_item_keys(result: Result) -> list[_ItemKey]:
    counts: Counter[tuple[str, str, float | None]] = Counter()
    keys = []
    for judgment in result.judgments:
        item = judgment.criterion, judgment.kind, judgment.points
        keys.append((*item, counts[item]))
        counts[item] += 1
    return keys


def _align_values[T](
    result: Result, values: Sequence[T], item_keys: list[_ItemKey]
) -> list[T | None]:
    """`values` are in the order of `result.judgments`, and are returned in that of `item_keys`."""
    values_by_key = dict(zip(_list_item_keys(result), values, strict=False))
    return [values_by_key.get(key) for key in item_keys]


def _serialize_response(response: Response, item_keys: list[_ItemKey]) -> dict[str, Any]:
    labels = response.labels
    return {
        "name": response.name,
        "steps": list(response.steps),
        "text": response.text,
        "original": response.original,
        "preferred": response.is_preferred,
        "labels": _align_values(response.result, labels, item_keys) if labels else [],
        "results": [_serialize_result(result, item_keys) for result in _list_results(response)],
    }


def _serialize_result(result: Result, item_keys: list[_ItemKey]) -> dict[str, Any]:
    verdicts = [(judgment.score, judgment.explanation) for judgment in result.judgments]
    return {
        "status": result.status,
        "score": result.score,
        "normalized": result.normalized,
        "raw_score": result.raw_score,
        "tool_calls": to_plain_data(result.tool_calls),
        "truncated": result.truncated,
        "error": to_plain_data(result.error),
        "forced_verdict": result.forced_verdict,
        "verdicts": _align_values(result, verdicts, item_keys),
        "samples": [sample.score for sample in result.samples or []],
    }


def _shorten_texts(value: Any, max_length: int) -> Any:
    """Replaces the middle of each string that exceeds `max_length` with a note."""
    if isinstance(value, dict):
        return {name: _shorten_texts(member, max_length) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_shorten_texts(element, max_length) for element in value]
    if not isinstance(value, str) or len(value) <= max_length:
        return value
    note = f"\n[{len(value) - max_length:,} characters are omitted from this page]\n"
    return value[: max_length // 2] + note + value[-max_length // 2 :]
