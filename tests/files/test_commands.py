import contextlib
import json
import os
import pty
import subprocess
import sys
import uuid

import psutil
import pytest

from rubricd.client.trl import RubricReward
from rubricd.rubrics.rows import extract_completion_answer
from tests.harness import COMMAND, Process, build_environment, parse_json_lines, run_rubricd
from tests.scripted import Gate

GOOD, BAD = "<think>hm</think> good [[scores 1 1 90]]", "bad [[scores 0 0 10]]"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello."}]


def test_rank_reports_the_best_index(run, write):
    [line] = parse_json_lines(
        run("rank", write([{"id": "q", "prompt": "p", "responses": [BAD, GOOD]}])).stdout
    )
    assert (line["id"], line["best"]) == ("q", 1)
    assert [episode["index"] for episode in line["episodes"]] == [0, 1]


def test_pairs_contain_the_original_texts_in_the_prompt_format(run, write):
    groups = [("p", [BAD, GOOD]), (CHAT, [GOOD, BAD]), ("equal", [BAD, "also " + BAD])]
    path = write([{"prompt": prompt, "responses": texts} for prompt, texts in groups])
    result = run("rank", path, "--pairs")
    text, chat = parse_json_lines(result.stdout)
    assert (text["prompt"], text["chosen"], text["rejected"]) == ("p", GOOD, BAD)
    assert text["chosen_score"] > text["rejected_score"] and text["chosen_samples"] >= 1
    assert (chat["prompt"], chat["chosen"]) == (CHAT, [{"role": "assistant", "content": GOOD}])
    assert "2 of 3 records gave a pair" in result.stderr


def test_the_output_of_rubrics_is_input_that_needs_no_generator(run, model, write, tmp_path):
    output_path = tmp_path / "rubrics.jsonl"
    rows = f"query,response_a,response_b,label,rubric,note\np,{BAD},{GOOD},1,,x\n"
    rows += f"q,{GOOD},{BAD},0,Is kind. [Hard Rule],y\n"
    assert (
        run(
            "rubrics", write(rows, "a.csv"), "--column", "prompt=query", "-o", output_path
        ).exit_code
        == 0
    )
    generated, kept = parse_json_lines(output_path.read_text())
    assert (len(generated["rubrics"]), generated["note"]) == (3, "x")
    assert kept["rubrics"] == ["Is kind. [Hard Rule]"]
    generator_call_count = model.counts["generator"]
    scored = parse_json_lines(run("score", output_path, "--namespace", "another").stdout)
    assert [line["rubric_key"] for line in scored[::2]] == [
        generated["rubric_key"],
        kept["rubric_key"],
    ]
    assert json.loads(run("eval", output_path, "--json").stdout)["accuracy"] == 1
    assert model.counts["generator"] == generator_call_count


def test_stored_rubrics_are_shown_exported_and_deleted(run, write, tmp_path):
    generated = parse_json_lines(run("rubrics", write([{"prompt": "p"}, {"prompt": CHAT}])).stdout)
    assert json.loads(run("store", "show", "p").stdout)["rubrics"] == generated[0]["rubrics"]
    assert run("store", "show", "never asked").exit_code == 1
    output_path = tmp_path / "export.jsonl"
    run("store", "export", "-o", output_path)
    exported = {
        line["rubric_key"]: line["prompt"] for line in parse_json_lines(output_path.read_text())
    }
    assert exported == {line["rubric_key"]: line["prompt"] for line in generated}
    assert run("store", "export", "-o", output_path).exit_code == 2

    assert run("store", "delete", "--chat", json.dumps(CHAT)).exit_code == 0
    assert [line["prompt"] for line in parse_json_lines(run("store", "export").stdout)] == ["p"]
    assert run("store", "delete", "--all", RUBRICD_NAMESPACE=None).exit_code == 2
    assert "with 1 rubrics" in run("store", "delete", "--all").stderr
    assert run("store", "export").stdout == ""


def test_the_store_opens_without_a_model():
    result = run_rubricd("store", "show", "p", "--local")
    assert result.returncode == 1
    assert "local-SmolLM2" in result.stderr


def test_a_pipe_gets_each_result_before_it_sends_more(service):
    command = [*COMMAND, "score", "--server", service.address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, env=build_environment()) as process:
        print("{}", file=process.stdin, flush=True)  # a bad first record does not end the run
        for number in (1, 2):
            print(json.dumps({"prompt": "piped", "response": "r"}), file=process.stdin, flush=True)
            while (line := json.loads(process.stdout.readline()))["id"] != number:
                assert (line["id"], line["status"]) == (0, "invalid")
            assert line["status"] == "ok"
    assert process.returncode == 1


