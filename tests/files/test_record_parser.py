"""One row has one meaning: the judge receives the same bytes through every interface."""

import json
import uuid
from dataclasses import dataclass, field
from typing import Any

import grpc
import pytest

from rubricd.client.trl import RubricReward
from rubricd.protos import api_pb2 as api
from rubricd.protos import api_pb2_grpc
from tests.harness import parse_json_lines

# Each interface replaces it with a value of its own, so that no job is served from a cache.
NONCE = "NONCE"
QUESTION, ANSWER = f"Name a river. {NONCE}", "The Nile."
CRITERION = "Names a river."
RUBRIC = [{"criterion": CRITERION, "points": 3}]


def make_turn(role, content):
    return {"role": role, "content": content}


def render(suffix=""):
    return f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n{suffix}"


USER, ASSISTANT = make_turn("user", QUESTION), make_turn("assistant", ANSWER)
SYSTEM = make_turn("system", "Be brief.")
HISTORY = [make_turn("user", "Name a lake."), make_turn("assistant", "Chad.")]


@dataclass
class Case:
    # The columns that differ from a plain prompt, response and rubric. None removes one.
    row: dict[str, Any]
    # What the judge must see. An `answer` of None is `unscorable`.
    turns: list[dict[str, str]] = field(default_factory=lambda: [USER])
    answer: str | None = ANSWER
    points: int = 3
    # Whether gRPC gets the row's own prompt, response and rubric texts, and not the parsed ones.
    is_raw: bool = False
    # What a trainer passes as the completion, if the row has no `response`, and its setting.
    completion: Any = ANSWER
    thinking: bool = False


def with_rubric(**columns):
    return Case({"rubrics": None, **columns})


CASES = {
    "plain": Case({}, is_raw=True),
    "rendered prompt": Case({"prompt": render()}, is_raw=True),
    "thinking opened and closed": Case(
        {"prompt": render("<think>\n"), "response": f"Plan.</think>{ANSWER}"},
        is_raw=True,
        thinking=True,
    ),
    "thinking opened and truncated": Case(
        {"prompt": render("<think>\n"), "response": "Plan"}, answer=None, is_raw=True, thinking=True
    ),
    "thinking closed by the prompt": Case(
        {"prompt": render("<think>\n\n</think>\n\n"), "response": "Write </think> there."},
        answer="Write </think> there.",
        is_raw=True,
    ),
    "end tokens": Case({"response": f"{ANSWER}<|im_end|>\n<|endoftext|><pad>"}, is_raw=True),
    "role lines": Case(
        {"prompt": f"system\nBe brief.\nuser\n{QUESTION}\nassistant\n"}, [SYSTEM, USER], is_raw=True
    ),
    "verl dump": Case(
        dict.fromkeys(["prompt", "response", "rubrics"])
        | {"input": f"user\n{QUESTION}\nassistant\n", "output": ANSWER, "gts": json.dumps(RUBRIC)}
    ),
    "ground truth": with_rubric(reward_model={"ground_truth": json.dumps(RUBRIC)}),
    "extra info": with_rubric(extra_info={"rubrics": RUBRIC}),
    "label with items": with_rubric(label=json.dumps([{"point": CRITERION, "weight": 3}])),
    "label with a row": with_rubric(label=json.dumps({"criteria": RUBRIC})),
    "criteria column": with_rubric(criteria=RUBRIC),
    "capitalized column": with_rubric(Rubrics=RUBRIC),
    "requirement": with_rubric(rubric=[{"requirement": CRITERION, "weight": 3}]),
    "criteria key": with_rubric(rubric=[{"criteria": CRITERION, "weight": "3"}]),
    "text key": with_rubric(rubric=[{"text": CRITERION, "points": 3}]),
    "parallel lists": with_rubric(rubric={"criterion": [CRITERION], "points": [3]}),
    "plain strings": Case({"rubrics": [CRITERION]}, points=1, is_raw=True),
    "quoted question": Case({"question": "Name a river."}),
    "system": Case({"system": "Be brief."}, [SYSTEM, USER]),
    "context in a reference answer": Case(
        {"extra_info": {"context": "The Nile, says the key."}}, [USER]
    ),
    "repeated system": Case(
        {"prompt": [SYSTEM, USER], "system_prompt": "Be brief."}, [SYSTEM, USER]
    ),
    "history": Case(
        {"system_prompt": "Be brief.", "history": [["Name a lake.", "Chad."]]},
        [SYSTEM, *HISTORY, USER],
    ),
    "context": Case({"context": "In Egypt."}, [make_turn("user", f"{QUESTION}\n\nIn Egypt.")]),
    "context as the prompt": Case({"prompt": None, "context": [*HISTORY, USER]}, [*HISTORY, USER]),
    "tools": Case(
        {"tools": [{"name": "atlas"}]}, [make_turn("system", 'Tools: [{"name": "atlas"}]'), USER]
    ),
    "Alpaca": Case(
        {"prompt": None, "response": None, "instruction": QUESTION, "input": "2", "output": ANSWER},
        [make_turn("user", f"{QUESTION}\n\n2")],
    ),
    "ShareGPT": Case(
        {
            "prompt": None,
            "conversations": [{"from": "human", "value": QUESTION}],
            "response": {"from": "gpt", "value": ANSWER},
        }
    ),
    "messages only": Case(
        {"prompt": None, "response": None, "messages": [*HISTORY, USER, ASSISTANT]},
        [*HISTORY, USER],
    ),
    "text key and model role": Case({"response": [{"role": "model", "text": ANSWER}]}),
    "refusal": Case({"response": {"role": "Assistant", "content": None, "refusal": ANSWER}}),
    "Responses API": Case(
        {
            "response": {
                "output": [
                    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Plan."}]},
                    make_turn("assistant", [{"type": "output_text", "text": ANSWER}]),
                ]
            }
        }
    ),
}


