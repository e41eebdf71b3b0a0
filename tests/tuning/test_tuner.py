import contextlib
import dataclasses
import random
import subprocess
import tomllib
import uuid
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from rubricd.batch.config import RequestConfig
from rubricd.batch.dataset.config import DatasetConfig
from rubricd.batch.tuning.config import TuningConfig
from rubricd.batch.tuning.config_writer import write_engine_args
from rubricd.batch.tuning.selection import MIN_SPEEDUP, estimate_speedup, find_rejection
from rubricd.batch.tuning.state import TuningState
from rubricd.batch.tuning.trial import Trial
from rubricd.batch.tuning.tuner import Tuner
from rubricd.batch.tuning.workload import build_workload, select_examples
from rubricd.errors import InputError, StartupError
from rubricd.runtime.engines import ENGINES, Candidate
from tests.comparison.judges import Simulation, build_result_file, write_lines

TRIAL = Trial(
    args=[],
    step_seconds=[],
    burst_seconds=[],
    step_response_count=0,
    burst_response_count=0,
    response_count=600,
    failed_count=0,
    forced_count=0,
)


@pytest.fixture
def config(tmp_path):
    name = uuid.uuid4().hex
    records = [
        {"prompt": f"{name} {i}", "responses": [f"Answer {name} {i}.{j}" for j in range(5)]}
        for i in range(20)
    ]
    return TuningConfig(
        input_path=str(write_lines(tmp_path / "in.jsonl", records)),
        output_path=str(tmp_path / "rubricd.toml"),
        engine=dataclasses.replace(
            ENGINES["rever-judge"],
            candidates=(Candidate("own", ("--seed", "1")), Candidate("other", ("--other",))),
        ),
        base_args=("--seed", "1"),
        objective="step",
        request=RequestConfig(namespace=name),
    )


def test_a_resumed_run_keeps_its_rubrics_and_its_finished_trials(config, client, model):
    started_args = []

    def open_client(args):
        started_args.append(args)
        if len(started_args) == 2:
            raise KeyboardInterrupt
        return contextlib.nullcontext(client)

    first_call = len(model.calls)
    with pytest.raises(KeyboardInterrupt):
        Tuner(config).run_trials(open_client)
    prompts = [call.prompt for call in model.calls[first_call:] if call.role == "judge"]
    assert len(set(prompts)) == len(prompts) > 100  # the warm-up repeats no timed request
    assert client.delete_namespace(config.request.namespace) == 20
    for change in ({"step_size": 8}, {"service_settings": {"--slots": 1}}, {"base_args": ()}):
        with pytest.raises(InputError, match=r"its trials differ in .* --overwrite"):
            Tuner(dataclasses.replace(config, **change))

    generation_count = model.counts["generator"]
    result = Tuner(config).run_trials(open_client)
    assert model.counts["generator"] == generation_count
    assert [len(args) for args in started_args] == [2, 3, 3, 2]
    assert [(one.name, one.rejection) for one in result.assessments] == [
        ("baseline", None),
        ("baseline-repeat", None),
        ("other", None),
    ]
    assert result.directory.parent.stat().st_mode & 0o077 == 0


def test_arguments_that_the_trials_lack_are_never_replaced(config, client):
    path, text = Path(config.output_path), '[engines.rever-judge]\nargs = ["--own"]\n'
    config = dataclasses.replace(config, engine=dataclasses.replace(config.engine, candidates=()))

    def open_client(args):
        path.write_text(text)
        return contextlib.nullcontext(client)

    with pytest.raises(InputError, match=r'edited during the trials.* args = \["--seed", "1"\]'):
        Tuner(config).run_trials(open_client)
    with pytest.raises(InputError, match="the winner would replace it"):
        Tuner(config)
    assert path.read_text() == text


def test_an_output_with_the_last_winner_is_accepted_under_another_config(config):
    directory = Path(f"{config.output_path}.trials", config.engine.name)
    TuningState(directory, {}, config.base_args, overwrite=False).save_winner(("--tuned",))
    write_engine_args(config.output_path, config.engine.name, ["--tuned"])

    def open_client(args):
        raise StartupError(f"started with {args}")

    with pytest.raises(StartupError, match=r"started with \('--seed', '1'\)"):
        Tuner(config).run_trials(open_client)


def test_a_candidate_whose_process_exits_is_skipped_although_no_response_fails(config, client):
    @contextlib.contextmanager
    def open_client(args):
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:

            def stream_and_exit(*stream_args, **options):
                process.kill()
                process.wait()
                return client.stream(*stream_args, **options)

            yield SimpleNamespace(stream=stream_and_exit) if "--other" in args else client

    result = Tuner(config).run_trials(open_client)
    assert result.assessments[-1].rejection.startswith("stopped: an engine or another process")


