"""Each data set's columns, in records written for these tests."""

from collections import Counter

import pytest

from rubricd.errors import StartupError

CHAT = [{"role": "user", "content": "p"}]
ITEM = {"criterion": "c", "points": 2}


def make_reply(text):
    return [{"role": "assistant", "content": text}]


# A record, and its id, prompt, responses, rubric and preferred responses.
LAYOUTS = {
    "Huatuo": ({"prompt": "p", "response": "r", "rubrics": [ITEM]}, (0, "p", ["r"], [ITEM], None)),
    "HealthBench": (
        {
            "prompt_id": "x",
            "prompt": CHAT,
            "completion": make_reply("r"),
            "rubrics": [ITEM | {"tags": []}],
        },
        ("x", CHAT, ["r"], [ITEM], None),
    ),
    "OnePO": (
        {"type": "openend", "prompt": CHAT, "rubrics": [ITEM], "teacher_response": "r"}
        | dict.fromkeys(["question", "options", "answer_idx"], float("nan")),
        (0, CHAT, ["r"], [ITEM], None),
    ),
    "RaR": (
        {"question": "p", "reference_answer": "r"}
        | {"rubric": [{"title": "t", "description": "c", "weight": 2}]},
        (0, "p", ["r"], [ITEM], None),
    ),
    "RubricHub": (
        {"prompt": CHAT, "response": "r", "Rubrics": [ITEM | {"tags": {"a": None}}]},
        (0, CHAT, ["r"], [ITEM], None),
    ),
    "RewardBench": (
        {"id": 7, "prompt": "p", "chosen": "a", "rejected": "b", "subset": "s"},
        (7, "p", ["a", "b"], None, [0]),
    ),
    "RewardBench 2": (
        {"prompt": "p", "chosen": ["a", "b"], "rejected": ["c"]},
        (0, "p", ["a", "b", "c"], None, [0, 1]),
    ),
    "RubricBench": (
        {"case_id": "x", "instruction": "p", "response_a": "a", "response_b": "b", "label": 1}
        | {"rubrics": "Is it short?\nIs it kind?"},
        ("x", "p", ["a", "b"], None, [1]),
    ),
    "LLMBar": (
        {"input": "p", "output_1": "a", "output_2": "b", "label": 1},
        (0, "p", ["a", "b"], None, [0]),
    ),
    "IFEval": (
        {"key": 9, "prompt": "p", "response": "r", "kwargs": [{}]},
        (9, "p", ["r"], None, None),
    ),
    "JudgeBench": (
        {"question": "p", "response_A": "a", "response_B": "b", "label": "B>A"},
        (0, "p", ["a", "b"], None, [1]),
    ),
    "HelpSteer3": (
        {"context": CHAT, "response1": "a", "response2": "b", "overall_preference": -2},
        (0, CHAT, ["a", "b"], None, [0]),
    ),
    "hh-rlhf": (
        {"chosen": "\n\nHuman: p\n\nAssistant: a", "rejected": "\n\nHuman: p\n\nAssistant: b"},
        (0, CHAT, ["a", "b"], None, [0]),
    ),
    "TRL, the prompt implicit": (
        {"chosen": CHAT + make_reply("a"), "rejected": CHAT + make_reply("b")},
        (0, CHAT, ["a", "b"], None, [0]),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_known_set_needs_no_flags(read, name):
    record, expected = LAYOUTS[name]
    [example] = read([record])
    assert (
        example.id,
        example.prompt,
        example.responses,
        example.rubric,
        example.preferred,
    ) == expected
    assert not example.failure


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"input": "p", "output_1": "a", "output_2": "b", "label": 0}, "label"),
        ({"prompt": "p", "response_a": "a", "response_b": "b"}, "label"),
        ({"prompt": "p", "chosen": "a"}, "rejected"),
        ({"question": "Translate.", "input": "Hello", "response": "r"}, "prompt"),
        (
            {
                "chosen": CHAT + make_reply("a"),
                "rejected": CHAT + make_reply("b") + CHAT + make_reply("c"),
            },
            "rejected",
        ),
        ({"prompt": "p", "response": "r", "rubrics": [ITEM], "labels": [1, 0]}, "labels"),
        ({"prompt": "p", "response": "r", "rubrics": [ITEM], "labels": ["maybe"]}, "labels"),
    ],
)
def test_an_ambiguous_record_is_invalid_by_field(read, record, field):
    assert read([record])[0].failure.error.field == field


