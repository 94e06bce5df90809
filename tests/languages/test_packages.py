"""Each built package, in a new project outside the checkout, runs its guide's example service."""

import os
import shutil
import subprocess
import textwrap
import zipfile
from contextlib import closing
from http.client import HTTPConnection

from tests.languages import go_proxy
from tests.languages.puppet import CLIENTS, built, java_classpath
from tests.manual import pages
from tests.support import ROOT


def install_node(project):
    built("node/outboard-0.1.0.tgz")
    (service,) = pages.blocks("from-node.md", "ts")
    assert service.text == (CLIENTS / "node/examples/ticket-router.ts").read_text()
    (project / "ticket-router.mts").write_text(service.text)
    (script,) = pages.blocks("from-node.md", "sh")
    quiet = {"npm_config_audit": "false", "npm_config_prefer_offline": "true"}
    commands = script.text.replace("path/to", str(ROOT))
    subprocess.run(["bash", "-ec", commands], cwd=project, env=os.environ | quiet, check=True)
    return ["node", "ticket-router.mjs"]


def install_java(project):
    jar, *dependencies = java_classpath().split(":")
    for kind, member in (("sources", "outboard/Job.java"), ("javadoc", "outboard/Job.html")):
        with zipfile.ZipFile(jar.replace(".jar", f"-{kind}.jar")) as archive:
            assert b"Waits until it has ended" in archive.read(member)
    example = (CLIENTS / "java/examples/TicketRouter.java").read_text()
    (quoted,) = pages.blocks("from-java.md", "java")
    assert textwrap.indent(quoted.text, "    ") in example
    (project / "TicketRouter.java").write_text(example)
    classpath = ":".join([str(shutil.copy(jar, project)), *dependencies])
    return ["java", "-XX:TieredStopAtLevel=1", "-cp", classpath, "TicketRouter.java"]


def install_go(project):
    built("go/outboard-0.1.0.tar.gz")
    (service,) = pages.blocks("from-go.md", "go")
    assert service.text == (CLIENTS / "go/examples/ticketrouter/main.go").read_text()
    (project / "main.go").write_text(service.text)
    (script,) = pages.blocks("from-go.md", "sh")
    commands = script.text.replace("path/to", str(ROOT))
    offline = go_proxy.serve(project / ".go")
    subprocess.run(["bash", "-ec", commands], cwd=project, env=os.environ | offline, check=True)
    return ["./ticketrouter"]


#: Each installs the package, builds the example in the project, and returns its command.
INSTALLERS = {"java": install_java, "node": install_node, "go": install_go}


def answer(port, ticket):
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/", ticket.encode())
        return connection.getresponse().read().decode().strip()


def test_the_example_tunes_and_serves_a_classifier(language, served, variables, files, tmp_path):
    command = INSTALLERS[language](tmp_path)
    # Rows of its own make it this language's own job.
    tickets = (files / "tickets.csv").read_text() + f"hello from {language},billing\n"
    (tmp_path / "tickets.csv").write_text(tickets)
    arguments = [served["pytorch"].address, "tickets.csv", files / "encoder", "0"]
    texts = ["where is my refund", "the parcel is très late"]
    service = subprocess.Popen(
        [*command, *arguments],
        cwd=tmp_path,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        text=True,
    )
    with service, served["pytorch"].connect() as ob:
        try:
            ready = next((line for line in service.stdout if "listening on port" in line), None)
            assert ready, "the service has exited"
            answers = [answer(int(ready.split()[-1]), text) for text in texts]
        finally:
            service.kill()
        version = ob.pytorch.jobs("router-")[-1].published_version
        expected = ob.pytorch.published("router", version).classify(texts)
        assert answers == [each.label for each in expected]
