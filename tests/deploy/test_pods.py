"""Runs the `both` overlay's pods as processes, with scripted model servers and a mock hub."""

import contextlib
import re
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import psycopg
import pytest

from rubricd import Client, ServiceError, prompts
from rubricd.prompts import rever
from tests.deploy import image
from tests.deploy.hub import COMMIT, LATEST_COMMIT, Hub
from tests.deploy.manifests import (
    DEPLOY,
    HEAVY_MARKS,
    ExternalEndpoint,
    Manifests,
    write_revision_overlay,
)
from tests.deploy.pods import DEFAULT_HUB_TIMEOUTS, Cluster, Pod
from tests.faults.postgres import Postgres
from tests.harness import ROOT, Process, wait_until
from tests.scripted import Gate, Scripted, format_tool_call, format_verdict, think

pytestmark = HEAVY_MARKS

ROLES = "generator", "judge", "grader"
MODEL_DIRECTORIES = "rubric-rl", "rubric-sft", "judge-sft"
HUB = {
    "OpenRubrics/ReVeR": {
        rever.GENERATOR_FILE: prompts.read_prompt("builtin_rubric") + "\nFrom the hub.",
        rever.JUDGE_FILE: prompts.read_prompt("builtin_judge") + "\nFrom the hub.",
        rever.REFERENCE_FILE: "",
        **{f"{directory}/config.json": directory for directory in MODEL_DIRECTORIES},
    },
    "FreedomIntelligence/HuatuoGPT-3-Grader-8B": {"config.json": "grader"},
}


@pytest.fixture(scope="module")
def cluster(credentials, tmp_path_factory):
    with tempfile.TemporaryDirectory() as name, Hub(HUB) as hub:
        directory = Path(name)
        directory.chmod(0o755)
        manifests = Manifests(
            write_revision_overlay(tmp_path_factory.mktemp("overlay"), COMMIT), credentials
        )
        yield Cluster(manifests, directory, image.build_environment(directory), hub)


@pytest.fixture(scope="module")
def database(cluster):
    """With the user and database that the image would make from the StatefulSet's variables."""
    [container] = cluster.manifests.pods["rubricd-postgres"]["spec"]["containers"]
    env = cluster.manifests.get_environment(container)
    store = urlsplit(
        cluster.manifests.get_objects("Secret")["rubricd-store"]["stringData"]["RUBRICD_STORE"]
    )
    assert (store.username, store.password) == (env["POSTGRES_USER"], env["POSTGRES_PASSWORD"])
    with Postgres() as server:
        with psycopg.connect(server.url, autocommit=True) as db:
            db.execute(f"CREATE DATABASE {env['POSTGRES_DB']}")
        cluster.substitute_addresses["rubricd-postgres"] = f"127.0.0.1:{urlsplit(server.url).port}"
        with psycopg.connect(server.url, dbname=env["POSTGRES_DB"], autocommit=True) as db:
            yield db


@pytest.fixture(scope="module")
def models(cluster):
    with contextlib.ExitStack() as stack:
        servers = {}
        for role in ROLES:
            [container] = cluster.manifests.pods[f"rubricd-{role}"]["spec"]["containers"]
            key = cluster.manifests.get_environment(container)["VLLM_API_KEY"]
            servers[role] = stack.enter_context(Scripted(api_key=key))
            cluster.substitute_addresses[f"rubricd-{role}"] = urlsplit(servers[role].url).netloc
        stack.enter_context(Pod(cluster, "rubricd-prompts").run())
        yield servers


@pytest.fixture(scope="module")
def running_pods(cluster, database, models):
    """The frontend's and the worker's pod, each with its process."""
    pods = [Pod(cluster, "rubricd-frontend"), Pod(cluster, "rubricd-worker")]
    with contextlib.ExitStack() as stack:
        yield {pod: stack.enter_context(pod.run()) for pod in pods}


@pytest.fixture
def trainer(cluster, running_pods, monkeypatch, tmp_path):
    """A client in another namespace, configured from the Secret rubricd-client."""
    secret = dict(cluster.manifests.get_objects("Secret")["rubricd-client"]["stringData"])
    (tmp_path / "tls.crt").write_text(secret.pop("tls.crt"))
    resolve_address = cluster.resolve_address(ExternalEndpoint("training"), "rubricd", 50051)
    variables = {"RUBRICD_SERVER": resolve_address, "RUBRICD_TLS_CA": str(tmp_path / "tls.crt")}
    for name, value in (secret | variables).items():
        monkeypatch.setenv(name, value)
    with Client() as client:
        wait_until(lambda: sum(bool(backend.slots) for backend in client.info().backends) == 3, 120)
        yield client


