"""The documented overlay that mounts rubricd.toml in the workers."""

import os
import re
from pathlib import PurePosixPath

from rubricd.runtime.config_file import read_config_file
from tests.deploy.manifests import DEPLOY, HEAVY_MARKS, ExternalEndpoint, Manifests
from tests.harness import ROOT

pytestmark = HEAVY_MARKS

WORKER = "rubricd-worker"
CONFIG = """[judges.general]
protocol = "checklist"
urls = ["https://models.example/v1"]
prompt_file = "item.txt"
"""


def test_workers_read_the_mounted_file_and_reach_only_public_https(tmp_path, credentials):
    page = (ROOT / "docs/configuration.md").read_text()
    [text] = re.findall(r"```yaml\n(# deploy/overlays/.*?)```", page, re.DOTALL)
    overlay, mount_directory = tmp_path / "overlay", tmp_path / "mount"
    overlay.mkdir(), mount_directory.mkdir()
    (overlay / "kustomization.yaml").write_text(
        text.replace("../..", os.path.relpath(DEPLOY, overlay))
    )
    (overlay / "rubricd.toml").write_text(CONFIG)
    (overlay / "item.txt").write_text("{conversation} {item}")
    manifests = Manifests(overlay, credentials)

    pod = manifests.pods[WORKER]["spec"]
    [container] = pod["containers"]
    assert container["envFrom"].pop() == {
        "secretRef": {"name": "rubricd-api-keys", "optional": True}
    }
    path = PurePosixPath(manifests.get_environment(container)["RUBRICD_CONFIG"])
    [mount] = [m for m in container["volumeMounts"] if m["mountPath"] == str(path.parent)]
    [volume] = [volume for volume in pod["volumes"] if volume["name"] == mount["name"]]
    files = manifests.get_objects("ConfigMap")[volume["configMap"]["name"]]["data"]
    for name, content in files.items():
        (mount_directory / name).write_text(content)
    [judge] = read_config_file(mount_directory / path.name).backends
    assert (judge.name, judge.prompt) == ("general", "{conversation} {item}")

    # Policies are only evaluated here. Nothing connects to these addresses.
    public_host = ExternalEndpoint(ip="203.0.113.7")
    assert manifests.is_connection_allowed(WORKER, public_host, 443)
    assert not manifests.is_connection_allowed(WORKER, public_host, 80)
    assert not manifests.is_connection_allowed(WORKER, ExternalEndpoint("training"), 443)
