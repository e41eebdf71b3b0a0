"""Rendered manifests, with a model of Kubernetes' reference resolution and network policies."""

import ipaddress
import json
import os
import re
import subprocess
from dataclasses import dataclass

import pytest
import yaml

from tests.harness import ROOT

HEAVY_MARKS = [pytest.mark.heavy, pytest.mark.timeout(400)]
DEPLOY = ROOT / "deploy"
OVERLAYS = sorted(path.name for path in (DEPLOY / "overlays").iterdir())
NAMESPACE = "rubricd"


def get_tool_path(name):
    path = ROOT / ".peers/kubernetes/bin" / name
    assert path.exists(), f"{name} is missing: run tests/deploy/install.sh"
    return path


def write_revision_overlay(directory, revision):
    """Write an overlay into `directory` that extends `both` and pins every model to `revision`."""
    config_maps = [
        {"name": name, "behavior": "merge", "literals": [f"REVISION={revision}"]}
        for name in ("rubricd-rever", "rubricd-huatuo")
    ]
    base_overlay = os.path.relpath(DEPLOY / "overlays/both", directory)
    kustomization = {"resources": [base_overlay], "configMapGenerator": config_maps}
    (directory / "kustomization.yaml").write_text(json.dumps(kustomization))
    return directory


@dataclass
class ExternalEndpoint:
    """A pod outside the deployment in `namespace` or, if that is None, a host at `ip`."""

    namespace: str | None = None
    ip: str = "10.1.2.3"


class Manifests:
    def __init__(self, overlay, credentials):
        """`overlay` is a directory. `credentials` is the output of `rubricd credentials`."""
        rendered = subprocess.check_output([get_tool_path("kubectl"), "kustomize", overlay])
        self.objects = list(yaml.safe_load_all(rendered))
        for path in (credentials / "kubernetes").iterdir():
            self.objects += yaml.safe_load(path.read_text())["items"]
        self.pods = {
            name: resource["spec"]["template"]
            for name, resource in (
                self.get_objects("Deployment") | self.get_objects("StatefulSet")
            ).items()
        }

    def get_objects(self, kind):
        return {
            resource["metadata"]["name"]: resource
            for resource in self.objects
            if resource["kind"] == kind
        }

    def get_environment(self, container):
        config_maps, secrets, values = self.get_objects("ConfigMap"), self.get_objects("Secret"), {}
        for source in container.get("envFrom", []):
            if "configMapRef" in source:
                values |= config_maps[source["configMapRef"]["name"]]["data"]
            else:
                values |= secrets[source["secretRef"]["name"]]["stringData"]
        for entry in container.get("env", []):
            if "value" in entry:
                values[entry["name"]] = _expand_variables(entry["value"], values)
            elif not (ref := entry["valueFrom"]["secretKeyRef"]).get("optional"):
                values[entry["name"]] = secrets[ref["name"]]["stringData"][ref["key"]]
        return values

    def get_command(self, container):
        values = self.get_environment(container)
        arguments = container.get("command", []) + container.get("args", [])
        return [_expand_variables(argument, values) for argument in arguments]

    def resolve_service(self, service, port):
        """Return the name of the single workload that `service` routes to on `port`."""
        spec = self.get_objects("Service")[service]["spec"]
        [name] = [name for name in self.pods if self._matches_labels(spec["selector"], name)]
        [container] = self.pods[name]["spec"]["containers"]
        [target] = [
            entry.get("targetPort", port) for entry in spec["ports"] if entry["port"] == port
        ]
        assert target == port and port in [entry["containerPort"] for entry in container["ports"]]
        return name

    def is_connection_allowed(self, source, target, port):
        """Whether the policies allow TCP. Each end is a pod name or an `ExternalEndpoint`."""
        return self._is_direction_allowed(
            source, "Egress", target, port
        ) and self._is_direction_allowed(target, "Ingress", source, port)

    def _is_direction_allowed(self, pod, direction, other, port):
        policies = [
            policy["spec"]
            for policy in self.get_objects("NetworkPolicy").values()
            if direction in policy["spec"]["policyTypes"]
            and self._matches_labels(policy["spec"]["podSelector"]["matchLabels"], pod)
        ]
        side = "to" if direction == "Egress" else "from"
        return not policies or any(
            port in [entry["port"] for entry in rule["ports"] if entry.get("protocol") != "UDP"]
            and (
                side not in rule
                or any(self._matches_peer_rule(entry, other) for entry in rule[side])
            )
            for policy in policies
            for rule in policy.get(direction.lower(), [])
        )

    def _matches_peer_rule(self, rule, other):
        is_own_pod = not isinstance(other, ExternalEndpoint)
        [(kind, detail)] = rule.items()
        if kind == "podSelector":
            return self._matches_labels(detail["matchLabels"], other)
        if kind == "namespaceSelector":
            namespace = NAMESPACE if is_own_pod else other.namespace
            labels = {"kubernetes.io/metadata.name": namespace}
            return bool(namespace) and detail.get("matchLabels", {}).items() <= labels.items()
        ip = ipaddress.ip_address((ExternalEndpoint() if is_own_pod else other).ip)
        blocks = [ip in ipaddress.ip_network(cidr) for cidr in [detail["cidr"], *detail["except"]]]
        return blocks[0] and not any(blocks[1:])

    def _matches_labels(self, labels, pod):
        is_own_pod = not isinstance(pod, ExternalEndpoint)
        return is_own_pod and labels.items() <= self.pods[pod]["metadata"]["labels"].items()


def _expand_variables(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)
