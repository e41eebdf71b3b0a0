"""Measure `--launch` on one real GPU, with random weights, against the cards' commands and script.

Speed depends on a model's shapes and not on its weights, so only configuration and tokenizer files
are downloaded. The output lengths are the simulated model's, and draft acceptance is an assumption.
"""

import argparse
import contextlib
import dataclasses
import json
import resource
import secrets
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks import scripts, workloads
from benchmarks.gpu_proxy import start_proxy
from benchmarks.scripts import Scores
from benchmarks.workloads import Group, Record, Workload
from rubricd.errors import StartupError
from rubricd.launcher.config import ServiceConfig
from rubricd.launcher.engines import fleet
from rubricd.launcher.engines.checkpoints import fetch_checkpoint
from rubricd.launcher.engines.command import build_command
from rubricd.launcher.engines.config import LaunchConfig
from rubricd.launcher.engines.installation import find_vllm, install_vllm
from rubricd.launcher.engines.placement import DEFAULT_MEMORY_FRACTION, plan_engines
from rubricd.launcher.hub import clamp_hub_timeouts
from rubricd.launcher.local_service import start_private_service
from rubricd.prompts import rever
from rubricd.runtime import engines, logs
from rubricd.runtime.engines import Args, Candidate, EngineSpec
from rubricd.runtime.settings import BackendConfig, FrontendSettings, WorkerSettings

WORKLOADS = {"rever": workloads.GRPO, "huatuo": workloads.ONEPO}
DEFAULT_SETTINGS = Candidate("default", ())
WARM_UP_SIZE = 0.1

type ScoreFunction = Callable[[list[Record]], Scores]
type OpenScorer = Callable[[BackendConfig], contextlib.AbstractContextManager[ScoreFunction]]


class Measurement(NamedTuple):
    name: str
    # Of each step.
    seconds: list[float]
    scores: Scores


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """The measurements of one family's judge."""

    launch: LaunchConfig
    judge: EngineSpec
    workload: Workload
    step_count: int
    groups: Sequence[Group]
    acceptance_length: float

    def measure_card(self) -> Measurement:
        """The card's command, alone on the GPU, and its script."""
        launch, judge = self.launch, self.judge
        checkpoint = fetch_checkpoint(launch, judge.family)
        executable = str(find_vllm(launch.vllm) if launch.vllm else install_vllm())
        placement = next(each for each in plan_engines(launch) if each.engine == judge)
        placement = dataclasses.replace(placement, memory_fraction=DEFAULT_MEMORY_FRACTION, args=())
        backend = dataclasses.replace(
            fleet.list_backends(launch)[judge], rever_prompts=str(checkpoint.directory)
        )
        with fleet.reserve_port() as port:
            command = build_command(launch, placement, checkpoint, executable, port)
            argv = tuple(each for each in command.argv if each not in engines.SERVICE_ARGS)
            command = dataclasses.replace(command, argv=argv)
            with fleet.run_commands([command], {judge: backend.api_key or ""}):
                backend = dataclasses.replace(backend, urls=(command.url,))
                return self._measure_scorer("The card's command and script", open_script, backend)

    def measure_launch(self, settings: Candidate) -> Iterator[Measurement]:
        args = engines.merge_args(
            self.launch.get_extra_args(self.judge), self._assume_acceptance(settings.args)
        )
        engine_args = {**self.launch.engine_args, self.judge.name: args}
        with fleet.start_engines(dataclasses.replace(self.launch, engine_args=engine_args)) as pool:
            [backend] = [each for each in pool if not each.is_generator]
            yield self._measure_scorer(f"rubricd, {settings.name}", open_rubricd, backend)
            if settings == DEFAULT_SETTINGS:
                yield self._measure_scorer("Direct calls, default", open_direct, backend)

    def _assume_acceptance(self, args: Args) -> Args:
        """Random weights accept no draft, so vLLM is told how many tokens to accept."""
        if not (text := engines.get_flag_value(args, "--speculative-config")):
            return args
        config = json.loads(text)
        config |= {
            "model": str(fetch_checkpoint(self.launch, "rever").get_model_path(self.judge)),
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_length": min(
                self.acceptance_length, config["num_speculative_tokens"] + 1
            ),
        }
        return engines.merge_args(args, ("--speculative-config", json.dumps(config)))

    def _measure_scorer(
        self, name: str, open_scorer: OpenScorer, backend: BackendConfig
    ) -> Measurement:
        measurement = Measurement(name, [], [])
        with (
            start_proxy(backend.urls[0]) as url,
            open_scorer(dataclasses.replace(backend, urls=(url,))) as score_records,
        ):
            score_records(self._make_batch(self.workload.resize(WARM_UP_SIZE), self.step_count))
            for step in range(self.step_count):
                records = self._make_batch(self.workload, step)
                start_time = time.monotonic()
                measurement.scores.extend(score_records(records))
                measurement.seconds.append(time.monotonic() - start_time)
        return measurement

    def _make_batch(self, workload: Workload, seed: int) -> list[Record]:
        """Outputs depend only on the responses. A new prompt keeps scorers from sharing a cache."""
        records = workloads.add_rubrics(workloads.make_batch(workload, seed, self.groups))
        tag = secrets.token_hex(2)
        return [{**record, "prompt": f"{tag} {record['prompt']}"} for record in records]


