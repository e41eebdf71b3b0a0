"""`--launch` with the real vLLM on the CPU. Only the GPU and the weights are stand-ins."""

import json
import shlex
import urllib.error
import urllib.request

import pytest

from rubricd.launcher.engines.checkpoints import predict_checkpoint
from rubricd.launcher.engines.command import build_command
from rubricd.launcher.engines.config import LaunchConfig
from rubricd.launcher.engines.gpus import assume_gpus
from rubricd.launcher.engines.placement import place_engines
from rubricd.runtime.engines import ENGINES, FAMILIES, get_flag_value
from tests.contract.vllm import EXECUTOR_ARGS, PEER, ExecutorScript, parse_serve_commands
from tests.harness import Service, wait_until
from tests.launcher.machine import FakeMachine, is_running

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900), pytest.mark.xdist_group("launch")]

RUBRIC = [{"criterion": "Is kind.", "points": 3}, {"criterion": "Is brief.", "points": 1}]


class LaunchedService(Service):
    def wait_for_workers(self, count):
        wait_until(lambda: "is ready after" in self.log or self.popen.poll() is not None, 400)
        super().wait_for_workers(count)

    def find_engine(self):
        """Returns vLLM's API server and its descendants."""
        processes = [each for each in self.list_process_tree() if is_running(each.pid)]
        [server] = [each for each in processes if "--served-model-name" in each.cmdline()]
        return server, server.children(recursive=True)


def test_a_launch_scores_survives_a_killed_engine_and_leaves_no_process(tmp_path):
    config, executable = tmp_path / "rubricd.toml", tmp_path / "vllm"
    config.write_text(f"[engines.huatuo]\nargs = {json.dumps(EXECUTOR_ARGS)}")
    flags = "--vllm", executable, "--checkpoint", f"huatuo={PEER / 'model'}", "--config", config
    with ExecutorScript() as script:
        script.always("Is the sea wet?", "[true]")  # doctor's check of regex support
        script.always("Is brief.", "[true, false]")
        variables = [f"{name}={value}" for name, value in script.environment.items()]
        command = shlex.join(["env", *variables, str(PEER / "bin/vllm")])
        executable.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        executable.chmod(0o755)
        environment = FakeMachine(tmp_path).environment
        with LaunchedService("--launch", "huatuo", *flags, env=environment) as service:
            [result] = service.client.score("A prompt", ["Before"], rubric=RUBRIC)
            assert result.score == 0.75 and "Warning" not in service.log

            server, children = service.find_engine()
            assert any("EngineCore" in child.name() for child in children)
            port = get_flag_value(server.cmdline(), "--port")
            with pytest.raises(urllib.error.HTTPError, match="401"):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/models")
            sockets = [
                each for process in (server, *children) for each in process.net_connections()
            ]
            assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}

            server.kill()
            [result] = service.client.score("A prompt", ["After"], rubric=RUBRIC)
            assert result.score == 0.75
            assert not any(is_running(child.pid) for child in children)

            processes = service.list_process_tree()
            assert set(service.find_engine()[1]) < set(processes)
            service.popen.kill()
            wait_until(lambda: not any(is_running(process.pid) for process in processes))


def list_commands(launch):
    gpus = assume_gpus(())[:1]  # one GPU, so that the flags for sharing it are emitted too
    for placement in place_engines(launch, gpus):
        checkpoint = predict_checkpoint(launch, placement.engine.family)
        yield build_command(launch, placement, checkpoint, "vllm", 8001).argv


def test_vllm_parses_every_command_that_the_launcher_can_emit(tmp_path):
    launches = [
        LaunchConfig(families=families, quantization=quantization, engine_args={name: args})
        for families in (FAMILIES, ("huatuo",))
        for quantization in (None, "fp8")
        for name, engine in ENGINES.items()
        for args in ((), *(candidate.args for candidate in engine.candidates))
    ]
    commands = list(dict.fromkeys(argv for launch in launches for argv in list_commands(launch)))
    parsed = parse_serve_commands(commands, tmp_path)
    judge = parsed[0]
    assert (judge["tool_call_parser"], judge["max_model_len"]) == ("qwen3_coder", 32768)
    assert judge["gpu_memory_utilization"] < 0.5 and judge["quantization"] is None
    assert {each["host"] for each in parsed} == {"127.0.0.1"}
    configs = [each["speculative_config"] for each in parsed if each["speculative_config"]]
    assert {(each["method"], each["model"]) for each in configs} == {("mtp", "Qwen/Qwen3.5-4B")}
