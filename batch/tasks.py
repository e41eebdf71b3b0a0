"""Each file command's task: the request for a record, and the lines written for its results."""

import dataclasses
import json
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, override

from rubricd.batch.checkpoint import Entry
from rubricd.batch.config import RequestConfig
from rubricd.batch.dataset.columns import rename_conflicting_column
from rubricd.batch.dataset.examples import Example
from rubricd.client import Client, Event
from rubricd.protos import api_pb2 as api
from rubricd.rubrics import items, records
from rubricd.rubrics.chat_templates import normalize_prompt
from rubricd.rubrics.errors import StatusError
from rubricd.rubrics.results import (
    Pair,
    Result,
    Rubric,
    convert_rubric,
    parse_result,
    to_plain_data,
)

# One line of the output, as a JSON object.
Line = dict[str, Any]


@dataclass(slots=True)
class PendingExample:
    """An example in flight, with the results received so far."""

    example: Example
    # On a resumed run, it starts with the results that need no retry.
    results: list[Result] = field(default_factory=list)
    # The indexes of the responses that were sent, if only some were.
    sent_indexes: list[int] | None = None
    rubric: Rubric | None = None
    best_index: int | None = None
    pair: Pair | None = None

    def serialize_results(self) -> list[Line]:
        """Each error also gets the line number of the example in the input."""
        lines = [result.to_dict() for result in self.results]
        for line in lines:
            if "error" in line:
                line["error"]["line"] = self.example.line
        return lines


class Task:
    """The default behaviour is to score every response."""

    # Stored in resume files.
    name: str
    unit = "responses"
    needs_responses = True
    # Whether the output repeats the input's other columns, which the fingerprint must then cover.
    copies_input = False

    def __init__(self, config: RequestConfig) -> None:
        self.config = config

    def compute_fingerprint(self, example: Example) -> bytes:
        return example.compute_fingerprint(whole=self.copies_input)

    def is_final(self, entry: Entry) -> bool:
        """Whether a resumed run keeps `entry` without a retry."""
        return set(entry.statuses.split()) == {"ok"}

    def build_request(self, pending: PendingExample, saved_entry: Entry | None) -> Any:
        """Returns a readable example's record for the client, or None if `pending` is complete."""
        return pending.example.build_record(self.config.thinking)

    def stream_events(
        self, client: Client, requests: Iterable[Any], include_rubrics: bool
    ) -> Generator[Event]:
        options = dataclasses.asdict(self.config)
        return client.stream(requests, results_only=not include_rubrics, **options)

    def extract_results(self, pending: PendingExample, event: Event) -> list[Result]:
        if not event.result:
            return []
        if pending.sent_indexes:
            event.result.index = pending.sent_indexes[event.result.index]
        return [event.result]

    def build_lines(self, pending: PendingExample) -> list[Line]:
        return pending.serialize_results()


class ScoreTask(Task):
    """Writes one line per response. A resumed run sends only the responses that failed."""

    name = "score"

    @override
    def build_request(self, pending: PendingExample, saved_entry: Entry | None) -> Any:
        request = super().build_request(pending, saved_entry)
        if not saved_entry:
            return request
        scored = [
            parse_result(line) for line in saved_entry.parse_lines() if line["status"] == "ok"
        ]
        if not scored:
            return request
        pending.results += scored
        scored_indexes = {result.index for result in scored}
        pending.sent_indexes = [
            index for index in range(pending.example.size) if index not in scored_indexes
        ]
        # The store may have changed, and a record's responses must share one rubric.
        return request | {
            "responses": [request["responses"][index] for index in pending.sent_indexes],
            "rubrics": pending.example.rubric or to_plain_data(scored[0].judgments),
        }


class RankTask(Task):
    """Writes one line per record, with the index of its best response."""

    name = "rank"
    selects_pairs = False

    @override
    def is_final(self, entry: Entry) -> bool:
        """A retry ranks every response again, so an `unscorable` one does not trigger it."""
        statuses = set(entry.statuses.split())
        return "ok" in statuses and statuses <= {"ok", "unscorable"}

    @override
    def stream_events(
        self, client: Client, requests: Iterable[Any], include_rubrics: bool
    ) -> Generator[Event]:
        return client.stream(
            requests,
            results_only=not include_rubrics,
            rank=True,
            pairs=self.selects_pairs,
            **dataclasses.asdict(self.config),
        )

    @override
    def extract_results(self, pending: PendingExample, event: Event) -> list[Result]:
        if not event.ranking:
            return []
        pending.best_index, pending.pair = event.ranking.best, event.ranking.pair
        return event.ranking.episodes

    @override
    def build_lines(self, pending: PendingExample) -> list[Line]:
        episodes = pending.serialize_results()
        return [{"id": pending.example.id, "best": pending.best_index, "episodes": episodes}]


