"""The commands that `--launch` builds, as `--dry-run` prints them, and its flags' errors."""

import shlex
import socket

import pytest
from click.testing import CliRunner

from rubricd.cli.main import rubricd
from rubricd.runtime.engines import ENGINES, get_flag_value
from tests.harness import run_rubricd

COMMIT = "c" * 40
# From ReVeR's model card.
JUDGE_CARD_FLAGS = (
    "--dtype bfloat16 --max-model-len 32768 --reasoning-parser qwen3 --language-model-only "
    "--enable-auto-tool-choice --tool-call-parser qwen3_coder"
)


def invoke_rubricd(*args):
    return CliRunner().invoke(rubricd, [*map(str, args)], env={"CUDA_VISIBLE_DEVICES": ""})


def parse_commands(output):
    """Returns each printed command's variables and arguments."""
    commands = []
    for words in filter(None, (shlex.split(line, comments=True) for line in output.splitlines())):
        index = words.index("serve") - 1
        commands.append((dict(word.split("=") for word in words[:index]), words[index:]))
    return commands


def test_it_prints_the_cards_flags_without_a_gpu_or_a_network(tmp_path):
    run = run_rubricd(
        *("serve", "--launch", "rever", "--launch", "huatuo", "--gpus", "1,2", "--dry-run"),
        env={"HF_HUB_OFFLINE": "1", "HF_TOKEN": "hf_secret", "HF_HUB_CACHE": str(tmp_path)}
        | {"CUDA_VISIBLE_DEVICES": "64,65,66"},
    )
    assert run.returncode == 0, run.stderr
    assert "hf_secret" not in run.stdout and not list(tmp_path.iterdir())
    commands = parse_commands(run.stdout)
    assert [variables["CUDA_VISIBLE_DEVICES"] for variables, _ in commands] == ["65", "65", "66"]
    judge, generator, grader = (" ".join(argv) for _, argv in commands)
    assert "/judge-sft " in judge and JUDGE_CARD_FLAGS in judge
    assert "/rubric-rl " in generator and "tool" not in generator
    assert "HuatuoGPT-3-Grader-8B" in grader and "--reasoning-parser" not in grader
    for command in judge, generator, grader:
        assert "--host 127.0.0.1" in command
        assert not any(word in command for word in ("quantization", "speculative", "api-key"))


def test_engine_args_replace_defaults_and_the_served_name_states_the_precision(tmp_path):
    config = tmp_path / "rubricd.toml"
    config.write_text(
        "[engines.rever-judge]\n"
        """args = ["--max-num-seqs=7", "-q", "awq", "--speculative-config", '{"a": "b c"}']"""
    )
    result = invoke_rubricd(
        *("serve", "--launch", "rever", "--quantization", "fp8", "--config", config, "--dry-run"),
        *("--checkpoint", f"rever=@{COMMIT}"),
    )
    judge, generator = (argv for _, argv in parse_commands(result.stdout))
    assert "--max-num-seqs" not in judge and "awq" not in judge
    assert {"--max-num-seqs=7", '{"a": "b c"}'} < set(judge)
    assert judge[2].endswith(f"/{COMMIT}/judge-sft")
    assert get_flag_value(judge, "--served-model-name") == f"rever-judge@{COMMIT}+fp8"
    assert get_flag_value(generator, "--served-model-name") == f"rever-rubric@{COMMIT}"
    assert get_flag_value(generator, "--quantization") == "fp8"


def test_dry_run_of_a_file_command_keeps_the_output_file(tmp_path):
    input_path, output_path = tmp_path / "input.jsonl", tmp_path / "output.jsonl"
    input_path.write_text('{"prompt": "p", "response": "r"}\n')
    output_path.write_text("earlier results")
    result = invoke_rubricd(
        "score", input_path, "-o", output_path, "--overwrite", "--launch", "huatuo", "--dry-run"
    )
    assert result.exit_code == 0 and len(parse_commands(result.stdout)) == 1
    assert output_path.read_text() == "earlier results"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dry-run", "--dry-run needs --launch"),
        ("--gpus 0 --grader-url http://127.0.0.1:1/v1", "--gpus needs --launch"),
        ("--launch qwen", "not one of rever, huatuo"),
        ("--launch rever --gpus 0,0", "distinct GPU indexes"),
        ("--launch rever --gpus a", "distinct GPU indexes"),
        ("--launch rever --checkpoint ./ReVeR", "rever=SOURCE"),
        ("--launch rever --checkpoint rever=./missing --dry-run", "is not a directory"),
        ("--launch rever --judge-url http://127.0.0.1:1/v1", "--launch rever and --judge-url"),
        ("--launch rever --checkpoint huatuo=.", "needs --launch huatuo"),
        ("--launch rever --local", "--launch and --local"),
        ("--launch rever --workers 0", "--workers"),
    ],
)
def test_invalid_flags_are_refused(flags, message):
    result = invoke_rubricd("serve", *flags.split())
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ('"--host", "0.0.0.0"', "remove --host from [engines.huatuo]"),
        ('"--api_key=x"', "remove --api-key"),
        ('"--quantization fp8"', "separate string"),
        ('"--gpu-memory-utilization", "90%"', "above 0 and at most 1"),
    ],
)
def test_invalid_engine_args_are_refused(tmp_path, args, message):
    config = tmp_path / "rubricd.toml"
    config.write_text(f"[engines.huatuo]\nargs = [{args}]")
    result = invoke_rubricd("serve", "--launch", "huatuo", "--config", config, "--dry-run")
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize("flag", ["--listen", "--http-listen", "--metrics-listen", "--reward-log"])
def test_an_unusable_port_or_reward_log_is_reported_before_the_launch(tmp_path, monkeypatch, flag):
    monkeypatch.setattr("rubricd.runtime.logs.configure_logging", lambda level: None)
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        value = tmp_path / "file" if flag == "--reward-log" else address
        result = invoke_rubricd(
            *("serve", "--launch", "huatuo", "--store", f"sqlite:///{tmp_path}/store.db"),
            *("--listen", "127.0.0.1:0", flag, value),
        )
    assert result.exit_code == 2 and f"{flag} {value}" in result.stderr


def test_no_candidate_uses_ngram_drafting():
    candidates = [candidate for engine in ENGINES.values() for candidate in engine.candidates]
    assert candidates and not any("ngram" in " ".join(each.args) for each in candidates)
