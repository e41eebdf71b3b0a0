"""schemathesis generates requests from the OpenAPI document, and checks each reply against it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import build_backend_flags, build_environment
from tests.http.server import HttpService
from tests.scripted import Scripted

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "unsupported_method",
)
# A `timeout` that expires is a 503 on /v1/reward by design, so the query always has a long one.
CONFIG = """
[[operations]]
include-path = "/v1/reward"
parameters = { "query.timeout" = 600 }
"""


@pytest.mark.heavy
def test_schemathesis_finds_no_server_error_or_schema_violation(tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with Scripted() as model, HttpService(*build_backend_flags(model), "--workers", 1) as service:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            *("run", f"{service.url}/openapi.json", "--checks", ",".join(CHECKS)),
            *("--seed", "13", "--max-examples", "40", "--generation-database", "none"),
        ]
        environment = build_environment(no_proxy="*", NO_COLOR="1")
        process = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout + process.stderr
        print(process.stdout)
        assert int(re.search(r"(\d+) generated", process.stdout)[1]) > 200
        assert model.counts["grader"], "no generated request reached the judge"
