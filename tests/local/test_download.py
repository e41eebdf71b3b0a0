"""Downloads from a scripted hub, which closes each connection after one request."""

import pytest

from rubricd import prompts
from rubricd.prompts import rever
from tests.deploy.hub import COMMIT, Hub
from tests.harness import run_rubricd

REPOSITORY = "owner/model"
FILES = {
    "config.json": "{}",
    rever.GENERATOR_FILE: prompts.read_prompt("builtin_rubric"),
    rever.JUDGE_FILE: prompts.read_prompt("builtin_judge"),
}
SCORE = "score", "--instruction", "Download.", "--response", "Downloaded."


@pytest.fixture(params=["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def hub_environment(request, tmp_path):
    """The variables that select the hub, with one timeout set to about 47 years."""
    with Hub({REPOSITORY: FILES}, branch_commit=COMMIT) as hub:
        yield {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": "10",
            "no_proxy": "127.0.0.1",
            request.param: "1500000000",
        }


def test_prompts_download_with_a_very_large_timeout(hub_environment, model):
    flags = "--rubric-url", model.url, "--judge-url", model.url, "--rever-prompts", REPOSITORY
    result = run_rubricd(*SCORE, *flags, env=hub_environment)
    assert result.returncode == 0, result.stderr


@pytest.mark.heavy
def test_the_local_model_downloads_with_a_very_large_timeout(hub_environment, tmp_path):
    result = run_rubricd(*SCORE, "--local", REPOSITORY, env=hub_environment)
    assert "weights in .safetensors files" in result.stderr  # the check after the download
    assert [path.read_text() for path in tmp_path.glob("*/snapshots/*/config.json")] == ["{}"]
