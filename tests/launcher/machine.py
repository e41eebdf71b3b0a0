"""A machine for `--launch`, with stand-ins for NVML, the `vllm` executable and the checkpoints."""

import contextlib
import json
import shlex
import sys
from pathlib import Path

import psutil

from rubricd import prompts
from rubricd.prompts import rever
from tests.harness import ROOT, parse_json_lines

STAND_IN_DIRECTORY = Path(__file__).parent / "stand_ins"
REVER_FILES = {
    "judge-sft/config.json": "{}",
    "rubric-rl/config.json": "{}",
    rever.GENERATOR_FILE: prompts.read_prompt("builtin_rubric"),
    rever.JUDGE_FILE: prompts.read_prompt("builtin_judge"),
}


class FakeMachine:
    """Pass `environment` to a rubricd command.

    `gpu_gib` has each GPU's memory, and `used_gib` maps an index to what another process holds.
    A rule applies to each engine whose command line contains its `match`, and may have:

        settings        fields of `tests.scripted.Settings`
        hook            "module:function", called with the `Scripted` server and the arguments
        start_seconds   a delay before the engine listens
        error           the message with which the engine fails to start
    """

    def __init__(self, directory, gpu_gib=(80,), used_gib=None, rules=(), driver_version="580.95"):
        self.directory = Path(directory, "machine")
        files = {f"rever/{name}": text for name, text in REVER_FILES.items()}
        files["huatuo/config.json"] = "{}"
        files["bin/vllm"] = (
            f"#!/bin/sh\nPYTHONPATH={shlex.quote(str(ROOT))} "
            f'exec {shlex.quote(sys.executable)} -P -m tests.launcher.fake_vllm "$@"\n'
        )
        files["starts.jsonl"] = ""
        for name, text in files.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / name).write_text(text)
        (self.directory / "bin/vllm").chmod(0o755)
        self._description = {}
        self.update(
            gpu_gib=gpu_gib, used_gib=used_gib or {}, rules=rules, driver_version=driver_version
        )
        self.environment = {
            "FAKE_MACHINE": str(self.directory),
            "PYTHONPATH": str(STAND_IN_DIRECTORY),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(gpu_gib)))),
            "RUBRICD_VLLM": str(self.directory / "bin/vllm"),
            "RUBRICD_CHECKPOINT": " ".join(
                f"{family}={self.directory / family}" for family in ("rever", "huatuo")
            ),
        }

    def update(self, **fields):
        """Change arguments of the constructor, for the engines that start from now on."""
        self._description |= fields
        (self.directory / "machine.json").write_text(json.dumps(self._description))

    def list_starts(self):
        """Each engine's `argv`, `environment`, `pid`, `child_pid` and `time`, in order."""
        return parse_json_lines((self.directory / "starts.jsonl").read_text())

    def list_running_pids(self):
        pids = [start[key] for start in self.list_starts() for key in ("pid", "child_pid")]
        return [pid for pid in pids if is_running(pid)]


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
