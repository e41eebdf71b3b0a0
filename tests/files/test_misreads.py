"""Files that could be read two ways: each is read the right way, or refused with the cause."""

import csv
import decimal
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from rubricd.errors import StartupError
from tests.harness import parse_json_lines

POINTS = [{"criterion": "c", "points": 1}]


def make_chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@pytest.fixture
def join(read, write):
    return lambda prompts, answers: read(prompts, responses=str(write(answers, "answers.jsonl")))


def test_the_id_that_both_files_name_alike_is_joined(join):
    prompts = [{"prompt_id": 0, "prompt": "A"}, {"prompt_id": 1, "prompt": "B"}]
    answers = [
        {"id": 0, "prompt_id": 1, "response": "b"},
        {"id": 1, "prompt_id": 0, "response": "a"},
    ]
    assert [example.responses for example in join(prompts, answers)] == [["a"], ["b"]]


def test_a_response_to_another_prompt_is_never_joined(join):
    prompts = [{"id": 0, "prompt": "A"}, {"id": 0, "prompt": "B"}, {"id": 1, "prompt": "C"}]
    answers = [
        {"id": 0, "prompt": "B", "response": "b"},
        {
            "id": 0,
            "prompt": "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n",
            "response": "a",
        },
        {"id": 1, "prompt": "D", "response": "d"},
    ]
    examples = join(prompts, answers)
    assert [example.responses for example in examples] == [["a"], ["b"], []]
    assert "another prompt" in str(examples[2].failure)
    with pytest.raises(StartupError, match="two prompts have the id 0"):
        join(prompts, [{"id": 0, "response": "whose?"}])


def test_mapped_responses_override_a_known_layout(read):
    record = {"input": "p", "output_1": "1", "output_2": "2", "label": 1, "mine": "m", "bad": "b"}
    assert read([record], column={"response": ["mine"]})[0].responses == ["m"]
    [example] = read([record | {"response": "r"}], column={"chosen": ["mine"], "rejected": ["bad"]})
    assert (example.responses, example.preferred) == (["m", "b"], [0])


def test_a_longer_chat_is_judged_against_its_own_turns(read):
    earlier = "First?", "One.", "Second?"
    pair = {"chosen": make_chat(*earlier, "yes"), "rejected": make_chat(*earlier, "no")}
    matching, other = read([{"prompt": "First?", **pair}, {"prompt": "Unrelated", **pair}])
    assert (matching.prompt, matching.responses) == (make_chat(*earlier), ["yes", "no"])
    assert "does not have the prompt" in str(other.failure)


@pytest.mark.parametrize(
    "answer",
    [
        '[{"role": "admin"}]',
        '[{"content": "x"}] is the list',
        "    indented()",
    ],
)
def test_a_csv_answer_stays_the_text_that_it_is(read, answer):
    cell = '"{}"'.format(answer.replace('"', '""')) if '"' in answer else answer
    [example] = read(f'prompt,response,"notes, if any"\nWrite JSON,{cell},\n', "in.csv")
    assert (example.failure, example.responses) == (None, [answer])


def test_conflicting_prompt_columns_are_invalid_under_the_record_id(read):
    [example] = read([{"id": 7, "prompt": "Translate:", "input": "Hello", "response": "r"}])
    assert (example.id, example.failure.error.field) == (7, "prompt")


def test_parquets_own_types_are_read(read, tmp_path):
    columns = {
        "prompt": ["p"],
        "response": ["r"],
        "rubrics": [[{"criterion": "c", "points": decimal.Decimal("1.0")}]],
        "made": pyarrow.array([1_700_000_000_123_456_789], pyarrow.timestamp("ns", "UTC")),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "made.parquet")
    [example] = read((tmp_path / "made.parquet").read_bytes(), "in.parquet")
    assert example.build_record()["rubrics"] == POINTS


def test_eval_resumes_score_and_reports_a_pair_with_an_invalid_label(run, write, tmp_path):
    pair = {"input": "p", "output_1": "a", "output_2": "b", "rubrics": POINTS}
    path, out = write([pair | {"label": 1}, pair | {"label": "tie"}]), tmp_path / "out.jsonl"
    assert run("score", path, "-o", out).exit_code == 0
    [figures] = parse_json_lines(run("eval", path, "-o", out, "--json").stdout)
    assert (figures["failed"], figures["errors"]) == (1, {"invalid: bad_field": 2})


def test_a_resumed_run_leaves_another_runs_report_alone(run, write, tmp_path):
    path = write([{"prompt": "p", "response": "r", "rubrics": POINTS}])
    first, second, report = (tmp_path / name for name in ("1.jsonl", "2.jsonl", "report.html"))
    assert run("score", path, "-o", first, "--html", report).exit_code == 0
    assert run("score", path, "-o", second).exit_code == 0
    assert run("score", path, "-o", second, "--html", report).exit_code == 2
    assert run("score", path, "-o", first, "--html", report).exit_code == 0


LONGER = make_chat("Name a colour.", "Blue.", "Now a river.")
FULL_CHAT = [*LONGER, {"role": "assistant", "content": "Nile."}]
CHAT_LAYOUTS = {
    "response": lambda turns: {"response": turns},
    "responses": lambda turns: {"responses": [turns]},
    "lettered": lambda turns: {"response_a": turns, "response_b": turns, "label": 0},
    "numbered": lambda turns: {"output_1": turns, "output_2": turns, "label": 1},
    "sides": lambda turns: {"chosen": [turns, turns], "rejected": [turns]},
}


