import asyncio
import itertools
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rubricd import AsyncClient, Client, ServiceError
from tests.harness import build_environment, find_free_port
from tests.scripted import HANG, Gate

RULE = ["Is short. [Hard Rule]"]
VALID_RECORD = {"prompt": "p", "response": "[[scores 1]]", "rubrics": RULE}


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ("text", "record"),
        ({"response": "r"}, "prompt"),
        ({"prompt": "p"}, "response"),
        ({"prompt": "p", "instruction": "i", "response": "r"}, "prompt"),
        ({"prompt": "p", "responses": "r"}, "responses"),
        ({"prompt": "p", "response": float("nan")}, "response"),
        ({"prompt": [{"role": "user"}], "response": "r"}, "prompt[0].content"),
        (
            {"prompt": [{"role": "user", "content": [{"type": "image"}]}], "response": "r"},
            "prompt[0].content[0]",
        ),
        ({**VALID_RECORD, "rubrics": ["[Principle] Misplaced."]}, "rubrics[0]"),
        ({**VALID_RECORD, "rubrics": [{"criterion": "c", "points": "high"}]}, "rubrics[0].points"),
        ({**VALID_RECORD, "rubrics": [{"criterion": "c", "kind": "rule"}]}, "rubrics[0].kind"),
    ],
)
def test_an_invalid_record_names_its_field_and_other_records_are_scored(client, record, field):
    results = {
        e.position: e.result
        for e in client.stream([VALID_RECORD, record, VALID_RECORD])
        if e.result
    }
    assert [results[position].score for position in range(3)] == [1, None, 1]
    assert (results[1].status, results[1].error.field) == ("invalid", field)
    assert results[1].error.message.startswith(field)


def test_results_are_in_order_across_the_chunks_of_a_large_call(client):
    responses = [None if i == 300 else f"{i} [[scores {i % 101}]]" for i in range(600)]
    results = client.score("p", responses, rubric=["Is good. [Principle]"])
    assert [r.score for r in results] == [None if i == 300 else i % 101 / 101 for i in range(600)]
    assert client.score("p", []) == []


def test_one_client_serves_two_loops_four_threads_and_a_pickle(service):
    client = AsyncClient(service.address)

    def score(client):
        return asyncio.run(client.score("p", ["[[scores 1]]"], rubric=RULE))[0].score

    assert [score(client), score(client)] == [1, 1]
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(score, [client] * 16)) == [1] * 16
    copy = pickle.loads(pickle.dumps(client))
    assert score(copy) == 1
    for instance in (client, copy):
        asyncio.run(instance.close())


def test_the_async_client_has_the_same_methods(service):
    async def call_methods():
        async with AsyncClient(service.address) as client:
            await asyncio.wrap_future(await client.prefetch(["Awaited."], namespace="async"))
            rubric = await client.rubric("Awaited.", namespace="async")
            assert rubric.source == "stored"
            assert [stored.key async for _, stored in client.stored_rubrics(namespace="async")] == [
                rubric.key
            ]
            assert [
                event.type async for event in client.stream([VALID_RECORD], results_only=True)
            ] == ["result"]
            assert (await client.info()).workers == 1

    asyncio.run(call_methods())
    public_names = [{name for name in dir(cls) if name[0] != "_"} for cls in (Client, AsyncClient)]
    assert public_names[0] == public_names[1]


@pytest.mark.parametrize(("is_used_before_fork", "outcome"), [(False, "ok"), (True, "forked")])
def test_a_forked_child_scores_or_raises_a_fork_error(service, is_used_before_fork, outcome):
    program = f"""
import os, rubricd
client = rubricd.Client({service.address!r})
score = lambda: client.score("p", ["r"], rubric={RULE!r})[0].status
if {is_used_before_fork}:
    score()
if not os.fork():
    try:
        print("child", score(), flush=True)
    except RuntimeError as error:
        print("child", error, flush=True)
    os._exit(0)
os.wait()
print("parent", score())
"""
    run = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        env=build_environment(),
        timeout=60,
    )
    child, parent = run.stdout.splitlines()
    assert outcome in child
    assert parent == "parent ok"


def test_a_timeout_is_a_deadline_and_aborts_the_model_call(client, model):
    model.on("too slow", HANG)
    results = client.score("p", ["too slow", "[[scores 1]]"], rubric=RULE, timeout=2)
    assert [(result.status, result.score) for result in results] == [("deadline", None), ("ok", 1)]
    model.wait(lambda: model.find("too slow")[0].aborted)


def test_a_job_is_aborted_only_when_its_last_caller_cancels(service, model):
    async def run(response, cancel_both):
        model.on(response, gate := Gate())
        async with AsyncClient(service.address) as client:
            first, second = (
                asyncio.create_task(client.score("p", [response], rubric=RULE)) for _ in range(2)
            )
            await asyncio.to_thread(gate.wait, 1)
            first.cancel()
            await client.score(
                "p", ["a round trip, so that the cancellation has arrived"], rubric=RULE
            )
            if cancel_both:
                second.cancel()
                await asyncio.to_thread(model.wait, lambda: model.find(response)[0].aborted)
            else:
                gate.release()
                assert (await second)[0].status == "ok"
        assert len(model.find(response)) == 1

    asyncio.run(run("shared and kept", cancel_both=False))
    asyncio.run(run("shared and dropped", cancel_both=True))


def test_identical_responses_are_judged_and_counted_once(client, model):
    results = client.score("p", ["four alike"] * 4, rubric=RULE)
    assert len({result.score for result in results} - {None}) == 1
    assert sum(result.usage.model_calls for result in results) == len(model.find("four alike")) == 1


def test_an_endless_input_is_read_only_a_window_ahead(client, model):
    counter = itertools.count()
    records = (
        {**VALID_RECORD, "response": f"endless {next(counter)} " + "x" * 20_000}
        for _ in itertools.count()
    )
    events = client.stream(records, results_only=True)
    assert [next(events).result.status for _ in range(10)] == ["ok"] * 10
    events.close()
    assert next(counter) < 2000
    model.wait(lambda: client.info().queued == client.info().running == 0)


def test_no_frontend_is_a_status_that_names_the_address():
    address = f"127.0.0.1:{find_free_port()}"
    with Client(address, reconnect_seconds=0.3) as client:
        [result] = client.score("p", ["r"])
        assert (result.status, result.error.code) == ("unavailable", "no_frontend")
        assert address in result.error.message
        assert client.prefetch(["p"]).result() == 0
        with pytest.raises(ServiceError, match=address):
            client.info()


def test_an_unreachable_address_among_several_is_skipped(service):
    with Client(
        [f"127.0.0.1:{find_free_port()}", service.address, f"127.0.0.1:{find_free_port()}"]
    ) as client:
        assert client.score("p", ["[[scores 1]]"], rubric=RULE)[0].score == 1
        assert client.info().workers == 1


@pytest.mark.parametrize("name", [None, ""])
def test_no_namespace_is_deleted_without_its_name(client, name):
    stored = client.rubric("kept in the default namespace")
    with pytest.raises(ServiceError, match="namespace is missing"):
        client.delete_namespace(name)
    assert client.rubric("kept in the default namespace", generate=False).key == stored.key


def test_a_failed_rubric_propagates_its_error(client):
    failed = client.rubric("no rubric comes [[babble]]")
    [result] = client.score("p", ["r"], rubric=failed)
    assert (result.status, result.error.code) == ("unavailable", failed.error.code)
    assert failed.error.message in result.error.message