def test_a_terminal_gets_progress_and_judgments_and_no_escapes_from_a_response(service, write):
    path = write([{"id": "q", "prompt": "p", "response": "\x1b]0;title\x07[bold]" + BAD}])
    controller_fd, terminal_fd = pty.openpty()
    command = [*COMMAND, "score", path, "--server", service.address]
    env = build_environment(TERM="xterm", COLUMNS="100")
    with subprocess.Popen(command, stdout=terminal_fd, stderr=terminal_fd, env=env) as process:
        os.close(terminal_fd)
        output = b""
        with open(controller_fd, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                output += chunk
    assert process.returncode == 0
    for expected in (b"0/1 responses", b"Record q", b"hard rule", b"not met", b"10/100", b"[bold]"):
        assert expected in output
    assert b"\x1b]0;" not in output


def test_the_commands_start_without_pyarrow_or_structlog():
    code = "import sys, rubricd.cli.commands.eval, rubricd.cli.commands.score; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert not {"pyarrow", "structlog"} & set(loaded)


def test_memory_is_bounded_while_the_first_record_is_slow(service, model, write):
    """Invalid records finish immediately, and their long ids simulate large results."""

    def measure_rss(count):
        unique_prompt = uuid.uuid4().hex
        model.on(unique_prompt, first_gate := Gate(), role="generator")
        model.on(f"last {unique_prompt}", last_gate := Gate(), role="generator")
        invalid_records = [{"id": "x" * 20_000, "prompt": "p"}] * count
        gated_records = [
            {"prompt": prompt, "response": "r"}
            for prompt in (unique_prompt, f"last {unique_prompt}")
        ]
        path = write([gated_records[0], *invalid_records, gated_records[1]])
        with Process("score", path, "--server", service.address, "-o", os.devnull) as process:
            last_gate.wait(1)
            size = psutil.Process(process.popen.pid).memory_info().rss
            first_gate.release()
            last_gate.release()
            assert process.popen.wait() == 1
        return size

    assert measure_rss(2200) - measure_rss(200) < 10e6  # the input is 40 MB larger


@pytest.mark.parametrize("thinking", [None, True, False])
def test_files_and_plug_ins_find_the_same_answer(run, service, write, thinking):
    base_message = {"role": "assistant", "reasoning_content": "plan [[scores 0 0 0]]"}
    messages = [base_message | {"content": text} for text in ("Hi [[scores 1 1 90]]", "", None)]
    messages += [
        base_message | {"content": "Hi\n<think>more"},
        {"role": "assistant", "content": None},
    ]
    messages += [{"role": "assistant", "content": "[THINK]plan[/THINK]Hello"}]
    flag = {None: [], True: ["--thinking"], False: ["--no-thinking"]}[thinking]
    records = [{"prompt": "p", "responses": [message, [message]]} for message in messages]
    lines = parse_json_lines(run("score", write(records), *flag).stdout)
    assert [line["status"] for line in lines[:8:2]] == ["ok", "unscorable", "unscorable", "ok"]
    for message, bare, in_chat in zip(messages, lines[::2], lines[1::2], strict=True):
        expected = None
        if (answer := extract_completion_answer([message], thinking)) is not None:
            [result] = service.client.score("p", [answer], thinking=False, namespace=run.namespace)
            expected = result.score
        assert bare["score"] == in_chat["score"] == expected


def test_a_pair_of_parsed_messages_has_their_own_texts(run, write):
    texts = ["bad [[scores 0 0 10]]", "good [[scores 1 1 90]]"]
    messages = [
        {"role": "assistant", "reasoning_content": "plan", "content": text} for text in texts
    ]
    result = run("rank", write([{"prompt": "p", "responses": messages}]), "--pairs", "--thinking")
    [pair] = parse_json_lines(result.stdout)
    assert [pair["rejected"], pair["chosen"]] == texts


@pytest.mark.parametrize("column", ["full", "instruction", "input"])
def test_rubrics_keeps_the_overridden_columns(run, write, column):
    row = {"id": "orig", "uid": 7, "instruction": "Translate.", "input": "Bonjour"}
    row |= {"full": "Translate: Bonjour", "input_id": 3, "chosen": "old", "mine": "Hello"}
    mapping = [f"--column={pair}" for pair in (f"prompt={column}", "id=uid", "response=mine")]
    [line] = parse_json_lines(run("rubrics", write([row]), *mapping).stdout)
    assert (line["id"], line["prompt"], line["input_input_id"]) == (7, row[column], "orig")
    assert all(value in line.values() for value in row.values())
    [scored] = parse_json_lines(run("score", write([line])).stdout)
    assert (scored["status"], scored["rubric_key"]) == ("ok", line["rubric_key"])


def test_a_rendered_prompt_has_the_rubric_that_training_uses(run, service, model, write):
    prompt = "<|im_start|>user\nName a tree.<|im_end|>\n<|im_start|>assistant\n"
    path = write([{"prompt": prompt, "response": "Oak."}])
    [generated] = parse_json_lines(run("rubrics", path).stdout)
    assert generated["prompt"] == prompt
    generator_call_count = model.counts["generator"]
    reward = RubricReward(service.address, thinking=False, namespace=run.namespace)
    assert reward([prompt], ["Oak."]) == [json.loads(run("score", path).stdout)["score"]]
    assert model.counts["generator"] == generator_call_count
    assert (
        json.loads(run("store", "show", "Name a tree.").stdout)["rubrics"] == generated["rubrics"]
    )
    assert run("store", "delete", prompt).exit_code == 0


def test_delete_affects_only_the_selected_store(run, service, write, tmp_path):
    run("rubrics", write([{"prompt": "p"}]))
    delete, other = ("store", "delete", "--all"), f"sqlite:///{tmp_path}/other.db"
    assert "with 0 rubrics" in run(*delete, "--store", other).stderr
    for result in (
        run(*delete, "--store", other, "--server", service.address),
        run(*delete, RUBRICD_STORE=other),
        run(*delete, "--workers", 2),
    ):
        assert result.exit_code == 2 and "both" in result.stderr
    assert run("rubrics", write([{"prompt": "p"}]), RUBRICD_STORE=other).exit_code == 0
    explicit = run(*delete, "--server", service.address, RUBRICD_STORE=other)
    assert "with 1 rubrics" in explicit.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--namespace", "my run"], "'--namespace'"),
        (["--judge", "checklist"], "RUBRICD_SERVER and --judge are both given"),
    ],
)
def test_a_flag_that_cannot_apply_stops_the_command(run, write, flags, message):
    result = run("score", write([{"prompt": "p", "response": "r"}]), *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
