from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.postgres import Postgres
from tests.harness import Service, build_backend_flags, wait_until
from tests.scripted import Gate


@pytest.mark.heavy
def test_during_a_store_outage_requests_retry_or_fail_and_use_no_unstored_rubric(model):
    with Postgres() as store, ThreadPoolExecutor(1) as executor:
        url = store.url.replace("rubricd@", "rubricd:the-password@")
        with Service(*build_backend_flags(model), "--store", url, "--retry-seconds", 10) as service:
            client = service.client
            model.on("Written in an outage", gate := Gate(), role="generator")
            failing_future = executor.submit(client.score, "Written in an outage", ["r"])
            gate.wait(1)
            store.kill()
            gate.release()
            assert client.score("p", ["r"], rubric=["Own. [Hard Rule]"])[0].status == "ok"
            [result] = failing_future.result()
            assert (result.status, result.error.code) == ("unavailable", "store_down")
            assert not model.find("Written in an outage", role="judge")
            assert "the-password" not in result.error.message + service.log

            failure_count = service.log.count("store query failed")
            retrying_future = executor.submit(client.score, "Waits it out", ["r"])
            wait_until(lambda: service.log.count("store query failed") > failure_count + 1)
            store.start()
            assert (
                retrying_future.result()[0].rubric_key
                == client.rubric("Waits it out", generate=False).key
            )
