"""A proxy that gives a vLLM with random weights the output of the simulated model.

Random weights never end a turn or write a verdict. So the engine generates exactly as many tokens
as the simulated output has, and the proxy returns that output in place of them.
"""

import asyncio
import contextlib
import multiprocessing
import socket
from collections.abc import Iterator

import aiohttp
import orjson
from aiohttp import web

from benchmarks.engine import count_tokens
from benchmarks.model import Model
from benchmarks.simulator import build_message


@contextlib.contextmanager
def start_proxy(engine_url: str) -> Iterator[str]:
    """Yields the URL to use in place of `engine_url`. Each proxy samples the same outputs."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        # A process of its own, so that it does not share the GIL with a script's threads.
        process = multiprocessing.get_context("spawn").Process(
            target=_run_proxy, args=(listener, engine_url.removesuffix("/v1")), daemon=True
        )
        process.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    try:
        yield url
    finally:
        process.kill()
        process.join()


def _run_proxy(listener: socket.socket, root_url: str) -> None:
    asyncio.run(_serve_requests(listener, root_url))


async def _serve_requests(listener: socket.socket, root_url: str) -> None:
    model = Model()

    async def forward_request(request: web.BaseRequest) -> web.Response:
        data, output = await request.read(), None
        if request.path == "/v1/chat/completions":
            body = orjson.loads(data)
            output = model.generate_output(body)
            data = orjson.dumps(
                body | {"max_tokens": count_tokens(output.text), "ignore_eos": True}
            )
        headers = {
            "Authorization": request.headers.get("Authorization", ""),
            "Content-Type": "application/json",
        }
        url = root_url + request.path
        async with session.request(request.method, url, data=data, headers=headers) as reply:
            content = await reply.read()
        if output and reply.ok:
            completion = orjson.loads(content)
            completion["choices"][0].update(
                message=build_message(output),
                finish_reason="stop" if output.code is None else "tool_calls",
            )
            content = orjson.dumps(completion)
        return web.Response(body=content, status=reply.status, content_type=reply.content_type)

    # vLLM closes an idle connection after 5 s.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout()
    ) as session:
        server = web.Server(forward_request, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        parent = multiprocessing.parent_process()
        assert parent
        await asyncio.to_thread(parent.join)
