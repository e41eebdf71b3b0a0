"""Column lookup, and the bounds on what a record's keys can cost."""

import tracemalloc

import pytest

from rubricd.rubrics.fields import find_columns, get_field
from rubricd.rubrics.records import normalize_item


def test_columns_are_ordered_by_name_and_then_by_exact_spelling():
    columns = ["Question", 7, " PROMPT", "question", "other", "prompt"]
    expected = ("prompt", " PROMPT", "question", "Question")
    assert find_columns(columns, "prompt", "question") == expected


def test_a_name_with_long_padding_matches_no_field():
    assert find_columns(["question" + " " * 1000], "question") == ()


@pytest.mark.parametrize(
    ("record_count", "key_count", "key_length"),
    [(2, 1, 5_000_000), (60, 1, 200_000), (25, 200, 2000)],
)
def test_the_keys_of_past_records_retain_bounded_memory(record_count, key_count, key_length):
    tracemalloc.start()
    try:
        for record_index in range(record_count):
            row = {f"{record_index} {i}".ljust(key_length, "x"): 1 for i in range(key_count)}
            row |= {"prompt": "p", "criterion": "c", "points": 1}
            assert get_field(row, "prompt") == "p"
            assert normalize_item(row, "rubrics[0]") == {"criterion": "c", "points": 1}
        del row
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < 8_000_000
