"""A real Prometheus scrapes a run, and evaluates the dashboard's and the alerts' queries."""

import json
import re
import subprocess
import time
import urllib.parse
import urllib.request

import pytest
import yaml

from tests.deploy.manifests import DEPLOY, HEAVY_MARKS, get_tool_path
from tests.harness import ROOT, Process, Service, build_backend_flags, find_free_port, wait_until
from tests.scripted import Scripted

pytestmark = HEAVY_MARKS

RULES = DEPLOY / "monitoring/alerts.yaml"
[GROUP] = yaml.safe_load(RULES.read_text())["groups"]
ALERTS = {rule["alert"]: rule["expr"] for rule in GROUP["rules"]}
PANELS = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
PAGE = (ROOT / "docs/operations.md").read_text()
QUERIES = [
    *(
        target["expr"].replace("$__rate_interval", "2m")
        for panel in PANELS
        for target in panel["targets"]
    ),
    *re.findall(r"```promql\n(.*?)```", PAGE, re.DOTALL),
]
# From kube-state-metrics, which no test runs. Its docs list this metric as stable.
UNAVAILABLE = "kube_deployment_status_replicas_unavailable"


class Prometheus(Process):
    def __init__(self, targets):
        self._address = f"127.0.0.1:{find_free_port()}"
        super().__init__(
            f"--web.listen-address={self._address}", command=[get_tool_path("prometheus")]
        )
        config = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
            "rule_files": [str(RULES)],
            "scrape_configs": [{"job_name": "rubricd", "static_configs": [{"targets": targets}]}],
        }
        (self.directory / "config").write_text(json.dumps(config))
        self.command += [
            f"--config.file={self.directory}/config",
            f"--storage.tsdb.path={self.directory}/db",
        ]

    def query(self, expression):
        """Return the series whose value is not NaN. Raise if `expression` is invalid."""
        query = urllib.parse.urlencode({"query": expression})
        with urllib.request.urlopen(f"http://{self._address}/api/v1/query?{query}") as reply:
            return [
                series
                for series in json.load(reply)["data"]["result"]
                if series["value"][1] != "NaN"
            ]

    def wait_for_scrapes(self):
        """Wait for a new scrape of both targets. An earlier scrape may cover half of a round."""
        recent_scrape_query = f"up == 1 and timestamp(up) > {time.time()}"
        wait_until(lambda: len(self.query(recent_scrape_query)) == 2, 120)

    def get_alerts(self):
        return {series["metric"]["alertname"] for series in self.query("ALERTS")}


@pytest.fixture(scope="module")
def monitored_service(tmp_path_factory):
    frontend, worker, queue = (f"127.0.0.1:{find_free_port()}" for _ in range(3))
    queue = ["--queue", f"tcp://{queue}"]
    frontend_flags = ["--retry-seconds", 1, "--reward-log", tmp_path_factory.mktemp("rewards")]
    with (
        Scripted() as model,
        Process(
            "worker", *queue, *build_backend_flags(model), "--metrics-listen", worker
        ) as process,
        Service(*queue, "--metrics-listen", frontend, *frontend_flags) as service,
        Prometheus([frontend, worker]) as prometheus,
    ):
        wait_until(lambda: "Server is ready" in prometheus.log, 120)
        prometheus.wait_for_scrapes()
        for round_index in range(2):  # a rate needs a scrape between two changes
            responses = [
                f"{round_index} [[tool]]",
                f"{round_index} [[babble]]",
                *map(str, range(18)),
            ]
            service.client.score(f"Prompt {round_index}", responses)
            prometheus.wait_for_scrapes()
            assert prometheus.query(f"sum(rubricd_results_total) == {20 * (round_index + 1)}")
            assert prometheus.query(f"rubricd_resamples_total == {3 * (round_index + 1)}")
        yield prometheus, service, process


def test_every_dashboard_query_has_data(monitored_service):
    prometheus = monitored_service[0]
    assert [query for query in QUERIES if not prometheus.query(query)] == []


