"""Checks that an API server omits: references, secrets by role, drains and network policies."""

import itertools
import re

import pytest

from rubricd.runtime.settings import ProcessSettings
from tests.deploy.manifests import DEPLOY, HEAVY_MARKS, ExternalEndpoint, Manifests

pytestmark = HEAVY_MARKS

FRONTEND, WORKER, POSTGRES = "rubricd-frontend", "rubricd-worker", "rubricd-postgres"
MODELS = ["rubricd-generator", "rubricd-judge", "rubricd-grader", "rubricd-prompts"]


def list_containers(pod):
    return pod["spec"].get("initContainers", []) + pod["spec"]["containers"]


@pytest.fixture(scope="module")
def manifests(credentials):
    return Manifests(DEPLOY / "overlays/both", credentials)


def test_every_reference_resolves_and_every_image_is_pinned(overlay, credentials):
    manifests = Manifests(overlay, credentials)
    for pod in manifests.pods.values():
        assert pod["spec"]["enableServiceLinks"] is False
        for container in list_containers(pod):
            manifests.get_command(container)  # raises for a missing variable, ConfigMap or Secret
            assert container["image"].partition(":")[2] not in ("", "latest")
            assert {"cpu", "memory"} <= container["resources"]["requests"].keys()
    for name, service in manifests.get_objects("Service").items():
        assert manifests.resolve_service(name, service["spec"]["ports"][0]["port"])


def test_only_these_connections_are_allowed(manifests):
    # Policies are only evaluated here. Nothing connects to these addresses.
    external_endpoints = {
        "dns": ExternalEndpoint("kube-system"),
        "another pod": ExternalEndpoint("training"),
        "internet": ExternalEndpoint(ip="203.0.113.7"),
        "link-local": ExternalEndpoint(ip="169.254.1.1"),
    }
    ports = [53, 80, 443, 5432, 5555, 8000, 9090, 50051]
    names = [*manifests.pods, *external_endpoints]
    allowed = {
        (source, target, port)
        for source, target, port in itertools.product(names, names, ports)
        if manifests.pods.keys() & {source, target}
        and manifests.is_connection_allowed(
            external_endpoints.get(source, source), external_endpoints.get(target, target), port
        )
    }
    assert allowed == {
        (WORKER, FRONTEND, 5555),
        (FRONTEND, POSTGRES, 5432),
        *((WORKER, model, 8000) for model in MODELS),
        *((model, "internet", 443) for model in MODELS),
        *((pod, "dns", 53) for pod in manifests.pods),
        *((other, FRONTEND, 50051) for other in external_endpoints),
        *itertools.product(["dns", "another pod"], [FRONTEND, WORKER], [9090]),
    }


def test_each_pod_gets_only_its_own_secrets(manifests):
    secrets = {
        name: resource["stringData"] for name, resource in manifests.get_objects("Secret").items()
    }

    def find_pods_with_secret(secret, key):
        return {
            name
            for name, pod in manifests.pods.items()
            if secrets[secret][key]
            in " ".join(
                value for container in list_containers(pod) for value in get_env_values(container)
            )
        }

    def get_env_values(container):
        return manifests.get_environment(container).values()

    assert find_pods_with_secret(FRONTEND, "RUBRICD_TOKEN") == {FRONTEND}
    assert find_pods_with_secret(FRONTEND, "RUBRICD_QUEUE_SECRET_KEY") == {FRONTEND}
    assert find_pods_with_secret(WORKER, "RUBRICD_QUEUE_SECRET_KEY") == {WORKER}
    assert find_pods_with_secret(POSTGRES, "POSTGRES_PASSWORD") == {FRONTEND, POSTGRES}
    assert find_pods_with_secret("rubricd-vllm", "VLLM_API_KEY") == {WORKER, *MODELS[:3]}


def test_grace_periods_fit_a_drain(manifests):
    for name in FRONTEND, WORKER, *MODELS[:3]:
        spec = manifests.pods[name]["spec"]
        [container] = spec["containers"]
        flags = dict(
            argument.split("=") for argument in manifests.get_command(container) if "=" in argument
        )
        drain = float(flags.get("--shutdown-timeout", ProcessSettings.drain_seconds))
        pre_stop_seconds = (
            container["lifecycle"]["preStop"]["sleep"]["seconds"] if name != WORKER else 0
        )
        assert spec["terminationGracePeriodSeconds"] > pre_stop_seconds + drain


def test_workers_see_every_frontend_and_replica(manifests):
    for name in "rubricd-queue", *MODELS[:3]:
        assert manifests.get_objects("Service")[name]["spec"]["clusterIP"] == "None"


def test_a_worker_needs_no_ready_worker_or_frontend_to_become_ready(manifests):
    assert manifests.get_objects("Service")["rubricd-queue"]["spec"]["publishNotReadyAddresses"]
    assert WORKER not in [
        manifests.resolve_service(name, resource["spec"]["ports"][0]["port"])
        for name, resource in manifests.get_objects("Service").items()
    ]
    worker, judge = (
        manifests.get_objects("Deployment")[name]["spec"] for name in (WORKER, "rubricd-judge")
    )
    assert worker["progressDeadlineSeconds"] >= judge["progressDeadlineSeconds"]


def test_node_drain_keeps_last_model_replica_and_evicts_unready_pods(manifests):
    budgets = {
        name: resource["spec"]
        for name, resource in manifests.get_objects("PodDisruptionBudget").items()
    }
    for name in MODELS[:3]:
        assert (
            budgets[name]["selector"]["matchLabels"] == manifests.pods[name]["metadata"]["labels"]
        )
        assert budgets[name]["minAvailable"] == "50%"
    for name in WORKER, *MODELS[:3]:
        assert budgets[name]["unhealthyPodEvictionPolicy"] == "AlwaysAllow"


def test_the_alert_on_pods_covers_every_deployment(manifests):
    rules = (DEPLOY / "monitoring/alerts.yaml").read_text()
    [pattern] = re.findall(r'deployment=~"(.+?)"', rules)
    assert all(re.fullmatch(pattern, name) for name in manifests.get_objects("Deployment"))


def test_documented_overlay_uses_external_postgres_and_rubric_sft(documented_overlay, credentials):
    manifests = Manifests(documented_overlay, credentials)
    assert POSTGRES not in manifests.pods
    assert manifests.is_connection_allowed(FRONTEND, ExternalEndpoint(), 5432)
    assert not manifests.is_connection_allowed(WORKER, ExternalEndpoint(), 5432)
    download, vllm = map(
        manifests.get_command, list_containers(manifests.pods["rubricd-generator"])
    )
    assert "--include=rubric-sft/*" in download and "/models/rubric-sft" in vllm
    assert re.search(r"--served-model-name=rever-rubric@[0-9a-f]{40} ", " ".join(vllm))
