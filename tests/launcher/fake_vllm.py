"""A stand-in for `vllm serve`: a scripted server with its flags and `FakeMachine`'s rules."""

import argparse
import json
import os
import pkgutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.scripted import Model, Scripted


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    for flag in "--served-model-name", "--reasoning-parser", "--tool-call-parser":
        parser.add_argument(flag)
    flags, _ = parser.parse_known_args()
    directory = Path(os.environ["FAKE_MACHINE"])
    # Like vLLM's engine core, this child outlives a parent that is killed.
    child = subprocess.Popen(["sleep", "600"])
    start = {
        "argv": sys.argv[1:],
        "environment": dict(os.environ),
        "pid": os.getpid(),
        "child_pid": child.pid,
        "time": time.time(),
    }
    with (directory / "starts.jsonl").open("a") as file:
        file.write(json.dumps(start) + "\n")

    settings = {
        "port": flags.port,
        "models": [Model(flags.served_model_name, flags.model)],
        "api_key": os.environ["VLLM_API_KEY"],
        "reasoning_parser": bool(flags.reasoning_parser),
        "tool_parser": bool(flags.tool_call_parser),
        "record": False,
    }
    rules = json.loads((directory / "machine.json").read_text())["rules"]
    rules = [rule for rule in rules if rule["match"] in " ".join(sys.argv[1:])]
    for rule in rules:
        time.sleep(rule.get("start_seconds", 0))
        if "error" in rule:
            print(f"(EngineCore pid=1) ERROR [core.py:1] ValueError: {rule['error']}")
            sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
        settings |= rule.get("settings", {})
    model = Scripted(**settings)
    for rule in rules:
        if "hook" in rule:
            pkgutil.resolve_name(rule["hook"])(model, sys.argv[1:])
    with model:
        signal.pause()


main()