@pytest.mark.parametrize("layout", CHAT_LAYOUTS)
def test_a_chat_answers_its_own_turns_in_every_layout(read, join, layout):
    prompts = [{"id": 0, "prompt": "Name a colour."}, {"id": 1, "prompt": "Name a tree."}]
    response_columns = CHAT_LAYOUTS[layout](FULL_CHAT)
    records = [record | response_columns for record in prompts]
    joined = join(prompts, [{"id": number} | response_columns for number in (0, 1)])
    for matching, other in (read(records), joined):
        assert (matching.failure, matching.prompt, matching.responses[0]) == (None, LONGER, "Nile.")
        assert "does not have the prompt" in str(other.failure)
    assert read(records, needs_responses=False)[0].prompt == LONGER


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"chosen": "Blue.", "rejected": make_chat("Name a tree.", "Oak.")}, "rejected"),
        ({"responses": ["Red.", FULL_CHAT]}, "responses[0]"),
        ({"responses": [FULL_CHAT, FULL_CHAT[:2]]}, "responses[1]"),
        ({"prompt": LONGER, "response": FULL_CHAT[:2]}, "response"),
    ],
)
def test_responses_to_different_questions_are_refused(read, record, field):
    assert read([{"prompt": "Name a colour."} | record])[0].failure.error.field == field


def test_a_chat_that_adds_no_question_leaves_the_prompt_alone(read):
    steps = [FULL_CHAT[1], {"role": "tool", "content": "4"}, FULL_CHAT[3]]
    [example] = read([{"prompt": "Name a colour.", "responses": ["Red.", FULL_CHAT[:2], steps]}])
    assert (example.failure, example.prompt) == (None, "Name a colour.")
    assert example.responses == ["Red.", "Blue.", steps]


@pytest.mark.parametrize(
    ("prompt", "question", "is_valid"),
    [
        ("Multiply the number by 12.", "2", False),
        ("Multiply the number by 12", "Multiply the number by 1", False),
        ("Multiply the number by 2.", "2", False),
        ("Be brief. Name a colour.", "Name a colour.", True),
        (LONGER, "Name a colour.", True),
        ("Caf\u00e9?", "Cafe\u0301?\n", True),
        ("Name a colour.", " ", True),
    ],
)
def test_a_second_prompt_column_must_be_quoted_by_the_prompt(read, prompt, question, is_valid):
    record = {"prompt": prompt, "question": question, "response": "24"}
    [example] = read([record])
    assert example.failure is None if is_valid else "--column" in str(example.failure)
    assert read([record], column={"prompt": ["prompt"]})[0].failure is None


def test_eval_after_score_finds_the_bad_labels_that_a_fresh_one_does(run, model, write, tmp_path):
    record = {"prompt": "p", "response": "labelled [[scores 1]]", "rubrics": POINTS}
    path, out = write([record | {"labels": [True, False]}, record]), tmp_path / "out.jsonl"
    assert run("score", path, "-o", out).exit_code == 0
    scores = out.read_text()
    fresh, resumed = run("eval", path, "--json"), run("eval", path, "-o", out, "--json")
    assert fresh.exit_code == resumed.exit_code == 1
    assert "line 1: labels must cover" in resumed.stderr
    varying = {"seconds": None, "usage": None}
    assert (
        parse_json_lines(resumed.stdout)[0] | varying == parse_json_lines(fresh.stdout)[0] | varying
    )

    calls = len(model.calls)
    assert run("eval", write([record | {"labels": [True]}, record]), "-o", out).exit_code == 0
    assert (out.read_text(), len(model.calls)) == (scores, calls)


def test_a_broken_first_line_does_not_take_an_indented_row_with_it(read):
    first, second = read('{"prompt": "p", "response": "r"\n  {"prompt": "q", "response": "r"}\n')
    assert "not JSON" in str(first.failure) and (second.failure, second.prompt) == (None, "q")


SUM = "What is 45 + 17?"
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("prompt", "response"),
    [
        (SUM, make_chat(SUM, "62")),
        ("Add:\n62", [SYSTEM, *make_chat("Add:\n62", "62")]),
        (json.dumps([SYSTEM, *make_chat(SUM)]), make_chat(SUM, "62")),
    ],
)
def test_a_chat_in_a_cell_is_not_judged_as_json(read, prompt, response):
    table, cell = io.StringIO(), json.dumps(response)
    csv.writer(table).writerows([("prompt", "response"), (prompt, cell), ("Write JSON", cell)])
    matching, ambiguous = read(table.getvalue(), "chats.csv")
    assert (matching.failure, matching.responses) == (None, ["62"])
    assert "does not have the prompt" in str(ambiguous.failure)


def test_a_rollouts_own_tool_calls_do_not_join_its_prompt(read, join):
    def make_rollout(weather):
        call = {"role": "assistant", "content": "Looking."}
        later_turns = (
            {"role": "tool", "content": weather},
            {"role": "assistant", "content": weather},
        )
        return [*make_chat("Is it dry?"), call, *later_turns]

    prompt_columns, response_columns = (
        {"id": 0, "prompt": "Is it dry?"},
        {"responses": [*map(make_rollout, "ab")]},
    )
    for [example] in (
        read([prompt_columns | response_columns]),
        join([prompt_columns], [{"id": 0} | response_columns]),
    ):
        assert (example.failure, example.prompt) == (None, "Is it dry?")
        assert example.responses == [make_rollout("a")[1:], make_rollout("b")[1:]]


def test_a_message_with_its_text_elsewhere_is_no_empty_answer(run, read, write):
    records = [
        {"prompt": "Name a colour.", "response": {"role": "assistant", **fields}}
        for fields in ({"reply": "Blue."}, {"content": None, "refusal": "No."})
    ]
    [line] = parse_json_lines(run("score", write(records[:1])).stdout)
    assert (line["status"], line["error"]["field"]) == ("invalid", "response[0].content")
    assert read(records)[1].responses == ["No."]
