"""The report of a `score` or `eval` run."""

import hashlib
import os
from typing import Any

from rubricd.batch.config import OutputConfig
from rubricd.batch.dataset.examples import Example
from rubricd.batch.evaluation import tables
from rubricd.batch.evaluation.preference import classify_outcome
from rubricd.batch.evaluation.summary import Summary
from rubricd.batch.judged_text import read_judged_text
from rubricd.batch.report.content import Group, Headline, Report, Response, Table, Turn
from rubricd.batch.report.writer import check_page_path, write_page
from rubricd.batch.runner import Run
from rubricd.rubrics.chat_templates import parse_prompt
from rubricd.rubrics.errors import StatusError
from rubricd.rubrics.results import Result
from rubricd.rubrics.scoring import ONEPO
from rubricd.rubrics.thinking import (
    END_THINK,
    ONEPO_ANSWER_CHARACTERS,
    apply_onepo_markers,
    list_visible_turns,
)

_ACCURACY_EXPLANATION = (
    "The share of records in which every preferred response scores above every other. A tie, "
    "where those scores are equal, and a failure count as not correct."
)
_MEAN_EXPLANATION = (
    "This mean counts a failure as 0, and takes a points rubric's raw score, which penalties can "
    "make negative. The mean under the histogram omits failures, and uses scores from 0 to 1."
)


def check_report_path(config: OutputConfig, is_resumed: bool) -> None:
    """Without `config.overwrite`, only a resumed run may replace a report, and only its own."""
    if path := config.report_path:
        report_id = _get_report_id(config)
        check_page_path(path, config.overwrite, replaces_reports=is_resumed, report_id=report_id)


def write_report(run: Run, summary: Summary) -> None:
    config = run.config.output
    assert config.report_path
    headline = tables.build_headline(summary)
    explanation = _ACCURACY_EXPLANATION if summary.has_preferences else _MEAN_EXPLANATION
    report = Report(
        command="eval" if run.config.is_evaluation else "score",
        title=os.path.basename(run.dataset.source.name),
        headline=Headline(headline.name, headline.value, headline.details, explanation),
        notes=list(tables.build_notes(summary)),
        tables=[Table(table.header, table.rows) for table in tables.build_tables(summary)],
    )
    groups = (
        build_group(example, results, summary.has_preferences, run.config.request.thinking)
        for example, results in run.read_results()
    )
    report_id = _get_report_id(config)
    write_page(config.report_path, report, groups, as_private_as=config.path, report_id=report_id)


def _get_report_id(config: OutputConfig) -> str:
    """Identifies the run by a hash of its output path, which the report must not reveal."""
    output_path = os.fsencode(os.path.abspath(config.path or ""))
    return hashlib.sha256(output_path).hexdigest()[:12]


def build_group(
    example: Example, results: list[Result], has_preferences: bool, thinking: bool | None
) -> Group:
    responses = [
        Response(
            result,
            **_read_texts(example, result, thinking),
            is_preferred=result.index in (example.preferred or []),
            labels=example.labels[result.index] if example.labels else (),
        )
        for result in results
    ]
    return Group(
        str(example.id),
        responses,
        prompt=_list_prompt_turns(example.prompt),
        location=f"line {example.line}",
        subset=example.subset,
        outcome=classify_outcome(example, results) if has_preferences else None,
    )


def _read_texts(example: Example, result: Result, thinking: bool | None) -> dict[str, Any]:
    """Returns the judged steps and answer, and the complete last turn if it has more text."""
    if (index := result.index) >= len(example.responses):
        return {}
    try:
        steps, last_turn, answer = read_judged_text(example, index, thinking)
    except StatusError:
        return {"text": str(example.responses[index])}
    if result.judge == ONEPO:
        answer = apply_onepo_markers(answer)[:ONEPO_ANSWER_CHARACTERS]
    is_whole = last_turn.removeprefix(END_THINK).strip() == answer.strip()
    return {
        "steps": [(step.role, step.content) for step in steps],
        "text": answer,
        "original": None if is_whole else last_turn,
    }


def _list_prompt_turns(prompt: Any) -> list[Turn]:
    try:
        return list_visible_turns(parse_prompt(prompt))
    except StatusError:
        return []
