"""Runs the programs that a user would: docker, helm and kubectl."""

import json
import os
import re
import subprocess

import yaml

from tests.support import ROOT, tool

CHART = ROOT / "deploy/helm/outboard"
WORKERS = ("pytorch", "tensorflow", "tflite", "caffe")


def run(program, *arguments, stdin="", env=None, fails=False):
    """Its output. With ``fails``, it must fail, and this is its complaint."""
    done = subprocess.run(
        [tool(str(program)), *map(str, arguments)],
        input=stdin,
        env={**os.environ, **(env or {})},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert bool(done.returncode) == fails, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stderr if fails else done.stdout


def kernel_kills(container):
    """How many of its processes the OOM killer has ended."""
    files = "/sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control"
    return int(re.search(rb"oom_kill (\d+)", container.exec_run(f"cat {files}").output)[1])


def template(values, *flags, release="outboard", **options):
    return run(
        "helm", "template", release, CHART, "-f", "-", *flags, stdin=json.dumps(values), **options
    )


def render(values, *flags, **options):
    """The chart's objects, by kind and name."""
    objects = filter(None, yaml.safe_load_all(template(values, *flags, **options)))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def only(worker, **values):
    """Values for the chart that enable one worker."""
    return {"defaults": {"enabled": False}, "workers": {worker: {"enabled": True, **values}}}
