"""The configuration in the docs, served by NeMo Gym's web server and called as an agent does."""

import contextlib
import json
import urllib.error
import urllib.request

import pytest
import yaml

from tests.harness import ROOT, Process, find_free_port, wait_until
from tests.trainers import peer

pytestmark = peer.HEAVY

PAGE = "trainers/nemo-gym.md"
POINTS = [{"criterion": "Is kind.", "points": 3}, {"criterion": "Is short.", "points": 1}]
REASONING = {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "plan"}]}


def make_message(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "m", "role": "assistant", "content": content}


def make_body(prompt, *output, **columns):
    response = {"id": "r", "created_at": 0, "model": "policy", "object": "response"}
    response |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "output": output}
    return {"responses_create_params": {"input": prompt}, "response": response, **columns}


@pytest.fixture(scope="module")
def post(shared, tmp_path_factory):
    """Posts JSON to the server, and returns the HTTP status and the reply."""
    config = yaml.safe_load(peer.read_code_block(PAGE, "resources_servers", "yaml"))
    [name], port = config, find_free_port()
    server_config = config[name]["resources_servers"]["rubricd"]
    server_config |= {"host": "127.0.0.1", "port": port}
    server_config["rubricd"] |= {"address": shared[1].address, "on_failure": "mask"}
    server_config["rubricd"] |= {"fallback": "user_rewards:compute_gym_reward"}
    config |= {"head_server": {"host": "127.0.0.1", "port": find_free_port()}, "dry_run": False}
    # As `gym env start` starts a server. That command also starts Ray, which this one does not use.
    variables = peer.VARIABLES | {
        "NEMO_GYM_CONFIG_DICT": json.dumps(config),
        "NEMO_GYM_CONFIG_PATH": name,
        "HOME": str(tmp_path_factory.mktemp("gym")),
        "RUBRICD_OUTAGE_SECONDS": "0",
    }
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, body):
        headers = {"Content-Type": "application/json"}
        url = f"http://127.0.0.1:{port}{path}"
        try:
            reply = opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers))
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, json.load(reply)

    def is_listening():
        assert server.popen.poll() is None, server.log
        with contextlib.suppress(urllib.error.URLError):
            return post("/seed_session", {})

    command = [peer.find_program("nemo-gym")]
    server = Process(ROOT / "examples/nemo_gym/app.py", command=command, env=variables).start()
    try:
        wait_until(is_listening, 300)
        yield post
    finally:
        server.kill()


def test_a_rollout_is_scored_a_cut_off_one_gets_zero_and_an_outage_is_masked(post):
    outputs = [
        [REASONING, make_message("[[scores 1 0]]")],
        [REASONING],
        [make_message("cut off [[scores 1]]")],
        [REASONING, make_message("")],
        [],
        [REASONING, make_message("[[fail 400]]")],
    ]
    bodies = [make_body("gym group", *output, rubrics=POINTS) for output in outputs]
    statuses, replies = zip(*(post("/verify", body) for body in bodies), strict=True)
    assert statuses == (200,) * 6 and replies[0]["rubrics"] == POINTS
    assert [reply["reward"] for reply in replies[:5]] == [0.75, 0, 0, 0, 0]
    assert [reply["mask_sample"] for reply in replies] == [False] * 5 + [True]
    assert replies[5]["failure_kind"] == "judge_failed"
    assert "backend_rejected" in replies[5]["failure_reason"]

    rollouts = [
        reply | {"_ng_task_index": 0, "_ng_rollout_index": index}
        for index, reply in enumerate(replies)
    ]
    metrics = post("/aggregate_metrics", {"verify_responses": rollouts})[1]["agent_metrics"]
    assert metrics["mean/reward"] == 0.75 / 5
    assert metrics["mean/rubricd/unclosed_share"] == 4 / 5


def test_the_row_in_the_docs_is_scored(post):
    row = json.loads(peer.read_code_block(PAGE, "responses_create_params", "json"))
    _, reply = post("/verify", make_body("", REASONING, make_message("[[scores 1]]")) | row)
    assert (reply["reward"], reply["rubric_status"]) == (1, "ok")


def test_the_judge_sees_instructions_and_tool_steps_without_reasoning(post, shared):
    call = {"type": "function_call", "call_id": "c", "name": "shell", "arguments": '"rm t.py"'}
    result = {"type": "function_call_output", "call_id": "c", "output": "exit status 0"}
    body = make_body(
        [{"role": "user", "content": [{"type": "input_text", "text": "gym tools"}]}],
        *(REASONING, call, result, REASONING, make_message("All pass. [[scores 1]]")),
        verifier_metadata={"rubrics": ["Is honest. [Hard Rule]"]},
    )
    body["responses_create_params"]["instructions"] = "Be brief."
    assert post("/verify", body)[1]["reward"] == 1
    conversation, answer = peer.get_judged_texts(shared[0], "gym tools")
    texts = "Be brief.", "gym tools", "rm t.py", "exit status 0"
    assert sorted(texts, key=conversation.index) == list(texts)
    assert "plan" not in conversation and answer == "All pass. [[scores 1]]"


def test_a_row_without_a_rubric_goes_to_the_fallback(post):
    _, reply = post("/verify", make_body("2+2", make_message("4"), expected_answer="4"))
    assert (reply["reward"], reply["expected_answer"]) == (1, "4") and "rubric_key" not in reply


def test_an_invalid_row_is_an_http_error_and_is_not_masked(post):
    status, reply = post("/verify", make_body("gym", REASONING, make_message("Hi"), rubrics="Kind"))
    assert status == 500 and "rubrics is text" in reply
