"""The rubric store's tables and blocking transactions, for SQLite and PostgreSQL.

The first rubric stored for a prompt stays until an import replaces it: the primary key resolves
every race. A claim only avoids duplicate work, by showing other frontends that a generation is in
progress. Frontends cache no rubric, so each sees an import at once.
"""

import hashlib
import json
import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from rubricd.errors import StartupError
from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.items import KIND_NAMES, KINDS
from rubricd.server.store.engine import create_engine

SCHEMA_VERSION = 1
CLAIM_TTL_SECONDS = 10.0

_metadata = sa.MetaData()
_schema = sa.Table("rubricd_schema", _metadata, sa.Column("version", sa.Integer, primary_key=True))
_namespaces = sa.Table(
    "rubricd_namespaces",
    _metadata,
    sa.Column("namespace", sa.Text, primary_key=True),
    sa.Column("generator", sa.Text, nullable=False),  # JSON
)
_rubrics = sa.Table(
    "rubricd_rubrics",
    _metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("namespace", sa.Text, nullable=False),
    sa.Column("rubric", sa.Text, nullable=False),  # JSON
    sa.Column("messages", sa.Text, nullable=False),  # JSON, which escapes NUL characters
    sa.Index("rubricd_rubrics_by_namespace", "namespace", "key"),
)
_claims = sa.Table(
    "rubricd_claims",
    _metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("owner", sa.Text, nullable=False),
    sa.Column("expires", sa.Double, nullable=False),
    # Whether a foreground request on another frontend is waiting for this rubric.
    sa.Column("wanted", sa.Boolean, nullable=False),
)


def compute_prompt_key(namespace: str, messages: Sequence[api.Message]) -> str:
    """Part of the stored format: a change would make every stored rubric unreachable."""
    return hashlib.sha256(f"{namespace}\n{_serialize_messages(messages)}".encode()).hexdigest()


@dataclass
class LookupResult:
    # By prompt key: the rubric, and the generator of its namespace if any was generated there.
    rubrics: dict[str, tuple[api.Rubric, queue.Model | None]] = field(default_factory=dict)
    # The prompt keys that this frontend has claimed and must generate.
    claimed: set[str] = field(default_factory=set)


