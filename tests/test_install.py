"""The package as users install it, used from another directory."""

import json
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.harness import ROOT, build_backend_flags, build_environment

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")


@pytest.fixture
def run(tmp_path):
    """Runs commands in a directory with a new environment, `venv`."""

    def run(*command, check=True):
        env = build_environment(XDG_DATA_HOME=str(tmp_path))
        process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert not check or process.returncode == 0, process.stderr
        return process

    run(sys.executable, "-m", "venv", "venv")
    return run


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The last commit's wheel, built from its source archive."""
    clone = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    subprocess.run(["uv", "build", "--quiet", "--python", sys.executable], cwd=clone, check=True)
    [path] = (clone / "dist").glob("*.whl")
    return path


@pytest.fixture
def oldest_python(run):
    """The interpreter of a second new environment, on the client's oldest Python."""
    interpreter = run(ROOT / "tests/python.sh", OLDEST_PYTHON).stdout.strip()
    run("uv", "venv", "--seed", "--python", interpreter, "oldest")
    return "oldest/bin/python"


def can_score(run, model):
    args = "--instruction", "Installed.", "--response", "[[tool]] [[scores 1 1 0]]"
    line = json.loads(run("venv/bin/rubricd", "score", *args, *build_backend_flags(model)).stdout)
    return line["score"] == 2 and line["tool_calls"][0]["ok"]


def test_the_wheel_works_alone_and_with_the_service_extra(run, wheel, model, service):
    run("uv", "pip", "install", "--python", "venv", wheel)
    script = (
        f"import rubricd; print(rubricd.Client({service.address!r}).score('p', ['r'])[0].status)"
    )
    assert run("venv/bin/python", "-c", script).stdout == "ok\n"
    assert (
        "No module named 'sandbox'"
        in run("venv/bin/python", "-c", "import sandbox", check=False).stderr
    )
    assert "[service]" in run("venv/bin/rubricd", "serve", check=False).stderr
    run("uv", "pip", "install", "--python", "venv", "--only-binary", ":all:", f"{wheel}[service]")
    assert can_score(run, model)
    assert "[local]" in run("venv/bin/rubricd", "serve", "--local", check=False).stderr


def test_the_oldest_supported_client_scores(run, wheel, oldest_python, service):
    options = "--python", oldest_python, "--resolution", "lowest", "--only-binary", ":all:"
    run("uv", "pip", "install", *options, wheel)
    report = json.loads(run(oldest_python, ROOT / "tests/oldest_client.py", service.address).stdout)
    assert report["python"] == OLDEST_PYTHON
    for requirement in map(Requirement, PROJECT["dependencies"]):
        [lower_bound] = requirement.specifier
        assert Version(report["versions"][requirement.name]) == Version(lower_bound.version)
    for interface in "sync", "async", "trl":
        assert report[interface] == pytest.approx([20 / 101, 90 / 101]), interface


def test_on_an_older_python_the_extras_add_nothing_and_the_command_says_why(
    run, wheel, oldest_python
):
    run(oldest_python, "-m", "pip", "install", f"{wheel}[service,local]")
    installed = json.loads(run(oldest_python, "-m", "pip", "list", "--format", "json").stdout)
    assert not {package["name"] for package in installed} & {"openai", "orjson", "mistralrs"}
    result = run("oldest/bin/rubricd", "serve", check=False)
    [message] = result.stderr.splitlines()
    assert result.returncode == 2
    assert "needs Python 3.14" in message and f" is {OLDEST_PYTHON}." in message


def test_pip_installs_from_git(run, model):
    requirement = f"rubricd[service] @ git+file://localhost{ROOT}"  # pip 23 needs the host
    run(
        "venv/bin/pip",
        "install",
        "--quiet",
        "--no-compile",
        requirement,
    )
    assert can_score(run, model)
