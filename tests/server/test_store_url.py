"""No part of a store's password is printed, for any form of its URL."""

import contextlib
import traceback
import urllib.parse

import psycopg
import pytest

from rubricd.errors import StartupError
from rubricd.runtime.settings import FrontendSettings
from rubricd.server.store.sql_store import SqlStore
from tests.faults.postgres import Postgres
from tests.harness import find_free_port, run_rubricd

PREFIX, SUFFIX = "qqfirst", "zzlast"
SEPARATORS = [*"@:/?#&=%[] '\\\n", "@@", "@x/", "@x:", "@x?", "?x=@", "&x=", "%40", "%00"]
URL_TEMPLATES = [
    "postgresql://user:{password}@127.0.0.1:{port}/db",
    "postgresql://user@realm:{password}@127.0.0.1:{port}/db?sslmode=disable",
    "postgresql://user@127.0.0.1:{port}/db?password={password}",
    "postgresql://127.0.0.1:{port}/db?user=user@realm&password={password}",
    "postgresql://127.0.0.1:{port}?password={password}",
    "postgresql:///db?host=127.0.0.1&port={port}&sslpassword={password}",
    "postgresql://user@127.0.0.1:{port}/db&password={password}",
    "postgresql://user@127.0.0.1:{port}/db?sslmode=disable?password={password}",
    "postgresql:///user:{password}@127.0.0.1:{port}/db",
    "postgresql:/user:{password}@127.0.0.1:{port}/db",
    "postgresql://user:{password}",
    "sqlite://user:{password}@127.0.0.1:{port}/db",
    "mysql://user:{password}@127.0.0.1:{port}/db",
    "host=127.0.0.1 port={port} password={password}",
]


def assert_password_is_absent(text):
    assert PREFIX not in text
    assert SUFFIX not in text


@pytest.fixture
def refuse_connections(monkeypatch):
    """A misparsed URL names an arbitrary host, so the driver only reports what it was given."""

    def connect(*args, password=None, sslpassword=None, **parameters):
        raise psycopg.OperationalError(f"cannot connect with {args} {parameters}")

    monkeypatch.setattr(psycopg, "connect", connect)


@pytest.mark.parametrize("template", URL_TEMPLATES)
def test_no_error_contains_part_of_the_password(template, refuse_connections):
    for separator in SEPARATORS:
        if template.endswith("user:{password}") and "@" in separator:
            continue  # a valid URL, whose host is what follows the @
        url = template.format(password=PREFIX + separator + SUFFIX, port=5432)
        with pytest.raises(StartupError) as caught:
            SqlStore(url)
        assert_password_is_absent("".join(traceback.format_exception(caught.value)))
        assert_password_is_absent(repr(FrontendSettings(store=url)))


@pytest.mark.parametrize("command", [["doctor"], ["serve"], ["store", "export"]])
def test_commands_name_the_fix_and_not_the_password(command):
    port = find_free_port()
    url = f"postgresql://user:{PREFIX}@127.0.0.1:{port}/{SUFFIX}@127.0.0.1:{port}/db"
    run = run_rubricd(*command, "--store", url, "--grader-url", f"http://127.0.0.1:{port}/v1")
    assert run.returncode != 0
    assert "%40 for @" in run.stdout + run.stderr
    assert_password_is_absent(run.stdout + run.stderr)


@pytest.mark.heavy
def test_a_real_server_accepts_every_unambiguous_form_of_a_password():
    with Postgres() as database, psycopg.connect(database.url, autocommit=True) as admin:
        (database.directory / "data/pg_hba.conf").write_text("host all all 127.0.0.1/32 password\n")
        admin.execute("SELECT pg_reload_conf()")
        address = f"127.0.0.1:{database.port}"
        encoded = urllib.parse.quote("@:/?#&=%", safe="")
        for separator, template in [
            (encoded, f"postgresql://rubricd:{{}}@{address}/postgres"),
            (":/?#&", f"postgresql://rubricd:{{}}@{address}/postgres"),
            (encoded, f"postgresql://rubricd@{address}/postgres?password={{}}"),
            ("@", f"postgresql://rubricd@127.0.0.1/postgres?port={database.port}&password={{}}"),
        ]:
            password = PREFIX + separator + SUFFIX
            admin.execute(f"ALTER ROLE rubricd PASSWORD '{urllib.parse.unquote(password)}'")
            with contextlib.closing(SqlStore(template.format(password))) as store:
                assert_password_is_absent(store.name)
            with pytest.raises(StartupError, match="authentication failed") as caught:
                SqlStore(template.format(password + "x"))
            assert_password_is_absent(str(caught.value))
