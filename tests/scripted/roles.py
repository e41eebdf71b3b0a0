"""Default replies for each role, and helpers that format model output."""

import hashlib
import json
import re
import uuid
from statistics import fmean

from tests.scripted import tokens
from tests.scripted.call import LABEL, ZERO_WIDTH
from tests.scripted.script import HANG, Fail, Sleep, YesProbability

DIRECTIVE = re.compile(r"\[\[(scores|tool|sleep|hang|fail|babble) ?([^][]*)\]\]")
CONTROL_CRITERION = "The response names Paris."
# By name, and by number in the API's Kind.
KINDS = {"hard rule": "hard_rule", 1: "hard_rule", 2: "principle", 3: "points"}


def think(answer, thinking="Let me look at it."):
    """Format a complete output. The prompt already contains the opening <think> tag."""
    return f"{thinking}\n</think>\n\n{answer}"


def format_tool_call(code, name="python"):
    return tokens.format_call_markup(name, {"code": code})


def format_verdict(*scores, ids=None, explanation="Checked."):
    judgments = [
        {"rubric_id": rubric_id, "explanation": explanation, "score": score}
        for rubric_id, score in zip(ids or range(1, len(scores) + 1), scores, strict=True)
    ]
    return f"<judge>\n{json.dumps({'judgments': judgments})}\n</judge>"


def format_json_verdict(role, *scores, explanation="Checked."):
    """Format a general judge's verdict. A bool is `criteria_met`, and an int is `score`."""
    explanations = {"explanation": explanation} if explanation else {}
    judgments = {
        str(number): explanations | {"criteria_met" if type(score) is bool else "score": score}
        for number, score in enumerate(scores, 1)
    }
    return json.dumps(judgments if role == "all_items" else judgments["1"])


def format_rubric(*items):
    lines = "".join(f"{number}. {item}\n" for number, item in enumerate(items, 1))
    return f"<rubric>\n{lines}</rubric>"


def compute_item_scores(answer, rubric, sample=0):
    """The score that every judge gives each item.

    Items are labelled strings, or dicts or objects with `criterion` and `kind` or `points`.
    """
    scripted_scores = _parse_scripted_scores(answer, sample)
    scores = []
    for index, (criterion, kind, _) in enumerate(map(_parse_item, rubric)):
        if scripted_scores:
            scores.append(scripted_scores[min(index, len(scripted_scores) - 1)])
        else:
            base_score = _hash_to_score(answer, criterion)
            scores.append(base_score if kind == "principle" else int(base_score >= 50))
    return scores


def compute_expected_score(answer, rubric, sample=0):
    """The `score` that the service should report for `compute_item_scores`."""
    rows = list(
        zip(compute_item_scores(answer, rubric, sample), map(_parse_item, rubric), strict=True)
    )
    if all(kind == "points" for _, (_, kind, _) in rows):
        possible = sum(max(points, 0) for _, (_, _, points) in rows)
        earned = sum(points for met, (_, _, points) in rows if met)
        if not possible:
            return 1 - earned / sum(points for _, (_, _, points) in rows)
        return min(max(earned / possible, 0), 1)
    principles = [score for score, (_, kind, _) in rows if kind == "principle"]
    hard_rules = [score for score, (_, kind, _) in rows if kind == "hard_rule"]
    return sum(hard_rules) + fmean(principles or [0]) / 101


def _parse_item(item):
    if isinstance(item, str):
        item = {"criterion": item}
    get_field = item.get if isinstance(item, dict) else lambda name: getattr(item, name, None)
    label = LABEL.search(get_field("criterion"))
    kind = label[1].lower() if label else get_field("kind") or "points"
    return LABEL.sub("", get_field("criterion")), KINDS.get(kind, kind), get_field("points")


def _hash_to_score(answer, criterion):
    """Return a score in [0, 100] that is independent of each protocol's escaping and trimming."""
    if criterion == CONTROL_CRITERION:
        return 100
    texts = [text.replace(ZERO_WIDTH, "").strip() for text in (answer, criterion)]
    return int.from_bytes(hashlib.sha256(json.dumps(texts).encode()).digest()[:4]) % 101


def _parse_scripted_scores(answer, sample):
    score_groups = dict(DIRECTIVE.findall(answer)).get("scores", "").split("|")
    return [int(score) for score in score_groups[sample % len(score_groups)].split()]


def generate_default_reply(call, samples):
    """Return the default reply. `samples` counts verdicts per answer, to cycle score groups."""
    directives = dict(DIRECTIVE.findall(call.answer))
    if "hang" in directives:
        return HANG
    if "fail" in directives:
        reply = Fail(int(directives["fail"]))
    elif "babble" in directives:
        reply = _format_output(call, "I would rather not say.")
    elif call.body.get("tools") and call.turn < _get_tool_turn_count(call, directives):
        code = f"text = {call.answer[:40]!r}\nprint(len(text))\n6 * 7"
        reply = think(
            format_tool_call(code.replace("<", r"\x3c")), f"Check {call.turn + 1} needs code."
        )
    else:
        sample = 0
        if "|" in directives.get("scores", ""):
            key = call.answer, tuple(call.criteria)
            sample = samples[key]
            samples[key] += 1
        reply = _generate_final_reply(call, sample)
    return Sleep(float(directives["sleep"]), reply) if "sleep" in directives else reply


def generate_zero_verdict(call):
    """Simulate a faulty ReVeR judge whose well-formed verdicts give every item 0."""
    return (
        think(format_verdict(*[0] * len(call.criteria)))
        if call.role == "judge"
        else _generate_final_reply(call, 0)
    )


def _get_tool_turn_count(call, directives):
    return int(directives["tool"] or 1) if "tool" in directives else int(call.role == "other")


def _generate_final_reply(call, sample):
    if call.role == "generator":
        name = uuid.uuid4().hex
        block = format_rubric(
            f"The response must keep rule 1 of rubric {name}. [Hard Rule]",
            f"The response must keep rule 2 of rubric {name}. [Hard Rule]",
            f"The response shows quality 3 of rubric {name}. [Principle]",
        )
        return _format_output(call, block)
    if call.role == "judge":
        block = format_verdict(*compute_item_scores(call.answer, call.criteria, sample))
        return block.removeprefix(call.messages[-1]["content"]) if call.is_forced else think(block)
    if call.role == "grader":
        return json.dumps(
            [bool(met) for met in compute_item_scores(call.answer, call.criteria, sample)]
        )
    if call.role in ("all_items", "per_item"):
        scores = compute_item_scores(call.answer, call.criteria, sample)
        values = [
            score if criterion.endswith("[Principle]") else bool(score)
            for criterion, score in zip(call.criteria, scores, strict=True)
        ]
        return _format_output(call, format_json_verdict(call.role, *values))
    if call.role == "checklist":
        return _compute_yes_probability(
            call.answer, call.criteria[0], _parse_scripted_scores(call.answer, sample)
        )
    return _format_output(call, "Ready.")


def _compute_yes_probability(answer, criterion, scripted_scores):
    base_score = _hash_to_score(answer, criterion)
    if scripted_scores:
        number = re.search(r"\d+", criterion)
        score = scripted_scores[min(int(number[0]) if number else 1, len(scripted_scores)) - 1]
        base_score = 100 if score == 1 else score
    # Rounds back to `base_score` and is never exactly 0, 0.5 or 1.
    return YesProbability((base_score + 0.2) / 100.3)


def _format_output(call, answer):
    return think(answer) if tokens.is_thinking_enabled(call.body) and not call.is_hosted else answer
