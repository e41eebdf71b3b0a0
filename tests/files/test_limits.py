"""Deep nesting fails one record, and an oversized record is refused in bounded memory."""

import bz2
import csv
import gzip
import io
import json
import lzma
import resource
from compression import zstd

import pyarrow
import pyarrow.parquet
import pytest

from rubricd.batch.dataset import parquet_reader
from rubricd.errors import InputError
from rubricd.rubrics import rows
from rubricd.rubrics.errors import StatusError
from tests.harness import parse_json_lines, run_rubricd

MIB = 1 << 20
TOO_DEEP = "is nested more than 100 levels deep"
VALID_RECORD = '{"prompt": "p", "response": "r"}'
DEPTHS = [900, 100_000]


def make_nested_json(depth):
    return "[" * depth + '"]\\""' + "]" * depth


def make_nested_list(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def make_chat_json(depth):
    return f'[{{"role": "assistant", "content": {make_nested_json(depth)}}}]'


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("layout", ["{}\n{}\n{}\n", "[{},\n{},\n{}]"], ids=["lines", "array"])
@pytest.mark.parametrize("field", ["id", "prompt", "response"])
def test_a_deep_json_record_fails_alone(run, write, tmp_path, field, layout, depth):
    value = make_nested_json(depth) if field == "id" else make_chat_json(depth)
    path = write(
        layout.format(f'{VALID_RECORD[:-1]}, "{field}": {value}}}', VALID_RECORD, VALID_RECORD)
    )
    lines = parse_json_lines(run("score", path, "--html", tmp_path / "report.html").stdout)
    assert [line["status"] for line in lines] == ["invalid", "ok", "ok"]
    assert TOO_DEEP in lines[0]["error"]["message"]


@pytest.mark.parametrize("depth", DEPTHS)
def test_a_deep_csv_cell_fails_alone(read, depth):
    table, chat = io.StringIO(), make_chat_json(depth)
    csv.writer(table).writerows([("prompt", "response"), (chat, "r"), ("p", chat), ("p", "r")])
    *deep, good = read(table.getvalue(), "in.csv")
    assert [str(example.failure) for example in deep] == [
        f"prompt {TOO_DEEP}",
        f"response {TOO_DEEP}",
    ]
    assert good.failure is None


def test_the_nesting_limit_is_100(read):
    records = [{"id": make_nested_list(n), "prompt": "p", "response": "r"} for n in (100, 101)]
    assert [str(example.failure) for example in read(records)] == ["None", f"id {TOO_DEEP}"]


@pytest.mark.parametrize("depth", DEPTHS)
def test_the_client_refuses_a_deep_record(client, depth):
    deep, good = make_nested_list(depth), json.loads(VALID_RECORD)
    turn = {"role": "assistant", "content": "", "tool_calls": [{"arguments": deep}]}
    records = [good | {"id": deep}, good | {"prompt": [turn]}, good | {"response": [turn]}, good]
    results = [event.result for event in client.stream(records, results_only=True)]
    *refused, scored = sorted((result.to_dict() for result in results), key=lambda line: line["id"])
    assert [line["error"]["field"] for line in refused] == ["id", "prompt[0]", "response[0]"]
    assert scored["status"] == "ok"


@pytest.mark.parametrize("depth", DEPTHS)
def test_the_row_helpers_refuse_a_deep_value(depth):
    deep, text = make_nested_list(depth), make_nested_json(depth)
    for call in (
        lambda: rows.parse_label(deep),
        lambda: rows.parse_label(text),
        lambda: rows.find_rubric({"rubrics": text}),
        lambda: rows.extract_completion_answer([{"role": "assistant", "tool_calls": [deep]}], None),
    ):
        with pytest.raises(StatusError, match=TOO_DEEP):
            call()


def limit_memory():
    resource.setrlimit(resource.RLIMIT_AS, (1024 * MIB, 1024 * MIB))


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("line.csv.gz", "prompt,response\np,", "x"),
        ("header.csv.gz", "", "x"),
        ("cells.csv.gz", "prompt,response\np,", '"' + "x" * 1000 + '\n",'),
        ("emoji.jsonl.gz", VALID_RECORD + '\n{"prompt": "', "\U0001f600" + "x" * 1000),
        ("spaces.jsonl.gz", "", " "),
        ("array.json.gz", '[{"prompt": "', "\U0001f600" + "x" * 1000),
    ],
    ids=lambda value: value[:8],
)
def test_a_2_gb_record_is_refused_under_a_1_gib_limit(write, name, start, filler):
    member = gzip.compress((filler * (8 * MIB // len(filler))).encode())
    path = write(gzip.compress(start.encode()) + member * 256, name)
    result = run_rubricd("score", path, preexec_fn=limit_memory)
    assert result.returncode == 2
    assert "has over 67,108,864 characters" in result.stderr


@pytest.mark.parametrize("module", [bz2, lzma, zstd], ids=lambda module: module.__name__)
def test_the_record_limit_applies_to_every_compression(write, module):
    content = module.compress(b'{"prompt": "') + module.compress(b"x" * MIB) * 2048
    result = run_rubricd("score", write(content, "in.jsonl"), preexec_fn=limit_memory)
    assert result.returncode == 2
    assert "has over 67,108,864 characters" in result.stderr


@pytest.mark.parametrize(("small_count", "message"), [(0, "from row 1 on"), (50, "row 51 has")])
def test_an_oversized_parquet_row_is_refused(read, monkeypatch, small_count, message):
    monkeypatch.setattr(parquet_reader, "MAX_RECORD_CHARACTERS", 10_000)
    file, responses = io.BytesIO(), ["r"] * small_count + ["x" * 20_000]
    table = pyarrow.table({"prompt": ["p"] * len(responses), "response": responses})
    pyarrow.parquet.write_table(table, file)
    with pytest.raises(InputError, match=message):
        read(file.getvalue(), "in.parquet")
