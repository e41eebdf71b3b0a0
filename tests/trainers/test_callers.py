"""A Python caller needs only grpcio and protobuf, and a raw gRPC caller no rubricd code."""

import json
import os
import shutil
import subprocess
import tomllib

import pytest

from tests.harness import ROOT, build_environment
from tests.scripted import compute_expected_score
from tests.trainers import peer

pytestmark = peer.HEAVY

CLIENT_SCRIPT = """
import asyncio, sys
import rubricd.client.openrlhf, rubricd.client.slime, rubricd.client.verifiers
from rubricd.client.trl import RubricReward
from rubricd.client.verl import compute_score
print(RubricReward(sys.argv[1], thinking=False)(["Minimum versions."], ["[[scores 1 1 0]]"]))
row = {"prompt": "Minimum versions."}
scored = compute_score("", "[[scores 1 0 0]]", row, address=sys.argv[1], thinking=False)
print(asyncio.run(scored)["score"])
"""


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_the_grpcurl_example_in_the_docs_gets_a_score(service):
    command = peer.read_code_block("api.md", "grpcurl ")
    assert command.startswith("grpcurl") and command.count("127.0.0.1:50051") == 1
    path = f"{peer.find_program('grpcurl', 'grpcurl').parent}{os.pathsep}{os.environ['PATH']}"
    command = command.replace("127.0.0.1:50051", service.address)
    stdout = run_command("sh", "-c", command, env=build_environment(PATH=path))
    events = json.loads("[" + stdout.replace("}\n{", "},{") + "]")
    [result] = [event["result"] for event in events if "result" in event]
    request = json.loads(command.split("'")[1])
    rubric = service.client.rubric(request["prompt"], generate=False)
    assert result["status"] == "STATUS_OK"
    assert result["score"] == pytest.approx(
        compute_expected_score(request["responses"][0], rubric.items)
    )


def test_the_base_install_works_at_its_minimum_versions_with_no_other_packages(service, tmp_path):
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    minimum_versions = dict(requirement.split(">=") for requirement in requirements)
    assert set(minimum_versions) == {"grpcio", "protobuf"}
    # A copy, because a build leaves files in its source.
    ignored = shutil.ignore_patterns(".*", "build", "dist", "tests", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    python = tmp_path / "venv/bin/python"
    oldest_python = run_command(ROOT / "tests/python.sh", "3.11").strip()
    run_command("uv", "venv", "--no-project", "--python", oldest_python, tmp_path / "venv")
    run_command("uv", "pip", "install", "--python", python, "--resolution", "lowest", source)
    packages = json.loads(run_command("uv", "pip", "list", "--python", python, "--format", "json"))
    installed = {package["name"]: package["version"] for package in packages}
    assert set(installed) == {"rubricd", *minimum_versions}
    assert all(installed[name].startswith(minimum) for name, minimum in minimum_versions.items())
    stdout = run_command(
        python, "-c", CLIENT_SCRIPT, service.address, cwd=tmp_path, env=build_environment()
    )
    assert stdout.split() == ["[2.0]", "1.0"]
