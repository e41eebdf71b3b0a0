from collections import Counter
from compression import zstd

import pytest

from tests.harness import Service, build_backend_flags, parse_json_lines, wait_until
from tests.scripted import Scripted


@pytest.fixture(scope="session")
def log_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("rewards")


@pytest.fixture(scope="session")
def shared(log_directory):
    """As the parent directory's fixture, with a reward log."""
    with Scripted() as model:
        with Service(*build_backend_flags(model), "--reward-log", log_directory) as service:
            yield model, service


@pytest.fixture
def read_log(log_directory):
    """Waits for `line_count` lines whose prompt contains `needle`, and returns all such lines."""

    def read_lines(needle):
        segments = sorted(log_directory.glob("*.zst"))
        data = b"".join(zstd.decompress(path.read_bytes()) for path in segments)
        return [line for line in parse_json_lines(data) if needle in str(line["prompt"])]

    def read_log(needle, line_count):
        return wait_until(lambda: len(lines := read_lines(needle)) >= line_count and lines)

    return read_log


@pytest.fixture
def count_logged_steps(read_log):
    """As `read_log`, but returns the number of lines for each run and step."""
    return lambda *args: Counter((line["run"], line["step"]) for line in read_log(*args))
