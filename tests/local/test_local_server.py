"""The model server, with a scripted engine in place of the model."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys

import aiohttp
import pytest

from rubricd.launcher.local_model.server import start_engine, start_http_server

ENGINE = """
import json, os, sys, time
print(json.dumps({"max_model_len": 64}), flush=True)
received = []
for line in sys.stdin:
    text = json.loads(line)["messages"][0]["content"]
    received.append(text)
    if text == "exit":
        sys.exit(7)
    if text.startswith("/"):  # busy for as long as this file, which it makes, is there
        open(text, "w").close()
        while os.path.exists(text):
            time.sleep(0.01)
    overflow = {"error": "Prompt sequence length is greater than 64, perhaps consider..."}
    print(json.dumps(overflow if text == "long" else {"received": received}), flush=True)
"""


@contextlib.asynccontextmanager
async def start_server_session():
    async with start_engine(["-c", ENGINE]) as engine:
        await engine.wait_until_loaded()
        server, url = await start_http_server(engine, "tiny", "key")
        async with aiohttp.ClientSession(
            f"{url}/", headers={"Authorization": "Bearer key"}
        ) as http:
            yield http
        await server.cleanup()


async def post_chat(http, text):
    body = {"messages": [{"role": "user", "content": text}]}
    async with http.post("chat/completions", json=body) as reply:
        return reply.status, await reply.json()


def test_a_busy_server_answers_probes_and_drops_abandoned_calls(tmp_path):
    async def run_test():
        busy = tmp_path / "busy"
        async with start_server_session() as http:
            running = asyncio.create_task(post_chat(http, str(busy)))
            while not busy.exists():
                await asyncio.sleep(0.01)
            waiting = asyncio.create_task(post_chat(http, "abandoned"))
            await asyncio.sleep(0.1)
            running.cancel()
            waiting.cancel()
            await asyncio.sleep(0.1)
            [card] = (await (await http.get("models")).json())["data"]
            assert (card["id"], card["root"], card["max_model_len"]) == ("tiny", "tiny", 64)
            busy.unlink()
            _, reply = await post_chat(http, "next")
            assert reply["received"] == [str(busy), "next"]

    asyncio.run(run_test())


def test_errors_have_vllms_format():
    async def run_test():
        async with start_server_session() as http:
            assert (await http.get("models", headers={"Authorization": "Bearer no"})).status == 401
            assert (await http.post("chat/completions", data=b"{")).status == 400
            assert (await post_chat(http, None))[1]["error"]["param"] == "messages"
            status, reply = await post_chat(http, "long")
            assert (status, reply["error"]["param"]) == (400, "input_tokens")
            assert "maximum context length is 64" in reply["error"]["message"]
            status, reply = await post_chat(http, "exit")
            assert status == 500
            assert "status 7" in reply["error"]["message"]

    asyncio.run(run_test())


def start_server_process(model, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "rubricd.launcher.local_model", model],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
    )


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("files", "cause"),
    [([], "config.json"), (["config.json", "model.safetensors"], "cannot run the local model")],
)
def test_a_directory_without_a_model_gets_one_message(tmp_path, files, cause):
    for name in files:
        (tmp_path / name).write_text("{}")
    with start_server_process(str(tmp_path)) as server:
        assert server.wait(60) == 2
        assert server.stdout.read() == ""
        [message] = [line for line in server.stderr if not line.startswith("Loading")]
        assert cause in message


@pytest.mark.heavy
def test_closing_stdin_ends_a_download(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(60)
        endpoint = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        hub = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
        with start_server_process("some/model", **hub) as server, silent_hub.accept()[0]:
            server.stdin.close()
            assert server.wait(5) == 0
