import random
import subprocess
import sys
from contextlib import ExitStack

import pytest

from outboard_examples import make_caffe_net
from tests.faults.sites import Site, Sites
from tests.support import SEED


@pytest.fixture(autouse=True)
def dice():
    print(f"To repeat this test's choices, set OUTBOARD_SEED={SEED}")  # Shown if it fails.
    return random.Random(SEED)


@pytest.fixture
def report(capsys, request):
    """Prints a test's figures, whether or not it passes."""

    def report(**figures):
        with capsys.disabled():
            print(f"\n{request.node.name}:", ", ".join(f"{k}={v}" for k, v in figures.items()))

    return report


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with a small model for each worker that loads one."""
    folder = tmp_path_factory.mktemp("files")
    make_caffe_net.main(folder)
    maker = "outboard_examples.make_tensorflow_models"
    subprocess.run([sys.executable, "-m", maker, folder], check=True, capture_output=True)
    return folder


@pytest.fixture(scope="package")
def sites(files, tmp_path_factory):
    """All four workers, by name. Tests leave them as they found them."""
    with (sites := Sites(files, tmp_path_factory.mktemp("sites"))).stack:
        yield sites


@pytest.fixture
def start_site(files, tmp_path):
    """Starts a worker of the test's own."""
    with ExitStack() as stack:

        def start(name, *flags, **options):
            return stack.enter_context(Site(name, files, tmp_path, *flags, **options))

        yield start
