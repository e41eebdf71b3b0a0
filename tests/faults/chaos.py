"""Scores through 2 frontends, 3 workers, 4 scripted replicas and PostgreSQL, and injects faults.

    uv run python -m tests.faults.chaos [--responses 20000] [--rounds 4] [--seed 0]

For each kind of component, one instance at a time is killed, suspended or restarted, concurrently
with the other kinds. Each fault first submits a shard of the prompts, so that requests are in
flight. Each of 8 clients sends one rollout of every prompt, so the frontends must agree on its
rubric. Long-lived clients converge on the frontend that failed least recently, so half of the
clients reconnect for each shard.

A second replica at a time stays up but is faulty: it writes nonsense or nothing, aborts, rejects
calls as overloaded, or restarts with another model, which gives every response 0.
"""

import argparse
import contextlib
import itertools
import json
import math
import random
import signal
import socket
import sys
import time
import urllib.request
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from rubricd import Client
from tests.faults.postgres import Postgres
from tests.harness import Process, Service, build_backend_flags, find_free_port, wait_until
from tests.scripted import compute_expected_score

CLIENT_COUNT = 8
ACTIONS = ("kill", "long freeze", "short freeze", "restart")
# A long freeze exceeds every heartbeat timeout: 6 s for a worker, 10 s and 15 s for a frontend.
FREEZE_SECONDS = {"short freeze": (0.5, 3), "long freeze": (16, 18)}
FAULT_SETTINGS = {
    "nonsense": {"fault": "nonsense"},
    "empty": {"fault": "empty"},
    "abort": {"fault": "abort"},
    "overloaded": {"capacity": 2, "retry_after": "1"},
}
FAULTY_ACTIONS = (*FAULT_SETTINGS, "swap")
FAULT_SECONDS = (4, 7)


class Replica(Process):
    def __init__(self):
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        flags = "--port", self.port, "--no-record", "--delay", 0.5
        super().__init__(*flags, command=[sys.executable, "-m", "tests.scripted"])

    def update_settings(self, **changes):
        url = f"http://127.0.0.1:{self.port}/scripted"
        urllib.request.urlopen(url, json.dumps(changes).encode(), timeout=60).close()

    def restart(self, *flags):
        self.kill()
        command, self.command = self.command, [*self.command, *flags]
        self.start()
        self.command = command
        wait_until(self.is_listening, 120)

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Cluster(contextlib.ExitStack):
    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.store = stack.enter_context(Postgres())
            self.replicas = [stack.enter_context(Replica()) for _ in range(4)]
            queues = [("--queue", f"tcp://127.0.0.1:{find_free_port()}") for _ in range(2)]
            self.frontends = [
                stack.enter_context(Service(*queue, "--store", self.store.url, workers=0))
                for queue in queues
            ]
            wait_until(lambda: all(replica.is_listening() for replica in self.replicas), 60)
            flags = *itertools.chain(*queues), *build_backend_flags(*self.replicas)
            self.workers = [stack.enter_context(Process("worker", *flags)) for _ in range(3)]
            for frontend in self.frontends:
                frontend.wait_for_workers(3)
            addresses = [frontend.address for frontend in self.frontends]
            self.clients = [stack.enter_context(Client(addresses)) for _ in range(CLIENT_COUNT)]
            self.push(stack.pop_all())
        return self

    def get_components_by_kind(self):
        return {
            "frontend": self.frontends,
            "worker": self.workers,
            "replica": self.replicas[:2],
            "faulty replica": self.replicas[2:],
            "store": [self.store],
        }


def inject_fault(target, action, rng):
    """Applies one fault to `target`, and returns once it has recovered."""
    if action in FAULT_SETTINGS:
        target.update_settings(**FAULT_SETTINGS[action])
        time.sleep(rng.uniform(*FAULT_SECONDS))
        target.update_settings(**dict.fromkeys(FAULT_SETTINGS[action]))
        return
    if action == "swap":
        target.restart("--root", "/models/other", "--fault", "zero")
        time.sleep(rng.uniform(*FAULT_SECONDS))
        target.restart()
        return
    if action in FREEZE_SECONDS:
        target.signal_all(signal.SIGSTOP)
        time.sleep(rng.uniform(*FREEZE_SECONDS[action]))
        target.signal_all(signal.SIGCONT)
        return
    if action == "kill":
        target.kill()
    else:  # PostgreSQL's SIGTERM would wait for the frontends to disconnect
        target.popen.send_signal(signal.SIGINT if isinstance(target, Postgres) else signal.SIGTERM)
        assert target.popen.wait(120) == 0, target.log[-2000:]
    time.sleep(rng.uniform(0, 2))
    log_offset = len(target.log)
    target.start()

    def has_recovered():
        if target.popen.poll() is not None:  # a frontend does not start while the store is down
            assert "cannot open the rubric store" in target.log[-500:], target.log[-2000:]
            target.start()
        if isinstance(target, Replica):
            return target.is_listening()
        new_log = target.log[log_offset:]
        return (
            isinstance(target, Postgres)
            or '"listening"' in new_log
            or "joined the frontend" in new_log
        )

    wait_until(has_recovered, 120)


