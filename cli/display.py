"""Format rubrics and results for a terminal."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console, RenderableType
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from rubricd.batch.dataset.examples import Example
from rubricd.batch.progress import escape_terminal_text
from rubricd.batch.tasks import PairsTask, PendingExample, Task
from rubricd.rubrics.results import Judgment, Result, Rubric

_KIND_LABELS = {"hard_rule": "hard rule", "principle": "principle"}


def format_record(pending: PendingExample, task: Task) -> str:
    return _capture_output(_render_record(pending, task))


def format_rubric(rubric: Rubric) -> str:
    return _capture_output(_render_rubric(rubric))


def _make_text(text: object, style: str = "") -> Text:
    """Wraps untrusted text, so that neither markup nor escape sequences are interpreted."""
    return Text(escape_terminal_text(text), style)


def _capture_output(parts: Iterable[RenderableType]) -> str:
    console = Console(force_terminal=True)
    with console.capture() as capture:
        for part in parts:
            console.print(part)
    return capture.get()


def _render_record(pending: PendingExample, task: Task) -> Iterator[RenderableType]:
    example = pending.example
    yield Rule(_make_text(f"Record {example.id}", "bold"), align="left")
    yield from _render_preview(example.prompt)
    if pending.rubric and pending.rubric.items:
        yield from _render_rubric(pending.rubric)
    for result in pending.results:
        if task.needs_responses or result.error:
            yield ""
            yield from _render_result(result, example)
    if pair := pending.pair:
        chosen = f"chosen {pair.chosen} ({pair.chosen_score:.4f})"
        rejected = f"rejected {pair.rejected} ({pair.rejected_score:.4f})"
        yield _make_text(f"\nPair: {chosen}, {rejected}", "bold")
    elif isinstance(task, PairsTask):
        yield _make_text("\nNo pair: no two responses are clearly apart", "bold")
    elif pending.best_index is not None:
        yield _make_text(f"\nBest: response {pending.best_index}", "bold")
    yield ""


def _render_preview(text: Any) -> Iterator[RenderableType]:
    """Renders one line of a text, or of a chat's last turn."""
    if isinstance(text, list) and text and isinstance(text[-1], dict):
        text = text[-1].get("content")
    if isinstance(text, str):
        row = Table.grid()
        row.add_column(no_wrap=True, overflow="ellipsis")
        row.add_row(_make_text(" ".join(text[:1000].split()), "italic dim"))
        yield row


def _render_rubric(rubric: Rubric) -> Iterator[RenderableType]:
    yield _make_text(f"Rubric ({rubric.source})", "bold")
    table = _make_item_table()
    for number, item in enumerate(rubric.items, 1):
        label = f"{item['points']:+g} points" if "points" in item else _KIND_LABELS[item["kind"]]
        table.add_row(f"{number}.", _make_text(label, "cyan"), _make_text(item["criterion"]))
    yield table


def _render_result(result: Result, example: Example) -> Iterator[RenderableType]:
    title = _make_text(f"Response {result.index}: " if example.responses else "", "bold")
    if result.error:
        location = f"line {example.line}: " if result.status == "invalid" else ""
        message = f"{result.status}: {location}{result.error.message}"
        yield Text.assemble(title, _make_text(message, "red"))
        return
    notes = [f"normalized {result.normalized:.4f}"]
    if result.samples:
        notes.append(f"mean of {result.valid_samples}")
    if result.tool_calls:
        notes.append(f"tool calls: {len(result.tool_calls)}")
    if result.forced_verdict:
        notes.append("forced verdict")
    if result.truncated:
        notes.append("truncated to 10,000 characters")
    score = _make_text(f"score {result.score:.4f}", "bold")
    yield Text.assemble(title, score, _make_text(f"  ({', '.join(notes)})", "dim"))
    yield from _render_preview(example.responses[result.index])
    table = _make_item_table()
    for judgment in result.judgments:
        explanation = _make_text(judgment.explanation or judgment.criterion)
        table.add_row(f"{judgment.rubric_id}.", _render_verdict(judgment), explanation)
    yield table


def _render_verdict(judgment: Judgment) -> Text:
    score = judgment.score
    if judgment.kind == "principle":
        return _make_text(f"{score:.3g}/100")
    if score not in (0, 1):
        return _make_text(f"met {score:.0%}", "yellow")
    is_met, is_penalty = score == 1, (judgment.points or 0) < 0
    return _make_text("met" if is_met else "not met", "red" if is_met == is_penalty else "green")


def _make_item_table() -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(justify="right", min_width=4)
    table.add_column(no_wrap=True, min_width=9)
    table.add_column(overflow="fold")
    return table