def test_reference_responses_and_skipped_rows_are_reported(read, capsys):
    choice = {"type": "choice", "prompt": CHAT, "rubrics": None, "answer_idx": "B"}
    assert [example.id for example in read([choice, LAYOUTS["OnePO"][0]])] == [1]
    stderr = capsys.readouterr().err
    assert "Judging `teacher_response`" in stderr
    assert "Left out 1 multiple-choice" in stderr


@pytest.mark.parametrize(
    "mapping",
    [
        {},
        {"response_a": ["response1"], "response_b": ["response2"], "label": ["overall_preference"]},
    ],
)
def test_the_sign_of_a_preference_selects_the_response(read, mapping):
    pair = {"context": CHAT, "response1": "a", "response2": "b"}
    examples = read([pair | {"overall_preference": value} for value in (-2, 0, 1)], column=mapping)
    outcomes = [(example.preferred, example.is_draw, example.failure) for example in examples]
    assert outcomes == [([0], False, None), (None, True, None), ([1], False, None)]


def test_a_table_holds_lists_as_json_and_a_rubric_as_lines(read):
    text = 'prompt,responses,rubrics\n[1],"[""a"", ""b""]","A [Hard Rule]\nB [Principle]"\n'
    [example] = read(text, "a.csv")
    assert (example.prompt, example.responses) == ("[1]", ["a", "b"])
    assert example.rubric == ["A [Hard Rule]", "B [Principle]"]


def test_a_spreadsheets_names_and_numbers_are_understood(read):
    [example] = read("Case ID,Prompt,Response A,Response-B,Label\nx,p,a,b,1.0E+00\n", "a.csv")
    assert (example.id, example.responses, example.preferred) == ("x", ["a", "b"], [1])


def test_columns_are_mapped_by_name_or_path(read):
    record = {"Query": "p", "prompt": "other", "out": {"texts": ["a", "b"]}, "base": "c"}
    [example] = read([record], column={"prompt": ["query"], "response": ["out.texts.1", "base"]})
    assert (example.prompt, example.responses) == ("p", ["b", "c"])
    with pytest.raises(StartupError, match="no values in 'qery'"):
        read([record], column={"prompt": ["qery"]})


def test_responses_are_joined_by_id_in_any_order(read, write, capsys):
    answers = write("id,text\n2.0,b\n1,a\n9,stray\n1,c\n", "answers.csv")
    records = [
        {"prompt_id": number, "prompt": "p", "reference_answer": "x"} for number in (1, 2, 3)
    ]
    examples = read(records, responses=str(answers), column={"response": ["text"]})
    assert [example.responses for example in examples] == [["a", "c"], ["b"], []]
    assert "has none for this id" in str(examples[2].failure)
    assert "1 records of" in capsys.readouterr().err


def test_without_ids_responses_are_joined_by_prompt_and_never_by_index(read, write):
    answers = write([{"prompt": "q", "response": "b"}, {"prompt": "p", "response": "a"}], "r.jsonl")
    assert read([{"key": 1, "prompt": CHAT}], responses=str(answers))[0].responses == ["a"]
    with pytest.raises(StartupError, match="no id to join by"):
        read([{"prompt": "p"}], responses=str(write([{"id": 0, "response": "a"}], "r.jsonl")))


def test_a_limit_covers_every_subset_in_proportion_and_only_grows(read):
    sizes = {"big": 150, "middle": 49, "tiny": 1}
    records = [
        {"prompt": "p", "response": "r", "subset": name}
        for name in sizes
        for _ in range(sizes[name])
    ]
    small_sample, large_sample = read(records, limit=3), read(records, limit=21)
    assert [example.subset for example in small_sample] == list(sizes)
    assert Counter(example.subset for example in large_sample) == {
        "big": 15,
        "middle": 5,
        "tiny": 1,
    }
    assert {example.id for example in small_sample} < {example.id for example in large_sample}
    assert (
        max(example.id for example in large_sample if example.subset == "big") > 75
    )  # not just the first
    assert len(read(records, limit=999)) == 200
