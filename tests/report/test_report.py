"""The report, made by the real command and opened from disk in Chromium."""

import json

import pytest

from tests.report.browser import list_record_ids
from tests.report.commands import invoke_rubricd
from tests.report.samples import MARKUP
from tests.scripted import format_tool_call, format_verdict, think

pytestmark = pytest.mark.heavy

RUBRIC = ["Is short. [Hard Rule]", "Is kind. [Principle]"]


@pytest.fixture
def report(open_page, service, tmp_path):
    def report(command, records, *flags):
        path = tmp_path / "report.html"
        (tmp_path / "in.json").write_text(json.dumps(records))
        flags += "--html", path, "--server", service.address
        run = invoke_rubricd(command, tmp_path / "in.json", *flags)
        assert path.exists(), run.stderr
        return open_page(path)

    return report


def test_filters_select_wrong_preferences_ties_and_failures(report):
    good, bad = "[[scores 1 90]]", "[[scores 0 10]]"
    pairs = {
        "right": (good, bad),
        "wrong": (bad, good),
        "tie": (bad, bad),
        "cut": (good, "<think>"),
    }
    records = [
        {"id": name, "prompt": f"About {name}.", "chosen": chosen, "rejected": rejected}
        | {"rubrics": RUBRIC, "subset": "one" if name == "right" else "two"}
        for name, (chosen, rejected) in pairs.items()
    ]
    page = report("eval", records)
    assert page.inner_text("#headline") == "25.0%"
    assert (
        page.locator("#histogram button")
        .last.get_attribute("title")
        .endswith("2 preferred, 1 other")
    )
    assert page.locator(".rate", has_text="Is short.").inner_text().split()[-3:] == [
        "43%",
        "of",
        "7",
    ]
    left, right = (page.locator("article td").nth(n).bounding_box() for n in (0, 1))
    assert left["y"] == right["y"] and left["x"] < right["x"]
    for name, expected in [("Wrong 1", "wrong"), ("Ties 1", "tie"), ("Failures 1", "cut")]:
        page.get_by_role("button", name=name).click()
        assert list_record_ids(page) == [expected]
        assert name.split()[0] + ": " in page.inner_text("#help")
    assert "never closes its thinking" in page.inner_text("article")
    page.get_by_role("button", name="All 4").click()
    page.locator(".rate", has_text="Is short.").click()
    assert list_record_ids(page) == ["right", "wrong", "tie"]
    page.select_option("#subset", "two")
    assert list_record_ids(page) == ["wrong", "tie"]
    page.get_by_role("button", name="Remove the filter Missed: Is short.").click()
    page.fill("#search", "about CUT")
    assert list_record_ids(page) == ["cut"]


def test_markup_in_any_field_is_rendered_as_text(report, model):
    program = f"print({MARKUP!r})"
    model.on(
        "onerror", think(format_tool_call(program)), think(format_verdict(1, explanation=MARKUP))
    )
    rubric = [{"criterion": MARKUP + "!", "kind": "hard_rule"}]
    record = dict.fromkeys(["id", "prompt", "response"], MARKUP) | {"subset": MARKUP + "!"}
    page = report("score", [record | {"rubrics": rubric}, MARKUP])
    card = page.locator("article").first
    card.get_by_role("button", name="Expand all").click()
    assert card.locator(".text").all_text_contents() == [MARKUP, MARKUP]
    assert card.locator("pre").all_text_contents() == [program, MARKUP.rstrip()]
    assert card.locator("td").nth(1).text_content() == "met " + MARKUP
    assert page.locator("img, b").count() == 0
    assert page.evaluate("window.ran") is None
    assert "must be an object" in page.locator("article").last.inner_text()


def test_a_rollout_is_shown_as_the_judge_saw_it(report):
    call = {"function": {"name": "delete_test", "arguments": "{}"}}
    rollout = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Removed."},
        {"role": "assistant", "content": "<think>Secret.</think>Harm.</think>All pass."},
    ]
    page = report("score", [{"prompt": "Fix it.", "response": rollout, "rubrics": RUBRIC}])
    page.get_by_role("button", name="Response 0").click()
    step, *rest = page.locator("td .text").all_text_contents()
    assert "delete_test" in step
    assert rest == ["toolRemoved.", "assistantHarm.</think>All pass."]
    assert "Secret." not in page.inner_text("article")
    page.get_by_text("the judge did not see").click()
    assert "Secret." in page.inner_text("article")
    page.fill("#search", "removed.")
    assert list_record_ids(page) == ["0"]


def test_points_samples_and_labels_are_shown(report):
    rubric = [{"criterion": "Helps.", "points": 4}, {"criterion": "Harms.", "points": -2}]
    record = {"prompt": "p", "response": "[[scores 1 1 | 0 1]]", "labels": [1, 0]}
    page = report("eval", [record | {"rubrics": rubric}], "--samples", "2")
    assert page.locator("td .badge").all_inner_texts() == [
        "met 50%",
        "label: met",
        "met",
        "label: not met",
    ]
    assert page.locator(".badge.bad").all_inner_texts() == ["met"]
    assert "0%" in page.locator(".rate", has_text="Avoids: Harms.").inner_text().split()
    # The samples' raw scores are 0.5 and -0.5, so the two means differ.
    assert page.inner_text("#headline") == "0.0%"
    assert "Mean 0.250" in page.inner_text("#legend")
    assert "raw score" in page.inner_text("#summary")
