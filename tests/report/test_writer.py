import json
import re

import pytest

from rubricd.batch.report.content import Group, Report, Response
from rubricd.batch.report.writer import MAX_TEXT_LENGTH, check_page_path, write_page
from rubricd.errors import InputError
from tests.report.samples import build_result

REPORT = Report(command="audit", title="run")


def read_records(path):
    return [
        json.loads(text) for text in re.findall('class="record">(.*)</script>', path.read_text())
    ]


def build_group(name, text, response_count=1):
    return Group(name, [Response(build_result({"Helps.": 1}), text)] * response_count)


@pytest.mark.parametrize("character", ["a", "<", "😀", "\ud800"])
def test_a_page_stays_within_max_bytes(tmp_path, character):
    path = tmp_path / "report.html"
    groups = (build_group(str(number), character * 1000) for number in range(300))
    write_page(str(path), REPORT, groups, max_bytes=200_000)
    assert 190_000 < path.stat().st_size <= 200_000
    assert read_records(path)[0]["responses"][0]["text"] == character * 1000


def test_max_bytes_shortens_a_long_text_and_skips_an_oversized_group(tmp_path):
    path, text = tmp_path / "report.html", f"start{'a' * MAX_TEXT_LENGTH}end"
    groups = [build_group("oversized", text, 20), build_group("long", text)]
    write_page(str(path), REPORT, groups, max_bytes=200_000)
    [record] = read_records(path)
    pattern = r"starta+\n\[8 characters are omitted from this page]\na+end"
    assert re.fullmatch(pattern, record["responses"][0]["text"])
    write_page(str(path), REPORT, groups)
    assert [record["responses"][0]["text"] for record in read_records(path)] == [text, text]


def test_replaces_reports_does_not_allow_replacing_another_file(tmp_path):
    report_path, other_path = str(tmp_path / "report.html"), tmp_path / "other.html"
    write_page(report_path, REPORT, [])
    other_path.write_text("<!doctype html>")
    check_page_path(report_path, replaces_reports=True)
    check_page_path(str(other_path), overwrite=True)
    for path, replaces_reports in [(report_path, False), (str(other_path), True)]:
        with pytest.raises(InputError, match="exists"):
            check_page_path(path, replaces_reports=replaces_reports)
