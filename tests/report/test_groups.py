"""Groups of eight long responses from `rubricd score`, in Chromium at 1366x768."""

import json

import pytest

from tests.report import samples
from tests.report.browser import is_on_screen, list_columns, list_record_ids
from tests.report.commands import invoke_rubricd

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def report_path(shared, tmp_path_factory):
    model, service = shared
    directory = tmp_path_factory.mktemp("groups")
    input_path, report_path = directory / "in.json", directory / "report.html"
    groups = [samples.build_group(name) | {"subset": name} for name in ("first", "second")]
    input_path.write_text(json.dumps(groups))
    model.always("", samples.judge_group_response, role="judge")
    invoke_rubricd("score", input_path, "--html", report_path, "--server", service.address)
    model.clear()
    return report_path


def test_a_group_fits_on_one_screen_with_its_best_worst_and_deciding_item(open_page, report_path):
    page = open_page(report_path, "#record=first")
    cells = page.locator("article :is(th, td)")
    assert cells.count() == 9 * (len(samples.CRITERIA) + 3)
    assert is_on_screen(cells)
    assert list_columns(page, ":has(.best)") == [f"Response {samples.BEST_INDEX}"]
    assert list_columns(page, ":has(.worst)") == [f"Response {samples.WORST_INDEX}"]
    assert "no exclamation mark" in page.locator("tr.deciding th").inner_text()


def test_expanded_texts_are_complete_and_keep_criteria_and_scores_in_view(open_page, report_path):
    page = open_page(report_path, "#record=first")
    assert "End of reply" not in page.inner_text("article")
    page.get_by_role("button", name="Expand prompt").click()
    page.get_by_role("button", name="Expand best and worst").click()
    text = page.inner_text("article")
    for expected in ("End of prompt.", "End of reply 2", "End of reply 4", "checksum_4"):
        assert expected in text
    assert text.count("End of explanation.") == 2 * len(samples.CRITERIA)
    is_clipped = "element => element.scrollHeight > element.clientHeight + 1"
    assert not page.locator("article *").evaluate_all(f"all => all.some({is_clipped})")

    last_header = page.get_by_role("button", name="Response 7")
    criterion = page.locator("article .name", has_text="Is polite.")
    criterion.evaluate("element => element.scrollIntoView({ block: 'center' })")
    assert is_on_screen(criterion) and is_on_screen(last_header)

    page.locator("pre").last.evaluate("element => element.scrollIntoView({ block: 'end' })")
    assert is_on_screen(page.get_by_text("The judge's programs"))

    page.get_by_role("button", name="Expand all").click()
    assert len(list_columns(page, ".open")) == 8
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    criterion.last.evaluate("element => element.scrollIntoView({ block: 'center' })")
    assert is_on_screen(criterion.last) and is_on_screen(last_header)


def test_a_clicked_verdict_stays_on_screen_when_its_column_expands(open_page, report_path):
    page = open_page(report_path, "#record=first")
    page.locator("tr.deciding td").nth(3).click()
    assert list_columns(page, ".open") == ["Response 3"]
    assert is_on_screen(page.locator("tr.deciding td.open .badge"))


def test_filters_combine_count_mark_and_clear_together(open_page, report_path):
    page = open_page(report_path)
    page.locator(".rate", has_text="no exclamation mark").click()
    assert page.inner_text("#count") == "8 of 16 responses in 2 records"
    page.get_by_role("button", name="Scores 0.7 to 0.8").click()
    page.select_option("#subset", "second")
    page.locator(".rate", has_text="what happens next").click()
    assert page.inner_text("#count") == "1 of 16 responses in 1 record"
    assert (list_record_ids(page), list_columns(page, ".marked")) == (["second"], ["Response 6"])
    assert page.locator("#overview [aria-pressed=true]").count() == 3
    page.get_by_role("button", name="Clear filters").click()
    assert page.inner_text("#count") == "16 responses in 2 records"
    assert page.locator(".marked, #overview [aria-pressed=true], #filters *").count() == 0
    assert page.input_value("#subset") == ""


def test_the_url_restores_the_view_after_a_reload_and_after_back(open_page, report_path):
    page = open_page(report_path)

    def read_view():
        controls = [page.input_value(selector) for selector in ("#subset", "#search")]
        pressed = page.locator("[aria-pressed=true]").all_inner_texts()
        return page.url, controls, pressed, page.inner_text("#browser")

    views = [read_view()]
    for change_view in (
        lambda: page.select_option("#subset", "second"),
        lambda: page.locator("#search").press_sequentially("reply"),
        page.locator(".rate", has_text="at most 200 words").click,
        page.get_by_role("button", name="Response 2").click,
        page.get_by_role("link", name="second").click,
    ):
        change_view()
        views.append(read_view())
        page.reload()
        assert read_view() == views[-1] != views[-2]
    for expected in reversed(views[:-1]):
        page.go_back()
        assert read_view() == expected


def test_invalid_values_in_the_url_are_ignored(open_page, report_path):
    fragment = "#category=toString&subset=none&bin=10&missed=99&missed=-1&page=7&open=x_9.9&x=%"
    page = open_page(report_path, fragment)
    assert list_record_ids(page) == ["first", "second"]
    assert page.locator("#filters *").count() == 0


def test_a_failure_is_on_screen_with_its_code(open_page, report_path):
    page = open_page(report_path)
    page.get_by_role("button", name="Failures 2").click()
    failure = page.locator(".failure").first
    assert failure.inner_text().startswith("Response 7 unscorable: unclosed_thinking: ")
    assert is_on_screen(failure)
    assert list_columns(page, ".marked") == [f"Response {samples.FAILED_INDEX}"] * 2


def test_search_covers_failure_codes_and_programs(open_page, report_path):
    page = open_page(report_path, "#subset=first")
    for search, index in [("UNCLOSED_thinking", 7), ("print('checksum_5')", 5)]:
        page.fill("#search", search)
        assert list_columns(page, ".marked") == [f"Response {index}"]


def test_criteria_with_a_common_prefix_are_distinguishable(open_page, report_path):
    page = open_page(report_path)
    names = page.locator(".rate .name", has_text=samples.SHARED_PREFIX)
    assert is_on_screen(names)
    suffixes = names.evaluate_all("names => names.map(name => name.lastChild.data)")
    assert suffixes == ["no exclamation mark.", "at most 200 words."]


def test_the_keyboard_reaches_and_expands_a_response(open_page, report_path):
    page = open_page(report_path)
    # Past the skip button, the record's link and its three buttons, to the second response.
    for key in ["Tab", "Enter", *["Tab"] * 6, "Enter"]:
        page.keyboard.press(key)
    assert list_columns(page, ".open") == ["Response 1"]
    page.keyboard.press("Space")
    assert list_columns(page, ".open") == []