@contextlib.contextmanager
def open_script(
    backend: BackendConfig, script_class: type[scripts.Script] = scripts.Script
) -> Iterator[ScoreFunction]:
    prompts = backend.rever_prompts if backend.protocol == "rever" else rever.BUILTIN
    backends = scripts.Backends(list(backend.urls), [], prompts, backend.api_key or "")
    script = script_class(backends, None, False, scripts.THREADS_PER_REPLICA)
    with contextlib.closing(script):
        yield script.score


def open_direct(backend: BackendConfig) -> contextlib.AbstractContextManager[ScoreFunction]:
    return open_script(backend, scripts.Direct)


@contextlib.contextmanager
def open_rubricd(backend: BackendConfig) -> Iterator[ScoreFunction]:
    def score_records(records: list[Record]) -> Scores:
        events = client.stream(records, thinking=False, results_only=True)
        results = {(event.position, event.index): event.result for event in events if event.result}
        return [results[key].score for key in sorted(results)]

    with tempfile.TemporaryDirectory() as directory:
        config = ServiceConfig(
            frontend=FrontendSettings(store=f"sqlite:///{directory}/store.db", log_level="error"),
            worker=WorkerSettings(backends=(backend,), log_level="error"),
        )
        with start_private_service(config) as client:
            yield score_records


def format_row(measurement: Measurement, baseline: Measurement) -> str:
    """Raises `ValueError` unless both did the same work, as their scores show."""
    for score, expected in zip(measurement.scores, baseline.scores, strict=True):
        if score is None or expected is None or abs(score - expected) > 1e-6:
            raise ValueError(f"{measurement.name} scored {score}, and the card's script {expected}")
    seconds = measurement.seconds
    return (
        f"| {measurement.name} | {fmean(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f}) "
        f"| {len(measurement.scores) / sum(seconds):.2f} "
        f"| {sum(baseline.seconds) / sum(seconds):.2f}x |"
    )


def measure_rows(benchmark: Benchmark, setting_names: Sequence[str]) -> Iterator[str]:
    baseline = benchmark.measure_card()
    yield format_row(baseline, baseline)
    for settings in DEFAULT_SETTINGS, *benchmark.judge.candidates:
        if not setting_names or settings.name in setting_names:
            try:
                for measurement in benchmark.measure_launch(settings):
                    yield format_row(measurement, baseline)
            except StartupError as error:
                yield f"| rubricd, {settings.name} | did not start: {error} | | |"


def run_benchmark(benchmark: Benchmark, setting_names: Sequence[str]) -> None:
    """Print each row as progress on standard error, and then the whole table."""
    gpu = plan_engines(benchmark.launch)[0].gpu
    rows = []
    for row in measure_rows(benchmark, setting_names):
        fleet.print_progress(row)
        rows.append(row)
    print(f"\n{benchmark.workload}, on {gpu}, with random weights.")
    if benchmark.judge.family == "rever":
        print(f"mtp rows assume {benchmark.acceptance_length:g} accepted tokens per step.")
    print("\n| Setup | Wait for a step | Responses per GPU-second | Speed |\n|---|---|---|---|")
    print(*rows, sep="\n", flush=True)


def parse_arguments() -> argparse.Namespace:
    candidates = [each for engine in engines.ENGINES.values() for each in engine.candidates]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--only", choices=engines.FAMILIES, help="one family; default: both")
    add(
        "--settings",
        nargs="+",
        default=[],
        choices=list(dict.fromkeys(each.name for each in (DEFAULT_SETTINGS, *candidates))),
        help="default: all",
    )
    add("--gpu", type=int, default=0, help="its index within CUDA_VISIBLE_DEVICES")
    add("--steps", type=int, default=2, help="timed steps for each row")
    add("--size", type=float, default=1, help="a factor on the number of prompts in a step")
    add("--file", type=Path, help="prompts and responses to use in place of generated text")
    add("--acceptance-length", type=float, default=2.5, help="tokens per step with a draft head")
    add("--vllm", metavar="PATH", help="as for `rubricd serve`")
    add("--vllm-args", type=shlex.split, default=[], help="added to every engine's flags")
    for family in engines.FAMILIES:
        add(f"--{family}-checkpoint", metavar="SOURCE", default="", help="it needs no weights")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.size <= 0 or arguments.acceptance_length < 1:
        parser.error("--steps and --acceptance-length must be at least 1, and --size positive")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    clamp_hub_timeouts()
    logs.configure_logging("error")
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    groups = workloads.read_groups(arguments.file) if arguments.file else ()
    args = ("--load-format", "dummy", *arguments.vllm_args)
    for judge in engines.list_engines([arguments.only] if arguments.only else engines.FAMILIES):
        if judge.role == "generator":
            continue
        launch = LaunchConfig(
            families=(judge.family,),
            gpus=(arguments.gpu,),
            engine_args=dict.fromkeys(engines.ENGINES, args),
            vllm=arguments.vllm,
            checkpoints={judge.family: getattr(arguments, f"{judge.family}_checkpoint")},
        )
        workload = WORKLOADS[judge.family].resize(arguments.size)
        benchmark = Benchmark(
            launch, judge, workload, arguments.steps, groups, arguments.acceptance_length
        )
        run_benchmark(benchmark, arguments.settings)


if __name__ == "__main__":
    try:
        main()
    except StartupError as error:
        raise SystemExit(f"benchmarks.gpu: {error}") from None
