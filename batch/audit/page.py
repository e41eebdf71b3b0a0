"""Write an audit as a report page, with whole groups as its examples."""

import itertools
from collections.abc import Iterator

from rubricd.batch.audit import tables
from rubricd.batch.audit.auditor import Audit
from rubricd.batch.audit.database import Line
from rubricd.batch.audit.plots import build_plots
from rubricd.batch.report.content import Finding, Group, Headline, Link, Report, Response, Table
from rubricd.batch.report.writer import write_page
from rubricd.rubrics.results import Error, Judgment, Result, Sample, ToolCall

MAX_PAGE_BYTES = 16_000_000
MAX_GROUP_RESPONSES = 32
DISAGREEMENT_COUNT = 20
SAMPLE_GROUP_COUNT = 30
DISAGREEMENT, SAMPLE = "judges differ", "sample"

_SELECT_DISAGREEMENTS = f"""
SELECT id, logged_reward, rescored_reward, step FROM rescores WHERE logged_reward != rescored_reward
ORDER BY abs(logged_reward - rescored_reward) DESC, step, id LIMIT {DISAGREEMENT_COUNT}"""
_SELECT_SAMPLE = f"""
SELECT min(id) AS id FROM responses JOIN (
    SELECT group_id, row_number() OVER (ORDER BY step, group_id) AS position,
        count(*) OVER () AS total
    FROM groups
) USING (group_id)
WHERE position * {SAMPLE_GROUP_COUNT} // total > (position - 1) * {SAMPLE_GROUP_COUNT} // total
GROUP BY position ORDER BY position"""
# The groups of the responses `$ids`, in that order. A group that is cut keeps those responses.
_SELECT_GROUPS = f"""
WITH examples AS (
    SELECT unnest($ids) AS id, unnest(range(len($ids))) AS rank
), ranks AS (
    SELECT group_id, min(rank) AS rank FROM examples JOIN responses USING (id) GROUP BY group_id
), members AS (
    SELECT rank, step, id, time, count(*) OVER (PARTITION BY group_id) AS response_count
    FROM responses JOIN ranks USING (group_id)
    QUALIFY row_number() OVER (
        PARTITION BY group_id ORDER BY list_contains($ids, id) DESC, id
    ) <= {MAX_GROUP_RESPONSES}
)
SELECT rank, step, response_count, list(id ORDER BY time, len(id), id) AS ids FROM members
GROUP BY ALL ORDER BY rank"""


def write_audit_page(audit: Audit, path: str) -> None:
    database, rescoring = audit.database, audit.rescoring
    disagreements = database.fetch_rows(_SELECT_DISAGREEMENTS)
    # Each example response and why it is shown, most important first.
    reasons = [
        (example_id, finding.kind.replace("_", " "))
        for finding in audit.findings
        for example_id in finding.example_ids
    ]
    reasons += [(row["id"], DISAGREEMENT) for row in disagreements]
    reasons += [(row["id"], SAMPLE) for row in database.fetch_rows(_SELECT_SAMPLE)]
    rows = database.fetch_rows(_SELECT_GROUPS, ids=[example_id for example_id, _ in reasons])
    links: dict[str, Link] = {}
    for row in rows:
        row["reason"] = reasons[row["rank"]][1]
        row["title"] = reasons[row["rank"]][0]
        if audit.axis.kind != "none":
            row["title"] = f"{audit.axis.format_step(row['step'])}, {row['title'][:8]}"
        links |= {line_id: Link(row["title"], index) for index, line_id in enumerate(row["ids"])}
    findings = [
        Finding(finding.message, [links[example_id] for example_id in finding.example_ids])
        for finding in audit.findings
    ]
    findings = findings or [Finding("No findings.")]
    if disagreements:
        examples = [links[row["id"]] for row in disagreements[:5]]
        findings.append(Finding("The two judges differ most on these rollouts.", examples))
    report = Report(
        command="audit",
        title=tables.get_title(audit),
        headline=Headline("Responses", f"{audit.response_count:,}", tables.describe_groups(audit)),
        notes=tables.list_notes(audit),
        findings=findings,
        tables=[Table(*tables.build_parts_table(audit)), *_build_criteria_table(audit)],
        plots=build_plots(audit),
        sources=("logged", rescoring.judge_name) if rescoring else None,
        selection="The groups of the examples above, and a sample of groups from the whole run.",
    )
    groups = (_read_group(audit, row) for row in rows)
    write_page(
        path,
        report,
        (group for group in groups if group.responses),
        max_bytes=MAX_PAGE_BYTES,
        as_private_as=database.permissions_path,
    )


def _build_criteria_table(audit: Audit) -> Iterator[Table]:
    if audit.criteria:
        rows = [[c.text, f"{c.pass_rate:.1%}", f"{c.response_count:,}"] for c in audit.criteria]
        yield Table(["Criteria that many groups share", "Met", "Responses"], rows)


def _read_group(audit: Audit, row: Line) -> Group:
    lines = {line["id"]: line for line in audit.database.read_lines(row["ids"])}
    # Links address a response by its index, so the group ends at a line that has been deleted.
    present = [lines[line_id] for line_id in itertools.takewhile(lines.__contains__, row["ids"])]
    rescored = audit.rescoring.results if audit.rescoring else {}
    responses = [
        Response(
            _convert_line(line, index),
            text=line.get("response"),
            other_result=rescored.get(line["id"]),
            steps=_list_turns(line.get("steps")),
        )
        for index, line in enumerate(present)
    ]
    is_cut = len(present) < row["response_count"]
    return Group(
        row["title"],
        responses,
        prompt=_list_turns(present[0].get("prompt") if present else None),
        location=f"{len(present)} of {row['response_count']:,} responses" if is_cut else "",
        subset=row["reason"],
    )


def _list_turns(messages: list[dict[str, str]] | None) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in messages or []]


def _convert_line(line: Line, index: int) -> Result:
    judgments = [
        Judgment(
            number,
            item["criterion"],
            item["kind"],
            judgment["score"],
            judgment["explanation"],
            item.get("points"),
        )
        for number, (item, judgment) in enumerate(
            zip(line["rubrics"] or [], line["judgments"], strict=False), 1
        )
    ]
    # The log has each sample's normalized score, of which the score is a fixed multiple.
    scale = line["score"] / line["normalized"] if line["normalized"] else 1
    samples = [
        Sample("ok", value and value * scale, value, None, [], None)
        for value in line["sample_scores"]
    ]
    return Result(
        line["id"],
        index,
        line["status"],
        score=line["score"],
        normalized=line["normalized"],
        raw_score=line["raw_score"],
        judgments=judgments,
        samples=samples or None,
        tool_calls=[ToolCall(**call) for call in line["tool_calls"] or []],
        truncated=line["truncated"],
        forced_verdict=line["forced_verdict"],
        error=line["error"] and Error(**line["error"]),
    )
