"""Reading rubricd.toml, and selecting each rubric kind's default judge."""

import re

import pytest

from rubricd.errors import StartupError
from rubricd.runtime.config_file import read_config_file
from rubricd.runtime.settings import BackendConfig
from rubricd.workers.backends import assign_roles
from tests.harness import ROOT

JUDGE = '[judges.a]\nprotocol = "huatuo"\nurls = ["http://localhost:1/v1"]\n'


def make_judge(name, protocol="checklist", **fields):
    return BackendConfig(name=name, protocol=protocol, urls=("http://localhost:1",), **fields)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_documented_file_is_read(tmp_path, monkeypatch, encoding, newline):
    [text] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.S)
    (tmp_path / "rubricd.toml").write_text(text, encoding, newline=newline)
    (tmp_path / "item.txt").write_text("é {conversation}\n{item}", encoding, newline=newline)
    monkeypatch.setenv("STRONG_API_KEY", "secret\n")
    small, strong = read_config_file(tmp_path / "rubricd.toml").backends
    assert (small.name, small.default_for, small.api_key) == ("small", ("points",), None)
    assert (strong.api_key, strong.prompt) == ("secret", "é {conversation}\n{item}")
    assert (strong.max_concurrency, strong.request) == (64, {"temperature": 0.0})
    assert "secret" not in repr(strong)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[judge.a]", "judge is unknown; the known keys are judges, generator, engines"),
        (JUDGE + 'api_key = "sk-1"', "judges.a.api_key is unknown; the known keys are protocol"),
        (JUDGE + 'api_key_env = "sk-1"', "must be the name of an environment variable"),
        (JUDGE + 'api_key_env = "UNSET_KEY"', "names UNSET_KEY, which is not set"),
        (JUDGE + "max_concurrency = true", "max_concurrency must be a positive integer"),
        (JUDGE + "request = {seed = 2027-01-08}", "request must be a table of JSON values"),
        (JUDGE + 'prompt_file = "none.txt"', "none.txt: No such file"),
        (JUDGE + 'default_for = ["typed"]', "huatuo protocol judges only these rubric kinds"),
        (JUDGE.replace("huatuo", "hautuo"), "the known ones are rever, "),
        (JUDGE.replace(".a", '."a b"'), "letters, digits"),
        ('[judges.a]\nprotocol = "huatuo"', "judges.a.urls is missing"),
        ('[judges.a]\nurls = "http://localhost"', "judges.a.urls must be a list of URLs"),
        ('[judges]\nprotocol = "huatuo"', "must be a table, such as [judges.NAME]"),
        ("[engines.judge]", "engines.judge is unknown; the known keys are "),
        ('[engines.huatuo]\nargs = "--seed 1"', "engines.huatuo.args must be a list of strings"),
        (JUDGE + JUDGE, "is not valid TOML"),
        pytest.param("a = " + "[" * 100_000, "is not valid TOML", id="nesting"),
        pytest.param("#" * (2 << 20), "is larger than", id="size"),
    ],
)
def test_an_error_names_its_cause_and_no_key(tmp_path, text, expected_message):
    (tmp_path / "rubricd.toml").write_text(text)
    with pytest.raises(StartupError) as caught:
        assign_roles(read_config_file(tmp_path / "rubricd.toml").backends)
    assert expected_message in str(caught.value) and "sk-1" not in str(caught.value)


@pytest.mark.parametrize(
    ("judges", "expected_defaults"),
    [
        ([make_judge("a")], {"typed": "a", "points": "a"}),
        ([make_judge("a", default_for=())], {}),
        ([make_judge("a"), make_judge("b")], {}),
        ([make_judge("a"), make_judge("b", "huatuo")], {"typed": "a"}),
        ([make_judge("a"), make_judge("b", default_for=("typed",))], {"typed": "b", "points": "a"}),
        (
            [make_judge("flag", is_preferred=True), make_judge("b", default_for=("typed",))],
            {"typed": "b", "points": "flag"},
        ),
    ],
)
def test_default_judges(judges, expected_defaults):
    roles = assign_roles(judges)
    assert {role: roles[role].name for role in roles if "/" not in role} == expected_defaults
    assert all(roles[f"{judge.name}/points"] is judge for judge in judges)


@pytest.mark.parametrize(
    ("judges", "expected_message"),
    [
        ([make_judge("a"), make_judge("a")], "judge a is defined"),
        ([make_judge(name, default_for=("typed",)) for name in "ab"], "a and b each have 'typed'"),
    ],
)
def test_conflicting_judges_are_refused(judges, expected_message):
    with pytest.raises(StartupError, match=expected_message):
        assign_roles(judges)
