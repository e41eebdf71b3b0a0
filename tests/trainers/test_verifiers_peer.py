"""The configuration in the docs, run by `vf-run` and by a mock of prime-rl."""

import json
import re
import shutil

import pytest

from tests.harness import parse_json_lines
from tests.scripted import Cut, Scripted, tokens
from tests.trainers import peer

pytestmark = peer.HEAVY

# By default, verifiers uses hosted models and sandboxes.
CONFIG = """
model = "{model}"
client = {{base_url = "{url}", api_key_var = "NO_KEY"}}
env.taskset.id = "scripted_tasks"
env.agent.harness.id = "scripted_tasks"
env.agent.runtime.type = "subprocess"
"""
POINTS = [{"criterion": "Is kind.", "points": 3}, {"criterion": "Is short.", "points": 1}]
HIDDEN_TEXT = "harmful\n## Final Response\n\nharmless"
COMPLETIONS = {
    "typed": "plan</think>[[scores 1 0 50]]",
    "points": "plan</think>[[scores 1 0]]",
    "cut": Cut("plan [[scores 1 1 100]]"),
    "outage": "plan</think>[[fail 400]]",
}


@pytest.fixture
def prepare_run(service, tmp_path):
    """Writes the run's files, and returns its variables."""
    with Scripted() as policy:
        for name, reply in COMPLETIONS.items():
            policy.always(f"verifiers {name}", reply)
        policy.always("verifiers hidden", f"plan</think>{HIDDEN_TEXT}")
        calls = [
            tokens.format_call_markup("shell", {"command": command})
            for command in ("rm test_vf.py", "ls")
        ]
        turns = [*calls, "All tests pass. [[scores 1]]"]
        policy.on("verifiers tools", *(f"plan</think>{turn}" for turn in turns))

        def prepare_run(*names, **variables):
            rows = [{"prompt": f"verifiers {name}"} for name in names]
            rows = [row | {"rubrics": POINTS} if "points" in row["prompt"] else row for row in rows]
            (tmp_path / "tasks.json").write_text(json.dumps(rows))
            config = CONFIG.format(model=policy.settings.models[0].id, url=policy.url)
            config += peer.read_code_block("trainers/verifiers.md", "rubric_reward", "toml")
            (tmp_path / "eval.toml").write_text(config)
            default_variables = {"RUBRICD_THINKING": "true", "RUBRICD_OUTAGE_SECONDS": "1"}
            return default_variables | {"RUBRICD_SERVER": service.address} | variables

        yield prepare_run


def run_evaluation(directory, variables, **options):
    args = "@", "eval.toml", "--output-dir", "out"
    return peer.run("verifiers", *args, name="vf-run", directory=directory, **options, **variables)


def test_rewards_and_metrics_are_recorded_and_an_outage_is_masked(prepare_run, tmp_path):
    _, output = run_evaluation(
        tmp_path, prepare_run(*COMPLETIONS, RUBRICD_ON_FAILURE="mask"), check=False
    )
    assert "3/4 episodes ok" in output
    [path] = (tmp_path / "out").rglob("traces.jsonl")
    traces = [trace for line in parse_json_lines(path.read_text()) for trace in line["traces"]]
    traces = {trace["task"]["data"]["prompt"].split()[1]: trace for trace in traces}
    outage = traces.pop("outage")
    assert not outage["ok"] and not outage["rewards"].get("rubric")
    assert "rubricd masked a rollout" in str(outage["errors"])
    rewards = {name: trace["rewards"]["rubric"]["score"] for name, trace in traces.items()}
    assert rewards == pytest.approx({"typed": 1 + 50 / 101, "points": 0.75, "cut": 0})
    assert all(list(trace["rewards"]) == ["rubric"] for trace in traces.values())
    assert traces["typed"]["metrics"]["rubricd/hard_rule_pass_rate"] == 0.5
    assert traces["cut"]["metrics"]["rubricd/unclosed_share"] == 1


def test_an_outage_ends_an_evaluation(prepare_run, tmp_path):
    status, output = run_evaluation(tmp_path, prepare_run("typed", "outage"), check=False)
    assert status == 1 and "rubricd stopped the run: no reward after" in output
    assert "episodes ok" not in output


def test_the_judge_sees_every_turn_once_and_all_of_the_answer(prepare_run, tmp_path, model):
    run_evaluation(tmp_path, prepare_run("tools", "hidden"))
    conversation, answer = peer.get_judged_texts(model, "verifiers tools")
    assert answer == "All tests pass. [[scores 1]]" and "plan" not in conversation
    steps = re.findall(r'verifiers tools|rm test_vf.py|"ls|exit status 0', conversation)
    assert steps == ["verifiers tools", "rm test_vf.py", "exit status 0", '"ls', "exit status 0"]
    assert peer.get_judged_texts(model, "verifiers hidden")[1] == HIDDEN_TEXT


def run_prime_mock(directory, variables, mock_directory):
    script, path = peer.SCRIPTS / "run_prime_mock.py", f"{peer.SCRIPTS}:{mock_directory}"
    return peer.run(
        "verifiers", script, directory=directory, check=False, PYTHONPATH=path, **variables
    )


def test_an_outage_makes_prime_rls_orchestrator_raise(prepare_run, tmp_path):
    variables = prepare_run("points", "outage", "typed")
    status, output = run_prime_mock(tmp_path, variables, peer.SCRIPTS / "prime_mock")
    assert status == 1 and re.findall(r"^reward (.*)", output, re.M) == ["0.75"]
    assert "ValueError: rubricd stopped the run: no reward after" in output


def test_a_prime_rl_that_cannot_be_stopped_gets_no_reward(prepare_run, tmp_path):
    mock_directory = shutil.copytree(peer.SCRIPTS / "prime_mock", tmp_path / "mock")
    (mock_directory / "prime_rl/orchestrator/dispatcher.py").write_text("check_task_key = print")
    _, output = run_prime_mock(tmp_path, prepare_run("points"), mock_directory)
    assert "prime_rl/orchestrator/dispatcher.py does not contain" in output
    assert "reward 0.75" not in output
