"""The dashboard and the rules in monitoring/, with promtool and with a Prometheus that scrapes a daemon."""

import json
import re
import shutil
import socket as sockets
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode

from programs import MOECTL, ROOT, eventually, run, serving

FOLDER = ROOT / "monitoring"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
RULES = (FOLDER / "rules.yml").read_text()


def expand(query):
    """Does what Grafana does with its variables."""
    return query.replace("$instance", ".*").replace("$model", "tiny").replace("$__rate_interval", "5m")


def free_port():
    with sockets.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def prometheus(folder, metrics_port):
    """Runs the shipped config at a faster pace, and gives a function that calls the HTTP API."""
    config = (FOLDER / "prometheus.yml").read_text().replace("9466", str(metrics_port))
    (folder / "prometheus.yml").write_text(re.sub(r"_interval: \w+", "_interval: 500ms", config))
    shutil.copy(FOLDER / "rules.yml", folder)
    port = free_port()

    def ask(path, **parameters):
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        try:
            connection.request("GET", f"/api/v1/{path}?{urlencode(parameters)}")
        except ConnectionRefusedError:
            return None
        with connection.getresponse() as response:
            assert response.status in (200, 503), response.read()
            return json.load(response)["data"] if response.status == 200 else None

    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data", "--log.level=error"]
    with subprocess.Popen(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]) as server:
        try:
            eventually(lambda: ask("query", query="1"))
            yield ask
        finally:
            server.kill()


def test_promtool_accepts_the_config_and_every_alert_fires_for_its_cause():
    cases = ROOT / "tests/e2e/rules_test.yml"
    run("promtool", "check", "config", FOLDER / "prometheus.yml")
    run("promtool", "test", "rules", cases)
    for page in cases, ROOT / "docs/monitoring.md":
        assert set(re.findall(r"\bMoed[A-Z]\w+", page.read_text())) == set(re.findall(r"alert: (\w+)", RULES))


def test_promtool_accepts_the_dashboards_queries(tmp_path):
    rules = [{"record": f"panel_{i}", "expr": expand(query)} for i, query in enumerate(QUERIES)]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(QUERIES)} rules found" in run("promtool", "check", "rules", tmp_path / "rules.json")


def test_a_real_prometheus_fills_every_panel_and_notices_a_stop(model, socket, tmp_path):
    port = free_port()
    with prometheus(tmp_path, port) as ask:

        def values(query):
            return [float(series["value"][1]) for series in ask("query", query=expand(query))["result"]]

        def has_data(query):
            return any(value == value for value in values(query))  # An empty histogram gives NaN.

        def alerts():
            return {(alert["labels"]["alertname"], alert["state"]) for alert in ask("alerts")["alerts"]}

        with serving(socket, "--model", model, "--metrics", port, "--direct", "cpu", "--recent-ms", 600000):
            eventually(lambda: values("moed_ready") == [1])
            for policy in "always", "never":
                run("env", f"MOED_DIRECT={policy}", MOECTL, "bench", "--tokens", 64, "--seconds", 0.05)
            for query in QUERIES:
                eventually(lambda query=query: has_data(query))

            names = set(ask("label/__name__/values"))
            assert set(re.findall(r"\bmoed_\w+", RULES + json.dumps(DASHBOARD))) <= names
            assert ask("label/model/values") == ["tiny"]
            eventually(lambda: not alerts())
            run(MOECTL, "load", tmp_path / "missing", status=1)
            eventually(lambda: alerts() == {("MoedChangeFailed", "firing")})

        eventually(lambda: ("MoedDown", "pending") in alerts() and values(QUERIES[0]) == [0])
        assert {rule["health"] for group in ask("rules")["groups"] for rule in group["rules"]} == {"ok"}
