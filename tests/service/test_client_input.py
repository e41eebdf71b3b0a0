"""How `stream` and `rubrics` read their input."""

import asyncio
import contextlib
import contextvars
import itertools
import sqlite3
import threading
import time

import pytest

from rubricd import AsyncClient
from tests.scripted import HANG

RECORD = {"prompt": "p", "response": "[[scores 1]]", "rubrics": ["Is short. [Hard Rule]"]}


class BlockingInput:
    """Yields `records`, blocks until `unblocked` is set, then yields `RECORD`."""

    def __init__(self, *records):
        self.records = records
        self.unblocked = threading.Event()
        self.has_resumed = False

    def __iter__(self):
        yield from self.records
        self.unblocked.wait(30)
        self.has_resumed = True
        yield RECORD


@pytest.mark.parametrize("method", ["stream", "rubrics"])
def test_results_are_delivered_while_the_input_blocks(client, method):
    records = BlockingInput(RECORD)
    positions = (event.position for event in getattr(client, method)(records) if event.last)
    assert next(positions) == 0
    assert not records.has_resumed
    records.unblocked.set()
    assert list(positions) == [1]


def test_closing_aborts_requests_without_waiting_for_a_blocked_input(client, model):
    model.on("in flight at close", HANG)
    records = BlockingInput({**RECORD, "response": "in flight at close"}, RECORD)
    events = client.stream(records, results_only=True)
    assert next(events).position == 1
    model.wait(lambda: model.find("in flight at close"))
    events.close()
    assert not records.has_resumed
    model.wait(lambda: model.find("in flight at close")[0].aborted)
    records.unblocked.set()


@pytest.mark.parametrize("error_type", [KeyError, SystemExit])
def test_an_input_exception_reaches_the_caller_and_aborts_requests(client, model, error_type):
    response = f"in flight at {error_type.__name__}"
    model.on(response, HANG)

    def generate_records():
        yield {**RECORD, "response": response}
        model.wait(lambda: model.find(response))
        raise error_type("from the input")

    with pytest.raises(error_type, match="from the input"):
        list(client.stream(generate_records()))
    model.wait(lambda: model.find(response)[0].aborted)


def test_the_input_sees_the_callers_context_and_may_reuse_its_record(client):
    record_count = contextvars.ContextVar("record_count", default=0)
    record_count.set(5)

    def generate_records():
        record = {**RECORD, "rubrics": ["Is good. [Principle]"]}
        for index in range(record_count.get()):
            record["response"] = f"[[scores {index}]]"
            yield record

    events = client.stream(generate_records(), results_only=True)
    assert {event.position: event.result.score for event in events} == {
        index: index / 101 for index in range(5)
    }


def test_endless_invalid_records_are_read_only_one_window_ahead(client):
    read_count = 0

    def generate_records():
        nonlocal read_count
        while True:
            read_count += 1
            yield {}

    with contextlib.closing(client.stream(generate_records(), results_only=True)) as events:
        assert next(events).result.status == "invalid"
        time.sleep(1)
        assert read_count < 5000
        assert len(list(itertools.islice(events, 10_000))) == 10_000


def test_a_cursor_that_allows_other_threads_is_a_valid_input(client):
    with contextlib.closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:
        records = ({**RECORD, "id": row[0]} for row in database.execute("SELECT 7"))
        assert [event.id for event in client.stream(records, results_only=True)] == [7]


def test_a_blocking_input_does_not_block_the_event_loop(service):
    async def run():
        records = BlockingInput(RECORD)
        async with AsyncClient(service.address) as client:
            events = client.stream(records, results_only=True)
            assert (await anext(events)).result.score == 1
            await events.aclose()
        assert not records.has_resumed
        records.unblocked.set()

    asyncio.run(run())


def test_an_async_input_can_wait_for_results_and_raise(service):
    async def run():
        delivered = asyncio.Queue()

        async def generate_records():
            for position in range(3):
                yield RECORD
                assert await delivered.get() == position
            raise KeyError("from the input")

        async with asyncio.timeout(30), AsyncClient(service.address) as client:
            async for event in client.stream(generate_records(), results_only=True):
                delivered.put_nowait(event.position)

    with pytest.raises(KeyError, match="from the input"):
        asyncio.run(run())


def test_closing_cancels_a_waiting_async_input(service):
    async def run():
        cancelled = asyncio.Event()

        async def generate_records():
            yield RECORD
            try:
                await asyncio.sleep(30)
            except asyncio.CancelledError:
                cancelled.set()
                raise

        async with AsyncClient(service.address) as client:
            events = client.stream(generate_records(), results_only=True)
            assert (await anext(events)).result.score == 1
            await events.aclose()
            assert cancelled.is_set()

    asyncio.run(run())


def test_an_endless_async_input_is_read_only_one_window_ahead(service):
    counter = itertools.count()

    async def generate_records():
        while next(counter) < 20_000:
            yield {}

    async def run():
        async with AsyncClient(service.address) as client:
            events = client.stream(generate_records(), results_only=True)
            await anext(events)
            await asyncio.sleep(0.5)
            assert next(counter) < 200
            assert len([event async for event in events]) == 19_998

    asyncio.run(run())
