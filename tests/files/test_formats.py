"""Files as people save them give the same records, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
from compression import zstd
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rubricd.batch.dataset import json_reader
from rubricd.batch.dataset.csv_reader import read_csv_rows
from rubricd.batch.dataset.json_reader import read_json_rows
from rubricd.batch.dataset.readers import FileFormatError
from rubricd.errors import InputError, RubricdError

RECORDS = [
    {"id": "a", "prompt": "Décris un café.", "response": 'Noir, "chaud";\net court.'},
    {"id": "b", "prompt": "Say nothing.", "response": ""},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
ARRAY = json.dumps(RECORDS, indent=2)


def format_csv(records=RECORDS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def format_parquet():
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), file)
    return file.getvalue()


FILE_CONTENTS = {
    "plain.jsonl": LINES,
    "misnamed.json": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "old-mac.jsonl": LINES.replace("\n", "\r"),
    "gaps.jsonl": "\n \n" + LINES.replace("\n", "\n\n").rstrip(),
    "commas.jsonl": LINES.replace("\n", ",\n"),
    "joined.jsonl": "\ufeff" + LINES.replace("\n", "\n\ufeff", 1),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed.jsonl.zst": zstd.compress(LINES.encode()),
    "skippable-frame.zst": b"\x50\x2a\x4d\x18\0\0\0\0" + zstd.compress(LINES.encode()),
    "packed.json.xz": lzma.compress(ARRAY.encode()),
    "packed.csv.bz2": bz2.compress(format_csv().encode(), compresslevel=1),
    "packed.parquet.zst": zstd.compress(format_parquet()),
    "utf-32.jsonl": LINES.encode("utf-32"),
    "big-endian.jsonl": ("\ufeff" + LINES).encode("utf-16-be"),
    "no-suffix": gzip.compress(ARRAY.encode()),
    "array.json": ARRAY,
    "one-line.json": json.dumps(RECORDS),
    "nan.json": json.dumps([record | {"rubrics": float("nan")} for record in RECORDS]),
    "from-jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "plain.csv": format_csv(),
    "excel.CSV": "\ufeffsep=;\r\n" + format_csv(delimiter=";") + ";;\r\n",
    "unicode.txt": format_csv(delimiter="\t").encode("utf-16"),
    "names.csv": format_csv().replace("id,prompt,response", "ID,Prompt ,Response,"),
    "packed.csv.gz": gzip.compress(format_csv(quoting=csv.QUOTE_ALL).encode()),
    "plain.parquet": format_parquet(),
    "packed.parquet.gz": gzip.compress(format_parquet()),
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_every_format_gives_the_same_records(read, name):
    examples = read(FILE_CONTENTS[name], name)
    actual = [(item.id, item.prompt, item.responses, item.failure) for item in examples]
    assert actual == [(row["id"], row["prompt"], [row["response"]], None) for row in RECORDS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "has no records"),
        ("a.csv", "prompt,response\n", "has no records"),
        ("a.csv", "My export\n\nprompt,response\na,b\n", "the first row names 1 columns"),
        ("a.csv", "query,response\na,b\n", "'query', 'response'. Name its column with --column"),
        ("a.csv", "prompt,prompt,response\na,b,c\n", "two columns are named 'prompt'"),
        ("a.jsonl", '{"prompt": "a"}', "--responses FILE"),
        ("a.json", ARRAY[:-1], "it may be truncated"),
        ("a.json", ARRAY.replace('"b",', '"b"'), "line 9 is not JSON"),
        ("a.json", "// mine\n" + ARRAY, "line 1 is not JSON: a comment"),
        ("a.json", "[" + '{"a":' * 100_000, "line 1 is not JSON"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "ended before"),
        ("a.parquet", format_parquet()[:-9], "corrupt or truncated"),
        ("a.jsonl.zst", zstd.compress(LINES.encode())[:-9], "ended before"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd" + b"\xff" * 50, "decompression failed"),
        ("a.jsonl.xz", b"\xfd7zXZ" + b"\xff" * 50, "decompression failed"),
        ("a.jsonl.bz2", b"BZh91AY&SY" + b"\xff" * 50, "decompression failed"),
        ("a.jsonl", LINES.encode("utf-16-le"), "no byte-order mark.*--encoding"),
        ("a.csv", format_csv().encode("utf-16-be"), "no byte-order mark.*--encoding"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_file_names_the_cause(read, name, content, message):
    with pytest.raises(RubricdError, match=message):
        read(content, name)


@pytest.mark.parametrize(
    ("name", "invalid_line", "message"),
    [
        ("a.jsonl", b'{"prompt": "a", "resp', "is not JSON"),
        ("a.jsonl", b'"text"', "must be an object"),
        ("a.jsonl", b'{"prompt": "caf\xe9", "response": "b"}', "--encoding"),
        ("a.jsonl", b'{"prompt": "a"}', "response is missing"),
        ("a.csv", b"a,b, and c", "has 3 cells"),
        ("a.csv", b'a,"b" c', "quote"),
        ("a.csv", b",b", "prompt is missing"),
        ("a.csv", b"caf\xe9,b", "--encoding"),
        ("a.csv", b"\"[{'role': 'user', 'content': 'a'}]\",b", "write it as JSON"),
    ],
)
def test_a_bad_record_fails_alone_on_its_line(read, name, invalid_line, message):
    head, valid_line = (
        (b"prompt,response", b"p,r") if "csv" in name else (b"", LINES.split("\n")[0].encode())
    )
    first, failed, last = read(b"\n".join([head, valid_line, invalid_line, valid_line]), name)
    assert (first.failure, last.failure, failed.line, last.line) == (None, None, 3, 4)
    assert message in str(failed.failure)


def test_a_broken_first_line_does_not_hide_the_rest(read):
    assert [bool(item.failure) for item in read('{"id": \n' + LINES)] == [True, False, False]


def test_the_encoding_option_selects_a_legacy_encoding(read):
    assert (
        read(format_csv().encode("cp1252"), "a.csv", encoding="cp1252")[0].prompt
        == "Décris un café."
    )


@pytest.mark.parametrize(
    ("actual", "requested"), [("utf-16-le", "utf-16-le"), ("utf-8-sig", "cp1252")]
)
def test_a_byte_order_mark_or_else_the_option_selects_the_encoding(read, actual, requested):
    examples = read(format_csv().encode(actual), "a.csv", encoding=requested)
    assert (examples[0].id, examples[0].prompt) == ("a", "Décris un café.")


def test_a_python_without_a_decompressor_names_it(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "compression.zstd", None)
    with pytest.raises(InputError, match="built without zstd"):
        read(FILE_CONTENTS["packed.jsonl.zst"])


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4), st.integers(1, 40))
def test_an_array_reads_the_same_wherever_its_chunks_end(records, chunk_size):
    text = json.dumps(records, indent=1)
    with mock.patch.object(json_reader, "_CHUNK_CHARACTERS", chunk_size):
        rows = list(read_json_rows(io.StringIO(text)))
    assert [row.value for row in rows] == records
    starts = [number for number, line in enumerate(text.split("\n"), 1) if line.startswith(" {")]
    assert [row.line for row in rows] == starts


@given(st.lists(st.text(), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_round_trips_through_csv(texts, separator):
    records = [{"prompt": "p", "response": text} for text in texts]
    rows = read_csv_rows(io.StringIO(format_csv(records, delimiter=separator), newline=""))
    assert [row.value for row in rows] == records


@given(st.text('{}[]",:\\ \n\rae1'), st.sampled_from([read_json_rows, read_csv_rows]))
def test_random_text_gives_ordered_rows_or_a_format_error(text, reader):
    try:
        lines = [row.line for row in reader(io.StringIO(text, newline=""))]
    except FileFormatError as error:
        assert "line" in str(error) or "column" in str(error)
    else:
        assert lines == sorted(lines)