class PairsTask(RankTask):
    """Writes a chosen and a rejected response for each record that has such a pair."""

    name = "rank --pairs"
    selects_pairs = True

    @override
    def build_lines(self, pending: PendingExample) -> list[Line]:
        example, pair = pending.example, pending.pair
        if not pair:
            return []

        prompt = example.prompt
        chosen, rejected = example.responses[pair.chosen], example.responses[pair.rejected]
        # TRL requires the three fields to be all texts or all chats.
        if not all(isinstance(value, str) for value in (prompt, chosen, rejected)):
            prompt = _make_chat(normalize_prompt(prompt), "user")
            chosen, rejected = _make_chat(chosen, "assistant"), _make_chat(rejected, "assistant")
        line = {
            "id": example.id,
            "prompt": prompt,
            "chosen": chosen,
            "rejected": rejected,
            "chosen_index": pair.chosen,
            "rejected_index": pair.rejected,
            "chosen_score": pair.chosen_score,
            "rejected_score": pair.rejected_score,
            "chosen_samples": pair.chosen_samples,
            "rejected_samples": pair.rejected_samples,
            "rubric_key": pending.results[pair.chosen].rubric_key,
        }
        return [line]


class RubricsTask(Task):
    """Writes each input record with its rubric added."""

    name = unit = "rubrics"
    needs_responses = False
    copies_input = True
    # Set once a record has kept its own rubric, which is not stored.
    has_kept_rubric = False

    @override
    def build_request(self, pending: PendingExample, saved_entry: Entry | None) -> Any:
        """A record that has a rubric is validated locally, and keeps that rubric."""
        example = pending.example
        if example.rubric is None:
            return example.build_record()
        try:
            rubric = items.validate_rubric(records.parse_rubric_items(example.rubric), "rubrics")
        except StatusError as error:
            return error
        reply = api.RubricReply(status=api.STATUS_OK, rubric=rubric, source=api.SOURCE_CALLER)
        self.has_kept_rubric = True
        pending.rubric = convert_rubric(reply)
        pending.results.append(Result(example.id, 0, "ok", rubric_key=rubric.key))
        return None

    @override
    def stream_events(
        self, client: Client, requests: Iterable[Any], include_rubrics: bool
    ) -> Generator[Event]:
        # Background priority lets a trainer on the same frontend go first.
        return client.rubrics(
            requests, background=True, namespace=self.config.namespace, timeout=self.config.timeout
        )

    @override
    def extract_results(self, pending: PendingExample, event: Event) -> list[Result]:
        rubric = event.rubric
        assert rubric
        return [
            Result(pending.example.id, 0, rubric.status, rubric_key=rubric.key, error=rubric.error)
        ]

    @override
    def build_lines(self, pending: PendingExample) -> list[Line]:
        added_fields = self._build_added_fields(pending)
        fields = dict(pending.example.fields)
        is_earlier_output = "status" in fields and (
            "rubric_key" in fields or isinstance(fields.get("error"), dict)
        )
        for name in ("status", "error"):
            if name in fields and not is_earlier_output:
                rename_conflicting_column(fields, name)
        if "rubrics" in added_fields and fields.get("rubrics"):  # notes without kinds or points
            rename_conflicting_column(fields, "rubrics")
        for name in ("id", "status", "rubric_key", "error"):
            fields.pop(name, None)
        return [{"id": pending.example.id} | fields | added_fields]

    def _build_added_fields(self, pending: PendingExample) -> Line:
        [result] = pending.results
        if result.error:
            error = to_plain_data(result.error) | {"line": pending.example.line}
            return {"status": result.status, "error": error}
        if pending.example.rubric is not None:
            return {"status": "ok", "rubric_key": result.rubric_key}
        assert pending.rubric
        return {"status": "ok", "rubrics": pending.rubric.items, "rubric_key": result.rubric_key}


def count_scores_with(lines: Iterable[Line], flag: str) -> int:
    """Counts the `ok` result lines whose boolean field `flag` is true."""
    return sum(line["status"] == "ok" and line.get(flag, False) for line in lines)


def encode_lines(lines: Iterable[Line]) -> bytes:
    return "".join(json.dumps(line, default=str) + "\n" for line in lines).encode()


def _make_chat(value: Any, role: str) -> Any:
    return [{"role": role, "content": value}] if isinstance(value, str) else value
