import os
import re

import pytest

from tests.deploy.manifests import DEPLOY, OVERLAYS
from tests.harness import ROOT, run_rubricd


@pytest.fixture(scope="session")
def credentials(tmp_path_factory):
    directory = tmp_path_factory.mktemp("credentials")
    process = run_rubricd("credentials", directory)
    assert process.returncode == 0, process.stderr
    return directory


@pytest.fixture(scope="session")
def documented_overlay(tmp_path_factory):
    """The overlay that docs/kubernetes.md gives as its example."""
    directory = tmp_path_factory.mktemp("overlay")
    page = (ROOT / "docs/kubernetes.md").read_text()
    [text] = re.findall(r"```yaml\n(# deploy/overlays/.*?)```", page, re.DOTALL)
    (directory / "kustomization.yaml").write_text(
        text.replace("../..", os.path.relpath(DEPLOY, directory))
    )
    return directory


@pytest.fixture(params=[*OVERLAYS, "documented"])
def overlay(request, documented_overlay):
    return (
        documented_overlay if request.param == "documented" else DEPLOY / "overlays" / request.param
    )
