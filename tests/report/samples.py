"""Made-up results, and groups with long criteria, texts, explanations and programs."""

import json
import random

from rubricd.rubrics.results import Judgment, Result
from tests.scripted import format_tool_call, think

MARKUP = "</script><!--<script><img src=x onerror='window.ran=1'><b>$style &amp;\u2028"
SHARED_PREFIX = "The response must follow the style guide of the support team, which says that it "
CRITERIA = [
    f"{SHARED_PREFIX}has at most 200 words. [Hard Rule]",
    f"{SHARED_PREFIX}has no exclamation mark. [Hard Rule]",
    "Names the order number. [Hard Rule]",
    "Promises no refund. [Hard Rule]",
    "Tells the customer what happens next, and by when. [Principle]",
    "Is polite. [Principle]",
]
# For each response of a group. The second rule causes most of the spread.
VERDICTS = [
    (1, 0, 1, 1, 60, 80),
    (1, 1, 1, 1, 70, 80),
    (0, 0, 1, 1, 20, 40),
    (1, 0, 1, 1, 55, 70),
    (1, 1, 1, 1, 95, 90),
    (1, 1, 1, 1, 80, 60),
    (1, 0, 1, 1, 40, 80),
]
BEST_INDEX, WORST_INDEX, FAILED_INDEX = 4, 2, 7
_WORDS = "the order was held at our depot and it will reach you after we confirm a new date".split()  # noqa: SIM905


def build_result(verdicts):
    """`verdicts` maps each criterion, which is worth one point, to 0 or 1."""
    judgments = [
        Judgment(number, criterion, "points", met, "", 1)
        for number, (criterion, met) in enumerate(verdicts.items(), 1)
    ]
    score = sum(verdicts.values()) / len(verdicts)
    return Result(0, 0, "ok", score, score, judgments=judgments)


def generate_text(seed, word_count):
    return " ".join(random.Random(seed).choices(_WORDS, k=word_count)).capitalize() + "."


def build_group(name):
    """Eight responses, of which the last never closes its thinking."""
    responses = [
        f"{generate_text(f'{name} {index}', 400)}\n\nEnd of reply {index}"
        for index in range(len(VERDICTS))
    ]
    prompt = f"Answer the customer of {name}. {generate_text(name, 200)} End of prompt."
    responses.append(f"<think>About {name}")
    return {"id": name, "prompt": prompt, "responses": responses, "rubrics": CRITERIA}


def judge_group_response(call):
    """Runs a 40-line program, and then gives the response's VERDICTS."""
    index = int(call.answer[-1])
    if not call.turn:
        lines = [f"count_{n} = response.count({word!r})" for n, word in enumerate(_WORDS * 3)]
        return think(format_tool_call("\n".join([*lines[:39], f"print('checksum_{index}')"])))
    judgments = [
        {
            "rubric_id": number,
            "explanation": f"{generate_text(10 * index + number, 80)} End of explanation.",
            "score": score,
        }
        for number, score in enumerate(VERDICTS[index], 1)
    ]
    return think(f"<judge>{json.dumps({'judgments': judgments})}</judge>")