def insert_nonce(value, nonce):
    return json.loads(json.dumps(value).replace(NONCE, nonce))


def build_row(case, nonce):
    row = {"prompt": QUESTION, "response": ANSWER, "rubrics": RUBRIC} | case.row
    return insert_nonce({name: value for name, value in row.items() if value is not None}, nonce)


@pytest.fixture
def stub(service):
    with grpc.insecure_channel(service.address) as channel:
        yield api_pb2_grpc.RubricdStub(channel)


@pytest.fixture
def interfaces(service, stub, run, write):
    """Each scores a case and returns the result's status."""

    def score_expected(case, nonce):
        request = api.ScoreRequest(
            messages=insert_nonce(case.turns, nonce),
            responses=[case.answer or ""],
            rubric=[api.RubricItem(criterion=CRITERION, points=case.points)],
            thinking=case.answer is None,
        )
        return send_request(request)

    def send_request(request):
        [result] = [event.result for event in stub.Score(request) if event.HasField("result")]
        return api.Status.Name(result.status).removeprefix("STATUS_").lower()

    def score_grpc(case, nonce):
        if not case.is_raw:
            return score_expected(case, nonce)
        row = build_row(case, nonce)
        rubric = [{"criterion": item} if isinstance(item, str) else item for item in row["rubrics"]]
        return send_request(
            api.ScoreRequest(prompt=row["prompt"], responses=[row["response"]], rubric=rubric)
        )

    def score_file(case, nonce):
        [line] = parse_json_lines(run("score", write([build_row(case, nonce)])).stdout)
        return line["status"]

    def score_client(case, nonce):
        [event] = service.client.stream([build_row(case, nonce)], results_only=True)
        return event.result.status

    def score_plugin(case, nonce):
        row, logged = build_row(case, nonce), {}
        prompt, completion = row.pop("prompt", None), row.pop("response", case.completion)
        if isinstance(completion, dict):  # TRL passes a list
            completion = completion.get("output", [completion])
        columns = {name: [value] for name, value in row.items()}
        reward = RubricReward(service.address, thinking=case.thinking)
        reward([prompt], [completion], log_extra=logged.__setitem__, **columns)
        return logged["rubric_status"][0]

    return [score_expected, score_file, score_client, score_plugin, score_grpc]


@pytest.mark.parametrize("name", CASES)
def test_the_judge_receives_the_same_bytes_through_every_interface(model, interfaces, name):
    case, judge_inputs = CASES[name], {}
    for score in interfaces:
        nonce = uuid.uuid4().hex
        assert score(case, nonce) == ("ok" if case.answer else "unscorable"), score.__name__
        calls = model.find(nonce)
        judge_inputs[score.__name__] = [call.prompt.replace(nonce, NONCE) for call in calls]
    expected = judge_inputs["score_expected"]
    assert [QUESTION in text for text in expected] == ([True] if case.answer else [])
    assert judge_inputs == dict.fromkeys(judge_inputs, expected)


def test_grpc_finds_and_deletes_the_rubric_of_a_rendered_prompt(client, stub):
    nonce = uuid.uuid4().hex
    question, rendered = insert_nonce([QUESTION, render()], nonce)
    key = client.rubric(question).key
    assert stub.GetRubric(api.RubricRequest(prompt=rendered, lookup_only=True)).rubric.key == key
    assert stub.DeleteRubrics(api.DeleteRubricsRequest(prompt=rendered)).deleted == 1


@pytest.mark.parametrize(
    ("columns", "expected_message"),
    [
        ({"response": []}, "response is an empty list"),
        ({"rubrics": [{"goal": "g", "worth": 3}]}, "has the keys 'goal', 'worth'"),
        ({"rubrics": [{"criterion": "c", "worth": 3}]}, "has the keys 'criterion', 'worth'"),
        ({"rubrics": [{"criterion": "c", "kind": "hard_rule", "weight": 3}]}, "points and a kind"),
        ({"rubrics": [{"criterion": "c [Hard Rule]", "weight": 3}]}, "both a weight and"),
        ({"rubrics": ["Plain.", "Labelled. [Principle]"]}, "rubrics[0] needs points"),
        ({"question": "Name a lake."}, "--column prompt=NAME"),
        ({"messages": [*HISTORY, USER]}, "--column prompt=NAME"),
    ],
)
def test_a_file_and_the_client_reject_a_row_alike(client, run, write, columns, expected_message):
    row = build_row(Case(columns), NONCE)
    [line] = parse_json_lines(run("score", write([row])).stdout)
    [event] = client.stream([row], results_only=True)
    assert line["status"] == event.result.status == "invalid"
    assert line["error"]["message"] == event.result.error.message
    assert expected_message in event.result.error.message


@pytest.mark.parametrize(
    "name", ["Alpaca", "history", "context", "tools", "messages only", "verl dump"]
)
def test_the_output_of_the_rubrics_command_has_the_same_task(run, read, write, name):
    row = build_row(CASES[name], NONCE)
    [original], [copy] = read([row]), read(run("rubrics", write([row])).stdout)
    assert copy.failure is None and copy.build_record() == original.build_record()
