import contextlib
import json
import uuid

import pytest
from click.testing import CliRunner

from rubricd.batch.dataset.config import DatasetConfig
from rubricd.batch.dataset.dataset import Dataset
from rubricd.cli.main import rubricd


@pytest.fixture
def write(tmp_path):
    """Save text, bytes, or records as JSON Lines."""

    def write(content, name="in.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(write):
    """The examples that `rubricd eval` finds in this content."""

    def read(
        content, name="in.jsonl", needs_responses=True, column=None, responses=None, **options
    ):
        config = DatasetConfig(columns=column or {}, responses_path=responses, **options)
        needs = {"needs_responses": needs_responses, "needs_labels": True}
        with contextlib.ExitStack() as stack:
            return list(Dataset(str(write(content, name)), config, stack, rereads=False, **needs))

    return read


@pytest.fixture
def run(service):
    """A command on the shared service, in this process to save its start-up."""
    variables = {"RUBRICD_SERVER": service.address, "RUBRICD_NAMESPACE": uuid.uuid4().hex}

    def run(*args, **env):
        args = [str(arg) for arg in args]
        return CliRunner().invoke(rubricd, args, env=variables | env, catch_exceptions=False)

    run.namespace = variables["RUBRICD_NAMESPACE"]
    return run
