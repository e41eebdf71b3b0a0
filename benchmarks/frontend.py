"""Scores per second of one frontend core, with a stub worker that responds immediately.

Real workers would need about twelve cores to saturate a frontend.
"""

import random
import tempfile
import threading

import psutil
import zmq

from benchmarks.model import generate_program
from benchmarks.scorers import Options
from benchmarks.table import Row
from benchmarks.workloads import GRPO, add_rubrics, generate_text, make_batch
from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.items import TYPED
from tests.harness import Service

# A real worker batches the outcomes that finish within a few milliseconds.
OUTCOMES_PER_MESSAGE = 4


def run_stub_worker(endpoint: str, stop: threading.Event) -> None:
    """Respond to each job with a ReVeR judgment that has one tool call."""
    offer = queue.Offer(role=TYPED, model=queue.Model(protocol="rever", name="none"), slots=1024)
    presence = queue.ToFrontend(presence=queue.Presence(link="stub", offers=[offer]))
    rng = random.Random(0)
    call = api.ToolCall(
        code=generate_program(generate_text(rng, GRPO.response_length)), ok=True, stdout="250 18"
    )
    explanation = generate_text(rng, 160)
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = socket.hwm = 0
        socket.connect(endpoint)
        while not stop.is_set():
            if not socket.poll(200):
                socket.send(presence.SerializeToString())
                continue
            jobs = queue.ToWorker.FromString(socket.recv()).assignments
            for start in range(0, len(jobs), OUTCOMES_PER_MESSAGE):
                reply = queue.ToFrontend()
                for job in jobs[start : start + OUTCOMES_PER_MESSAGE]:
                    count = len(queue.Task.FromString(job.task).rubric)
                    outcome = queue.Outcome(
                        status=api.STATUS_OK,
                        model=offer.model,
                        scores=[1] * count,
                        explanations=[explanation] * count,
                        tool_calls=[call],
                    )
                    reply.updates.add(run=job.run, tool_call=call)
                    reply.updates.add(run=job.run, outcome=outcome)
                socket.send(reply.SerializeToString())


def measure(options: Options) -> Row:
    workload = GRPO.resize(25 * options.size)
    records = add_rubrics(make_batch(workload, 0, options.groups))
    stop, rates = threading.Event(), []
    with tempfile.TemporaryDirectory() as directory:
        endpoint = f"ipc://{directory}/queue"
        worker = threading.Thread(target=run_stub_worker, args=(endpoint, stop))
        worker.start()
        try:
            with Service("--workers", 0, "--queue", endpoint) as service:
                process = psutil.Process(service.popen.pid)
                for results_only in (True, False):
                    before = sum(process.cpu_times()[:2])
                    events = service.client.stream(records, results_only=results_only)
                    scored = sum(event.result.status == "ok" for event in events if event.result)
                    rates.append(scored / (sum(process.cpu_times()[:2]) - before))
        finally:
            stop.set()
            worker.join()
    return Row(
        "ReVeR scores per second of one frontend core",
        "2,000",
        f"{rates[0]:,.0f} with results only, {rates[1]:,.0f} with every event",
        min(rates) >= 2000,
        True,
    )
