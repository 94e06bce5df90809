"""One table of scenarios, which every language runs against real workers, with Python's results."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache

import pytest

from tests.languages.conftest import TOKEN
from tests.languages.puppet import LANGUAGES
from tests.languages.scenarios.program import Program, Python, comparable
from tests.languages.scenarios.stage import Replicas, Stage

SCENARIOS = [
    "pytorch_model",
    "tensorflow_model",
    "tflite_model",
    "caffe_net",
    "plain_numbers",
    "conversions",
    "protected_files",
    "fit",
    "optimizer_options",
    "stash_guard",
    "closed_fake_mode",
    "streams_and_events",
    "node_subsets",
    "caffe_message",
    "versions",
    "sequence",
    "replica_dies",
    "tasks",
    "hub",
    "picture_data_set",
    "table_job",
    "stopped_job",
    "interrupted_watch",
    "restart",
    "lost_reply",
    "timed_out_call",
]


@pytest.fixture(scope="session")
def run(served, hub, files, tmp_path_factory):
    """A scenario's result in a language. Programs and replicas start when first needed."""
    with ExitStack() as started:

        @cache
        def replicas():
            return started.enter_context(closing(Replicas(tmp_path_factory.mktemp("store"), files)))

        @cache
        def program(language):
            made = Python() if language == "python" else Program(language, TOKEN)
            return started.enter_context(closing(made))

        @cache
        def run(scenario, language):
            runner, out = program(language), tmp_path_factory.mktemp(scenario)
            with Stage(served, replicas, hub, files) as stage:
                getattr(stage, f"for_{scenario}", lambda: None)()
                setup = {"scenario": scenario, "files": files, "out": out, "name": stage.name}
                return comparable(runner.run(setup | stage.addresses, stage.ask))

        run.replicas = replicas
        yield run


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_it_gets_pythons_results(run, language, scenario):
    assert run(scenario, language) == run(scenario, "python")


@pytest.fixture(scope="session")
def long_calls(run, request):
    """It is all waiting, so the languages that are being tested do it together."""
    tests = [each for each in request.session.items if "long_calls" in each.fixturenames]
    wanted = ["python", *(each.callspec.params["language"] for each in tests)]
    run.replicas()
    with ThreadPoolExecutor(len(LANGUAGES) + 1) as threads:
        return {language: threads.submit(run, "long_call", language) for language in wanted}


def test_a_call_outlasts_its_connections_age(run, long_calls, language):
    expected = run("tflite_model", "python")["output"]
    assert long_calls[language].result() == long_calls["python"].result() == expected


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_python_itself_gets_through(run, scenario):
    assert run(scenario, "python")
