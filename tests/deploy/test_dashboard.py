"""Every query of the Grafana dashboard, asked of a real Prometheus that scrapes a real worker."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from urllib.parse import urlencode
from urllib.request import urlopen

import numpy as np
import pytest

from tests.deploy.programs import CHART
from tests.support import Served, eventually, fails, tool
from tests.tflite.corpus import model_path

DASHBOARD = json.loads((CHART / "dashboard.json").read_text())
TARGETS = {
    f"{panel['title']} {target['refId']}": target
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}
VARIABLES = {"$job": "outboard", "$worker": "tflite", "$__rate_interval": "10m", "$__range": "1h"}


@pytest.fixture(scope="module")
def query(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    (models := folder / "models").mkdir()
    shutil.copyfile(model_path("hello_world_float"), models / "sine.tflite")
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
        worker = Served("tflite", "--metrics-listen=127.0.0.1:0", "--models", models)
        cleanup.callback(worker.stop)
        ob = cleanup.enter_context(worker.connect())
        ob.tflite.published("sine").run(np.float32([[1]]))
        with fails("INVALID_MODEL"):
            ob.tflite.load(b"not a model")

        target = re.search(r"http://(\S+)/metrics", worker.log)[1]
        job = {"job_name": "outboard", "static_configs": [{"targets": [target]}]}
        configuration = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
        (folder / "prometheus.yml").write_text(json.dumps(configuration))
        command = [tool("prometheus"), f"--web.listen-address={address}", "--log.level=warn"]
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
    assert exported - shown == {"outboard_call_seconds_count", "outboard_call_seconds_sum"}
