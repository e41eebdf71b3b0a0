"""Baseline scripts that a user would write instead of rubricd, and a zero-overhead reference.

Tool programs run without a sandbox here, as in such a script, so only programs from the simulator
are executed. With real replicas, `python` is None and every program gets `FIXED_REPLY`.
"""

import asyncio
import contextlib
import itertools
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import aiohttp
import openai
import requests

from benchmarks import model_cards
from benchmarks.workloads import Record
from rubricd.prompts import rever

# The batch size at which an H100 nearly reaches its maximum throughput.
THREADS_PER_REPLICA = 256
# Sufficient for short judgments. Other calls queue in the script until a replica is free.
FEW_THREADS_PER_REPLICA = 64
FIXED_REPLY = {"ok": True, "stdout": "250 18\n", "result": None, "error": None}

Scores = list[float | None]


class Backends(NamedTuple):
    judges: list[str]
    generators: list[str]
    rever_prompts: str = rever.BUILTIN
    api_key: str = "EMPTY"


def run_program(python: str, code: str) -> dict[str, Any]:
    process = subprocess.run([python, "-I", "-c", code], capture_output=True, text=True, timeout=60)
    error = process.stderr.strip().rpartition("\n")[2] or None
    return {
        "ok": not process.returncode,
        "stdout": process.stdout[:4000],
        "result": None,
        "error": error,
    }


class Script:
    """The `openai` client in threads, one rubric for each prompt, and a process for each program.

    The turns of a judgment stay on one replica.
    """

    def __init__(
        self, backends: Backends, python: str | None, least_in_flight: bool, threads: int
    ) -> None:
        self.backends = backends
        self.rever_prompts = rever.load_rever_prompts(backends.rever_prompts)
        self._python = python
        self._least_in_flight = least_in_flight
        urls = [*backends.judges, *backends.generators]
        self._clients = {url: openai.OpenAI(base_url=url, api_key=backends.api_key) for url in urls}
        self._chats = {url: client.chat.completions for url, client in self._clients.items()}
        self.models = {
            url: client.models.list().data[0].id for url, client in self._clients.items()
        }
        self._in_flight = dict.fromkeys(urls, 0)
        self._round_robin_counter = itertools.count()
        self._lock = threading.Lock()
        self._rubrics: dict[str, list[str]] = {}
        self._thread_count = threads * len(backends.judges)
        self._threads = ThreadPoolExecutor(self._thread_count)

    def warm_up(self) -> None:
        """Start the threads, as an earlier step would have."""
        barrier = threading.Barrier(self._thread_count)
        list(self._threads.map(lambda _: barrier.wait(), range(self._thread_count)))

    def prefetch(self, records: list[Record]) -> None:
        prompts = {
            record["prompt"] for record in records if "rubrics" not in record
        } - self._rubrics.keys()
        conversations = [
            model_cards.generate_rubric(self.rever_prompts, prompt) for prompt in prompts
        ]
        rubrics = self._run_conversations(conversations, self.backends.generators)
        self._rubrics.update(zip(prompts, rubrics, strict=True))

    def score(self, records: list[Record]) -> Scores:
        self.prefetch(records)
        conversations = [
            model_cards.score_response(
                self.rever_prompts,
                {"rubrics": self._rubrics.get(record["prompt"]), **record},
                response,
            )
            for record in records
            for response in record["responses"]
        ]
        return self._run_conversations(conversations, self.backends.judges)

    def close(self) -> None:
        self._threads.shutdown()
        for client in self._clients.values():
            client.close()

    def _run_conversations(
        self, conversations: list[model_cards.Conversation], urls: list[str]
    ) -> list[Any]:
        return list(
            self._threads.map(self._run_conversation, conversations, itertools.repeat(urls))
        )

    def _run_conversation(self, conversation: model_cards.Conversation, urls: list[str]) -> Any:
        reply = None
        with self._acquire_replica(urls) as url:
            while True:
                try:
                    step = conversation.send(reply)
                except StopIteration as stop:
                    return stop.value
                if isinstance(step, str):
                    reply = run_program(self._python, step) if self._python else FIXED_REPLY
                else:
                    reply = self._send_request(url, step)

    def _send_request(self, url: str, body: model_cards.Body) -> Any:
        completion = self._chats[url].create(model=self.models[url], **body)
        return completion.choices[0].message.model_dump()

    @contextlib.contextmanager
    def _acquire_replica(self, urls: list[str]) -> Iterator[str]:
        with self._lock:
            url = urls[next(self._round_robin_counter) % len(urls)]
            if self._least_in_flight:
                url = min(url, *urls, key=self._in_flight.__getitem__)
            self._in_flight[url] += 1
        try:
            yield url
        finally:
            with self._lock:
                self._in_flight[url] -= 1


class RequestsLoop(Script):
    """A bare `requests.post` in threads, as in OnePO's trainer."""

    def _send_request(self, url: str, body: model_cards.Body) -> Any:
        data = model_cards.build_request_body(body, self.models[url])
        reply = requests.post(f"{url}/chat/completions", json=data, timeout=600)
        return reply.json()["choices"][0]["message"]


class Direct(Script):
    """The same calls, distributed round-robin and sent concurrently. It runs no programs."""

    # Each call starts as it is made. With `gather`, the first waits for the last one's connection.
    is_eager = True

    def _run_conversations(
        self, conversations: list[model_cards.Conversation], urls: list[str]
    ) -> list[Any]:
        async def run_all() -> list[Any]:
            tasks = []
            async with self._open_sender() as send_request, asyncio.TaskGroup() as group:
                for conversation, url in zip(conversations, itertools.cycle(urls)):
                    tasks.append(
                        group.create_task(_run_conversation(conversation, url, send_request))
                    )
                    if self.is_eager:
                        await asyncio.sleep(0)
            return [task.result() for task in tasks]

        return asyncio.run(run_all())

    @contextlib.asynccontextmanager
    async def _open_sender(self) -> Any:
        async def send_request(url: str, body: model_cards.Body) -> Any:
            data = model_cards.build_request_body(body, self.models[url])
            async with session.post(f"{url}/chat/completions", json=data) as reply:
                return (await reply.json())["choices"][0]["message"]

        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            headers={"Authorization": f"Bearer {self.backends.api_key}"},
            raise_for_status=True,
        ) as session:
            yield send_request


class AsyncScript(Direct):
    """`AsyncOpenAI` with its defaults, and as many calls in flight as the script has threads."""

    is_eager = False

    @contextlib.asynccontextmanager
    async def _open_sender(self) -> Any:
        async def send_request(url: str, body: model_cards.Body) -> Any:
            async with semaphores[url]:
                reply = await clients[url].chat.completions.create(model=self.models[url], **body)
            return reply.choices[0].message.model_dump()

        semaphores = {url: asyncio.Semaphore(THREADS_PER_REPLICA) for url in self.models}
        key = self.backends.api_key
        clients = {url: openai.AsyncOpenAI(base_url=url, api_key=key) for url in self.models}
        yield send_request
        for client in clients.values():
            await client.close()


async def _run_conversation(
    conversation: model_cards.Conversation, url: str, send_request: Any
) -> Any:
    reply = None
    while True:
        try:
            step = conversation.send(reply)
        except StopIteration as stop:
            return stop.value
        reply = FIXED_REPLY if isinstance(step, str) else await send_request(url, step)
