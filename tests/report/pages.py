"""The pages of `audit` and `compare`, from simulated inputs."""

import contextlib

from benchmarks.simulated_run import RunSpec, SimulatedRun
from rubricd.batch.audit.auditor import RescoreConfig, open_audit
from rubricd.batch.audit.page import write_audit_page
from tests.comparison.judges import Simulation, build_lines, write_lines
from tests.report.commands import invoke_rubricd


def write_simulated_audit(directory, **spec_fields):
    """Returns the path of the page of a run with a length bias and a gap between its judges."""
    run = SimulatedRun(RunSpec(length_bias_step=20, judge_gap_step=35, **spec_fields))
    log_directory, path = directory / "log", directory / "audit.html"
    log_directory.mkdir(exist_ok=True)
    run.write_log(log_directory)
    config = RescoreConfig(600, "strong", lambda: contextlib.nullcontext(run))
    with open_audit(str(log_directory), None, config) as audit:
        write_audit_page(audit, str(path))
    return path


def write_simulated_comparison(directory):
    """Returns the path of the page of two files, of which the second has flipped hard rules."""
    simulation, path = Simulation("precise", seed=0, group_count=30), directory / "compare.html"
    files = [
        write_lines(directory / name, build_lines(simulation.judge_input(2, flip_rate)))
        for name, flip_rate in [("baseline.jsonl", 0), ("candidate.jsonl", 0.1)]
    ]
    invoke_rubricd("compare", *files, "--html", path)
    return path
