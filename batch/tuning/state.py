"""The directory that holds the finished trials, so that an interrupted run resumes."""

import contextlib
import json
from pathlib import Path
from typing import Any

from rubricd.batch.comparison.result_file import ResultFile, read_result_file
from rubricd.batch.dataset.source import Source
from rubricd.batch.output import open_atomic_write
from rubricd.batch.tasks import Line, encode_lines
from rubricd.batch.tuning.trial import Trial
from rubricd.batch.tuning.workload import Rubrics
from rubricd.errors import InputError
from rubricd.runtime.engines import Args

FORMAT_VERSION = 1
START_OVER = "Start over with --overwrite."


class TuningState:
    """`state.json` has the settings, rubrics and timings, and `NAME.jsonl` a trial's results."""

    def __init__(
        self, directory: Path, settings: dict[str, str], base_args: Args, overwrite: bool
    ) -> None:
        """Raises `InputError` if the saved trials have other `settings`, without `overwrite`."""
        self.directory = directory
        self._path = directory / "state.json"
        self.base_args = base_args
        self.rubrics: Rubrics | None = None
        self.trials: dict[str, Trial] = {}
        self.written_args: list[str] | None = None
        self._settings = settings
        try:
            self._restore(json.loads(self._path.read_bytes()), overwrite)
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            if not overwrite:
                raise InputError(
                    f"cannot resume from {self._path}: {error}. {START_OVER}"
                ) from error

    def _restore(self, saved: dict[str, Any], overwrite: bool) -> None:
        if saved["format"] != FORMAT_VERSION:
            raise ValueError(f"it has format {saved['format']}, not {FORMAT_VERSION}")
        # The last winner is not the user's setting. As a baseline, it would let errors accumulate.
        self.written_args = saved["written_args"]
        if list(self.base_args) == self.written_args:
            self.base_args = tuple(saved["base_args"])
        if overwrite or not saved["trials"]:
            return
        changes = [
            name for name, value in self._settings.items() if saved["settings"].get(name) != value
        ]
        if list(self.base_args) != saved["base_args"]:
            changes.append("the engine's own arguments")
        if changes:
            raise ValueError(f"its trials differ in {' and '.join(changes)}")
        self.rubrics = saved["rubrics"]
        self.trials = {name: Trial(**fields) for name, fields in saved["trials"].items()}

    def has_trial(self, name: str, args: Args) -> bool:
        trial = self.trials.get(name)
        return bool(trial and trial.args == list(args) and self._get_results_path(name).exists())

    def save_trial(self, name: str, trial: Trial, lines: list[Line]) -> None:
        self.trials.pop(name, None)
        self._save()  # an earlier run's timings must not outlive its results
        with open_atomic_write(str(self._get_results_path(name))) as file:
            file.write(encode_lines(lines))
        self.trials[name] = trial
        self._save()

    def save_winner(self, args: Args) -> None:
        self.written_args = list(args)
        self._save()

    def read_results(self, name: str) -> ResultFile:
        with contextlib.ExitStack() as stack:
            return read_result_file(Source(str(self._get_results_path(name)), None, stack))

    def _get_results_path(self, name: str) -> Path:
        return self.directory / f"{name}.jsonl"

    def _save(self) -> None:
        self.directory.parent.mkdir(mode=0o700, exist_ok=True)
        self.directory.mkdir(exist_ok=True)
        state = {
            "format": FORMAT_VERSION,
            "settings": self._settings,
            "base_args": self.base_args,
            "written_args": self.written_args,
            "rubrics": self.rubrics,
            "trials": {name: trial.to_dict() for name, trial in self.trials.items()},
        }
        with open_atomic_write(str(self._path)) as file:
            file.write(json.dumps(state).encode())
