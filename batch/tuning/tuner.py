"""Run the baseline and each candidate on one workload, and write the winner.

The baseline runs first and last. Its two runs give the judge's noise, which the comparisons need,
and the drift in timing, which a gain must exceed.
"""

import dataclasses
import hashlib
import json
import math
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from rubricd.batch.comparison.prompts import hash_prompts
from rubricd.batch.comparison.result_file import merge_runs
from rubricd.batch.progress import format_duration, print_status
from rubricd.batch.tuning import workload
from rubricd.batch.tuning.config import ClientOpener, TuningConfig
from rubricd.batch.tuning.config_writer import read_engine_args, write_engine_args
from rubricd.batch.tuning.selection import MIN_SPEEDUP, Speedup, estimate_speedup, find_rejection
from rubricd.batch.tuning.state import START_OVER, TuningState
from rubricd.batch.tuning.trial import Trial, TrialAbortedError, run_trial
from rubricd.errors import InputError, StartupError
from rubricd.runtime.engines import Args, merge_args, split_flags

BASELINE, BASELINE_REPEAT = "baseline", "baseline-repeat"
# An estimate for loading the weights and compiling the model.
_START_SECONDS = 180


@dataclass(frozen=True)
class Assessment:
    name: str
    args: Args
    # None if the candidate did not run to the end.
    trial: Trial | None
    # Over the baseline, in the objective.
    speedup: Speedup | None = None
    # Why the candidate cannot win, whatever its speed.
    rejection: str | None = None


@dataclass(frozen=True)
class TuningResult:
    config: TuningConfig
    assessments: list[Assessment]
    winner: Assessment
    # The speed-up that timing noise could explain.
    min_speedup: float
    directory: Path


