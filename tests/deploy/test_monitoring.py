"""Alerts, dashboards and their provisioning. test_compose_wiring.py tries them on a real job."""

import json
import re
from pathlib import Path

from ruamel.yaml import YAML

from deploy.grafana.generate import FOLDER, dashboards
from tests.deploy import chart, compose
from tests.deploy.tools import ROOT, run, tool

load = YAML(typ="safe").load


def test_every_alert_fires_when_it_should_and_has_a_remedy():
    cases = Path(__file__).with_name("alerts.test.yaml")
    run(tool("promtool"), "test", "rules", cases)
    checks = [check for test in load(cases)["tests"] for check in test["alert_rule_test"]]
    (group,) = load(chart.CHART / "files/alerts.yaml")["groups"]
    alerts = {rule["alert"] for rule in group["rules"]}
    assert alerts == {check["alertname"] for check in checks if check.get("exp_alerts")}
    manual = (ROOT / "docs/deploy.md").read_text()
    assert alerts == set(re.findall(r"^\| `(Millrace\w+)`", manual, flags=re.M))


def test_the_charts_copy_of_the_alerts_is_valid(tmp_path):
    objects = chart.render({"monitoring": {"operator": True}})
    (rules,) = chart.of_kind(objects, "PrometheusRule").values()
    (tmp_path / "rules.json").write_text(json.dumps(rules["spec"]))
    assert "SUCCESS" in run(tool("promtool"), "check", "rules", tmp_path / "rules.json").stdout


def test_the_committed_dashboards_are_the_generated_ones():
    committed = {path.name: path.read_text() for path in FOLDER.iterdir()}
    assert committed == dashboards(), "run python -m deploy.grafana.generate"


def test_prometheus_scrapes_every_service_that_compose_can_start():
    (job,) = load(ROOT / "deploy/prometheus/prometheus.yaml")["scrape_configs"]
    ports = {n: s.get("environment", {}).get("MILLRACE_PORT") for n, s in compose.resolve().items()}
    assert set(job["static_configs"][0]["targets"]) == {f"{n}:{p}" for n, p in ports.items() if p}


def test_grafana_is_pointed_at_prometheus_and_at_the_dashboards():
    services = compose.resolve()
    mounts = {each["target"]: Path(each["source"]) for each in services["grafana"]["volumes"]}
    (source,) = load(*mounts["/etc/grafana/provisioning/datasources"].iterdir())["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    (provider,) = load(*mounts["/etc/grafana/provisioning/dashboards"].iterdir())["providers"]
    assert mounts[provider["options"]["path"]] == FOLDER
    home = Path(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (mounts[str(home.parent)] / home.name).is_file()
