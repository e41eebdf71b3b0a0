"""The `vllm serve` command of one engine, and its printed form for --dry-run."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rubricd.errors import StartupError
from rubricd.launcher.engines.checkpoints import Checkpoint, predict_checkpoint
from rubricd.launcher.engines.config import LaunchConfig
from rubricd.launcher.engines.gpus import assume_gpus
from rubricd.launcher.engines.placement import Placement, place_engines, plan_engines
from rubricd.runtime.engines import SERVICE_ARGS, Args, merge_args

HOST = "127.0.0.1"
API_KEY_VARIABLE = "VLLM_API_KEY"  # a variable, because `ps` shows flags to every user
_DRY_RUN_FIRST_PORT = 8001


@dataclass(frozen=True)
class EngineCommand:
    placement: Placement
    port: int
    argv: Args
    # Added to this process's variables. The API key is not among them.
    environment: Mapping[str, str]

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}/v1"


def build_command(
    launch: LaunchConfig, placement: Placement, checkpoint: Checkpoint, executable: str, port: int
) -> EngineCommand:
    engine = placement.engine
    default_args = (*engine.card_args, *SERVICE_ARGS, *placement.args)
    args = merge_args(default_args, launch.get_extra_args(engine))
    argv = (
        *(executable, "serve", str(checkpoint.get_model_path(engine))),
        *("--served-model-name", engine.format_served_name(checkpoint.revision, args)),
        *args,
        *("--host", HOST, "--port", str(port)),
    )
    environment = {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # NVML's order
        "CUDA_VISIBLE_DEVICES": str(placement.gpu.index),
        # The engine's internal sockets stay on loopback too.
        "VLLM_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }
    return EngineCommand(placement, port, argv, environment)


def format_dry_run(launch: LaunchConfig) -> Iterator[str]:
    """Yields each command as a line of shell, and comments. It needs no GPU or network."""
    try:
        placements = plan_engines(launch)
    except StartupError as error:
        placements = place_engines(launch, assume_gpus(launch.gpus))
        yield f"# Assuming idle 80 GB GPUs, because {str(error).partition('. ')[0]}."
    yield f"# A real launch picks free ports, and sets {API_KEY_VARIABLE} to a random key."
    for port, placement in enumerate(placements, _DRY_RUN_FIRST_PORT):
        checkpoint = predict_checkpoint(launch, placement.engine.family)
        command = build_command(launch, placement, checkpoint, launch.vllm or "vllm", port)
        variables = (f"{name}={shlex.quote(value)}" for name, value in command.environment.items())
        yield f"\n# {placement}"
        yield f"{' '.join(variables)} {shlex.join(command.argv)}"