def run_chaos_test(responses, rounds, seed):
    """Returns statistics of the run. Raises `AssertionError` if a guarantee was violated."""
    fault_count = rounds * (4 * len(ACTIONS) + len(FAULTY_ACTIONS))
    shard_indexes = itertools.count()
    scoring_futures, injected_faults, results = [], [], defaultdict(list)

    def score_shard(client_index, prompts):
        def build_response(prompt):
            return f"Rollout {client_index} of {prompt}." + (" [[tool]]" if prompt % 5 == 0 else "")

        records = [
            {"id": prompt, "prompt": f"Prompt {prompt}.", "response": build_response(prompt)}
            for prompt in prompts
        ]
        with Client([frontend.address for frontend in cluster.frontends]) as new_client:
            client = new_client if client_index % 2 else cluster.clients[client_index]
            for event in client.stream(records):
                if event.result:
                    results[event.id, client_index].append((build_response(event.id), event.result))

    def inject_faults(kind):
        rng = random.Random(f"{seed} {kind}")
        actions = FAULTY_ACTIONS if kind == "faulty replica" else ACTIONS
        for action in rng.sample(actions, len(actions)) * rounds:
            shard = range(next(shard_indexes), responses // CLIENT_COUNT, fault_count)
            futures = [
                executor.submit(score_shard, client_index, shard)
                for client_index in range(CLIENT_COUNT)
            ]
            scoring_futures.extend(futures)
            time.sleep(rng.uniform(0.05, 0.9))  # a rubric and a judgment take at least 1 s
            injected_faults.append(
                (kind, action, not all(future.done() for future in scoring_futures))
            )
            inject_fault(rng.choice(cluster.get_components_by_kind()[kind]), action, rng)
            time.sleep(1)

    started = time.monotonic()
    with ThreadPoolExecutor(5 + CLIENT_COUNT * fault_count) as executor, Cluster() as cluster:
        kinds = cluster.get_components_by_kind()
        for injector in [executor.submit(inject_faults, kind) for kind in kinds]:
            injector.result()
        for future in scoring_futures:
            future.result(timeout=300)
        stored = {
            messages[0]["content"]: rubric.key
            for messages, rubric in cluster.clients[0].stored_rubrics()
        }
        ejection_count = sum(worker.log.count("replica is ejected") for worker in cluster.workers)
        worker_loss_count = sum(
            frontend.log.count("lost a worker") for frontend in cluster.frontends
        )

    assert Counter(map(len, results.values())) == {1: responses}
    failures = Counter(str(result.error) for [(_, result)] in results.values() if result.error)
    assert not failures, failures
    for (prompt, _), [(response, result)] in results.items():
        assert math.isclose(result.score, compute_expected_score(response, result.judgments))
        assert result.rubric_key == stored[f"Prompt {prompt}."]
    assert len(stored) == responses // CLIENT_COUNT
    return {
        "responses, each with one ok result and the expected score": len(results),
        "prompts, each with one rubric": len(stored),
        "faults": len(injected_faults),
        "faults with work in flight": sum(
            had_work_in_flight for *_, had_work_in_flight in injected_faults
        ),
        "kinds of fault": len({fault[:2] for fault in injected_faults}),
        "worker losses that the frontends saw": worker_loss_count,
        "ejections by the workers": ejection_count,
        "seconds": round(time.monotonic() - started),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--responses", type=int, default=20_000, help="a multiple of 8")
    parser.add_argument("--rounds", type=int, default=4, help="each has all 21 kinds of fault")
    parser.add_argument("--seed", type=int, default=0)
    for name, value in run_chaos_test(**vars(parser.parse_args())).items():
        print(f"{value:>8,}  {name}")
