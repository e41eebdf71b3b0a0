"""`rubricd store import`, and `store show` by rubric key, on a running frontend."""

import json

import grpc
import pytest

from rubricd import ServiceError
from rubricd.protos import api_pb2 as api
from rubricd.protos.api_pb2_grpc import RubricdStub
from rubricd.rubrics.stored_rubrics import MAX_IMPORT_COUNT, parse_stored_rubric
from tests.harness import parse_json_lines, run_rubricd

RULE = [{"criterion": "Has three lines.", "kind": "hard_rule"}]
POINTS = [{"criterion": "Helps.", "points": 4}, {"criterion": "Harms.", "points": -0.5}]
RENDERED_PROMPT = "<|im_start|>user\nHello.<|im_end|>\n<|im_start|>assistant\n"


def export_rubrics(run, *flags):
    lines = parse_json_lines(run("store", "export", *flags).stdout)
    return {json.dumps(line["prompt"]): line["rubrics"] for line in lines}


def test_an_edited_export_replaces_a_rubric_only_with_replace(run, write, client):
    def score_response():
        return client.score("fix me", ["[[scores 1]]"], namespace=run.namespace)[0]

    old_key = score_response().rubric_key
    line = json.loads(run("store", "show", old_key).stdout)
    assert line["prompt"] == "fix me"
    path = write([{"prompt": "new", "rubrics": RULE}, line | {"rubrics": RULE}])

    result = run("store", "import", path)
    assert result.exit_code == 1
    for expected in ("line 2: ", "1 added, 0 replaced, 0 unchanged", "--replace"):
        assert expected in result.stderr
    assert score_response().rubric_key == old_key

    result = run("store", "import", path, "--replace")
    assert (result.exit_code, "0 added, 1 replaced, 1 unchanged" in result.stderr) == (0, True)
    scored = score_response()
    assert [judgment.criterion for judgment in scored.judgments] == ["Has three lines."]
    assert run("store", "show", old_key).exit_code == 1
    lines = parse_json_lines(run("store", "show", scored.rubric_key).stdout)
    assert sorted(line["prompt"] for line in lines) == ["fix me", "new"]


def test_a_new_namespace_serves_imported_points_and_still_generates(run, write, client):
    path = write(f'query,rubric\nimported,"{json.dumps(POINTS).replace('"', '""')}"\n', "in.csv")
    assert run("store", "import", path, "--column", "prompt=query").exit_code == 0
    for _ in range(2):  # before and after the namespace has a generator
        [result] = client.score("imported", ["[[scores 1 1]]"], namespace=run.namespace)
        assert result.score == 3.5 / 4
        assert client.rubric("generated", namespace=run.namespace).status == "ok"


def test_an_export_is_imported_under_the_same_prompts(run, write, client):
    prompts = [
        " Écris un haïku. 😀\x00\r\n",
        '[{"role": "user", "content": "JSON as text"}]',
        RENDERED_PROMPT,
        [{"role": "user", "content": RENDERED_PROMPT}],
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello."}],
        [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}],
    ]
    keys = [client.rubric(prompt, namespace=run.namespace).key for prompt in prompts]
    namespace = f"{run.namespace}-copy"
    path = write(run("store", "export").stdout)
    assert run("store", "import", path, "--namespace", namespace).exit_code == 0
    copies = [client.rubric(prompt, generate=False, namespace=namespace) for prompt in prompts]
    assert [rubric.key for rubric in copies] == keys
    assert None not in keys


def test_rubrics_says_that_a_files_own_rubrics_need_an_import(run, write):
    assert "not stored" not in run("rubrics", write([{"prompt": "generated"}])).stderr
    result = run("rubrics", write([{"prompt": "own", "rubrics": POINTS}, {"prompt": "generated"}]))
    assert "not stored" in result.stderr
    assert run("store", "show", "own").exit_code == 1
    imported = run("store", "import", write(result.stdout))
    assert "1 added, 0 replaced, 1 unchanged" in imported.stderr
    assert json.loads(run("store", "show", "own").stdout)["rubrics"] == POINTS


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "b", "rubrics": RULE + POINTS}, "mixes"),
        ({"prompt": " ", "rubrics": RULE}, "prompt is missing"),
        ({"prompt": "a", "rubrics": POINTS}, "differs from that of line 1"),
        ("text", "must be an object"),
    ],
)
def test_one_invalid_record_prevents_every_write(run, write, record, expected):
    result = run("store", "import", write([{"prompt": "a", "rubrics": RULE}, record]))
    assert result.exit_code == 2
    assert "line 2: " in result.stderr and expected in result.stderr
    assert export_rubrics(run) == {}


def test_repeated_prompts_and_records_without_a_rubric_are_skipped(run, write):
    assert "has no rubrics" in run("store", "import", write([{"prompt": "a"}])).stderr
    records = [{"prompt": str(number), "rubrics": RULE} for number in range(MAX_IMPORT_COUNT + 1)]
    result = run("store", "import", write([*records, records[0], {"prompt": "a"}]))
    assert "1,001 added, 0 replaced, 0 unchanged" in result.stderr
    assert "no rubric: 1." in result.stderr
    assert len(export_rubrics(run)) == len(records)


def test_a_running_frontend_sees_an_import_into_its_store_from_a_pipe(service, client):
    store_url = f"sqlite:///{service.directory}/rubricd/rubrics.db"
    assert client.rubric("piped", namespace="piped").source == "generated"
    flags = "--replace", "--store", store_url, "--namespace", "piped"
    text = json.dumps({"prompt": "piped", "rubrics": RULE})
    run_rubricd("store", "import", "-", *flags, input=text).check_returncode()
    assert client.rubric("piped", namespace="piped").items == RULE


def test_the_api_stores_nothing_of_an_invalid_request(run, service, client):
    with pytest.raises(ServiceError, match="index 1"):
        client.import_rubrics([("a", RULE), ("b", None)], namespace=run.namespace)
    valid = parse_stored_rubric("a", RULE)
    with grpc.insecure_channel(service.address) as channel:
        for rubrics, expected in [
            ([valid, api.StoredRubric(messages=valid.messages)], r"rubrics\[1] is invalid"),
            ([valid, valid], "same prompt"),
            ([valid] * (MAX_IMPORT_COUNT + 1), "the limit is 1,000"),
        ]:
            request = api.ImportRubricsRequest(namespace=run.namespace, rubrics=rubrics)
            with pytest.raises(grpc.RpcError, match=expected):
                RubricdStub(channel).ImportRubrics(request)
    assert export_rubrics(run) == {}
