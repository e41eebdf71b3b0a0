"""Write, read and audit reward logs in tests."""

import contextlib
import datetime
import itertools
import json
from compression import zstd

import orjson

from benchmarks.simulated_run import START_TIME, RunSpec, SimulatedRun
from rubricd.batch.audit.auditor import RescoreConfig, open_audit
from rubricd.server.reward_log_segments import SegmentWriter

SHORT_TEXTS = (20, 100, 10, 0)
_TEMPLATE = next(
    SimulatedRun(RunSpec(prompt_count=16, text_lengths=SHORT_TEXTS)).generate_lines()
) | {"rubrics": [{"criterion": "c", "kind": "points", "points": 1}], "run": None}
_line_numbers = itertools.count()


def make_line(reward=1.0, group="g", seconds=0.0, code=None, **fields):
    """A line whose result came at `seconds`, one second after its request."""
    line_id = f"line-{next(_line_numbers)}"
    line = _TEMPLATE | {
        "id": line_id,
        "time": START_TIME + datetime.timedelta(seconds=seconds),
        "group_key": group,
        "response_key": line_id,
        "score": reward,
        "normalized": reward,
        "judgments": [{"score": round(reward), "explanation": ""}],
    }
    if code:
        line |= {"status": "unavailable", "error": {"code": code, "message": "m"}, "judgments": []}
        line |= {"score": None, "normalized": None}
    return line | fields


def write_lines(directory, lines):
    options = orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z
    writer = SegmentWriter(str(directory), 1 << 30)
    writer.append_lines([orjson.dumps(line, option=options) for line in lines])


def read_lines(directory, run=None):
    """All lines, or those of `run`."""
    texts = (zstd.decompress(path.read_bytes()) for path in sorted(directory.glob("*.jsonl.zst")))
    lines = [json.loads(line) for text in texts for line in text.splitlines()]
    return [line for line in lines if run in (None, line["run"])]


def audit_path(path, run=None, rescore_count=0, client=None, judge_name=None):
    config = RescoreConfig(rescore_count, judge_name, lambda: contextlib.nullcontext(client))
    with open_audit(str(path), run, config if client else None) as audit:
        return json.loads(json.dumps(audit.to_dict(), allow_nan=False))
