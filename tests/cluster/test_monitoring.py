"""The chart's monitors, alerts and dashboard, against a real Prometheus that scrapes real pods."""

import contextlib
import json
import math
import subprocess

import httpx2
import pytest
import yaml

from tests.cluster.kubectl import PATH
from tests.support.machine import eventually
from tests.support.traffic import Traffic, reachable

PROMETHEUS = "http://127.0.0.1:9090"


@pytest.fixture
def namespace(offered_namespace):
    return offered_namespace


@pytest.fixture
def chart(cluster, tmp_path):
    values = (
        "monitoring.podMonitors=true,monitoring.alerts=true,monitoring.dashboard=true,monitoring.labels.release=ours"
    )
    objects = list(yaml.safe_load_all(cluster.run("helm", "template", "charts/modelserver", "--set", values).stdout))
    [rules] = [item["spec"] for item in objects if item["kind"] == "PrometheusRule"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    return objects


def test_each_alert_passes_promtool_and_fires_only_when_it_should(cluster, chart, tmp_path):
    cases = {
        "Down": ({"model_ready_replicas": "0x30", "model_wanted_replicas": "1x30"}, {"model_wanted_replicas": "0x30"}),
        "Degraded": ({"model_degraded": "1x30"}, {"model_degraded": "1x9 0x20"}),
        "EngineRestarting": ({"engine_restarts_total": "0+1x30"}, {"engine_restarts_total": "0x9 1x20"}),
        "Queueing": ({"requests_waiting": "9x30", "requests_running": "4x30"}, {"requests_waiting": "2x30"}),
        "LosingAnswers": ({"gateway_streams_cut_total": "0x15 1x15"}, {"gateway_streams_cut_total": "1x30"}),
        "OperatorAbsent": ({"operator_leader": "0x30"}, {"operator_leader": "1x30"}),
    }
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": f'modelserver_{name}{{model="a"}}', "values": values} for name, values in series.items()
            ],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="ModelServer{alert}", alertstate="firing"}}) or vector(0)',
                    "eval_time": "20m",
                    "exp_samples": [{"labels": "{}", "value": fires}],
                }
            ],
        }
        for alert, (bad, mended) in cases.items()
        for series, fires in ((bad, 1), (bad | mended, 0))
    ]
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    assert f"{len(cases)} rules found" in cluster.run("promtool", "check", "rules", tmp_path / "rules.yaml").stdout
    cluster.run("promtool", "test", "rules", tmp_path / "tests.yaml")


def scrape_config(cluster, monitor):
    """The pods and ports that a PodMonitor selects. Debian's Prometheus cannot look for them itself."""
    [rule], [endpoint] = monitor["spec"]["selector"]["matchExpressions"], monitor["spec"]["podMetricsEndpoints"]
    selector = rule["key"] + f" in ({','.join(rule.get('values', ()))})" * (rule["operator"] == "In")
    targets = [
        f"{pod['status']['podIP']}:{port['containerPort']}"
        for pod in cluster.get("pods", "--all-namespaces", "-l", selector)["items"]
        for port in pod["spec"]["containers"][0].get("ports", ())
        if port["name"] == endpoint["port"] and "podIP" in pod["status"] and "deletionTimestamp" not in pod["metadata"]
    ]
    return {"job_name": monitor["metadata"]["name"], "static_configs": [{"targets": targets}]}


def test_every_query_of_the_dashboard_finds_data(cluster, namespace, deploy, chart, tmp_path):
    def values(query):
        query = query.replace("$model", "default/test").replace("$__rate_interval", "5m")
        with contextlib.suppress(httpx2.ConnectError):
            if (
                reply := cluster.inside(httpx2.get, httpx2.URL(f"{PROMETHEUS}/api/v1/query", params={"query": query}))
            ).status_code != 503:
                found = [float(item["value"][1]) for item in reply.json()["data"]["result"]]
                return [value for value in found if not math.isnan(value)]
        return []

    deploy()
    jobs = [scrape_config(cluster, item) for item in chart if item["kind"] == "PodMonitor"]
    settings = {"global": {"scrape_interval": "2s"}, "scrape_configs": jobs, "rule_files": ["rules.yaml"]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(settings))
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:9090",
    ]
    with cluster.inside(lambda: subprocess.Popen(command, cwd=tmp_path, env={"PATH": PATH})) as prometheus:
        try:
            eventually(lambda: values('modelserver_ready{model="$model"}') == [1], 60, 1)
            gateway = cluster.inside(reachable, cluster.address("modelserver-gateway", "-n", "modelserver-system"))
            cluster.inside(lambda: httpx2.post(f"{cluster.address('test', *namespace)}/made-up-by-a-client"))
            with cluster.inside(Traffic, gateway, 2):
                cluster.engine(*cluster.pod_names("test", *namespace)).kill()
                eventually(lambda: values('modelserver_engine_restarts_total{model="$model"}') == [1], 60, 1)
                [dashboard] = [
                    json.loads(item["data"]["modelserver.json"]) for item in chart if item["kind"] == "ConfigMap"
                ]
                for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
                    eventually(lambda target=target: values(target["expr"]), 30, 1)
            assert values('modelserver_cached_tokens_total{model="$model"}')[0] > 0
            assert values('modelserver_cache_used_tokens{model="$model"}')[0] > 0
            assert (values("sum(modelserver_operator_leader)"), values('{route=~".*made-up.*"}')) == ([1], [])
        finally:
            prometheus.kill()