class Tuner:
    """The constructor makes every check that needs no engine."""

    def __init__(self, config: TuningConfig) -> None:
        self._config = config
        self._output_args = read_engine_args(config.output_path, config.engine.name)
        self._examples = workload.select_examples(config)
        fingerprints = b"".join(example.compute_fingerprint() for example in self._examples)
        numbers = str([example.number for example in self._examples]).encode()
        settings = {
            "the records": hashlib.sha256(fingerprints + numbers).hexdigest(),
            **{name: str(value) for name, value in config.service_settings.items()},
            "--objective": config.objective,
            "--step-size": str(config.step_size),
            "--thinking": str(config.request.thinking),
        }
        directory = Path(f"{config.output_path}.trials", config.engine.name)
        self._state = TuningState(directory, settings, config.base_args, config.overwrite)
        if list(self._output_args) not in ([], list(config.base_args), self._state.written_args):
            raise InputError(
                f"engines.{config.engine.name}.args in {config.output_path} differs from that of "
                "--config, and the winner would replace it. Remove it, or name another file with -o"
            )
        self._plan = self._plan_trials()

    def run_trials(self, open_client: ClientOpener) -> TuningResult:
        """Raises if the baseline fails. A failed candidate is skipped, and retried on resume."""
        state, problems = self._state, {}
        pending = [name for name, args in self._plan.items() if not state.has_trial(name, args)]
        if finished_count := len(self._plan) - len(pending):
            print_status(f"Resuming {state.directory}: {finished_count} trials are finished.")
        for index, name in enumerate(pending):
            print_status(f"Trial {name}. {self._describe_duration(len(pending) - index)}")
            try:
                self._run_trial(name, open_client)
            except (StartupError, TrialAbortedError) as error:
                if name in (BASELINE, BASELINE_REPEAT):
                    raise
                stage = "did not start" if isinstance(error, StartupError) else "stopped"
                problems[name] = f"{stage}: {error}"
                print_status(f"Skipped {name}, which {problems[name]}")
            except KeyboardInterrupt:
                print_status("Stopped. Run the same command to resume.")
                raise
        result = self._assess_trials(problems)
        self._write_winner(result.winner)
        return result

    def _write_winner(self, winner: Assessment) -> None:
        path, engine_name = self._config.output_path, self._config.engine.name
        if read_engine_args(path, engine_name) != self._output_args:
            raise InputError(
                f"engines.{engine_name}.args in {path} was edited during the trials, and is left "
                f"as it is. The winner is {winner.name}, with args = {json.dumps(winner.args)}"
            )
        self._state.save_winner(winner.args)
        write_engine_args(path, engine_name, winner.args)

    def _plan_trials(self) -> dict[str, Args]:
        """Omits a candidate that adds nothing to the user's own arguments."""
        base_args = self._state.base_args
        plan = {BASELINE: base_args}
        for name, candidate_args in self._config.engine.candidates:
            args = merge_args(base_args, candidate_args)
            if all(
                sorted(split_flags(args)) != sorted(split_flags(other)) for other in plan.values()
            ):
                plan[name] = args
        return plan | {BASELINE_REPEAT: base_args}

    def _describe_duration(self, trial_count: int) -> str:
        response_count = workload.count_responses(self._examples)
        if trials := self._state.trials.values():
            seconds, basis = statistics.median(t.total_seconds for t in trials), "the trials so far"
        else:
            judging_seconds = response_count * self._config.defaults.seconds_per_response
            seconds = _START_SECONDS + judging_seconds / self._config.gpu_count
            basis = "an estimate for an 80 GB GPU, without downloads"
        return (
            f"Trials left: {trial_count}, of {response_count:,} responses each. Expected duration: "
            f"{format_duration(trial_count * seconds)}, from {basis}."
        )

    def _run_trial(self, name: str, open_client: ClientOpener) -> None:
        state, config, args = self._state, self._config, self._plan[name]
        start_time = time.monotonic()
        with open_client(args) as client:
            if state.rubrics is None:
                generation_start_time = time.monotonic()
                state.rubrics = workload.fetch_rubrics(client, self._examples, config)
                start_time += time.monotonic() - generation_start_time  # later trials skip this
            batches = workload.build_workload(self._examples, state.rubrics, config)
            trial, lines = run_trial(client, list(args), batches, config.request)
        if name == BASELINE and trial.failed_count > trial.response_count / 2:
            message = next(line["error"]["message"] for line in lines if "error" in line)
            raise InputError(
                f"the baseline failed on {trial.failed_count:,} of {trial.response_count:,} "
                f"responses: {message}"
            )
        total_seconds = time.monotonic() - start_time
        state.save_trial(name, dataclasses.replace(trial, total_seconds=total_seconds), lines)

    def _assess_trials(self, problems: dict[str, str]) -> TuningResult:
        """A later candidate replaces the winner only if it beats the winner by more than noise."""
        state, objective = self._state, self._config.objective
        baselines = state.trials[BASELINE], state.trials[BASELINE_REPEAT]
        first_results, second_results = map(state.read_results, (BASELINE, BASELINE_REPEAT))
        if first_results.judges != second_results.judges:
            raise InputError(f"the checkpoint changed between the baseline's runs. {START_OVER}")
        baseline_results = merge_runs(first_results, second_results)
        prompt_hashes = hash_prompts(
            workload.select_with_rubric(self._examples, state.rubrics or {})
        )
        first_seconds, second_seconds = (trial.get_batch_seconds(objective) for trial in baselines)
        drift = estimate_speedup(first_seconds, second_seconds).value
        min_speedup = max(MIN_SPEEDUP, drift, 1 / drift)
        baseline_seconds = [
            math.sqrt(a * b) for a, b in zip(first_seconds, second_seconds, strict=True)
        ]
        winner = Assessment(BASELINE, state.base_args, baselines[0])
        winner_seconds = baseline_seconds
        assessments = [winner, Assessment(BASELINE_REPEAT, state.base_args, baselines[1])]
        for name, args in list(self._plan.items())[1:-1]:
            if name in problems:
                assessments.append(Assessment(name, args, None, rejection=problems[name]))
                continue
            trial = state.trials[name]
            seconds = trial.get_batch_seconds(objective)
            rejection = find_rejection(
                baselines, baseline_results, trial, state.read_results(name), prompt_hashes
            )
            speedup = estimate_speedup(baseline_seconds, seconds)
            assessments.append(Assessment(name, args, trial, speedup, rejection))
            speedups = speedup, estimate_speedup(winner_seconds, seconds)
            if not rejection and all(one.exceeds_noise(min_speedup) for one in speedups):
                winner, winner_seconds = assessments[-1], seconds
        return TuningResult(self._config, assessments, winner, min_speedup, state.directory)
