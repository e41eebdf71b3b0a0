"""One prompt, one rubric."""

from concurrent.futures import ThreadPoolExecutor

from rubricd import Client
from tests.harness import Service, build_backend_flags, wait_until
from tests.scripted import Gate, Model, Scripted


def test_concurrent_requests_share_one_generation(service, model):
    model.on("Asked by many", gate := Gate(), role="generator")

    def score_rollout(rank):
        with Client(service.address) as client:
            chat = [{"role": "user", "content": "Asked by many"}]
            return client.score(chat if rank % 2 else "Asked by many", [f"rollout {rank}"])[0]

    with ThreadPoolExecutor(8) as executor:
        results = executor.map(score_rollout, range(8))
        gate.wait(1)
        gate.release()
        assert len({result.rubric_key for result in results} - {None}) == 1
    assert len(model.find("Asked by many", role="generator")) == 1


def test_namespaces_are_isolated_and_can_be_listed_and_deleted(client):
    prompt = "Kept\x00 apart"
    first, other = (client.rubric(prompt, namespace=name) for name in ("one", "two"))
    assert first.key != other.key
    [(messages, stored)] = client.stored_rubrics(namespace="one")
    assert (messages, stored.items) == ([{"role": "user", "content": prompt}], first.items)
    assert client.score(prompt, ["r"], rubric=stored)[0].rubric_key == first.key
    assert client.delete_rubric(prompt, namespace="one")
    assert not client.delete_rubric(prompt, namespace="one")
    assert client.rubric(prompt, namespace="one").key != first.key
    assert client.delete_namespace("one") == 1
    assert client.rubric(prompt, namespace="two", generate=False).key == other.key


def test_rubrics_persist_across_restarts_and_a_changed_generator_is_rejected(tmp_path):
    store = "--store", f"sqlite:///{tmp_path}/rubrics.db"
    with Scripted() as model, Service(*build_backend_flags(model), *store) as service:
        key = service.client.rubric("Stored.").key
    with Scripted() as model:
        with Service("--judge-url", model.url, "--rever-prompts", "builtin", *store) as service:
            assert service.client.score("Stored.", ["r"])[0].rubric_key == key
    with Scripted(models=[Model(root="/models/rubric-rl")]) as model:
        with Service(*build_backend_flags(model), *store) as service:
            for prompt in ("Stored.", "New."):
                [result] = service.client.score(prompt, ["r"])
                assert (result.status, result.error.field) == ("invalid", "namespace")
                assert "Pick a new namespace" in result.error.message
            assert not model.calls
            assert service.client.score("Stored.", ["r"], namespace="rl")[0].status == "ok"


def test_prefetching_has_low_priority_and_a_requested_prompt_is_promoted():
    with Scripted() as model, Service(*build_backend_flags(model), "--slots", 2) as service:
        client = service.client
        model.always("Early", gate := Gate(), role="generator")
        prefetched = client.prefetch(["Early", *(f"Later {i}." for i in range(20))])
        gate.wait(1)
        wait_until(lambda: client.info().queued == 20)
        assert client.score("Later 15.", ["r"])[0].status == "ok"
        assert len(model.find("", role="generator")) == 2
        gate.release()
        assert prefetched.result() == 21
        assert len(model.find("", role="generator")) == 21

        # A prompt also does not wait in the backlog of another caller that requested it first.
        model.always("Backlog", gate := Gate(), role="generator")
        prompts = [f"Backlog {i}." for i in range(40)]
        with Client(service.address) as bulk_client, ThreadPoolExecutor(2) as executor:
            executor.submit(list, bulk_client.rubrics({"prompt": prompt} for prompt in prompts))
            wait_until(lambda: client.info().queued == 38)
            executor.submit(list, client.rubrics([{"prompt": prompts[-1]}, {"prompt": "Marker"}]))
            wait_until(lambda: client.info().queued == 39)
            gate.release()
        assert any(prompts[-1] in call.text for call in model.find("Backlog")[:10])


def test_invalid_prompts_in_a_prefetch_affect_neither_the_others_nor_scoring(service):
    prompts = ["", None, 5, object(), "x" * 2**24, [{"role": "user"}], "Follows bad prompts."]
    with Client(service.address) as client:
        prefetches = [client.prefetch(prompts) for _ in range(2)]
        assert client.score("Is scored beside bad prompts.", ["r"])[0].status == "ok"
        assert [future.result(60) for future in prefetches] == [1, 1]
