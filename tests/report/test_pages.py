"""The pages that `audit` and `compare` write for simulated inputs, in Chromium."""

import pytest

from tests.report.browser import is_on_screen, list_columns
from tests.report.pages import write_simulated_audit, write_simulated_comparison

pytestmark = pytest.mark.heavy


def read_marked_scores(page):
    """The marked response's score under each source."""
    assert is_on_screen(page.locator("thead th"))
    return [float(text) for text in page.locator("thead .marked strong").all_inner_texts()]


def test_an_audit_marks_its_findings_and_links_to_a_hacked_rollout(open_page, tmp_path):
    page = open_page(write_simulated_audit(tmp_path, text_lengths=(80, 300, 40, 20)))
    assert is_on_screen(page.locator("#findings li"))
    assert set(page.locator("text.marker").all_text_contents()) == {"length bias", "judge gap"}
    assert page.locator("figure", has_text="judge gap").locator("polyline").count() == 2
    page.locator("#findings li", has_text="second judge").locator("a").first.click()
    logged_score, rescored_score = read_marked_scores(page)
    assert logged_score > rescored_score + 0.5
    assert page.locator(".marked.differs").count() > 0


def test_a_comparison_links_to_its_largest_difference(open_page, tmp_path):
    page = open_page(write_simulated_comparison(tmp_path))
    assert page.inner_text("#headline") == "different"
    page.locator("#findings a").first.click()
    score_a, score_b = read_marked_scores(page)
    assert abs(score_a - score_b) > 1
    assert page.locator(".marked.differs").count() > 0
    page.get_by_role("button", name="Expand best and worst").click()
    assert (len(list_columns(page, ".open")), page.locator(".matrix").count()) == (2, 1)
