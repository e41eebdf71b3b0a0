"""Findings, plots, two sources and large pages, written by `write_page` and opened in Chromium."""

import math

import pytest

from rubricd.batch.report.content import (
    Finding,
    Group,
    Headline,
    Link,
    Marker,
    Plot,
    Report,
    Response,
    Series,
    Table,
)
from rubricd.batch.report.writer import write_page
from rubricd.rubrics.results import Error, Result
from tests.report.browser import is_on_screen, list_columns, list_record_ids
from tests.report.samples import MARKUP, build_result

pytestmark = pytest.mark.heavy


@pytest.fixture
def open_report(open_page, tmp_path):
    def open_report(groups=(), max_bytes=None, **fields):
        report = Report(**{"command": "audit", "title": "run"} | fields)
        write_page(str(tmp_path / "report.html"), report, groups, max_bytes=max_bytes)
        return open_page(tmp_path / "report.html")

    return open_report


def test_a_finding_links_to_its_response_and_back_returns_to_it(open_report):
    responses = [Response(build_result({"Helps.": index % 2}), "text") for index in range(40)]
    groups = [Group(f"step {step} & #1", responses) for step in range(30)]
    finding = Finding("Reward follows length.", [Link("step 25 & #1", 33), Link("absent")])
    page = open_report(groups, findings=[finding], selection="Thirty examples.")
    assert page.locator("#histogram").is_hidden()
    page.locator("#findings a").click()
    assert list_record_ids(page) == ["step 25 & #1"]
    assert list_columns(page, ".marked") == ["Response 33"]
    assert is_on_screen(page.locator("thead .marked"))
    page.go_back()
    assert len(list_record_ids(page)) == 20
    page.wait_for_function("() => scrollY === 0")


def test_a_plot_has_its_series_its_marker_and_a_readout(open_report):
    series = [
        Series("weak", [(step, step / 100) for step in range(101)]),
        Series("strong", [(0, 0.5), (25, None), (50, math.nan), (100, 0.25)]),
    ]
    plots = [
        Plot("Reward", series, [Marker(50, "gap")], y_format="percent"),
        Plot("Constant", [Series("one", [(1_800_000_000, 3)])], x_name="time"),
        Plot("Empty", [Series("none", [(0, None)])]),
    ]
    page = open_report(plots=plots)
    reward, constant, empty = page.locator("figure").all()
    weak, strong = reward.locator("polyline").evaluate_all(
        "lines => lines.map(line => Array.from(line.points, ({ x, y }) => [x, y]))"
    )
    assert (len(weak), len(strong)) == (101, 2)
    assert strong == [[weak[0][0], weak[50][1]], [weak[100][0], weak[25][1]]]
    marker_x = reward.locator("path.marker").evaluate("path => path.getBBox().x")
    assert marker_x == pytest.approx(weak[50][0])
    assert reward.locator("output").all_inner_texts() == ["100%", "25%"]
    reward.locator("svg").press("ArrowLeft")
    assert reward.locator(".readout, output").all_inner_texts() == ["step 99", "99%", ""]
    reward.locator("svg").hover(position={"x": 1, "y": 50})
    assert reward.locator(".readout, output").all_inner_texts() == ["step 0", "0%", "50%"]
    assert constant.locator(".readout").inner_text() == "2027-01-15 08:00:00 UTC"
    assert "No data." in empty.inner_text()


def test_two_sources_have_their_differing_verdicts_marked(open_report):
    result = build_result({"Helps.": 1, "Cites.": 1})
    other_results = [
        result,
        build_result({"Cites.": 0, "Helps.": 1, "Only in B.": 1}),
        Result(0, 0, "deadline", error=Error("timeout", "too slow")),
        None,
    ]
    group = Group("q", [Response(result, other_result=other) for other in other_results])
    page = open_report([group], sources=("old.jsonl", "new.jsonl"))
    assert page.locator("tbody .name").all_inner_texts() == ["Helps.", "Cites.", "Only in B."]
    differing_cell = page.locator("tr", has_text="Cites.").locator("td.differs")
    assert differing_cell.locator(".badge").all_inner_texts() == ["met", "not met"]
    assert page.locator(".differs").count() == 1
    assert page.inner_text(".failure") == "Response 2 (B) deadline: timeout: too slow"
    page.get_by_role("button", name="Differences 1").click()
    assert list_columns(page, ".marked") == ["Response 1", "Response 2"]


def test_markup_in_the_overview_is_rendered_as_text(open_report):
    result = build_result({MARKUP: 1})
    page = open_report(
        [Group(MARKUP, [Response(result, "\ud800", result, name=MARKUP)], location=MARKUP)],
        title=MARKUP,
        headline=Headline(MARKUP, MARKUP, MARKUP, MARKUP),
        findings=[Finding(MARKUP, [Link(MARKUP, 0)])],
        tables=[Table([MARKUP], [[MARKUP]])],
        plots=[Plot(MARKUP, [Series(MARKUP, [(0, 1)])], [Marker(0, MARKUP)], MARKUP, MARKUP)],
        sources=(MARKUP, MARKUP),
    )
    assert page.text_content("text.marker") == page.text_content("#headline") == MARKUP
    page.locator("#findings a").click()
    page.reload()
    assert list_record_ids(page) == [MARKUP]
    assert page.locator("img, b").count() == 0


def test_a_bounded_page_says_what_it_omits(open_report):
    responses = [Response(build_result({"Helps.": 1}), "a" * 100_000)]
    groups = [Group(str(number), responses) for number in range(20)]
    finding = Finding("Long.", [Link("0"), Link("19")])
    page = open_report(groups, max_bytes=200_000, findings=[finding])
    omitted_count = 20 - len(list_record_ids(page))
    assert page.inner_text("#notes").endswith(f"size of this page: {omitted_count}.")
    assert page.locator("#findings a").all_inner_texts() == ["0"]


def test_twenty_thousand_responses_are_drawn_a_page_at_a_time(open_report):
    def build_group(number):
        results = [build_result({f"Item {number} {n}": met for n in range(5)}) for met in (0, 1)]
        responses = [Response(results[0], f"Answer {number}. " * 50)] * 19
        return Group(str(number), [*responses, Response(results[1], "The best.")])

    page = open_report(map(build_group, range(1000)))
    assert page.inner_text("#count") == "20,000 responses in 1,000 records"
    assert page.locator("main *, #overview *").count() < 15_000
    page.click("#next")
    assert list_record_ids(page) == [str(number) for number in range(20, 40)]
    page.fill("#search", "answer 999.")
    assert (len(list_columns(page, "")), list_columns(page, ":has(.best)")) == (16, ["Response 19"])
    page.get_by_role("button", name="Show all 20").click()
    assert (list_record_ids(page), len(list_columns(page, ""))) == (["999"], 20)
