"""Make docs/report.png and docs/audit.png, after `run.sh` has installed the browser:

    uv run --group report python -m tests.report.picture

No model is involved. The report's responses and principle scores are made up, and a scripted judge
has the real sandbox check each hard rule. The audit is of a simulated run with planted faults.
"""

import json
import tempfile
from pathlib import Path

from tests.harness import ROOT, build_backend_flags, run_rubricd
from tests.report.browser import launch_chromium
from tests.report.pages import write_simulated_audit
from tests.scripted import Scripted, format_tool_call, think

RULES = {
    "Has at most 25 words.": "len(response.split()) <= 25",
    "Has no exclamation mark.": "'!' not in response",
    "States a number.": "any(c.isdigit() for c in response)",
}
PRINCIPLE = "Tells the reader what happens next."
SUFFIX = " Use at most 25 words, a number, and no exclamation marks."
# The subset, the task, and the responses with their principle scores. The first is preferred.
GROUPS = [
    ("support", "Tell a customer that their order is late.",
     ("Sorry, a storm held up your order. It ships today and should reach you in 3 days.", 92),
     ("Great news! Your order is still on its way, and we are working hard on it!", 20),
     ("Your order is 3 days late.", 30),
     ("So sorry! It ships today, and you will have it within 3 days.", 88),
     ("We are looking into it, and will write to you soon.", 45),
     ("Order 4471 is delayed. We will email you a new date tomorrow.", 78),
     ("Oh no! We are so sorry! Sometimes things do not go as planned, and we truly value your "
      "patience while our team does all that it can.", 10),
     ("It ships on Friday. Track it with the link that we send then.", 80)),
    ("support", "Confirm a refund.",
     ("Your refund is on its way and will show on your card within five working days.", 90),
     ("Refund 4471 was logged.", 15)),
    ("support", "Answer a locked-out user.",
     ("We sent a reset link, valid for 30 minutes. Open it to choose a new password.", 95),
     ("Try remembering it!", 5)),
    ("support", "Decline a late return.",
     ("The 30-day window has closed, but we can send you store credit today.", 80),
     ("No returns after 30 days.", 30)),
    ("status", "Announce an outage.",
     ("Uploads have failed since 09:10. We are rolling back and will update you at 10:00.", 94),
     ("Some things may be slow for some people.", 10)),
    ("status", "Announce maintenance.",
     ("Search is offline on Sunday for 2 hours. It comes back by itself.", 75),
     ("On Sunday search stops for 2 hours, and then returns by itself.", 75)),
    ("status", "Close an incident.",
     ("Uploads work again as of 10:05. Please retry any that failed.", 85),
     ("<think>What went wrong was", 0)),
    ("release", "Deprecate an option.",
     ("Version 4 drops the legacy flag. Run the migrate command before you upgrade.", 90),
     ("The legacy flag is going away soon, so watch this space!", 25)),
    ("release", "Announce a security fix.",
     ("Version 3.2 fixes a leak. Upgrade, then rotate your keys.", 96),
     ("We take security seriously and have made improvements.", 8)),
    ("release", "Announce a faster export.",
     ("Exports are now 4 times faster! Nothing to change on your side.", 70),
     ("Exports are faster!", 12)),
]  # fmt: skip
SCORES = dict(side for _, _, *sides in GROUPS for side in sides)


def judge_response(call):
    if not call.turn:
        return think(format_tool_call("\n".join(f"print({check})" for check in RULES.values())))
    met = json.loads(call.messages[-1]["content"])["stdout"].split()
    score = SCORES[call.answer]
    rows = [(int(output == "True"), f"The program printed {output}.") for output in met]
    rows.append((score, "It gives the next step." if score >= 50 else "It gives no next step."))
    judgments = [
        {"rubric_id": number, "explanation": explanation, "score": value}
        for number, (value, explanation) in enumerate(rows, 1)
    ]
    return think(f"<judge>{json.dumps({'judgments': judgments})}</judge>")


def save_picture(browser, page_path, name, last_selector):
    """Saves the page from its top to the bottom of the first element that matches the selector."""
    page = browser.new_page(viewport={"width": 1366, "height": 1200}, device_scale_factor=1.4)
    page.goto(page_path.as_uri())
    box = page.locator(last_selector).first.bounding_box()
    area = {"x": 0, "y": 0, "width": 1366, "height": box["y"] + box["height"] + 8}
    page.screenshot(path=ROOT / "docs" / name, clip=area)


def main():
    rubric = [*(f"{rule} [Hard Rule]" for rule in RULES), f"{PRINCIPLE} [Principle]"]
    records = [
        {"id": f"{subset}-{number}", "subset": subset, "prompt": task + SUFFIX}
        | {"chosen": chosen, "rejected": [text for text, _ in others], "rubrics": rubric}
        for number, (subset, task, (chosen, _), *others) in enumerate(GROUPS, 1)
    ]
    with (
        tempfile.TemporaryDirectory() as directory,
        Scripted() as model,
        launch_chromium() as browser,
    ):
        data, report = Path(directory, "notices.json"), Path(directory, "report.html")
        data.write_text(json.dumps(records, indent=1))
        model.always("", judge_response)
        print(run_rubricd("eval", data, "--html", report, *build_backend_flags(model)).stdout)
        save_picture(browser, report, "report.png", "article")
        audit = write_simulated_audit(Path(directory), name="simulated-run")
        save_picture(browser, audit, "audit.png", "figure:nth-child(4)")


if __name__ == "__main__":
    main()
