"""Validates the store's URL, and creates its SQLAlchemy engine."""

import re

import platformdirs
import sqlalchemy as sa

_ENCODING_HINT = "Percent-encode a password's reserved characters, such as %40 for @ and %26 for &"
# The forms of PostgreSQL URL in which every @ has one possible meaning.
_UNAMBIGUOUS_URL = re.compile(
    r"""[\w+]+://(?:
        (?:[^:/?]*@)? [^@]*                                # at most a user name before the host
      | [^:/?]* : (?![^@]*\?\w+=) [^@]* @ [^@]*           # a password, and no @ after its end
      | (?:[^:/?]*@)? [^:/?@]* / [^:?@]* \? \w+ = .*       # no colon before a query that has an @
    )""",
    re.VERBOSE | re.DOTALL,
)


def _parse_url(url: str) -> sa.URL:
    """Raises `ValueError`, which never quotes `url`, if part of a password could be misparsed.

    The other components of the result reach error messages, logs and DNS.
    """
    try:
        parsed = sa.make_url(url)
    except sa.exc.ArgumentError, ValueError:
        raise ValueError(f"the URL cannot be parsed. {_ENCODING_HINT}") from None
    if parsed.get_backend_name() == "sqlite" and url.partition(":")[2].startswith("///"):
        return parsed
    if parsed.get_backend_name() not in ("postgresql", "postgres"):
        if url == "sqlite://":
            return parsed
        raise ValueError("the URL must start with sqlite:/// or postgresql://")
    # After a mistyped ? or &, `password=` would be part of another component.
    components = [parsed.username, parsed.password, parsed.host, parsed.database]
    components += [str(value) for name, value in parsed.query.items() if "password" not in name]
    if not _UNAMBIGUOUS_URL.fullmatch(url) or "password=" in str(components):
        raise ValueError(f"the URL is ambiguous about where its password ends. {_ENCODING_HINT}")
    from psycopg import pq  # slow to import, and SQLite does not need it

    # An unencoded & in `?password=` turns the rest of the password into a parameter name.
    if parsed.query.keys() - {option.keyword.decode() for option in pq.Conninfo.get_defaults()}:
        raise ValueError(f"the URL's query has a parameter that libpq lacks. {_ENCODING_HINT}")
    return parsed


def create_engine(url: str | None) -> sa.Engine:
    if not url:
        data_directory = platformdirs.user_data_path("rubricd", ensure_exists=True)
        parsed = sa.URL.create("sqlite", database=str(data_directory / "rubrics.db"))
    else:
        parsed = _parse_url(url)
    if parsed.get_backend_name() == "sqlite":
        # A single connection, used only by the single SQLite thread of `AsyncStore`.
        sqlite_args = {"timeout": 8, "check_same_thread": False}
        return sa.create_engine(parsed, poolclass=sa.StaticPool, connect_args=sqlite_args)
    connect_args = {
        # Without these, a connection to an unreachable server blocks for 15 minutes or more.
        "connect_timeout": 5,
        "keepalives_idle": 5,
        "tcp_user_timeout": 15_000,
        # Prepared statements belong to a session, which a transaction pooler shares among clients.
        "prepare_threshold": None,
    }
    engine = sa.create_engine(
        parsed.set(drivername="postgresql+psycopg"), connect_args=connect_args
    )

    @sa.event.listens_for(engine, "begin")
    def set_idle_timeout(connection: sa.Connection) -> None:
        # Releases the row locks of a frontend that hangs inside a transaction.
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '5s'")

    return engine
