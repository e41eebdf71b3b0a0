"""`rubricd tune`: find the fastest engine settings that keep the rewards."""

import dataclasses
import os
from contextlib import AbstractContextManager
from typing import Any

import click

from rubricd.batch.evaluation.tables import format_summary
from rubricd.batch.tuning.config import DEFAULT_STEP_SIZE, FAMILY_DEFAULTS, TuningConfig
from rubricd.cli import file_options, options
from rubricd.cli.connection import build_service_config
from rubricd.cli.options import option
from rubricd.client import Client
from rubricd.launcher.engines.placement import plan_engines
from rubricd.launcher.local_service import start_private_service
from rubricd.runtime.engines import VLLM_VERSION, Args

DEFAULT_OUTPUT = "rubricd.toml"


@click.command()
@click.argument("file")
@option(
    "-o",
    "--output",
    metavar="FILE",
    help=f"The TOML file that gets the winner.  [default: --config, or {DEFAULT_OUTPUT}]",
)
@option("--overwrite", is_flag=True, help="Discard the finished trials instead of resuming.")
@option(
    "--objective",
    type=click.Choice(["step", "throughput"]),
    help="What to optimize.  [default: step for rever, throughput for huatuo]",
)
@option(
    "--step-size",
    type=click.IntRange(min=1),
    default=DEFAULT_STEP_SIZE,
    metavar="N",
    help="Responses in one training step.",
)
@file_options.layout
@option("--limit", type=click.IntRange(min=1), metavar="N", help="Use N records in each trial.")
@file_options.responses
@options.thinking
@options.namespace
@options.service
def tune(file: str, **flags: Any) -> None:
    """Find the fastest settings of the engine in --launch that keep the rewards on FILE.

    Runs the baseline and each candidate on the GPU, prints a table and writes the winner. Run the
    same command again to resume.
    """
    from rubricd.batch.tuning import tables
    from rubricd.batch.tuning.tuner import Tuner

    output_path = flags["output"] or flags["config"] or DEFAULT_OUTPUT
    if flags["config"] and flags["config"] == output_path and not os.path.exists(output_path):
        flags["config"] = None
    elif not flags["config"] and os.path.isfile(output_path):
        flags["config"] = output_path  # its arguments are kept, so the trials must have them
    service = build_service_config({**flags, "log_level": "error"})
    if not (launch := service.launch) or len(launch.families) != 1:
        raise click.UsageError("give one of --launch rever and --launch huatuo")
    if launch.quantization:
        raise click.UsageError(
            "tune tests --quantization fp8 as a candidate. To have it in the baseline, add it to "
            f"[engines.NAME] args in {flags['config'] or output_path}"
        )
    if not service.worker_count:
        raise click.UsageError("--workers must be at least 1")
    run = file_options.build_run_config(file, {**flags, "output": output_path, "timeout": None})
    [engine] = (engine for engine in launch.list_engines() if engine.candidates)
    other_args = {one.name: launch.get_extra_args(one) for one in launch.list_engines()}
    base_args = other_args.pop(engine.name)
    gpu_names = {placement.gpu.index: placement.gpu.name for placement in plan_engines(launch)}

    def open_client(args: Args) -> AbstractContextManager[Client]:
        trial_args = other_args | {engine.name: args}
        trial_launch = dataclasses.replace(launch, gpus=tuple(gpu_names), engine_args=trial_args)
        # A judge from the configuration file could otherwise be the default for these rubrics.
        worker = dataclasses.replace(service.worker, backends=())
        return start_private_service(
            dataclasses.replace(service, launch=trial_launch, worker=worker)
        )

    service_settings = {
        "the GPUs": list(gpu_names.values()),
        "vLLM": launch.vllm or VLLM_VERSION,
        "the other engine's arguments": other_args,
        "--checkpoint": launch.checkpoints.get(engine.family),
        f"--{engine.role}": launch.protocols[engine.role],
        "--rever-prompts": launch.rever_prompts,
        "--slots": service.worker.slots,
        "--workers": service.worker_count,
    }
    config = TuningConfig(
        input_path=run.input_path,
        output_path=output_path,
        config_path=flags["config"],
        engine=engine,
        base_args=base_args,
        objective=flags["objective"] or FAMILY_DEFAULTS[engine.family].objective,
        step_size=flags["step_size"],
        gpu_count=len(gpu_names),
        service_settings=service_settings,
        dataset=run.dataset,
        request=run.request,
        overwrite=flags["overwrite"],
    )
    result = Tuner(config).run_trials(open_client)
    headline, notes = tables.build_headline(result), tables.build_notes(result)
    print(format_summary(headline, [tables.build_table(result)], notes))
