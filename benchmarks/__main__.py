"""Prints the table of targets. benchmarks/README.md gives the method."""

import contextlib
import os
import platform
import resource
import signal
import sys
import time
from pathlib import Path

import click

from benchmarks import (
    bulk,
    chart,
    entry_points,
    host_cpu,
    http_api,
    latency,
    ranking,
    reward_log,
    routing,
    savings,
    sizing,
)
from benchmarks.scorers import Options
from benchmarks.scripts import Backends
from benchmarks.table import Row, render_table
from benchmarks.workloads import read_groups
from rubricd.errors import StartupError
from rubricd.rubrics.errors import StatusError
from rubricd.runtime.settings import BackendConfig
from rubricd.workers.inference.pool import normalize_base_url

DEFAULT_PARTS = ("waits", "savings", "ranking", "host", "entry-points", "sizing")
PARTS = (*DEFAULT_PARTS, "bulk", "http", "audit", "routing")
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.option(
    "--quick", is_flag=True, help="Quarter-size workloads at 3x time scale. Less accurate."
)
@click.option("--ten-times", is_flag=True, help="Ten times each workload, for one step.")
@click.option("--only", type=click.Choice(PARTS), multiple=True, help="Run these parts.")
@click.option("--steps", type=click.IntRange(min=1), help="Training steps for each scorer.")
@click.option("--file", type=FILE, help="Read prompts and responses from this file.")
@click.option("--judge-url", multiple=True, help="A real ReVeR judge. Repeat it for replicas.")
@click.option("--rubric-url", multiple=True, help="A real ReVeR generator.")
@click.option("--grader-url", multiple=True, help="A real Huatuo grader.")
@click.option("--rever-prompts", default=BackendConfig.rever_prompts, help="For real replicas.")
@click.option("--api-key", envvar="RUBRICD_API_KEY", default="EMPTY", help="For real replicas.")
@click.option(
    "--chart", "svg_path", type=click.Path(path_type=Path), help="Write a latency chart (SVG)."
)
def main(
    quick: bool,
    ten_times: bool,
    only: tuple[str, ...],
    steps: int | None,
    file: Path | None,
    judge_url: tuple[str, ...],
    rubric_url: tuple[str, ...],
    grader_url: tuple[str, ...],
    rever_prompts: str,
    api_key: str,
    svg_path: Path | None,
) -> None:
    """Benchmark rubricd against a baseline script. Real replicas support only --only waits."""
    if quick and ten_times:
        raise click.UsageError("--quick and --ten-times are mutually exclusive")
    if rubric_url and not judge_url:
        raise click.UsageError("--rubric-url requires --judge-url")
    real_backends = {}
    try:
        groups = read_groups(file) if file else []
        if judge_url:
            judges, generators = (
                [*map(normalize_base_url, urls)] for urls in (judge_url, rubric_url)
            )
            real_backends["rever"] = Backends(judges, generators, rever_prompts, api_key)
        if grader_url:
            real_backends["huatuo"] = Backends(
                [*map(normalize_base_url, grader_url)], [], api_key=api_key
            )
    except (StartupError, StatusError) as error:
        raise click.UsageError(str(error)) from None
    if real_backends and set(only) - {"waits"}:
        raise click.UsageError("--judge-url and --grader-url support only --only waits")
    parts = only or (("waits",) if real_backends else DEFAULT_PARTS)
    if svg_path and "waits" not in parts:
        raise click.UsageError("--chart requires --only to include waits")
    options = Options(
        size=0.25 if quick else 10 if ten_times else 1,
        steps=steps or (1 if quick or ten_times else 2),
        time_scale_factor=3 if quick else 1,
        groups=groups,
        real_backends=real_backends,
    )
    run_parts(parts, options, quick, svg_path)


def run_parts(parts: tuple[str, ...], options: Options, quick: bool, svg_path: Path | None) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the services are stopped
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # the scripts use one file descriptor per call
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    def measure_latency() -> list[Row]:
        rows, comparisons = latency.measure(options)
        if svg_path:
            svg_path.write_text(
                chart.render_chart(comparisons, is_simulated=not options.real_backends)
            )
        return rows

    benchmarks_by_part = {
        "waits": measure_latency,
        "bulk": lambda: bulk.measure(options),
        "http": lambda: http_api.measure(options),
        "audit": lambda: reward_log.measure(options),
        "routing": lambda: routing.measure(options),
        "savings": lambda: savings.measure(options),
        "ranking": lambda: ranking.measure(quick),
        "host": lambda: host_cpu.measure(options),
        "entry-points": lambda: entry_points.measure(options),
    }
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}\n")
    rows = []
    try:
        for name, measure in benchmarks_by_part.items():
            if name in parts:
                start_time = time.monotonic()
                rows += measure()
                print(f"{name}: {time.monotonic() - start_time:.0f} s", file=sys.stderr)
    finally:  # print partial results after a failure
        if rows:
            print(render_table(rows), end="\n\n")
    if "sizing" in parts:
        print(sizing.render_sizing_table(options))


if __name__ == "__main__":
    main()
