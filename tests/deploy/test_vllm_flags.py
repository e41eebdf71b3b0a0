"""Each model's command line has the flags of `runtime.engines`, and the real vLLM parses it."""

import json
import os

import pytest

from rubricd.runtime import engines
from tests.contract.vllm import parse_serve_commands
from tests.deploy.manifests import DEPLOY, HEAVY_MARKS, Manifests

pytestmark = HEAVY_MARKS

# What a pod needs, and the launcher does not.
POD_ARGS = ("--host", "0.0.0.0", "--port", "8000", "--shutdown-timeout", "600")
# What each component adds, by role.
COMPONENT_ARGS = {
    "fp8": {"judge": engines.FP8_ARGS, "grader": engines.FP8_ARGS},
    "mtp": {"judge": engines.build_mtp_args(3, "/models/draft-head")},
}


def render_overlay(directory, credentials, overlay, components):
    directory.mkdir()
    root = os.path.relpath(DEPLOY, directory)
    kustomization = {
        "resources": [f"{root}/overlays/{overlay}"],
        "components": [f"{root}/components/{name}" for name in components],
    }
    (directory / "kustomization.yaml").write_text(json.dumps(kustomization))
    return Manifests(directory, credentials)


def parse_flags(args):
    return {name: engines.get_flag_value(args, name) for name, _ in engines.split_flags(args)}


@pytest.mark.parametrize(
    ("overlay", "components"),
    [("both", []), ("both", ["fp8"]), ("rever", ["mtp", "fp8"]), ("huatuo", ["fp8", "mtp"])],
)
def test_the_manifests_match_the_definitions(credentials, tmp_path, overlay, components):
    manifests = render_overlay(tmp_path / "overlay", credentials, overlay, components)
    for engine in engines.list_engines(engines.FAMILIES if overlay == "both" else [overlay]):
        pod = manifests.pods[f"rubricd-{engine.role}"]["spec"]
        assert pod["containers"][0]["image"] == f"vllm/vllm-openai:v{engines.VLLM_VERSION}"
        _, _, model_path, *args = manifests.get_command(pod["containers"][0])
        added = [each for name in components for each in COMPONENT_ARGS[name].get(engine.role, ())]
        name_args = ("--served-model-name", engine.format_served_name("unset", added))
        expected = (*name_args, *engine.card_args, *engines.SERVICE_ARGS, *POD_ARGS, *added)
        assert parse_flags(args) == parse_flags(expected)
        assert model_path.endswith(engine.subdirectory)
        repositories = [engines.REPOSITORIES[engine.family]]
        if "--speculative-config" in added:
            repositories.append(engines.DRAFT_HEAD_REPOSITORY)
        assert [container["args"][0] for container in pod["initContainers"]] == repositories


def test_vllm_accepts_the_flags(credentials, tmp_path):
    manifests = render_overlay(tmp_path / "overlay", credentials, "both", COMPONENT_ARGS)
    commands = [
        manifests.get_command(manifests.pods[f"rubricd-{role}"]["spec"]["containers"][0])
        for role in ("generator", "judge", "grader")
    ]
    generator, judge, grader = parse_serve_commands(commands, tmp_path)
    assert generator["model_tag"] == "/models/rubric-rl" and generator["port"] == 8000
    assert judge["speculative_config"]["model"] == "/models/draft-head"
    assert grader["quantization"] == "fp8"
    assert not grader["reasoning_parser"]  # one could classify the answer as thinking
