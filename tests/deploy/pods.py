"""Run a manifest's pods as plain processes, with its commands, variables, volumes and user.

Three things are translated. Each pod gets its own loopback address, a Service's name becomes the
address of its pod, and a mount path becomes a temporary directory. The test fails if a pod refers
to a Service that the network policies block.
"""

import contextlib
import os
import random
import re
import socket
import tempfile
import urllib.request
from pathlib import Path

from tests.harness import Process, wait_until

# A container does not inherit the host's variables. These are the defaults, in seconds.
DEFAULT_HUB_TIMEOUTS = {"HF_HUB_ETAG_TIMEOUT": "10", "HF_HUB_DOWNLOAD_TIMEOUT": "10"}


class Cluster:
    def __init__(self, manifests, directory, bin_directory, hub):
        self.manifests = manifests
        self.bin_directory = bin_directory
        self.directory = directory
        self.hub = hub
        # The HOST:PORT of each workload that a test server replaces.
        self.substitute_addresses = {}
        subnet = "127.{}.{}".format(*random.SystemRandom().sample(range(1, 255), 2))
        self.ips = {name: f"{subnet}.{n}" for n, name in enumerate(manifests.pods, 1)}

    def resolve_address(self, source, service, port):
        target = self.manifests.resolve_service(service, port)
        assert self.manifests.is_connection_allowed(source, target, port), (
            f"{source} cannot reach {target}"
        )
        return self.substitute_addresses.get(target, f"{self.ips[target]}:{port}")


class Pod:
    def __init__(self, cluster, name, ip=None):
        self.ip = ip or cluster.ips[name]
        self._cluster, self._name = cluster, name
        self._spec = cluster.manifests.pods[name]["spec"]
        [self.container] = self._spec["containers"]
        self._user = self._spec["securityContext"]["runAsUser"]
        self._volumes = Path(tempfile.mkdtemp(dir=cluster.directory))
        self._volumes.chmod(0o755)
        for volume in self._spec["volumes"]:
            self._create_volume(volume)

    def initialize(self):
        for container in self._spec.get("initContainers", []):
            with self._create_process(container, HF_ENDPOINT=self._cluster.hub.url) as process:
                assert process.popen.wait() == 0, process.log
        return self

    @contextlib.contextmanager
    def run(self, probe="readinessProbe", **env_overrides):
        """Yield the process once `probe` passes. `env_overrides` sets environment variables."""
        self.initialize()
        with self._create_process(self.container, **env_overrides) as process:

            def is_ready():
                assert process.popen.poll() is None
                return self.is_probe_passing(probe)

            wait_until(is_ready, 120)
            yield process

    def is_probe_passing(self, probe):
        probe = self.container[probe]
        action = probe.get("httpGet") or probe["tcpSocket"]
        ports = {entry["name"]: entry["containerPort"] for entry in self.container["ports"]}
        port = ports[action["port"]]
        try:
            if "path" in action:
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                opener.open(f"http://{self.ip}:{port}{action['path']}", timeout=20).close()
            else:
                socket.create_connection((self.ip, port), timeout=20).close()
        except OSError:
            return False
        return True

    def get_command(self):
        return self._build_command(self.container)

    def _build_command(self, container):
        return [
            self._translate_to_host(container, argument)
            for argument in self._cluster.manifests.get_command(container)
        ]

    def _create_volume(self, volume):
        directory = self._volumes / volume["name"]
        directory.mkdir()
        directory.chmod(0o755)
        if secret := volume.get("secret"):
            files = self._cluster.manifests.get_objects("Secret")[secret["secretName"]][
                "stringData"
            ]
            for name, text in files.items():
                (directory / name).write_text(text)
                (directory / name).chmod(secret["defaultMode"])
                if os.geteuid() == 0:
                    os.chown(directory / name, 0, self._spec["securityContext"].get("fsGroup", 0))
        elif os.geteuid() == 0:
            os.chown(directory, self._user, 0)

    def _create_process(self, container, **env_overrides):
        variables = {"TMPDIR": "/tmp"} | self._cluster.manifests.get_environment(container)
        env = {name: self._translate_to_host(container, value) for name, value in variables.items()}
        path = f"{self._cluster.bin_directory}:{os.defpath}"
        env |= DEFAULT_HUB_TIMEOUTS | {"HOME": "/nonexistent", "no_proxy": "*", "PATH": path}
        env |= env_overrides
        program, *args = self._build_command(container)
        command = ["env", "--chdir=/", program]
        if os.geteuid() == 0:
            group = self._spec["securityContext"].get("fsGroup", self._user)
            user = [f"--reuid={self._user}", f"--regid={group}", "--clear-groups"]
            command = ["setpriv", *user, "--no-new-privs", "--bounding-set=-all", *command]
        return Process(*args, env=env, command=command)

    def _translate_to_host(self, container, text):
        for mount in container["volumeMounts"]:
            path = rf"(^|=){mount['mountPath']}(?=/|$)"
            text, count = re.subn(path, rf"\1{self._volumes / mount['name']}", text)
            if count:
                return text

        def replace_address(match):
            return self._cluster.resolve_address(self._name, match[1], int(match[2]))

        return re.sub(r"(rubricd-\w+):(\d+)", replace_address, text.replace("0.0.0.0", self.ip))