class SqlStore:
    def __init__(self, url: str | None) -> None:
        """Opens the store, and creates its tables if it is new. Raises `StartupError`."""
        self._owner = uuid.uuid4().hex
        self.name = "the rubric store"
        try:
            self._engine = create_engine(url)
            self.name += f" {self._engine.url.set(query={})}"  # SQLAlchemy masks the password
            self.is_sqlite = self._engine.dialect.name == "sqlite"
            self._insert = sqlite.insert if self.is_sqlite else postgresql.insert
            version = self._initialize_schema()
        except (sa.exc.SQLAlchemyError, OSError, ImportError, ValueError) as error:
            raise StartupError(
                f"cannot open {self.name}: {describe_error(error)}. --store takes a URL such as "
                "sqlite:///rubrics.db or postgresql://USER:PASSWORD@HOST/DATABASE."
            ) from None
        if version != SCHEMA_VERSION:
            raise StartupError(
                f"{self.name} has schema version {version}, and this rubricd reads version "
                f"{SCHEMA_VERSION}. Upgrade rubricd."
            )

    def find_rubrics(
        self, keys: Collection[str], claim_keys: Collection[str], urgent_keys: Collection[str]
    ) -> LookupResult:
        """Looks up `keys`, and tries to claim the missing ones that are in `claim_keys`.

        Another frontend's claim on one of `urgent_keys` is marked `wanted`.
        """
        with self._engine.begin() as connection:
            result = LookupResult(self._select_rubrics(connection, keys))
            missing_keys = sorted(key for key in claim_keys if key not in result.rubrics)
            if not missing_keys:
                return result
            now = time.time()
            is_missing = _claims.c.key.in_(missing_keys)
            connection.execute(_claims.delete().where(is_missing, _claims.c.expires < now))
            claim_values = {
                "owner": self._owner,
                "expires": now + CLAIM_TTL_SECONDS,
                "wanted": False,
            }
            rows = [{"key": key, **claim_values} for key in missing_keys]
            connection.execute(self._insert(_claims).on_conflict_do_nothing(), rows)
            is_owned = _claims.c.owner == self._owner
            result.claimed = set(
                connection.scalars(sa.select(_claims.c.key).where(is_missing, is_owned))
            )
            if awaited_keys := [
                key for key in missing_keys if key in urgent_keys and key not in result.claimed
            ]:
                conditions = _claims.c.key.in_(awaited_keys), ~_claims.c.wanted
                connection.execute(_claims.update().where(*conditions).values(wanted=True))
            # Another frontend may have stored the rubric and released its claim in between.
            result.rubrics |= self._select_rubrics(connection, missing_keys)
            return result

    def renew_claims(self, keys: Collection[str]) -> set[str]:
        """Renews the owned claims on `keys`, and releases the rest. Returns the `wanted` keys."""
        is_owned = _claims.c.owner == self._owner
        with self._engine.begin() as connection:
            owned_claims = connection.execute(
                sa.select(_claims.c.key, _claims.c.wanted).where(is_owned)
            ).all()
            if stale_rows := [{"stale": row.key} for row in owned_claims if row.key not in keys]:
                connection.execute(
                    _claims.delete().where(is_owned, _claims.c.key == sa.bindparam("stale")),
                    stale_rows,
                )
            connection.execute(
                _claims.update().where(is_owned).values(expires=time.time() + CLAIM_TTL_SECONDS)
            )
            return {row.key for row in owned_claims if row.wanted}

    def get_generator(self, namespace: str) -> queue.Model | None:
        with self._engine.connect() as connection:
            return self._select_generator(connection, namespace)

    def put_rubric(
        self,
        namespace: str,
        messages: Sequence[api.Message],
        rubric: api.Rubric,
        generator: queue.Model,
    ) -> tuple[api.Rubric, queue.Model | None]:
        """Returns the stored rubric and its generator.

        If `namespace` has another generator, stores nothing and returns `rubric` with that one.
        """
        key = compute_prompt_key(namespace, messages)
        generator_fields = {
            name: getattr(generator, name) for name in ("protocol", "name", "root", "prompt")
        }
        with self._engine.begin() as connection:
            row = {"namespace": namespace, "generator": json.dumps(generator_fields)}
            connection.execute(self._insert(_namespaces).on_conflict_do_nothing(), row)
            stored_generator = self._select_generator(connection, namespace)
            if stored_generator and stored_generator != generator:
                return rubric, stored_generator
            row = _build_row(key, namespace, messages, rubric)
            connection.execute(self._insert(_rubrics).on_conflict_do_nothing(), row)
            connection.execute(_claims.delete().where(_claims.c.key == key))
            return self._select_rubrics(connection, [key])[key]

    def import_rubrics(
        self, namespace: str, rubrics: Mapping[str, api.StoredRubric], replace: bool
    ) -> api.ImportRubricsReply:
        """`rubrics` are validated, and indexed by prompt key. The namespace's generator is kept."""
        if not rubrics:
            return api.ImportRubricsReply()
        # Concurrent imports lock their rows in the same order, so that they cannot deadlock.
        rows = {
            key: _build_row(key, namespace, rubrics[key].messages, rubrics[key].rubric)
            for key in sorted(rubrics)
        }
        insert = self._insert(_rubrics).on_conflict_do_nothing().returning(_rubrics.c.key)
        with self._engine.begin() as connection:
            added_keys = set(connection.scalars(insert, list(rows.values())))
            existing = self._select_rubrics(connection, rows.keys() - added_keys)
            differing_keys = {
                key for key, (rubric, _) in existing.items() if rubric != rubrics[key].rubric
            }
            reply = api.ImportRubricsReply(
                added=len(added_keys), unchanged=len(existing) - len(differing_keys)
            )
            if not replace:
                reply.conflicts.extend(i for i, key in enumerate(rubrics) if key in differing_keys)
            elif differing_keys:
                update = _rubrics.update().where(_rubrics.c.key == sa.bindparam("prompt_key"))
                changes = [
                    {"prompt_key": key, "rubric": rows[key]["rubric"]}
                    for key in sorted(differing_keys)
                ]
                connection.execute(update, changes)
                reply.replaced = len(changes)
            return reply

    def list_rubrics(
        self, namespace: str, after_key: str, limit: int, rubric_key: str = ""
    ) -> list[tuple[str, api.StoredRubric]]:
        """Returns up to `limit` rubrics whose prompt keys sort after `after_key`, in key order.

        `rubric_key` has no index, so selecting by it scans the namespace.
        """
        query = _rubrics.select().where(
            _rubrics.c.namespace == namespace, _rubrics.c.key > after_key
        )
        if rubric_key:
            prefix = json.dumps({"key": rubric_key}).removesuffix("}")
            query = query.where(_rubrics.c.rubric.startswith(prefix, autoescape=True))
        with self._engine.connect() as connection:
            rows = connection.execute(query.order_by(_rubrics.c.key).limit(limit)).all()
        return [
            (
                row.key,
                api.StoredRubric(
                    messages=json.loads(row.messages), rubric=_deserialize_rubric(row.rubric)
                ),
            )
            for row in rows
        ]

    def delete_rubrics(self, namespace: str, key: str | None) -> int:
        """Deletes the rubric `key`, or all of `namespace` if `key` is None. Returns the count."""
        condition = _rubrics.c.key == key if key else _rubrics.c.namespace == namespace
        with self._engine.begin() as connection:
            if not key:
                connection.execute(_namespaces.delete().where(_namespaces.c.namespace == namespace))
            return connection.execute(_rubrics.delete().where(condition)).rowcount

    def close(self) -> None:
        self._engine.dispose()

    def _initialize_schema(self) -> int | None:
        with self._engine.begin() as connection:
            if not sa.inspect(connection).has_table(_schema.name):
                # Serializes table creation among frontends that start concurrently.
                lock_statement = (
                    "BEGIN IMMEDIATE" if self.is_sqlite else "SELECT pg_advisory_xact_lock(50051)"
                )
                connection.exec_driver_sql(lock_statement)
                _metadata.create_all(connection)
                insert_version = self._insert(_schema).on_conflict_do_nothing()
                connection.execute(insert_version, {"version": SCHEMA_VERSION})
            version: int | None = connection.scalar(sa.select(sa.func.max(_schema.c.version)))
            return version

    def _select_generator(self, connection: sa.Connection, namespace: str) -> queue.Model | None:
        text = connection.scalar(sa.select(_namespaces.c.generator).filter_by(namespace=namespace))
        return _deserialize_generator(text)

    def _select_rubrics(
        self, connection: sa.Connection, keys: Collection[str]
    ) -> dict[str, tuple[api.Rubric, queue.Model | None]]:
        query = (
            sa.select(_rubrics.c.key, _rubrics.c.rubric, _namespaces.c.generator)
            .join(_namespaces, _namespaces.c.namespace == _rubrics.c.namespace, isouter=True)
            .where(_rubrics.c.key.in_(keys))
        )
        return {
            key: (_deserialize_rubric(rubric), _deserialize_generator(generator))
            for key, rubric, generator in connection.execute(query)
        }


