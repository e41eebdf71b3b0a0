"""Simulated vLLM replicas on loopback: an engine and a model behind the endpoints that we use.

`python -m benchmarks.simulator SPECS` serves a JSON list of `Spec`s, prints their URLs, and exits
when its standard input closes. `start_simulation` runs it as a context manager.
"""

import asyncio
import contextlib
import dataclasses
import gc
import json
import math
import os
import random
import socket
import subprocess
import sys
import time
import urllib.request
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, NamedTuple

import orjson
from aiohttp import web

from benchmarks import engine
from benchmarks.engine import CHARACTERS_PER_TOKEN, Engine, count_tokens
from benchmarks.model import Model, Output
from tests.harness import ROOT
from tests.scripted import Call, format_json_verdict
from tests.scripted.tokens import render_prompt

TICK_SECONDS = 0.002
PROFILES = {"rever": engine.QWEN35_4B, "huatuo": engine.QWEN3_8B}

# Token ids have as many digits as in a real vocabulary, so that parsing costs the same.
_TOKEN_IDS = [
    int(151_000 * share**3)
    for share in map(random.Random(0).uniform, [0] * 999, [1] * 999, strict=True)
]


class Spec(NamedTuple):
    model: str
    # Simulated seconds per real second. With infinity, calls return immediately.
    time_scale: float
    # Relative GPU speed: 1 is healthy and 0 is stalled.
    speed: float = 1
    tool_calls: int | None = None


class Replica:
    def __init__(self, spec: Spec, model: Model) -> None:
        self.url = ""
        self.spec = spec
        self.engine = Engine(PROFILES[spec.model])
        # Totals over finished chat calls, except `busy_seconds`, which covers all requests.
        self.totals: dict[str, float] = defaultdict(int)
        self._model = model
        self._futures: dict[engine.Sequence, asyncio.Future[None]] = {}
        self._last_update_time = time.monotonic()
        self._tick_handle: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[Replica]:
        app = web.Application(client_max_size=1 << 26)
        app.router.add_post("/v1/chat/completions", self._handle_chat)
        app.router.add_post("/v1/completions", self._handle_completion)
        app.router.add_get("/v1/models", self._handle_models)
        app.router.add_get("/metrics", self._handle_metrics)
        app.router.add_get("/totals", self._handle_totals)
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=0.01
        )
        await runner.setup()
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            await web.SockSite(runner, listener, backlog=4096).start()
            yield self
        finally:
            await runner.cleanup()

    async def generate(self, prompt: str, output: str) -> engine.Sequence:
        sequence = engine.Sequence(prompt, output)
        if math.isinf(self.spec.time_scale):
            return sequence
        self._advance_engine()
        self.engine.add(sequence)
        self._futures[sequence] = future = asyncio.get_running_loop().create_future()
        if not self._tick_handle:
            self._tick()
        try:
            await future
        except asyncio.CancelledError:
            self.engine.abort(sequence)
            raise
        finally:
            del self._futures[sequence]
        return sequence

    def _tick(self) -> None:
        self._advance_engine()
        call_later = asyncio.get_running_loop().call_later
        self._tick_handle = call_later(TICK_SECONDS, self._tick) if self.engine.busy else None

    def _advance_engine(self) -> None:
        previous_time, self._last_update_time = self._last_update_time, time.monotonic()
        if self.engine.busy and self.spec.speed:
            seconds = (
                (self._last_update_time - previous_time) * self.spec.time_scale * self.spec.speed
            )
            finished, unused_seconds = self.engine.run(seconds)
            self.totals["busy_seconds"] += (seconds - unused_seconds) / self.spec.speed
            for sequence in finished:
                if not self._futures[sequence].done():
                    self._futures[sequence].set_result(None)

    async def _handle_chat(self, request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        output = generate_general_verdict(body) or self._model.generate_output(body)
        sequence = await self.generate(render_prompt(body, ["reasoning"]), output.text)
        prompt_tokens, completion_tokens = (
            count_tokens(sequence.prompt),
            count_tokens(sequence.output),
        )
        self.totals["calls"] += 1
        self.totals["prompt_tokens"] += prompt_tokens
        self.totals["prefilled_tokens"] += prompt_tokens - sequence.cached
        self.totals["generated_tokens"] += completion_tokens
        choice = {
            "index": 0,
            "message": build_message(output),
            "finish_reason": "stop" if output.code is None else "tool_calls",
        }
        reply = {
            "id": "chatcmpl-0",
            "object": "chat.completion",
            "created": 0,
            "model": self.spec.model,
            "choices": [choice],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
            },
        }
        if body.get("return_token_ids"):
            choice["token_ids"], reply["prompt_token_ids"] = (
                _make_token_ids(completion_tokens),
                _make_token_ids(prompt_tokens),
            )
        return _make_json_response(reply)

    async def _handle_completion(self, request: web.Request) -> web.Response:
        body = await request.json()
        await self.generate(body["prompt"], "." * CHARACTERS_PER_TOKEN * body["max_tokens"])
        return _make_json_response(
            {"choices": [], "usage": {"completion_tokens": body["max_tokens"]}}
        )

    async def _handle_models(self, _: web.Request) -> web.Response:
        name = self.spec.model
        return _make_json_response({"data": [{"id": name, "root": name, "owned_by": "vllm"}]})

    async def _handle_metrics(self, _: web.Request) -> web.Response:
        self._advance_engine()
        return web.Response(text=self.engine.format_metrics(self.spec.model))

    async def _handle_totals(self, _: web.Request) -> web.Response:
        return _make_json_response(
            {**self.totals, "engine_generated_tokens": self.engine.counts.generated_tokens}
        )


