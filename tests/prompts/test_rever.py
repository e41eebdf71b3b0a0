import hashlib

import pytest

from rubricd import prompts
from rubricd.prompts import rever
from tests.harness import Service
from tests.scripted import Scripted

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "python",
            "description": "Their wording.",
            "parameters": {"type": "object", "properties": {"code": {"type": "string"}}},
        },
    }
]


@pytest.fixture
def prompts_directory(tmp_path):
    (tmp_path / "prompts").mkdir()
    (tmp_path / rever.GENERATOR_FILE).write_text(
        "Write a <rubric> {{for}}: {instruction}|{context}|\n"
    )
    (tmp_path / rever.JUDGE_FILE).write_text("Judge {as} told.\n")
    return tmp_path


def test_a_directorys_prompts_and_tool_reach_the_model_and_its_script_never_runs(prompts_directory):
    canary = prompts_directory / "ran"
    (prompts_directory / "rever.py").write_text(
        f"open({str(canary)!r}, 'w')\nPYTHON_TOOLS: list = {TOOLS!r}\n"
    )
    with Scripted() as model:
        urls = "--rubric-url", model.url, "--judge-url", model.url
        with Service(*urls, "--rever-prompts", prompts_directory) as service:
            assert service.client.score("Say {x}.", ["x"])[0].status == "ok"
            assert "the wording in rever.py" in service.log
    generator, judge = model.calls
    assert generator.messages == [
        {"role": "user", "content": "Write a <rubric> {for}: Say {x}.||\n"}
    ]
    assert judge.messages[0] == {"role": "system", "content": "Judge {as} told.\n"}
    assert judge.body["tools"] == TOOLS
    assert not canary.exists()


def test_the_builtin_tool_is_used_without_a_literal_definition(prompts_directory):
    assert rever.load_rever_prompts(str(prompts_directory)).tools is rever.BUILTIN_TOOLS
    (prompts_directory / "rever.py").write_text("PYTHON_TOOLS = make_tools()\n")
    assert rever.load_rever_prompts(str(prompts_directory)).tools is rever.BUILTIN_TOOLS


def test_a_byte_order_mark_and_crlf_do_not_change_the_prompts(prompts_directory):
    expected = rever.load_rever_prompts(str(prompts_directory))
    for name in (rever.GENERATOR_FILE, rever.JUDGE_FILE):
        (prompts_directory / name).write_text(
            (prompts_directory / name).read_text(), "utf-8-sig", newline="\r\n"
        )
    assert rever.load_rever_prompts(str(prompts_directory)) == expected


@pytest.mark.parametrize(
    ("text", "expected_message"), [("{instruction} {other}", "unknown slot"), ("none", "no {inst")]
)
def test_an_invalid_template_is_refused(prompts_directory, text, expected_message):
    (prompts_directory / rever.GENERATOR_FILE).write_text(text)
    with pytest.raises(rever.PromptsError, match=expected_message):
        rever.load_rever_prompts(str(prompts_directory))


def test_the_grading_template_matches_the_model_card():
    assert (
        hashlib.sha256(prompts.read_prompt("huatuo_grading").encode()).hexdigest()
        == "e69960633370100bcdc785652fcaf4faed2825867e38ab8e540cee23b0199b82"
    )
