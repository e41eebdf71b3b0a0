"""Start and stop the process that serves the local model. Its entry point is `__main__`."""

import contextlib
import importlib.util
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from rubricd.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@dataclass(frozen=True)
class ModelEndpoint:
    url: str
    api_key: str = field(repr=False)


@contextlib.contextmanager
def start_local_model(model: str) -> Iterator[ModelEndpoint]:
    """Serve `model`, a hub repository or a directory, on loopback until the block ends."""
    if not importlib.util.find_spec("mistralrs"):
        raise StartupError(
            '--local needs the `local` extra. In a clone of rubricd, run: pip install ".[local]"'
        )
    warning = f"--local is for trying rubricd: {model} is too weak a judge to train on."
    print(warning, file=sys.stderr, flush=True)
    api_key = secrets.token_urlsafe()
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "rubricd.launcher.local_model", model],
        stdin=subprocess.PIPE,  # the server exits when this closes
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"RUBRICD_API_KEY": api_key},
        start_new_session=True,
    ) as server:
        assert server.stdin and server.stdout
        try:
            if not (url := server.stdout.readline().strip()):
                sys.exit(2)  # the server has printed the reason
            yield ModelEndpoint(url, api_key)
        finally:
            server.stdin.close()
            server.wait()
