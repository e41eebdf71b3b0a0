"""A schema 1 store gives the same prompts the same rubrics as the release that wrote it.

`released_store.sql` is the dump of a store that the released `rubricd serve` filled from PROMPTS
and RENDERED_PROMPT, with the scripted generator and the built-in prompts. Never regenerate it.
"""

import contextlib
import sqlite3
from pathlib import Path

import pytest

from rubricd.client.trl import RubricReward
from rubricd.errors import StartupError
from rubricd.rubrics.records import parse_messages
from rubricd.server.store.sql_store import SqlStore
from tests.harness import Service, build_backend_flags
from tests.scripted import Scripted

PROMPTS = [
    "Write a haiku.",
    "  Écris un haïku. 😀\r\n",
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Write a haiku."}],
    [
        {"role": "user", "content": "Write a haiku."},
        {"role": "assistant", "content": "About what?"},
        {"role": "user", "content": "Rain."},
    ],
]
RUBRIC_KEYS = [
    "eb5f7aa9a678480bce0093780e77db2e",
    "32b4fc869b5ef0294722605c87767c50",
    "e9054aa40a6f0795ffbef551bb5413eb",
    "e782d490e0bf003abe1a22c57e65ff33",
]
RENDERED_PROMPT = (
    "<|im_start|>system\nBe kind.<|im_end|>\n"
    "<|im_start|>user\nWrite a limerick.<|im_end|>\n<|im_start|>assistant\n"
)


def restore_store(directory, extra_sql=""):
    """Returns the URL of a new database with the released store's content."""
    path = directory / "rubrics.db"
    dump = Path(__file__).with_name("released_store.sql").read_text()
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.executescript(dump + extra_sql)
    return f"sqlite:///{path}"


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    url = restore_store(tmp_path_factory.mktemp("store"))
    with Scripted() as model:
        with Service(*build_backend_flags(model), "--store", url) as service:
            yield model, service


def test_each_prompt_is_scored_with_its_stored_rubric(deployment):
    model, service = deployment
    results = [service.client.score(prompt, ["r"])[0] for prompt in PROMPTS]
    assert [result.status for result in results] == ["ok"] * len(PROMPTS)
    assert [result.rubric_key for result in results] == RUBRIC_KEYS
    assert not model.find("", role="generator")


def test_a_plugin_finds_the_stored_rubric_of_a_rendered_prompt(deployment):
    model, service = deployment
    [reward] = RubricReward(service.address, thinking=False)([RENDERED_PROMPT], ["r"])
    assert reward is not None
    assert model.find("Write a limerick.", role="judge")
    assert not model.find("", role="generator")


def test_the_store_lists_its_prompts_and_its_generator(tmp_path):
    with contextlib.closing(SqlStore(restore_store(tmp_path))) as store:
        assert store.get_generator("default").prompt == "780490bea9a61848"
        for prompt, rubric_key in zip(PROMPTS, RUBRIC_KEYS, strict=True):
            [(_, stored)] = store.list_rubrics("default", "", 10, rubric_key)
            assert list(stored.messages) == parse_messages(prompt)


def test_a_newer_store_is_refused(tmp_path):
    with pytest.raises(StartupError, match="version 99"):
        SqlStore(restore_store(tmp_path, "UPDATE rubricd_schema SET version = 99;"))