def test_every_query_names_metrics_that_exist(monitored_service):
    prometheus = monitored_service[0]
    for query in [*QUERIES, *ALERTS.values()]:
        prometheus.query(query)
        names = re.findall(r"(?:rubricd|kube)_\w+", query)
        assert names and all(name == UNAVAILABLE or prometheus.query(name) for name in names), query


def test_healthy_run_raises_no_alert_and_worker_loss_does(monitored_service):
    prometheus, service, worker = monitored_service
    wait_until(lambda: not prometheus.get_alerts())  # RubricdDown is pending until the first scrape
    worker.kill()
    [result] = service.client.score("Nobody is left.", ["response"])
    assert result.status == "unavailable"
    wait_until(lambda: prometheus.get_alerts() == {"RubricdNoWorkers", "RubricdResultsFailing"}, 60)


# For each alert, series that raise it and no other. `0+5x60` rises by 5 a minute for an hour.
ALERT_TRIGGERS = {
    "RubricdDown": {"rubricd_slots": "1 stale"},
    "RubricdNoWorkers": {"rubricd_workers": "0+0x60"},
    "RubricdResultsFailing": {'rubricd_results_total{status="deadline"}': "0+1x60"},
    "RubricdManyUnscorable": {'rubricd_results_total{status="unscorable"}': "0+20x60"},
    "RubricdSlow": {
        'rubricd_result_seconds_bucket{le="320.0"}': "0+80x60",
        'rubricd_result_seconds_bucket{le="900.0"}': "0+100x60",
        'rubricd_result_seconds_bucket{le="+Inf"}': "0+100x60",
    },
    "RubricdReplicaDown": {"rubricd_replica_up": "0+0x60"},
    "RubricdPodsUnavailable": {UNAVAILABLE + '{deployment="rubricd-judge"}': "1+0x60"},
    "RubricdWorkersDying": {"rubricd_worker_deaths_total": "0+0x30 1 2 3+0x30"},
    "RubricdStoreFailing": {"rubricd_store_errors_total": "0+5x60"},
    "RubricdRewardLogDropping": {"rubricd_reward_log_dropped_total": "0+0x40 1+0x20"},
    "RubricdRewardLogAtCap": {"rubricd_reward_log_deleted_files_total": "0+0x10 3+0x50"},
}


def check_firing(directory, series, alerts):
    """Assert that exactly `alerts` fire at 45 minutes, given `series` and a healthy run's."""
    healthy_series = {"rubricd_slots": "512+0x60", 'rubricd_results_total{status="ok"}': "0+100x60"}
    test = {
        "interval": "1m",
        "input_series": [
            {"series": name, "values": values} for name, values in (healthy_series | series).items()
        ],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": "45m",
                "exp_samples": [
                    {"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts
                ],
            }
        ],
    }
    (directory / "tests").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    subprocess.run([get_tool_path("promtool"), "test", "rules", directory / "tests"], check=True)


def test_each_alert_fires_for_its_trigger_and_is_documented(tmp_path):
    assert ALERT_TRIGGERS.keys() == ALERTS.keys() == set(re.findall(r"\| `(Rubricd\w+)`", PAGE))
    for name, trigger in ALERT_TRIGGERS.items():
        check_firing(tmp_path, trigger, [name])


@pytest.mark.parametrize(
    ("failures", "fires"),
    [
        pytest.param("1+0x34 stale 1+0x30", False, id="old, with a missed scrape"),
        pytest.param("_x40 1+0x20", True, id="the first"),
        pytest.param("3+0x10 stale _x28 1+0x20", True, id="the first after a restart"),
    ],
)
def test_only_new_failures_raise_an_alert(tmp_path, failures, fires):
    series = {'rubricd_results_total{status="deadline"}': failures}
    check_firing(tmp_path, series, ["RubricdResultsFailing"] if fires else [])


def test_cut_off_rollouts_raise_no_alert(tmp_path):
    series = {'rubricd_results_total{status="unscorable",code="unclosed_thinking"}': "0+50x60"}
    check_firing(tmp_path, series, [])
