"""Every overlay against a real kube-apiserver that enforces the `restricted` profile."""

import json
import os
import secrets
import subprocess

import pytest

from tests.deploy.manifests import DEPLOY, HEAVY_MARKS, NAMESPACE, Manifests, get_tool_path
from tests.harness import Process, find_free_port, wait_until

pytestmark = HEAVY_MARKS

DRY_RUN = "--dry-run=server"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory, credentials):
    """Runs kubectl on a new API server, in a restricted namespace, with warnings as errors."""
    directory, token = tmp_path_factory.mktemp("apiserver"), secrets.token_hex()
    (directory / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    (directory / "kubeconfig").touch()
    # The API server accepts any key pair, so it reuses the frontend's.
    certificate, key = credentials / "tls.crt", credentials / "tls.key"
    port, etcd_url, etcd_peer_url = (
        find_free_port(),
        *(f"http://127.0.0.1:{find_free_port()}" for _ in range(2)),
    )
    etcd = [
        f"--data-dir={directory}/etcd",
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls={etcd_peer_url}",
    ]
    apiserver = [
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        f"--token-auth-file={directory}/tokens",
        "--anonymous-auth=false",
        "--service-account-issuer=rubricd-tests",
        f"--service-account-key-file={certificate}",
        f"--service-account-signing-key-file={key}",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    connection = [
        f"--kubeconfig={directory}/kubeconfig",
        f"--cache-dir={directory}/cache",
        f"--server=https://127.0.0.1:{port}",
        f"--certificate-authority={certificate}",
        "--tls-server-name=rubricd",
        f"--token={token}",
        f"--namespace={NAMESPACE}",
        "--warnings-as-errors",
    ]

    def run_kubectl(*args, check=True, input=None):
        command = [get_tool_path("kubectl"), *connection, *args]
        process = subprocess.run(command, input=input, capture_output=True, text=True)
        assert not check or process.returncode == 0, process.stderr
        return process

    with Process(*etcd, command=[get_tool_path("etcd")]):
        with Process(*apiserver, command=[get_tool_path("kube-apiserver")]) as server:

            def is_ready():
                assert server.popen.poll() is None
                return run_kubectl("get", "--raw=/readyz", check=False).returncode == 0

            wait_until(is_ready, 180)
            run_kubectl("create", "namespace", NAMESPACE)
            modes = [
                f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")
            ]
            run_kubectl("label", "namespace", NAMESPACE, *modes)
            run_kubectl("create", "serviceaccount", "default")  # normally created by a controller
            yield run_kubectl


def test_the_secrets_are_accepted_once_and_can_be_replaced(kubectl, credentials):
    kubectl("create", "-f", credentials / "kubernetes")
    assert (
        "AlreadyExists" in kubectl("create", "-f", credentials / "kubernetes", check=False).stderr
    )
    kubectl("replace", "-f", credentials / "kubernetes/access.json")


def test_the_overlay_and_its_pods_are_accepted(kubectl, overlay, credentials):
    assert "deployment.apps/rubricd-worker" in kubectl("apply", DRY_RUN, "-k", overlay).stdout
    # The profile only warns about a Deployment. On a Pod, it is enforced.
    pods = []
    for name, template in Manifests(overlay, credentials).pods.items():
        if name == "rubricd-postgres":  # as its StatefulSet would
            claim = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
            template["spec"]["volumes"].append(claim)
        template["metadata"]["name"] = name
        pods.append({"apiVersion": "v1", "kind": "Pod", **template})
    pod_list = json.dumps({"apiVersion": "v1", "kind": "List", "items": pods})
    assert "pod/rubricd-worker" in kubectl("create", DRY_RUN, "-f", "-", input=pod_list).stdout


@pytest.mark.parametrize(
    ("path", "value", "expected_error"),
    [
        ("securityContext/allowPrivilegeEscalation", True, 'violate PodSecurity "restricted'),
        ("livenesProbe", {}, "unknown field"),
    ],
)
def test_invalid_overlay_is_rejected(kubectl, tmp_path, path, value, expected_error):
    change = {"op": "add", "path": f"/spec/template/spec/containers/0/{path}", "value": value}
    target = {"kind": "Deployment", "name": "rubricd-worker"}
    kustomization = {
        "resources": [os.path.relpath(DEPLOY / "overlays/rever", tmp_path)],
        "patches": [{"target": target, "patch": json.dumps([change])}],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(kustomization))
    process = kubectl("apply", DRY_RUN, "-k", tmp_path, check=False)
    assert process.returncode != 0 and expected_error in process.stderr