def generate_general_verdict(body: dict[str, Any]) -> Output | None:
    """Return the output for a points rubric if the request is a general judge's."""
    if "response_format" not in body:
        return None
    call = Call(body, {})
    return Output(format_json_verdict(call.role, *[True] * len(call.criteria)))


def _make_json_response(value: Any) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json")


def _make_token_ids(count: int) -> list[int]:
    return (_TOKEN_IDS * (count // len(_TOKEN_IDS) + 1))[:count]


def build_message(output: Output) -> dict[str, Any]:
    message = {"role": "assistant", "reasoning": output.thinking or None}
    if output.code is None:
        return message | {"content": output.content}
    function = {"name": "python", "arguments": json.dumps({"code": output.code})}
    call = {"id": "chatcmpl-tool-0", "type": "function", "function": function}
    return message | {"content": None, "tool_calls": [call]}


@dataclasses.dataclass
class Simulation:
    urls: list[str]

    def get_totals(self) -> Counter[str]:
        """Return the sum of the replicas' `totals`."""
        totals: Counter[str] = Counter()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for url in self.urls:
            with opener.open(f"{url.removesuffix('/v1')}/totals") as reply:
                totals.update(json.load(reply))
        return totals


@contextlib.contextmanager
def start_simulation(specs: Sequence[Spec]) -> Iterator[Simulation]:
    command = [sys.executable, "-m", "benchmarks.simulator", json.dumps(specs)]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        assert process.stdout
        yield Simulation(json.loads(process.stdout.readline()))


async def main(specs: list[Spec]) -> None:
    model = Model(specs[0].tool_calls)
    async with contextlib.AsyncExitStack() as stack:
        replicas = [
            await stack.enter_async_context(Replica(spec, model).serving()) for spec in specs
        ]
        print(json.dumps([replica.url for replica in replicas]), flush=True)
        await asyncio.to_thread(sys.stdin.read)
        os._exit(0)  # exit without waiting for open calls


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(20_000)
    asyncio.run(main([Spec(*fields) for fields in json.loads(sys.argv[1])]))
