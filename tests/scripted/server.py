"""The HTTP server."""

import asyncio
import dataclasses
import json
import socket
import sys
import threading
from collections import Counter
from urllib.parse import parse_qsl

import orjson
from aiohttp import web

from tests.scripted import checks, dialects, roles, tokens
from tests.scripted.call import Call
from tests.scripted.parsers import SPECIAL
from tests.scripted.script import DROP, HANG, PLAY, Fail, Finish, Gate, Script, Sleep, wait_until
from tests.scripted.settings import Model, Settings

FAULTS = {
    "nonsense": "!!!!",
    "empty": "",
    "abort": Finish({"finish_reason": "abort"}),
    "zero": roles.generate_zero_verdict,
}


class Scripted(Script):
    """Takes the fields of `Settings` as keywords. The package's docstring is the manual."""

    def __init__(self, dialect="0.33", **settings):
        super().__init__()
        self.settings = Settings(dialect, **settings)
        self.calls, self.violations = [], []
        self.paths = Counter()
        self.counts, self._samples = Counter(), Counter()
        self.in_flight = self.peak = self.aborted = 0
        self._closing_transports = set()

    wait = staticmethod(wait_until)

    @property
    def dialect(self):
        return self.settings.dialect

    @property
    def url(self):
        return f"http://127.0.0.1:{self.settings.port}/v1"

    def find(self, substring, role=None):
        return [call for call in self.calls if substring in call.text and role in (None, call.role)]

    def verify(self):
        violations, self.violations = self.violations, []
        assert not violations, "requests violated the protocol:\n" + "\n".join(
            dict.fromkeys(violations)
        )

    def start(self):
        """Start the server. After `stop`, this reuses the same port."""
        listener = socket.create_server(("127.0.0.1", self.settings.port), backlog=4096)
        self.settings.port = listener.getsockname()[1]
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._run_server(listener)], daemon=True
        )
        self._thread.start()
        return self

    def stop(self):
        """Stop listening, and drop the open calls."""
        self._stopping.set()
        self._thread.join()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()
        self.verify()

    async def _run_server(self, listener):
        app = web.Application(client_max_size=1 << 28, middlewares=[self._handle_request])
        app.router.add_post("/v1/chat/completions", self._handle_chat)
        app.router.add_post("/scripted", self._update_settings)
        app.router.add_post("/tokenize", self._handle_tokenize)
        app.router.add_post("/detokenize", self._handle_detokenize)
        for path in "v1/models", "version", "health", "metrics", "scripted":
            app.router.add_get(f"/{path}", getattr(self, f"_handle_{path.removeprefix('v1/')}"))

        async def abort_connections(_):
            """Abort open calls. aiohttp logs an error if one ends at its shutdown timeout."""
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()

        app.on_shutdown.append(abort_connections)
        runner = web.AppRunner(app, handler_cancellation=True, keepalive_timeout=5)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        while not self._stopping.is_set():
            await asyncio.sleep(0.02)
        await runner.cleanup()

    @web.middleware
    async def _handle_request(self, request, handler):
        key, path = self.settings.api_key, request.path
        self.paths[path] += 1
        if self.settings.hosted and not path.startswith(("/v1", "/scripted")):
            raise web.HTTPNotFound
        if self.settings.query and parse_qsl(self.settings.query) != list(request.query.items()):
            raise web.HTTPNotFound
        requires_key = path.startswith("/v1") or (
            path.endswith("tokenize") and not self.settings.is_vllm
        )
        if key and requires_key and request.headers.get("Authorization") != f"Bearer {key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        try:
            response = await handler(request)
        except web.HTTPException, ConnectionError:
            raise
        except Exception as error:
            self._record_violations([f"the scripted server could not handle {path}: {error!r}"])
            raise
        if isinstance(response, Fail):
            body = dialects.build_error_body(response, self.settings)
            headers = {"Retry-After": response.retry_after} if response.retry_after else {}
            return web.json_response(body, status=response.status, headers=headers)
        if isinstance(response, dict):
            return web.Response(body=orjson.dumps(response), content_type="application/json")
        return response

    def _record_violations(self, problems):
        self.violations += problems
        for problem in problems:
            print(f"violation: {problem}", file=sys.stderr, flush=True)

    async def _handle_chat(self, request):
        if request.transport in self._closing_transports:
            request.transport.abort()
            return web.Response()
        call = Call(json.loads(await request.read()), dict(request.headers))
        call.is_hosted = self.settings.hosted
        call.prompt = self._render_prompt(call.body)
        self._record_violations(checks.find_violations(call))
        self.counts[call.role] += 1
        if self.settings.record:
            self.calls.append(call)
        if self.settings.capacity is not None and self.in_flight >= self.settings.capacity:
            call.status = 503
            return Fail(503, "The request queue is full.", retry_after=self.settings.retry_after)
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            response = await self._complete_chat(call)
        except asyncio.CancelledError:
            call.aborted = True
            self.aborted += 1
            raise
        finally:
            self.in_flight -= 1
        if response is DROP:
            request.transport.abort()
            return web.Response()
        call.status = response.status if isinstance(response, Fail) else 200
        if call.status == 400 and self.dialect == "0.18":
            # vLLM 0.18 closes the connection without a header, so the next request on it fails.
            self._closing_transports.add(request.transport)
            asyncio.get_running_loop().call_later(
                0.1, self._closing_transports.discard, request.transport
            )
        return response

    async def _complete_chat(self, call):
        body, settings = call.body, self.settings
        model = self._find_model(body)
        if model is None:
            return Fail(404, f"The model `{body['model']}` does not exist.", "model")
        try:
            ids = tokens.encode(call.prompt)
        except UnicodeEncodeError:
            return Fail(400, "TextEncodeInput must be Union[TextInputSequence, Tuple[...]]")
        limit, max_tokens = model.max_model_len, dialects.get_token_limit(body)
        failure = dialects.validate_request(body, settings)
        if failure := failure or dialects.check_context_length(
            len(ids), max_tokens, limit, settings
        ):
            return failure
        reply = FAULTS[settings.fault] if settings.fault else self.next_reply(call.text, call.role)
        reply = await self._resolve_reply(
            reply, call, delay=0 if settings.fault else settings.delay
        )
        if reply is DROP or isinstance(reply, Fail):
            return reply
        return dialects.build_completion(reply, body, ids, limit, settings)

    async def _resolve_reply(self, reply, call, delay):
        await asyncio.sleep(delay)
        while True:
            if reply is PLAY:
                reply = roles.generate_default_reply(call, self._samples)
            elif reply is HANG:
                await asyncio.Event().wait()
            elif isinstance(reply, Sleep):
                await asyncio.sleep(reply.seconds)
                reply = reply.then
            elif isinstance(reply, Gate):
                await reply.wait_for_release()
                reply = reply.then
            elif callable(reply):
                reply = reply(call)
            else:
                return reply

    def _find_model(self, body):
        models = self.settings.models
        # SGLang serves its one model under any name.
        fallback = None if self.settings.is_vllm else models[0]
        return next((m for m in models if body.get("model", m.id) == m.id), fallback)

    def _render_prompt(self, body):
        return tokens.render_prompt(body, dialects.THINKING_FIELDS[self.settings.dialect])

    async def _handle_tokenize(self, request):
        body = await request.json()
        ids = tokens.encode(self._render_prompt(body) if "messages" in body else body["prompt"])
        return {
            "count": len(ids),
            "max_model_len": self._find_model(body).max_model_len,
            "tokens": ids,
        }

    async def _handle_detokenize(self, request):
        self.counts["detokenize"] += 1
        if not self.settings.detokenize:
            raise web.HTTPNotFound
        body = await request.json()
        text = tokens.decode(body["tokens"])
        if self.settings.is_vllm:
            return {"prompt": text}
        return {"text": SPECIAL.sub("", text) if body.get("skip_special_tokens", True) else text}

    async def _handle_models(self, _):
        if self.settings.models_status:
            return Fail(self.settings.models_status)
        if self.settings.hosted:
            models = [{"id": model.id, "owned_by": "system"} for model in self.settings.models]
            return {"object": "list", "data": models}
        owner = "vllm" if self.settings.is_vllm else "sglang"
        models = [
            vars(model) | {"object": "model", "created": 0, "owned_by": model.owned_by or owner}
            for model in self.settings.models
        ]
        return {"object": "list", "data": models}

    async def _handle_version(self, _):
        if not self.settings.is_vllm:
            raise web.HTTPNotFound
        return {"version": f"{self.settings.dialect}.0"}

    async def _handle_health(self, _):
        return web.Response()

    async def _handle_metrics(self, _):
        names = "vllm:num_requests_running", "vllm:num_requests_waiting"
        if not self.settings.is_vllm:
            names = "sglang:num_running_reqs", "sglang:num_queue_reqs"
        labels = f'{{model_name="{self.settings.models[0].id}"}}'
        gauges = zip(names, (self.in_flight, 0), strict=True)
        lines = [f"# TYPE {name} gauge\n{name}{labels} {value:.1f}\n" for name, value in gauges]
        return web.Response(text="".join(lines))

    async def _update_settings(self, request):
        changes = await request.json()
        if "models" in changes:
            changes["models"] = [Model(**model) for model in changes["models"]]
        self.settings = dataclasses.replace(self.settings, **changes)
        return {}

    async def _handle_scripted(self, _):
        names = "counts", "in_flight", "peak", "aborted", "violations"
        return {name: getattr(self, name) for name in names}
