"""A worker's frontend connection, with a bare socket in the frontend's place."""

import asyncio
import contextlib
import gc

import pytest
import zmq.asyncio

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.runtime import process, sockets
from rubricd.runtime.settings import BackendConfig, WorkerSettings
from rubricd.workers.backends import open_job_runners
from rubricd.workers.frontend_connection import FrontendConnection, QuarantineLock
from rubricd.workers.inference.session import Session
from tests.harness import find_free_port
from tests.scripted import Scripted


@contextlib.asynccontextmanager
async def open_connection(settings):
    """Yields a function that sends the worker a message."""
    with zmq.asyncio.Context() as context, sockets.open_router(context, settings) as router:
        async with open_job_runners(settings) as runners:
            await runners["typed"].pool.refresh()
            connection = FrontendConnection(
                settings.queue[0], runners, QuarantineLock(), asyncio.Event()
            )
            async with process.run_in_background(connection.run(context, settings)):
                identity, _ = await router.recv_multipart()
                yield lambda message: sockets.send_frames(
                    router, identity, message.SerializeToString()
                )


async def wait_until_async(condition):
    for _ in range(200):
        if condition():
            return True
        await asyncio.sleep(0.05)
    return False


@pytest.mark.parametrize(
    ("how", "cancel"),
    [
        ("[[tool]]", False),
        ("[[babble]]", False),
        ("[[fail 400]]", False),
        ("[[fail 503]]", False),
        ("[[hang]]", False),
        ("[[hang]]", True),
    ],
)
def test_a_job_is_freed_when_it_ends_without_the_cycle_collector(how, cancel, no_collector):
    """A worker rarely collects, so a cycle would keep the texts of thousands of ended jobs."""
    task = queue.Task(
        messages=[api.Message(role="user", content="p")],
        rubric=[api.RubricItem(criterion="Helps.", kind=api.KIND_PRINCIPLE)],
        answer=how,
    )
    job = queue.Assignment(run=1, role="typed", request_id="freed", task=task.SerializeToString())

    def alive():
        return any(type(one) is Session and one._request_id == "freed" for one in gc.get_objects())

    async def main(model):
        settings = WorkerSettings(
            queue=(f"tcp://127.0.0.1:{find_free_port()}",),
            backends=(
                BackendConfig(
                    name="rever", protocol="rever", urls=(model.url,), rever_prompts="builtin"
                ),
            ),
            retry_seconds=0.2,
            call_timeout=900 if cancel else 2,
        )
        async with open_connection(settings) as send:
            send(queue.ToWorker(assignments=[job]))
            assert await wait_until_async(lambda: model.calls)
            if cancel:
                assert alive()
                send(queue.ToWorker(cancel=[job.run]))
            assert await wait_until_async(lambda: not alive())

    with Scripted() as model:
        asyncio.run(main(model))
