"""The subset of vLLM's HTTP API that the workers use, in front of the embedded engine."""

import asyncio
import contextlib
import hmac
import json
import os
import signal
import sys
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from rubricd.errors import StartupError

# The limit on a request, and on a reply with its logprobs.
MAX_MESSAGE_BYTES = 64 << 20
# Part of mistralrs's error for a prompt that exceeds the context length.
_CONTEXT_LENGTH_MESSAGE = "sequence length is greater than"


class Engine:
    """A handle on the `engine` process, which runs one call at a time."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.max_model_len = 0
        self._process = process
        self._call_lock = asyncio.Lock()

    async def wait_until_loaded(self) -> None:
        reply = await self._read_reply()
        if "error" in reply:
            raise StartupError(reply["error"])
        self.max_model_len = reply["max_model_len"]

    async def complete(self, body: dict[str, Any]) -> dict[str, Any]:
        """A call cancelled while queued never runs. One that has started runs to completion."""
        await self._call_lock.acquire()
        return await asyncio.shield(self._call_engine(body))

    async def wait_for_exit(self) -> str:
        """Wait for the process to exit. Returns a description of its exit status."""
        status = await self._process.wait()
        if status == -signal.SIGKILL:
            return "the engine was killed, perhaps for lack of memory"
        return f"the engine stopped with status {status}"

    async def _call_engine(self, body: dict[str, Any]) -> dict[str, Any]:
        assert self._process.stdin
        try:
            self._process.stdin.write(json.dumps(body).encode() + b"\n")
            return await self._read_reply()
        finally:
            self._call_lock.release()

    async def _read_reply(self) -> dict[str, Any]:
        assert self._process.stdout
        line = await self._process.stdout.readline()
        if not line.endswith(b"\n"):
            return {"error": await self.wait_for_exit(), "has_exited": True}
        return dict(json.loads(line))


@contextlib.asynccontextmanager
async def start_engine(arguments: Sequence[str]) -> AsyncIterator[Engine]:
    """Run Python with `arguments` as the engine, and kill it when the block ends."""
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        *arguments,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        env=os.environ | {"RUST_BACKTRACE": "0", "RUST_LIB_BACKTRACE": "0"},  # keeps errors short
        limit=MAX_MESSAGE_BYTES,
    )
    try:
        yield Engine(process)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def start_http_server(
    engine: Engine, name: str, api_key: str | None
) -> tuple[web.AppRunner, str]:
    """Serve the engine on a free loopback port. Returns the server and its base URL."""

    @web.middleware
    async def check_api_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        authorization = request.headers.get("Authorization", "")
        if api_key and not hmac.compare_digest(
            os.fsencode(authorization), os.fsencode(f"Bearer {api_key}")
        ):
            return _make_error_response(401, "the API key is missing or wrong")
        return await handler(request)

    async def list_models(request: web.Request) -> web.Response:
        card = {"id": name, "object": "model", "root": name, "max_model_len": engine.max_model_len}
        return web.json_response({"object": "list", "data": [card]})

    async def complete_chat(request: web.Request) -> web.Response:
        try:
            body = json.loads(await request.read())
        except ValueError:
            return _make_error_response(400, "the request is not JSON")
        if not (isinstance(body, dict) and _is_message_list(body.get("messages"))):
            return _make_error_response(
                400, "messages must be a list of roles with text content", "messages"
            )
        reply = await engine.complete(body)
        if "error" not in reply:
            header = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": "chat.completion"}
            return web.json_response(header | {"created": int(time.time()), "model": name} | reply)
        if _CONTEXT_LENGTH_MESSAGE in reply["error"]:
            limit = f"this model's maximum context length is {engine.max_model_len} tokens"
            return _make_error_response(400, f"{limit}, and the prompt has more", "input_tokens")
        return _make_error_response(500 if "has_exited" in reply else 400, reply["error"])

    app = web.Application(middlewares=[check_api_key], client_max_size=MAX_MESSAGE_BYTES)
    app.add_routes(
        [web.get("/v1/models", list_models), web.post("/v1/chat/completions", complete_chat)]
    )
    server = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    return server, f"http://127.0.0.1:{server.addresses[0][1]}/v1"


def _is_message_list(messages: object) -> bool:
    return (
        isinstance(messages, list)
        and bool(messages)
        and all(
            isinstance(turn, dict)
            and isinstance(turn.get("role"), str)
            and isinstance(turn.get("content"), str)
            for turn in messages
        )
    )


def _make_error_response(status: int, message: str, param: str | None = None) -> web.Response:
    error = {"message": message, "type": "error", "param": param, "code": status}
    return web.json_response({"error": error}, status=status)
