"""Go's own tests and runnable examples, which need workers and the scenarios' files."""

import os
import re
import subprocess

from tests.languages.puppet import CLIENTS, built
from tests.manual import pages

EXAMPLES = (CLIENTS / "go/example_test.go").read_text()


def test_its_tests_and_examples_pass(variables, files):
    done = subprocess.run(
        [built("go/.gopath/bin/outboard.test"), "-test.v"],
        cwd=files,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    # An example with no "Output:" comment would only be compiled.
    ran = re.findall(r"--- PASS: (Example\w*)", done.stdout)
    assert ran == re.findall(r"^func (Example\w*)", EXAMPLES, re.MULTILINE)


def test_the_reference_quotes_those_examples():
    samples = pages.blocks("go.md", "go")
    assert samples
    for sample in samples:
        assert " ".join(sample.text.split()) in " ".join(EXAMPLES.split())
