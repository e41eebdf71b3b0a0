"""Responses from a second file, indexed on disk so that neither file needs to be in order."""

import hashlib
import json
import sqlite3
import unicodedata
from typing import Any, NamedTuple

from rubricd.batch.dataset.examples import Example, list_responses, normalize_scalar, set_responses
from rubricd.errors import StartupError
from rubricd.rubrics.chat_templates import parse_prompt
from rubricd.rubrics.conversations import contains_turns
from rubricd.rubrics.errors import InvalidError
from rubricd.rubrics.rows import find_prompt


class _IndexedRow(NamedTuple):
    row_id: int
    prompt_json: str
    responses_json: str
    # A hash of the prompt of the record that this row was joined to.
    owner_hash: bytes | None


class ResponseIndex:
    def __init__(self, name: str, join_field: str, checks_prompts: bool) -> None:
        """`join_field` is `id` or `prompt`. With `checks_prompts`, a row's prompt must match."""
        self.name = name
        self._join_field = join_field
        self._checks_prompts = checks_prompts and join_field == "id"
        self._db = sqlite3.connect("", check_same_thread=False)  # a temporary file
        self._db.execute("CREATE TABLE responses (key TEXT, prompt TEXT, texts TEXT, owner BLOB)")
        self._db.execute("CREATE INDEX by_key ON responses (key)")

    def add_row(self, fields: dict[str, Any]) -> None:
        responses = [response for _, response in list_responses(fields)]
        prompt = find_prompt(fields)
        key = self._compute_key(fields.get("id"), prompt)
        values = key, json.dumps(prompt, default=str), json.dumps(responses, default=str)
        self._db.execute("INSERT INTO responses VALUES (?, ?, ?, NULL)", values)

    def join_responses(self, example: Example) -> None:
        """Gives the example all of its responses, in their file's order."""
        prompts = [example.prompt, example.fields.get("prompt")]
        rows = self._select_rows(example.fields.get("id"), example.prompt)
        if not rows and self._join_field == "prompt":  # the file may lack columns such as `system`
            rows = self._select_rows(None, prompts[1])
        if not rows:
            problem = f"is missing: {self.name} has none for this {self._join_field}"
            raise InvalidError("response", problem)
        if self._checks_prompts and not (rows := _filter_by_prompt(rows, prompts)):
            advice = "if both are forms of one prompt, name a column that only the input has"
            problem = f"is that of another prompt in {self.name}"
            raise InvalidError("id", f"{problem}; {advice} with --column prompt=NAME")
        owner_hash = hashlib.sha256(_compute_prompt_key(example.prompt).encode()).digest()[:8]
        if any(row.owner_hash not in (None, owner_hash) for row in rows):
            problem = f"have the id {example.id}" if self._join_field == "id" else "match one row"
            raise StartupError(f"two prompts {problem}, so {self.name} cannot be joined")
        updates = [(owner_hash, row.row_id) for row in rows if not row.owner_hash]
        self._db.executemany("UPDATE responses SET owner = ? WHERE rowid = ?", updates)
        responses = [response for row in rows for response in json.loads(row.responses_json)]
        set_responses(example, [(f"responses[{i}]", value) for i, value in enumerate(responses)])

    def count_unused_rows(self) -> int:
        query = "SELECT count(*) FROM responses WHERE owner IS NULL"
        return int(self._db.execute(query).fetchone()[0])

    def close(self) -> None:
        self._db.close()

    def _select_rows(self, record_id: Any, prompt: Any) -> list[_IndexedRow]:
        query = "SELECT rowid, prompt, texts, owner FROM responses WHERE key = ? ORDER BY rowid"
        cursor = self._db.execute(query, (self._compute_key(record_id, prompt),))
        return [_IndexedRow(*row) for row in cursor]

    def _compute_key(self, record_id: Any, prompt: Any) -> str:
        if (record_id if self._join_field == "id" else prompt) is None:
            raise InvalidError(self._join_field, "is missing")
        if self._join_field == "id":
            return _encode_key([normalize_scalar(record_id)])
        return _compute_prompt_key(prompt)


def _filter_by_prompt(rows: list[_IndexedRow], prompts: list[Any]) -> list[_IndexedRow]:
    """Returns the rows with no prompt or an equal one, else those with more or fewer turns."""
    row_prompts = [(row, json.loads(row.prompt_json)) for row in rows]
    return [row for row, prompt in row_prompts if prompt is None or prompt in prompts] or [
        row
        for row, prompt in row_prompts
        if any(contains_turns(prompt, other) or contains_turns(other, prompt) for other in prompts)
    ]


def _compute_prompt_key(prompt: Any) -> str:
    return _encode_key([f"{turn.role} {turn.content.strip()}" for turn in parse_prompt(prompt)])


def _encode_key(parts: list[str]) -> str:
    return json.dumps([unicodedata.normalize("NFC", part) for part in parts])
