"""The gRPC API, called through the generated stub only."""

import queue

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from rubricd.protos import api_pb2 as api
from rubricd.protos.api_pb2_grpc import RubricdStub
from tests.scripted import HANG, Gate

RUBRIC_ITEMS = [api.RubricItem(criterion="Is short. [Hard Rule]")]


@pytest.fixture
def channel(service):
    with grpc.insecure_channel(service.address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return RubricdStub(channel)


def build_request(**fields):
    return api.ScoreRequest(**{"prompt": "p", "responses": ["r"], "rubric": RUBRIC_ITEMS, **fields})


def iterate_results(messages):
    return (
        (event.id, event.result)
        for message in messages
        for event in message.events
        if event.HasField("result")
    )


def test_one_request_gives_its_events_and_ends(stub):
    events = list(stub.Score(build_request(responses=["[[scores 0]] [[tool]]"])))
    kinds = [event.WhichOneof("event") for event in events]
    assert kinds == ["rubric", "tool_call", "judgment", "result", "progress"]
    assert events[0].rubric.source == api.SOURCE_CALLER
    assert events[3].result.HasField("score")
    assert events[3].result.score == 0


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"prompt": " "}, "prompt"),
        ({"messages": [api.Message(role="user", content="too")]}, "prompt"),
        ({"prompt": "", "messages": [api.Message(content="who?")]}, "messages[0].role"),
        ({"responses": []}, "responses"),
        ({"responses": ["r"] * 5000}, "responses"),
        ({"samples": 0}, "samples"),
        ({"timeout": float("nan")}, "timeout"),
        ({"namespace": "a b"}, "namespace"),
        ({"rubric": [api.RubricItem(criterion="[Principle] Misplaced.")]}, "rubric[0]"),
        ({"rubric": [*RUBRIC_ITEMS, api.RubricItem(criterion="c", points=1)]}, "rubric"),
        ({"rubric": [api.RubricItem(criterion="c", points=float("inf"))]}, "rubric[0].points"),
        ({"rubric": [api.RubricItem(criterion="c", points=1e-302)]}, "rubric[0].points"),
        ({"id": ""}, "id"),
    ],
)
def test_an_invalid_request_names_its_field_and_the_rest_of_the_batch_is_scored(stub, fields, name):
    batch = [
        build_request(id="before"),
        build_request(**{"id": "bad", **fields}),
        build_request(id="after"),
    ]
    results = list(iterate_results(stub.ScoreStream(iter([api.Requests(score=batch)]))))
    by_id = dict(results)
    assert len(results) == 3
    assert by_id.pop("before").status == by_id.pop("after").status == api.STATUS_OK
    [invalid_result] = by_id.values()
    assert (
        invalid_result.status,
        invalid_result.error.field,
        invalid_result.HasField("score"),
    ) == (api.STATUS_INVALID, name, False)


def test_an_oversized_response_fails_only_itself(stub):
    events = stub.Score(build_request(responses=["small", "x" * 50_000_000], results_only=True))
    statuses = {event.result.index: event.result.status for event in events}
    assert statuses == {0: api.STATUS_OK, 1: api.STATUS_UNSCORABLE}


def test_cancelling_a_call_aborts_its_model_call(stub, model):
    model.on("call to cancel", HANG)
    call = stub.Score(build_request(responses=["call to cancel"]))
    model.wait(lambda: model.find("call to cancel"))
    call.cancel()
    model.wait(lambda: model.find("call to cancel")[0].aborted)


def test_a_resend_after_a_disconnect_reuses_running_jobs_and_cached_outcomes(stub, model):
    model.on("broken slow", gate := Gate())
    message = api.Requests(
        score=[build_request(id="kept", responses=["broken quick", "broken slow"])]
    )
    outbox = queue.SimpleQueue()
    outbox.put(message)
    first = stub.ScoreStream(iter(outbox.get, None))
    next(iterate_results(first))
    gate.wait(1)
    first.cancel()
    outbox.put(None)
    second = iterate_results(stub.ScoreStream(iter([message])))
    assert next(second)[1].index == 0
    gate.release()
    assert [(result.index, result.status) for _, result in second] == [(1, api.STATUS_OK)]
    assert len(model.find("broken ")) == 2


def test_lookup_never_generates(stub):
    lookup = api.RubricRequest(prompt="Looked up.", lookup_only=True)
    assert stub.GetRubric(lookup) == api.RubricReply(status=api.STATUS_OK)
    generated = stub.GetRubric(api.RubricRequest(prompt="Looked up."))
    stored = stub.GetRubric(lookup)
    assert (generated.source, stored.source) == (api.SOURCE_GENERATED, api.SOURCE_STORED)
    assert generated.rubric == stored.rubric


def test_info_health_and_reflection(channel, stub):
    info = stub.Info(api.InfoRequest())
    roles = [(backend.role, backend.name, backend.model) for backend in info.backends]
    assert roles == [
        ("generator", "rever", "scripted"),
        ("typed", "rever", "scripted"),
        ("points", "huatuo", "scripted"),
    ]
    assert info.version
    assert info.limits.response_bytes == 4 << 20
    health_request = health_pb2.HealthCheckRequest(service="rubricd.v1.Rubricd")
    assert (
        health_pb2_grpc.HealthStub(channel).Check(health_request).status
        == health_pb2.HealthCheckResponse.SERVING
    )
    database = ProtoReflectionDescriptorDatabase(channel)
    assert database.FindFileContainingSymbol("rubricd.v1.Rubricd").package == "rubricd.v1"