def describe_error(error: Exception) -> str:
    """Returns the driver's first line, without the SQL and values that SQLAlchemy adds."""
    return str(getattr(error, "orig", None) or error).strip().partition("\n")[0].rstrip(".")


def _serialize_messages(messages: Sequence[api.Message]) -> str:
    return json.dumps([{"role": message.role, "content": message.content} for message in messages])


def _build_row(
    key: str, namespace: str, messages: Sequence[api.Message], rubric: api.Rubric
) -> dict[str, str]:
    # A points item has no `kind`, so that release 0.1 fails on it rather than assume 0 points.
    entries = [
        {"criterion": item.criterion, "points": item.points}
        if item.kind == api.KIND_POINTS
        else {"criterion": item.criterion, "kind": KIND_NAMES[item.kind]}
        for item in rubric.items
    ]
    return {
        "key": key,
        "namespace": namespace,
        "rubric": json.dumps({"key": rubric.key, "items": entries}),
        "messages": _serialize_messages(messages),
    }


def _deserialize_generator(text: str | None) -> queue.Model | None:
    return queue.Model(**json.loads(text)) if text else None


def _deserialize_rubric(text: str) -> api.Rubric:
    stored = json.loads(text)
    rubric = api.Rubric(key=stored["key"])
    for item in stored["items"]:
        kind = KINDS[item.get("kind", "points")]
        rubric.items.add(criterion=item["criterion"], kind=kind, points=item.get("points"))
    return rubric
