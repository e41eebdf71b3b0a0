"""Back-pressure, fairness and resource leaks. `-s` shows the measurements."""

import asyncio
import contextlib
import itertools
import queue
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from rubricd import AsyncClient, Client, ServiceError
from rubricd.protos import api_pb2 as api
from rubricd.protos.api_pb2_grpc import RubricdStub
from rubricd.server.admission import MAX_CALL_COUNT
from tests.faults.chaos import Replica
from tests.harness import Service, wait_until
from tests.scripted import Gate, Scripted, Sleep

POINTS = [{"criterion": "Helps.", "points": 1}]


def build_request(name, response, rubric=POINTS):
    return api.ScoreRequest(
        id=name, prompt="p", responses=[response], rubric=rubric, results_only=True
    )


@pytest.fixture(scope="module")
def small_service():
    """A scripted model, a service with 16 slots, and a stub for it."""
    with Scripted() as model, Service("--grader-url", model.url, "--slots", 16) as service:
        with grpc.insecure_channel(service.address) as channel:
            yield model, service, RubricdStub(channel)


def test_requests_resent_while_unanswered_are_judged_once(small_service):
    model, service, stub = small_service
    model.always("resent", gate := Gate())
    batch = api.Requests(score=[build_request(str(i), f"resent {i}") for i in range(2000)])
    marker = build_request("marker", "resent and last")
    streams = [stub.ScoreStream(iter([batch, batch, api.Requests(score=[marker])])) for _ in "12"]
    wait_until(lambda: service.client.info().queued == 2001 - 16)
    gate.release()
    for stream in streams:
        ids = [
            event.id
            for message in stream
            for event in message.events
            if event.result.status == api.STATUS_OK
        ]
        assert len(ids) == len(set(ids)) == 2001
    assert len(model.find("resent")) == 2001
    assert model.peak == 16


def start_calls(stub, name, count):
    return [stub.Score(build_request(f"{name} {i}", f"{name} {i}")) for i in range(count)]


def get_statuses(call):
    return [event.result.status for event in call]


def test_a_burst_of_3000_score_calls_is_answered_with_one_judgment_each(small_service):
    model, service, stub = small_service
    model.always("burst", gate := Gate())
    frontend = psutil.Process(service.popen.pid)
    initial_rss = frontend.memory_info().rss
    frontend.suspend()  # the calls then arrive faster than it accepts them, on any machine
    try:
        calls = start_calls(stub, "burst", 3000)
    finally:
        frontend.resume()

    def is_burst_queued():
        with contextlib.suppress(ServiceError):  # `info` can time out behind the burst
            return service.client.info().queued == 3000 - 16

    wait_until(lambda: is_burst_queued() or any(call.done() for call in calls), 90)
    growth_mb = (frontend.memory_info().rss - initial_rss) / 1e6
    gate.release()
    assert [get_statuses(call) for call in calls] == [[api.STATUS_OK]] * 3000
    assert len(model.find("burst")) == 3000
    print(f"3,000 open calls took {growth_mb:.0f} MB")
    assert growth_mb < 250


def test_calls_past_the_limit_are_refused_while_streams_are_still_served(small_service):
    model, service, stub = small_service
    model.always("overload", Gate())
    calls = start_calls(stub, "overload", MAX_CALL_COUNT + 500)
    wait_until(lambda: sum(call.done() for call in calls) >= 500, 90)
    wait_until(lambda: service.client.info().queued == MAX_CALL_COUNT - 16)
    errors = Counter((call.code(), call.details()) for call in calls if call.done())
    [((code, details), count)] = errors.items()
    assert (code, count) == (grpc.StatusCode.RESOURCE_EXHAUSTED, 500)
    assert "limited to 4,096 calls" in details
    assert service.client.rubric("Never stored.", generate=False).error is None  # on a stream
    for call in calls:
        call.cancel()
    wait_until(lambda: service.client.info().running == 0)
    assert get_statuses(stub.Score(build_request("admitted", "admitted"))) == [api.STATUS_OK]


def test_large_calls_are_refused_past_twice_queue_mib(model):
    model.always("large", gate := Gate())
    with Service("--grader-url", model.url, "--queue-mib", 1) as service:
        with grpc.insecure_channel(service.address) as channel:
            stub = RubricdStub(channel)
            large = build_request("large", "large")
            large.responses.extend(["large"] * 599)  # 1.2 MiB of job overhead
            admitted = stub.Score(large)
            gate.wait(1)
            refused = stub.Score(large)
            wait_until(refused.done)
            assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert "limited to 2 MiB" in refused.details()
            gate.release()
            assert get_statuses(admitted) == [api.STATUS_OK] * 600


