"""The store behind PgBouncer in transaction mode, where clients share a server session."""

import contextlib

import psycopg
import pytest
import sqlalchemy as sa

from rubricd.server.store.sql_store import SqlStore
from tests.faults.postgres import PgBouncer, Postgres
from tests.server.test_store import GENERATOR, KEY, PROMPT, build_rubric

pytestmark = pytest.mark.heavy

SHOW_TIMEOUT = "SHOW idle_in_transaction_session_timeout"


@pytest.fixture(scope="module")
def pooler_url():
    with Postgres() as database, PgBouncer(database) as pooler:
        yield pooler.url


def test_the_idle_timeout_applies_to_the_stores_transactions_only(pooler_url):
    timeouts = []
    with contextlib.closing(SqlStore(pooler_url)) as store:

        @sa.event.listens_for(store._engine, "commit")
        def record_timeout(db):
            timeouts.append(db.connection.driver_connection.execute(SHOW_TIMEOUT).fetchone())

        for _ in range(2):
            store.find_rubrics([KEY], [], [])
        with psycopg.connect(pooler_url) as other_client:
            assert other_client.execute(SHOW_TIMEOUT).fetchone() == ("0",)
    assert timeouts == [("5s",)] * 2


def test_two_frontends_repeat_queries_without_preparing_them(pooler_url):
    with contextlib.ExitStack() as stack:
        stores = [stack.enter_context(contextlib.closing(SqlStore(pooler_url))) for _ in range(2)]
        stored = stores[0].put_rubric("default", PROMPT, build_rubric("a"), GENERATOR)
        for store in stores * 20:  # psycopg would prepare a query at its sixth use
            assert store.find_rubrics([KEY], [], []).rubrics == {KEY: stored}
        with psycopg.connect(pooler_url) as other_client:
            assert other_client.execute("SELECT name FROM pg_prepared_statements").fetchall() == []
