import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics import items, records
from rubricd.rubrics.stored_rubrics import parse_stored_rubric
from rubricd.server.store import sql_store
from rubricd.server.store.sql_store import SqlStore, compute_prompt_key
from tests.faults.postgres import Postgres

PROMPT = records.parse_messages("Écris un haïku.\x00")
KEY = compute_prompt_key("default", PROMPT)
GENERATOR = queue.Model(protocol="rever", name="n", root="r", prompt="p")


def build_rubric(text):
    return items.validate_rubric([api.RubricItem(criterion=f"{text} [Hard Rule]")])


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.heavy)])
def stores(request, tmp_path):
    """Four frontends' stores, opened concurrently on one new database."""
    with contextlib.ExitStack() as stack:
        url = f"sqlite:///{tmp_path}/store.db"
        if request.param == "postgresql":
            url = stack.enter_context(Postgres()).url
        with ThreadPoolExecutor(4) as executor:
            stores = list(executor.map(SqlStore, [url] * 4))
        for store in stores:
            stack.callback(store.close)
        yield stores


def test_concurrent_frontends_get_one_claim_and_store_one_rubric(stores):
    with ThreadPoolExecutor(4) as executor:
        claims = list(
            executor.map(lambda store: store.find_rubrics([KEY], [KEY], []).claimed, stores)
        )
        put_results = list(
            executor.map(
                lambda store: store.put_rubric(
                    "default", PROMPT, build_rubric(id(store)), GENERATOR
                ),
                stores,
            )
        )
    assert sorted(map(len, claims)) == [0, 0, 0, 1]
    assert len({stored.key for stored, _ in put_results}) == 1
    assert stores[0].find_rubrics([KEY], [KEY], []).rubrics == {KEY: put_results[0]}


def test_a_claim_is_available_after_release_or_expiry(stores, monkeypatch):
    first, second, third, _ = stores
    assert first.find_rubrics([KEY], [KEY], []).claimed
    assert first.renew_claims({KEY}) == set()
    assert not second.find_rubrics([KEY], [KEY], urgent_keys=[KEY]).claimed
    assert first.renew_claims({KEY}) == {KEY}
    first.renew_claims(set())
    monkeypatch.setattr(sql_store, "CLAIM_TTL_SECONDS", -1)
    assert second.find_rubrics([KEY], [KEY], []).claimed
    assert third.find_rubrics([KEY], [KEY], []).claimed


def test_another_generators_rubric_is_not_stored(stores):
    stores[0].put_rubric("default", records.parse_messages("first"), build_rubric("a"), GENERATOR)
    assert (
        stores[1].put_rubric("default", PROMPT, build_rubric("b"), queue.Model(name="other"))[1]
        == GENERATOR
    )
    assert not stores[1].find_rubrics([KEY], [], []).rubrics


def build_import(rubrics_by_prompt):
    stored = [parse_stored_rubric(*pair) for pair in rubrics_by_prompt.items()]
    return {compute_prompt_key("default", one.messages): one for one in stored}


def test_concurrent_imports_add_each_rubric_once_and_report_conflicts(stores):
    prompts = [f"prompt {number}\x00" for number in range(200)]

    def import_rubrics(store):
        rubrics = build_import(dict.fromkeys(prompts, (f"Names {id(store)}.",)))
        return store.import_rubrics("default", rubrics, False)

    with ThreadPoolExecutor(4) as executor:
        replies = list(executor.map(import_rubrics, stores))
    counts = sorted((reply.added, list(reply.conflicts)) for reply in replies)
    assert counts == [*[(0, list(range(200)))] * 3, (200, [])]


def test_a_replacement_keeps_its_points_and_is_visible_to_other_frontends(stores):
    first, second, *_ = stores
    first.import_rubrics("default", build_import({"a": ["Helps."], "b": ["Helps."]}), False)
    penalty = [{"criterion": "Harms.", "points": -0.1}, {"criterion": "Is long.", "points": 0}]
    rubrics = build_import({"a": penalty, "b": ["Helps."], "c": penalty})
    reply = first.import_rubrics("default", rubrics, True)
    assert reply == api.ImportRubricsReply(added=1, replaced=1, unchanged=1)
    expected = {key: (stored.rubric, None) for key, stored in rubrics.items()}
    assert second.find_rubrics(list(rubrics), [], []).rubrics == expected
    penalty_key = next(iter(rubrics.values())).rubric.key
    for rubric_key, expected_count in [(penalty_key, 2), (penalty_key[:-1], 0), ("%", 0)]:
        assert len(second.list_rubrics("default", "", 10, rubric_key)) == expected_count


def test_a_generation_in_progress_does_not_replace_an_import(stores):
    first, second, *_ = stores
    assert first.find_rubrics([KEY], [KEY], []).claimed
    imported = api.StoredRubric(messages=PROMPT, rubric=build_rubric("imported"))
    second.import_rubrics("default", {KEY: imported}, False)
    stored = first.put_rubric("default", PROMPT, build_rubric("generated"), GENERATOR)
    assert stored == (imported.rubric, GENERATOR)