def test_a_backlog_does_not_starve_another_caller(small_service):
    model, service, _ = small_service
    rows = ({"prompt": "p", "response": f"bulk {i}", "rubrics": POINTS} for i in range(100_000))
    model.always("bulk ", gate := Gate(then=Sleep(0.1)))
    with Client(service.address) as evaluation, ThreadPoolExecutor(1) as executor:
        events = evaluation.stream(rows, results_only=True)
        first_event = executor.submit(next, events)  # submits rows until a result arrives
        try:
            wait_until(lambda: service.client.info().queued >= 2000, 60)
        finally:
            gate.release()
        first_event.result()
        before = len(model.calls)
        results = service.client.score("p", [f"step {i}" for i in range(32)], rubric=POINTS)
        assert {result.status for result in results} == {"ok"}
        assert len(model.calls) - before < 500
        events.close()
    wait_until(lambda: service.client.info().queued == 0)


def test_a_caller_that_never_reads_and_ignores_its_window_throttles_only_itself(model):
    rubric = [{"criterion": "Helps. " * 10_000, "points": 1}]
    request_numbers = itertools.count()
    requests = (
        api.Requests(score=[build_request(str(n), f"flood {n}", rubric)]) for n in request_numbers
    )
    with Service("--grader-url", model.url, "--queue-mib", 4) as service:
        with grpc.insecure_channel(service.address, [("grpc.http2.bdp_probe", 0)]) as channel:
            stream = RubricdStub(channel).ScoreStream(itertools.islice(requests, 2000))
            model.wait(lambda: model.find("flood"))

            def is_stalled():
                before = len(model.calls)
                time.sleep(1)
                return len(model.calls) == before

            wait_until(is_stalled)
            judged_count = len(model.find("flood"))
            assert judged_count < 200
            assert service.client.score("p", ["bystander"], rubric=POINTS)[0].status == "ok"
            statuses = (event.result.status for message in stream for event in message.events)
            assert set(itertools.islice(statuses, judged_count + 20)) == {api.STATUS_OK}
            stream.cancel()


def measure_resources(service):
    """Returns each process's resident memory in MB and its descriptor count."""
    return [
        (process.memory_info().rss / 1e6, process.num_fds())
        for process in service.list_process_tree()
    ]


@pytest.mark.heavy
@pytest.mark.timeout(1500)
def test_200000_responses_keep_the_frontend_under_300_mb():
    """Eight callers send 2 KB responses, one per request, as fast as flow control allows."""
    with Replica() as replica:
        wait_until(replica.is_listening)
        with Service("--grader-url", replica.url, "--slots", 2000) as service:
            counts = queue.SimpleQueue()

            def send_requests(caller):
                rows = (
                    {
                        "prompt": f"Prompt {i}.",
                        "response": f"{caller} {i} " + "x" * 2000,
                        "rubrics": POINTS,
                    }
                    for i in range(25_000)
                )
                with Client(service.address) as client:
                    events = client.stream(rows, results_only=True)
                    counts.put(sum(event.result.status == "ok" for event in events))

            for caller in range(8):
                threading.Thread(target=send_requests, args=(caller,), daemon=True).start()
            frontend, peak_mb, max_queued = psutil.Process(service.popen.pid), 0, 0
            while counts.qsize() < 8:
                peak_mb = max(peak_mb, frontend.memory_info().rss / 1e6)
                max_queued = max(max_queued, service.client.info().queued)
                time.sleep(0.5)
    print(f"peak {peak_mb:.0f} MB, with up to {max_queued:,} jobs queued")
    assert sum(counts.get() for _ in range(8)) == 200_000
    assert max_queued > 2000  # the backend was the slow part
    assert peak_mb < 300


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_memory_and_descriptors_do_not_grow_over_50_bursts_with_cancellations():
    async def send_burst(address, number):
        async with AsyncClient(address) as client:
            calls = [
                asyncio.create_task(
                    client.score(f"Burst {number} {i}", [f"{j} {directive}" for j in range(4)])
                )
                for i, directive in enumerate(["[[tool]]", "[[hang]]", "plain", "[[hang]]"] * 10)
            ]
            results = await asyncio.gather(*calls[::2])
            assert {result.status for group in results for result in group} == {"ok"}
            for call in calls[1::2]:
                call.cancel()

    def measure_idle_resources():
        wait_until(lambda: model.in_flight == service.client.info().running == 0)
        time.sleep(7)  # idle connections to the backend close after 3 s, on a 3 s timer
        return measure_resources(service), psutil.Process().num_fds(), threading.active_count()

    with Scripted(record=False) as model:
        flags = "--rubric-url", model.url, "--judge-url", model.url, "--rever-prompts", "builtin"
        with Service(*flags) as service:
            for number in range(60):
                if number == 10:  # warmed up
                    before = measure_idle_resources()
                asyncio.run(send_burst(service.address, number))
            after = measure_idle_resources()
    print(before, after, sep="\n")
    for (old_mb, old_fds), (mb, fds) in zip(before[0], after[0], strict=True):
        assert mb - old_mb < 15
        assert fds - old_fds <= 3
    assert after[1] - before[1] <= 3
    assert after[2] <= before[2]
