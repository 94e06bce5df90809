"""The text, pictures and table rows that commands take. tests/hub has them reach real models."""

import codecs
from pathlib import Path

import numpy as np
import pytest

from outboard import Spec
from outboard.cli import rows
from tests.datasets.conftest import parsed  # noqa: F401
from tests.datasets.test_tables import SAVED
from tests.support import fails

TAKES = {
    "embedding": {"text": "string"},
    "rerank": {"query": "string", "text": "string"},
    "image-classification": {"image": "string"},
    "table-classification": {"age": "float32", "Monthly plan": "string"},
}
PEOPLE = {"age": [1041.5, None], "Monthly plan": [b"gold, too", b""]}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def given(task, *arguments, lines=False):
    specs = [Spec(name, dtype, (-1,)) for name, dtype in TAKES[task].items()]
    specs.append(Spec("id", "string", (-1,), optional=True))
    return rows.read(arguments, task, specs, lines)


def sent(*arguments, **options):
    """With None for NaN."""
    arrays = given(*arguments, **options).run(lambda inputs: inputs)
    return {name: [x if x == x else None for x in a.tolist()] for name, a in arrays.items()}


def test_text():
    Path("a.txt").write_bytes(codecs.BOM_UTF8 + b"one\r\n\r\ntwo\r\n")
    Path("hello").touch()
    Path("b.csv").write_text('id,body\n1,"a\nb"\n')
    texts = ("hello", "42", "[sic] é", "text=E=mc2", '["x.txt", "y"]', "a.txt", "text=b.csv:body")
    wanted = ("hello", "42", "[sic] é", "E=mc2", "x.txt", "y", "one\n\ntwo", "a\nb")
    assert sent("embedding", *texts) == {"text": [each.encode() for each in wanted]}
    assert sent("embedding", "a.txt", lines=True) == {"text": [b"one", b"two"]}
    pairs = {"query": [b"q", b"q"], "text": [b"a", b"b"]}
    assert sent("rerank", "q", "a", "b") == sent("rerank", "a", "b", "query=q") == pairs


def test_pictures():
    Path("pets/cats").mkdir(parents=True)
    for name in ("pets/cats/a.JPG", "pets/cats/._a.JPG", "pets/b.png", "pets/notes.txt"):
        Path(name).write_bytes(name.encode() + b"\0")
    wanted = [b"pets/b.png\0", b"pets/cats/a.JPG\0", b"pets/b.png\0"]
    assert sent("image-classification", "pets", "image=pets/b.png") == {"image": wanted}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b'age,Monthly plan,churned\n1041.5,"gold, too",yes\n,,no\n'),
        ("a.csv", b'\xef\xbb\xbfage,Monthly plan\r\n"$1,041.50","gold, too"\r\n\r\nNA,\r\n'),
        ("a.CSV", b"Customers\n;;\nid;MONTHLY PLAN; Age\n1;gold, too;1.041,5\n2;;\n"),
        ("a.tsv", "age\tMonthly plan\n1041,5\tgold, too\n#N/A\t\n".encode("utf-16")),
        ("a.jsonl", b'{"age": 1041.5, "Monthly plan": "gold, too"}\n{"age": null, "id": 2}\n'),
        ("a.json", b'{"age": [1041.5, null], "Monthly plan": ["gold, too", null]}'),
    ],
)
def test_a_table_however_it_was_saved(name, content):
    Path(name).write_bytes(content)
    assert sent("table-classification", name) == PEOPLE


@pytest.mark.parametrize(
    "content",
    [
        *(SAVED[form] for form in SAVED if not form.startswith(("JSON", "Parquet", "a zip"))),
        "age;spend;plan;churned\n1.5;2,5;a;x\n1.250;1,250;b;y\n",
        'age\tspend\tplan\tchurned\n1\t12,34,567\t"so" good\tx\n',
    ],
    ids=lambda content: "",
)
def test_a_file_is_read_as_its_data_set_was(parsed, content):  # noqa: F811
    Path("a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    specs = [Spec("age", "float32", (-1,)), Spec("spend", "float32", (-1,))]
    called = rows.read(["a.csv"], "table-regression", specs, False).run(lambda inputs: inputs)
    stored = parsed(content, label="churned")
    for name in ("age", "spend"):
        np.testing.assert_equal(called[name], np.array(stored[name], "float32"))


def test_values_for_columns_and_the_answers(capsys):
    values = ("age=1041.5", "monthly plan=gold, too", "age=", "Monthly plan=", "id=7")
    assert sent("table-classification", *values) == PEOPLE
    labels, scores = np.array([b"yes", b"no"], object), np.float32([[0.75, 0.25], [0.5, 0.5]])
    outputs = {"label": labels, "score": scores[:, 0], "scores": scores}
    given("table-classification", *values).show(outputs)
    header, _, *shown = map(str.split, capsys.readouterr().out.strip().splitlines())
    assert [header, *shown] == [["Row", "Label", "Score"], ["1", "yes", "0.75"], ["2", "no", "0.5"]]


@pytest.mark.parametrize("text", ["-0.5", "(0.5)", "\u2212.5", "-$0.50", "$-0.5", "-50 %", "-5e-1"])
def test_a_number_as_a_spreadsheet_shows_it(text):
    assert sent("table-classification", f"age={text}", "monthly  plan=")["age"] == [-0.5]


def test_many_rows_go_in_several_calls():
    sizes = []
    texts = given("embedding", *map(str, range(600)))
    echoed = texts.run(lambda inputs: sizes.append(len(inputs["text"])) or inputs)
    assert (sizes, list(map(int, echoed["text"]))) == ([256, 256, 88], list(range(600)))


@pytest.mark.parametrize(
    ("task", "arguments", "content", "message"),
    [
        ("embedding", ["txt=hello"], "", "no input 'txt'"),
        ("embedding", ["reviews.txt"], "", "there is no file reviews.txt"),
        ("embedding", ["a.csv"], "id,body\n1,a\n", "write text=a.csv:COLUMN"),
        ("embedding", ["a.csv"], "id,text\n1,hello, world\n", "line 2: it has 3 cells"),
        ("rerank", ["query=a", "query=b", "c", "d", "e"], "", "different numbers of rows"),
        ("image-classification", ["cat.png"], "", "cannot read cat.png"),
        ("table-classification", ["age=41"], "", r"give the model \['Monthly plan'\]"),
        ("table-classification", ["age=1,234"], "", "takes a number"),
        ("table-classification", ["a.csv"], "age,monthly plan\n1,a\nold,b\n", "line 3: 'age'"),
        ("table-classification", ["a.csv"], "age;monthly plan\n1.234;a\n", "could have a decimal"),
        ("table-classification", ["a.csv"], 'age,monthly plan\n1,"a\n', "line 2: a quoted cell"),
    ],
)
def test_a_mistake_is_named(task, arguments, content, message):
    Path("a.csv").write_text(content)
    with fails("INVALID_ARGUMENT", message):
        given(task, *arguments)
