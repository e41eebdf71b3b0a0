"""Services with general judges, for the tests of those judges and of hosted APIs."""

import contextlib
import tempfile
from pathlib import Path

import tomlkit

from tests.harness import Service

PROTOCOLS = "all_items", "per_item"
HARD_RULE = ["Is in English. [Hard Rule]"]
ONE_POINT = [{"criterion": "Greets the user.", "points": 1}]


def write_config(directory, judges, generator=None):
    """Writes rubricd.toml. A table's `prompt` becomes its `prompt_file`."""
    document = {"judges": {}}
    for name, table in judges.items():
        table = document["judges"][name] = dict(table)
        if "prompt" in table:
            table["prompt_file"] = f"{name}.txt"
            Path(directory, f"{name}.txt").write_text(table.pop("prompt"))
    path = Path(directory, "rubricd.toml")
    path.write_text(tomlkit.dumps(document | ({"generator": generator} if generator else {})))
    return path


def build_judge_tables(url, **keys):
    """One judge for each protocol, with the protocol's name."""
    return {name: {"protocol": name, "urls": [url], **keys} for name in PROTOCOLS}


@contextlib.contextmanager
def serve_judges(judges, *flags, generator=None, **options):
    with tempfile.TemporaryDirectory() as directory:
        path = write_config(directory, judges, generator)
        with Service("--config", path, *flags, **options) as service:
            yield service
