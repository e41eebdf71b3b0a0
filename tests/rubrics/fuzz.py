"""Fuzz the parsers: uv run --group fuzz python -m tests.rubrics.fuzz -max_total_time=60"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["rubricd"]):
    from tests.rubrics import properties


def check_parsers(data):
    for check_parser in properties.PARSER_CHECKS:
        check_parser(data.decode(errors="replace"))


with tempfile.TemporaryDirectory() as corpus:
    for index, seed in enumerate(properties.SEEDS):
        Path(corpus, str(index)).write_text(seed)
    atheris.Setup([*sys.argv, corpus], check_parsers)
    atheris.Fuzz()