@pytest.mark.parametrize(
    ("role", "expected"), [("generator", "rubric-rl"), ("judge", "judge-sft"), ("grader", "grader")]
)
def test_vllm_is_given_the_one_model_that_its_pod_downloads(cluster, role, expected):
    command = Pod(cluster, f"rubricd-{role}").initialize().get_command()
    [model] = [Path(argument) for argument in command if argument.startswith("/")]
    assert [path.read_text() for path in model.parent.glob("*/config.json")] == [expected]
    assert (model / "config.json").exists()
    [name] = [argument for argument in command if argument.startswith("--served-model-name=")]
    assert name.endswith(f"@{COMMIT}")


@pytest.mark.parametrize("revision", [None, "main", COMMIT[:7]])
def test_no_pod_downloads_without_a_full_commit(cluster, credentials, tmp_path, revision):
    overlay = write_revision_overlay(tmp_path, revision) if revision else DEPLOY / "overlays/both"
    other_cluster = Cluster(
        Manifests(overlay, credentials), cluster.directory, cluster.bin_directory, cluster.hub
    )
    for name in *ROLES, "prompts":
        with pytest.raises(AssertionError, match="REVISION must be a full commit hash"):
            Pod(other_cluster, f"rubricd-{name}").initialize()


def test_the_command_in_the_docs_prints_the_latest_commit(cluster):
    [args] = re.findall(r"^uv run hf (.+)", (ROOT / "docs/kubernetes.md").read_text(), re.M)
    env = {
        "HF_ENDPOINT": cluster.hub.url,
        "HF_HOME": str(cluster.directory / "hub"),
        "no_proxy": "*",
    }
    with Process(
        *args.split(), env=env | DEFAULT_HUB_TIMEOUTS, command=[cluster.bin_directory / "hf"]
    ) as hf:
        assert hf.popen.wait() == 0 and LATEST_COMMIT in hf.log


def test_pods_run_without_root_and_pass_their_probes(running_pods):
    for pod, process in running_pods.items():
        assert psutil.Process(process.popen.pid).uids().effective != 0
        assert all(map(pod.is_probe_passing, ["startupProbe", "livenessProbe", "readinessProbe"]))


def test_rever_scores_with_the_hubs_prompts_a_tool_call_and_postgresql(trainer, models, database):
    turns = think(format_tool_call("len(response.split())")), think(format_verdict(1, 1, 50))
    models["judge"].on("three short words", *turns)
    [result] = trainer.score("Write three words.", ["three short words"])
    assert result.score == pytest.approx(2 + 50 / 101)
    [generated] = models["generator"].find("Write three words.")
    first, second = models["judge"].find("three short words")
    assert "From the hub." in generated.text and "From the hub." in first.text
    assert '"result": "3"' in second.messages[-1]["content"]
    [(stored,)] = database.execute("SELECT rubric FROM rubricd_rubrics")
    assert result.rubric_key in stored


def test_huatuo_scores(trainer):
    rubric = [{"criterion": "Is kind.", "points": 3}, {"criterion": "Is brief.", "points": 1}]
    [result] = trainer.score("Help.", ["Gladly. [[scores 1 0]]"], rubric=rubric)
    assert (result.judge, result.score) == ("huatuo", 0.75)


def test_a_wrong_token_is_refused(trainer):
    with Client(token="wrong") as client, pytest.raises(ServiceError, match="refuses the token"):
        client.info()


def test_a_wrong_queue_key_is_refused(cluster, trainer):
    pod = Pod(cluster, "rubricd-worker", ip=cluster.ips["rubricd-worker"] + "0")
    with pod.run("startupProbe", RUBRICD_QUEUE_SECRET_KEY="a" * 40) as unauthorized_worker:
        wait_until(
            lambda: "check that it is up, and the queue keys" in unauthorized_worker.log, 120
        )
        assert "joined" not in unauthorized_worker.log and trainer.info().workers == 1
        assert not pod.is_probe_passing("readinessProbe")


def test_sigterm_fails_readiness_and_drains_in_flight_requests(running_pods, trainer, models):
    """The last test, because it stops the pods."""
    gate = Gate()
    models["judge"].on("in flight", gate)
    with ThreadPoolExecutor() as pool:
        future = pool.submit(trainer.score, "p", ["in flight"], rubric=["Is so. [Hard Rule]"])
        gate.wait(1)
        for pod, process in running_pods.items():
            process.popen.send_signal(signal.SIGTERM)
            wait_until(lambda pod=pod: not pod.is_probe_passing("readinessProbe"))
            assert pod.is_probe_passing("livenessProbe")
        gate.release()
        assert future.result()[0].status == "ok"
    assert [process.popen.wait(60) for process in running_pods.values()] == [0, 0]
