"""`python -m rubricd.launcher.local_model [MODEL]`: the model server behind `--local`.

It downloads and loads MODEL, a hub repository or a directory, with progress on stderr. Then it
prints its base URL, the only line on stdout. It exits as soon as stdin closes, so it cannot outlive
its parent. On failure it prints one message and exits with status 2.
"""

import asyncio
import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Awaitable
from pathlib import Path
from typing import NoReturn

from rubricd.errors import StartupError
from rubricd.launcher.local_model.download import download_model
from rubricd.launcher.local_model.process import DEFAULT_MODEL
from rubricd.launcher.local_model.server import start_engine, start_http_server

# A step that finishes within this time prints no status line.
STATUS_DELAY_SECONDS = 1.0


async def main(model: str) -> NoReturn:
    loop = asyncio.get_running_loop()
    server_task = asyncio.create_task(serve_model(model))

    def cancel_when_stdin_closes() -> None:
        sys.stdin.buffer.read()
        loop.call_soon_threadsafe(server_task.cancel)

    threading.Thread(target=cancel_when_stdin_closes, daemon=True).start()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, server_task.cancel)
    # `sys.exit` would wait for the download's threads.
    try:
        await server_task
    except asyncio.CancelledError:
        os._exit(0)
    except StartupError as error:
        print(f"rubricd: cannot run the local model {model}: {error}", file=sys.stderr, flush=True)
        os._exit(2)


async def serve_model(model: str) -> NoReturn:
    if not importlib.util.find_spec("mistralrs"):
        raise StartupError('mistralrs is not installed; install the extra "rubricd[local]"')
    directory = Path(model).expanduser()
    if directory.is_dir():
        model = str(directory.resolve())
    else:
        download = asyncio.to_thread(download_model, model)
        directory = await await_with_status(download, f"Fetching {model} from the hub")
    if not ((directory / "config.json").is_file() and any(directory.glob("*.safetensors"))):
        raise StartupError("it needs a config.json and weights in .safetensors files")
    arguments = ["-P", "-m", "rubricd.launcher.local_model.engine", str(directory)]
    async with start_engine(arguments) as engine:
        status = f"Loading {Path(model).name} on the CPU"
        await await_with_status(engine.wait_until_loaded(), status)
        _, url = await start_http_server(engine, model, os.environ.get("RUBRICD_API_KEY"))
        print(url, flush=True)
        raise StartupError(await engine.wait_for_exit())


async def await_with_status[T](step: Awaitable[T], status: str) -> T:
    """Await `step`, and print `status` if it takes longer than `STATUS_DELAY_SECONDS`."""
    timer = asyncio.get_running_loop().call_later(
        STATUS_DELAY_SECONDS, lambda: print(status, file=sys.stderr, flush=True)
    )
    try:
        return await step
    finally:
        timer.cancel()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL))