@pytest.mark.parametrize(
    ("step_size", "limit", "expected_sizes"),
    [(64, None, [64] * 12), (256, None, [256] * 6), (64, 256, [32] * 6)],
)
def test_steps_have_whole_groups_and_the_requested_size(
    config, capsys, step_size, limit, expected_sizes
):
    rows = [
        {"prompt": f"Question {i}", "response": f"Answer {j}", "rubrics": ["Right. [Hard Rule]"]}
        for j in range(8)
        for i in range(300)
    ]
    write_lines(Path(config.input_path), rows)
    config = dataclasses.replace(config, step_size=step_size, dataset=DatasetConfig(limit=limit))
    workload = build_workload(select_examples(config), {}, config)
    assert [len(step) for step in workload.steps] == expected_sizes
    for batch in (*workload.steps, *workload.bursts):
        assert set(Counter(request["prompt"] for request in batch).values()) == {8}
    assert ("the steps are smaller" in capsys.readouterr().err) == (expected_sizes[0] < step_size)


def test_the_written_winner_does_not_become_the_baseline(tmp_path):
    directory, winner = tmp_path / "trials" / "huatuo", ("--own", "--tuned")
    state = TuningState(directory, {}, ("--own",), overwrite=False)
    state.save_trial("baseline", TRIAL, [])
    state.save_winner(winner)
    for overwrite in (False, True):
        restored = TuningState(directory, {}, winner, overwrite)
        assert (restored.base_args, bool(restored.trials)) == (("--own",), not overwrite)
    assert TuningState(directory, {}, ("--edited",), overwrite=True).base_args == ("--edited",)


def test_a_baseline_that_does_not_start_writes_nothing(config, tmp_path):
    def open_client(args):
        raise StartupError("no weights")

    with pytest.raises(StartupError, match="no weights"):
        Tuner(config).run_trials(open_client)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


@pytest.mark.parametrize(("true_speedup", "low", "high"), [(1, 0, 10), (2, 198, 200)])
def test_a_gain_within_timing_noise_is_no_gain(true_speedup, low, high):
    """Steps wait for their longest judgment, which varies by a quarter between runs."""
    rng, gain_count = random.Random(0), 0
    for _ in range(200):
        reference, seconds = ([rng.lognormvariate(4, 0.25) for _ in range(12)] for _ in range(2))
        speedup = estimate_speedup(reference, [value / true_speedup for value in seconds])
        gain_count += speedup.exceeds_noise(MIN_SPEEDUP)
    assert low <= gain_count <= high
    assert not estimate_speedup([1.02] * 6, [1] * 6).exceeds_noise(MIN_SPEEDUP)


@pytest.mark.parametrize(
    ("field", "baseline_count", "count", "expected"),
    [
        ("failed_count", 0, 1, None),
        ("failed_count", 5, 7, None),
        ("failed_count", 0, 3, "fails more often: 3, against 0 in a baseline run"),
        ("forced_count", 5, 20, "more forced verdicts: 20, against 5 in a baseline run"),
    ],
)
def test_more_failures_reject_an_equivalent_candidate(field, baseline_count, count, expected):
    results = build_result_file(Simulation("points", 0).judge_input())
    baseline, trial = (dataclasses.replace(TRIAL, **{field: n}) for n in (baseline_count, count))
    assert find_rejection([baseline] * 2, results, trial, results, {}) == expected


def test_an_undecided_candidate_is_rejected():
    results = build_result_file(Simulation("points", 0, group_count=10).judge_input())
    assert "about 160 responses are needed" in find_rejection(
        [TRIAL] * 2, results, TRIAL, results, {}
    )


JUDGE = '[judges.general]  # hosted\nprotocol = "checklist"\nurls = ["http://127.0.0.1:1/v1"]\n'


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# only a comment",
        JUDGE,
        "\ufeff" + JUDGE.replace("\n", "\r\n"),
        f'[engines.rever-judge]\nargs = ["-a"]  # first\n{JUDGE}[engines.rever-rubric]  # last\n',
        f'[engines.huatuo]  # ours\nargs = ["--old", "1"]  # why\n\n{JUDGE}',
        'engines = { rever-judge = { args = ["-a"] } }  # inline\n',
        '[engines.huatuo]\nargs = [  # ours\n  "--old", "1",\n  "--speculative-config", "{}",\n]',
        'engines.rever-judge.args = ["-a"]  # dotted\n',
        f'engines.huatuo.args = ["-a"]  # dotted\n{JUDGE}',
    ],
)
def test_writing_keeps_other_keys_and_comments(tmp_path, text):
    path, args = tmp_path / "rubricd.toml", ["--speculative-config", '{"method": "m\\tp"}']
    path.write_bytes(text.encode())
    write_engine_args(str(path), "huatuo", args)
    written, expected = path.read_bytes().decode(), tomllib.loads(text.lstrip("\ufeff"))
    expected.setdefault("engines", {})["huatuo"] = {"args": args}
    assert tomllib.loads(written) == expected
    assert all(f"#{part.splitlines()[0]}" in written for part in text.split("#")[1:])
    assert ("\r\n" in written) == ("\r\n" in text)
