"""The dashboard's and the alerts' queries, asked of a Prometheus that scrapes a real worker."""

import json
import re
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import numpy as np
import pytest
import yaml

from outboard.pytorch import layers
from tests.deploy.programs import CHART, run
from tests.support import Served, eventually, fails, tool

DASHBOARD = json.loads((CHART / "dashboard.json").read_text())
TARGETS = {
    f"{panel['title']} {target['refId']}": target
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}
ALERTS = {
    r["alert"]: r for r in yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"][0]["rules"]
}
TOKENS = '[[tokens]]\nname = "shop"\ntoken = "a-secret-of-the-shop"\nrole = "inference"\n'
VARIABLES = {"$job": "outboard", "$worker": "pytorch", "$__rate_interval": "10m", "$__range": "1h"}


@pytest.fixture(scope="module")
def query(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = f"127.0.0.1:{placeholder.getsockname()[1]}"

    def query(expression):
        for name, value in VARIABLES.items():
            expression = expression.replace(name, value)
        with urlopen(f"http://{address}/api/v1/query?{urlencode({'query': expression})}") as reply:
            return [series["metric"] for series in json.load(reply)["data"]["result"]]

    def scraped_twice():
        with suppress(OSError):
            return query("count_over_time(outboard_leases[1h]) >= 2")

    with ExitStack() as cleanup:
        (tokens := folder / "tokens.toml").write_text(TOKENS)
        listeners = ("--metrics-listen=127.0.0.1:0", "--http-listen=127.0.0.1:0")
        worker = Served("pytorch", *listeners, "--tokens", tokens, token="sesame")
        cleanup.callback(worker.stop)
        ob = cleanup.enter_context(worker.connect())
        ob.pytorch.build(1, [layers.Linear(out_features=1)]).publish("line").run(np.float32([[1]]))
        with fails("INVALID_MODEL"):
            ob.pytorch.load(b"not a model")

        target = re.search(r"http://(\S+)/metrics", worker.log)[1]
        job = {"job_name": "outboard", "static_configs": [{"targets": [target]}]}
        configuration = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
        (folder / "prometheus.yml").write_text(json.dumps(configuration))
        command = [tool("prometheus"), f"--web.listen-address={address}", "--log.level=warn"]
        command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        prometheus = cleanup.enter_context(subprocess.Popen(command, cwd=folder))
        cleanup.callback(prometheus.kill)
        eventually(scraped_twice, 120)
        yield query


@pytest.mark.parametrize("name", TARGETS)
def test_a_panel_gets_data_with_the_labels_that_it_names(query, name):
    expression, legend = TARGETS[name]["expr"], TARGETS[name]["legendFormat"]
    found = query(expression)
    assert found
    assert set(re.findall(r"{{(\w+)}}", legend)) <= found[0].keys()
    # A filter such as code!="OK" would also match if there were no such label.
    for metric, filters in re.findall(r"(\w+){(.*?)}", expression):
        assert set(re.findall(r"(\w+)[=!]", filters)) <= query(metric)[0].keys()


def test_the_variables_have_values(query):
    variables = [each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    assert [each["name"] for each in variables] == ["job", "worker"]
    for each in variables:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", each["query"]).groups()
        assert query(series)[0][label] == VARIABLES[f"${each['name']}"]


def test_every_metric_of_the_worker_is_shown(query):
    exported = {series["__name__"] for series in query('{__name__=~"outboard_.+"}')}
    shown = {name for t in TARGETS.values() for name in re.findall(r"outboard_\w+", t["expr"])}
    assert all(re.search("_seconds_(sum|count)$", name) for name in exported - shown)


@pytest.mark.parametrize("name", ALERTS)
def test_an_alert_reads_real_metrics_and_is_quiet_for_a_sound_worker(query, name):
    expression = ALERTS[name]["expr"]
    assert all(map(query, re.findall(r"outboard_\w+(?:{.*?})?", expression)))
    assert not query(expression)


def test_each_alert_fires_on_its_trouble():
    assert f"{len(ALERTS)} rules found" in run("promtool", "check", "rules", CHART / "alerts.yaml")
    cases = Path(__file__).with_name("alert_cases.yaml")
    assert "SUCCESS" in run("promtool", "test", "rules", cases)
    assert set(re.findall(r'alertname="(\w+)"', cases.read_text())) == ALERTS.keys()
