"""Every code sample in the manual runs, and every link leads somewhere."""

import re

import pytest

from tests.manual.pages import PAGES, PATHS, blocks, write_files
from tests.manual.props import SETTINGS
from tests.manual.reader import Reader
from tests.support import ROOT

#: Pages whose samples need other tools, and the tests that run them.
ELSEWHERE = {
    "CONTRIBUTING.md": "tests/manual/test_extending.py",
    "caffe-layers.md": "tests/manual/test_extending.py",
    "caffe-to-tflite.md": "tests/manual/test_guides.py",
    "detector.md": "tests/manual/test_guides.py",
    "tune-text.md": "tests/manual/test_guides.py",
    "tune-pictures.md": "tests/manual/test_guides.py",
    "containers.md": "tests/deploy/test_manual.py",
    "deploy-compose.md": "tests/deploy/test_manual.py",
    "kubernetes.md": "tests/deploy/test_manual.py",
    "deploy-kubernetes.md": "tests/deploy/test_manual.py",
    "from-go.md": "tests/languages/test_packages.py",
    "go.md": "tests/languages/test_go.py",
    "from-java.md": "tests/languages/test_packages.py",
    "java.md": "tests/languages/test_java_docs.py",
    "javacpp.md": "tests/languages/test_java_docs.py",
    "from-node.md": "tests/languages/test_packages.py",
    "node.md": "tests/languages/test_node.py",
    "grpcurl.md": "tests/languages/test_docs.py",
}
#: Blocks that show an output or a picture.
SHOWN = ("text", "json")


def samples(page):
    """Those that call make are CI's own steps."""
    runnable = (block for block in blocks(page) if block.language not in SHOWN and not block.file)
    return [block for block in runnable if not re.match(r"(\w+=\S+ )*make ", block.text)]


@pytest.mark.parametrize("page", [p for p in PAGES if p not in ELSEWHERE and samples(p)])
def test_the_samples_run(page, ob, cli_workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(page, tmp_path)
    with Reader(page, ob) as reader:
        if PAGES[page].parent.name != "reference":
            reader.names.clear()  # It has to import and connect for itself.
        if page in SETTINGS:
            reader.names |= SETTINGS[page](ob)
        for block in samples(page):
            getattr(reader, block.language)(block.text)


@pytest.mark.parametrize(("page", "tests"), ELSEWHERE.items())
def test_the_other_pages_have_tests_of_their_own(page, tests):
    assert f'"{page}"' in (ROOT / tests).read_text()


def anchors(path):
    headings = re.findall(r"^#+ (.+)$", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "path",
    [*PAGES.values(), *ROOT.glob("docs/reference/rpc/*.md")],
    ids=lambda p: str(p.relative_to(ROOT)),
)
def test_links_lead_somewhere(path):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", path.read_text(), flags=re.DOTALL)
    for file, anchor in set(re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)):
        assert (target := path.parent / file if file else path).exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\(([\w/-]+\.md)", PAGES["README.md"].read_text())
    assert not {*PATHS} - {ROOT / each for each in ("README.md", *linked)}


def test_no_two_pages_have_one_name():
    """The tests know a page by its name alone."""
    assert len(PAGES) == len(PATHS)
