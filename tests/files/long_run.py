"""Score a long file, kill the run halfway, resume it, and report memory and repeated work.

uv run python -m tests.files.long_run [LINES]
"""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

from tests.harness import Process

RUBRIC = [{"criterion": f"Makes point {n}.", "points": 2} for n in range(3)]


def get_call_count(url):
    with urllib.request.urlopen(url.removesuffix("/v1") + "/scripted") as reply:
        return json.load(reply)["counts"].get("grader", 0)


def monitor_memory(run, output, line_limit, step):
    """Prints the memory of the command and of all its processes, once every `step` lines."""
    lines = reported_steps = 0
    with open(output, "rb") as file:
        while run.popen.poll() is None and lines < line_limit:
            while chunk := file.read(1 << 20):
                lines += chunk.count(b"\n")
            if lines // step > reported_steps and (processes := run.list_process_tree()):
                reported_steps = lines // step
                try:
                    sizes = [process.memory_info().rss / 1e6 for process in processes]
                except psutil.NoSuchProcess:
                    break
                print(f"{lines:,} lines: {sizes[0]:.0f} MB, {sum(sizes):.0f} MB in all", flush=True)
            time.sleep(0.2)


def measure_run(total, directory, url):
    path, output = directory / "in.jsonl", directory / "out.jsonl"
    with open(path, "w") as file:
        for n in range(total):
            record = {
                "prompt": f"Question {n}",
                "response": f"Answer {n}. " * 30,
                "rubrics": RUBRIC,
            }
            print(json.dumps(record), file=file)
    command = "score", path, "-o", output, "--grader-url", url
    with Process(*command) as run:
        while not output.exists():
            assert run.popen.poll() is None, run.log
            time.sleep(0.1)
        monitor_memory(run, output, total // 2, total // 10)
    time.sleep(2)  # for the calls in flight
    written, first_call_count, inode = (
        output.read_bytes().count(b"\n"),
        get_call_count(url),
        output.stat().st_ino,
    )
    print(f"Killed with {written:,} lines written, after {first_call_count:,} calls")
    with Process(*command) as run:
        while output.stat().st_ino == inode:
            assert run.popen.poll() is None, run.log
            time.sleep(0.1)
        monitor_memory(run, output, total, total // 10)
        assert run.popen.wait() == 0, run.log
    second_call_count = get_call_count(url) - first_call_count
    print(f"Resumed with {second_call_count:,} calls for the {total - written:,} lines left")
    with open(output) as file:
        assert [json.loads(line)["id"] for line in file] == list(range(total))
    assert second_call_count <= total - written
    print({file.name: f"{file.stat().st_size / 1e6:.0f} MB" for file in directory.iterdir()})


def main():
    server = [sys.executable, "-m", "tests.scripted", "--no-record"]
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(server, stdout=subprocess.PIPE, text=True) as model,
    ):
        try:
            total = int(sys.argv[1]) if sys.argv[1:] else 200_000
            measure_run(total, Path(directory), model.stdout.readline().strip())
        finally:
            model.terminate()


if __name__ == "__main__":
    main()
