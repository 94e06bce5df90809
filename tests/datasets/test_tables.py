"""Tables as people save them give the clean file's bytes, or a message that names the cause."""

import csv
import io
import json
import random
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from outboard_workers.datasets.runtime.formats import cells
from outboard_workers.datasets.runtime.reader import Reader
from tests.support import fails

CLEAN = 'age,spend,plan,churned\n41,1234.5,gold,yes\n,-0.25,"bäsic, old",no\n29,80,,no\n'
COLUMNS = {
    "age": [41, None, 29],
    "spend": [1234.5, -0.25, 80],
    "plan": ["gold", "bäsic, old", None],
    "churned": ["yes", "no", "no"],
}
GERMAN = "age;spend;plan;churned\n41;1.234,5;gold;yes\n;-0,25;bäsic, old;no\n29;80;;no\n"


def parquet(table, **options):
    pq.write_table(pa.table(table), file := io.BytesIO(), **options)
    return file.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return file.getvalue()


def json_lines(leave_out=False):
    rows = (dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True))
    kept = ({k: v for k, v in row.items() if v is not None or not leave_out} for row in rows)
    return "\n".join(map(json.dumps, kept))


SAVED = {
    "a byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "no last newline": CLEAN.strip(),
    "semicolons and decimal commas": GERMAN,
    "tabs": GERMAN.replace(";", "\t"),
    "Excel's sep=": "sep=;\n" + GERMAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "a title": "Customers, all regions\n\n" + CLEAN,
    "a padded title": "Customers;;;\nExported;1,5;;\n;;;\n" + GERMAN,
    "a title that is the label's name": "Churned\n" + CLEAN,
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "an index": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "spaces": CLEAN.replace(",gold,yes", ", gold\u00a0,yes ").replace(",plan", " , plan"),
    "thousands": CLEAN.replace("1234.5", '"1,234.50"'),
    "spaces in numbers": GERMAN.replace("1.234", "1\u202f234"),
    "money": CLEAN.replace("1234.5", '"$1,234.50"').replace("-0.25", "($0.25)"),
    "other spellings of numbers": CLEAN.replace("-0.25", "\u2212.25").replace("80", "+8E1"),
    "NA": CLEAN.replace("\n,", "\nNA,").replace(",,", ",#N/A,"),
    "a dash": CLEAN.replace("\n,", "\n-,").replace(",,", ",null,"),
    "a no-break space": CLEAN.replace(", old", ",\u00a0old"),
    "decomposed letters": CLEAN.replace("ä", "a\u0308"),
    "JSON Lines": json_lines(),
    "JSON Lines that leave keys out": json_lines(leave_out=True),
    "Parquet": parquet(COLUMNS, row_group_size=2),
    "a zip": zipped("export/churn.csv", CLEAN),
}


def test_a_clean_file(parsed):
    data = parsed(CLEAN, label="churned")
    assert (data["age"], data["spend"]) == (COLUMNS["age"], COLUMNS["spend"])
    assert data["plan"] == ["gold", "bäsic, old", ""]
    assert (data.classes, data.class_rows, data.warnings) == (["no", "yes"], [2, 1], [])
    assert data.class_indices(np.array([2, 0])).tolist() == [0, 1]
    assert [column.missing for column in data.columns.values()] == [1, 0, 1, 0]
    assert list(data.read(np.array([0]))) == ["age", "spend", "plan"]


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_gives_the_same_bytes(parsed, form):
    data = parsed(SAVED[form], label="CHURNED ")
    assert data.files == parsed(CLEAN, label="churned").files
    assert bool(data.warnings) == ("title" in form or "index" in form)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,label\n"x\ny",1\n\n2\n', "line 5: it has 1 cells, and the header has 2"),
        ("a,label\n1,x\n1,5,y\n", "line 3: it has 3 cells, .* put quotes"),
        ('a,label\nx,1\n"y,1\nz,0\n', "line 3: a quoted cell is broken"),
        ("a,label\nx,1\nA,label\n", "line 3: it repeats the header"),
        ("a,label\n1,x\n2,\n", "line 3: the empty cell in the column 'label' is no label"),
        ("a,label\n1,0\n2,NA\n", "line 3: 'NA' in the column 'label' is no label"),
        ("a,label\n1,Yes\n2,yes\n", "both 'Yes' and 'yes'"),
        ("a,label\n1,x\n2,x\n3,x\n4O,x\n", "line 5: the column 'a' holds numbers, and '4O'"),
        ("a,label\n1,x\n2,x\n3,x\ninf,x\n", "line 5: .* 'inf' is not one"),
        ("a,label\n1e50,x\n", "line 2: '1e50' in the column 'a' is too large"),
        ('a,label\n7,x\n"1,234",y\n', "line 3: '1,234' .* give decimal="),
        ("a;label\n1.234;y\n", "line 2: '1.234' .* give decimal="),
        ("a;label\n1,5;x\n2.5;y\n", "mixes decimal marks, as in '2.5' .line 3. and '1,5'"),
        ("a,label\n5%,x\n7,y\n", "mixes units"),
        ("a,label\n$5,x\n€7,y\n", "mixes units"),
        ("a,b,a,label\n1,2,3,x\n", "columns 1 and 3 are both called 'a'"),
        ("a,,label\n1,2,x\n", "column 2 has values and no name"),
        ("a,b\n1,2\n", "label= names 'label', which the file lacks; it has 'a', 'b'"),
        ("a,b\nx,y\nz,label\nw,label\n", "label= names 'label', which the file lacks"),
        ("a,label\n", "no rows below its header"),
        ("label\nx\n", "no input"),
        ("\n\n", "no rows"),
        ("", "the file is empty"),
        ("a,label\n1,x\n2,é\n".encode("cp1252"), "line 3: the byte 0xe9 is not text"),
        ("a,label\n1,x\n".encode("utf-16") + b"\0\xd8a\0", "line 3: its UTF-16 is damaged"),
        ('{"a": 1, "label": "x"}\n\n{"a": 2, "lab', "line 3: it is not JSON"),
        ('[{"a": 1, "label": "x"}]', "line 1: .* no list around them"),
        ('// Export\n{"a": 1, "label": "x"}', "line 1: it is not JSON"),
        ('{"a": [1], "label": "x"}', "line 1: 'a' is a list"),
        ('{"a": 1, "a": 2, "label": "x"}', "line 1: .* a key twice"),
        ('{"a": "\\ud800", "label": "x"}', "line 1: 'a' has half of a surrogate"),
        (parquet({"a": [1, 2], "label": ["x", None]}), "row 2: the empty cell"),
        (parquet({"a": [[1]], "label": ["x"]}), "'a' holds list.* name it in ignore="),
        (parquet(COLUMNS)[:-20], "the Parquet file cannot be read"),
        (zipped("xl/workbook.xml", ""), "save the sheet as CSV"),
        ("version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_its_cause(parsed, content, message):
    with fails("INVALID_DATA", message):
        parsed(content, label="label")


@pytest.mark.parametrize(
    ("content", "options", "values"),
    [
        ('a,b\n"1,234",2.5\n', {}, [1234]),
        ("a;b\n1,234;2,5\n", {}, [1.234]),
        ("a;b\n1.234;2,5\n", {}, [1234]),
        ("a,b\n1.234,x\n", {}, [1.234]),
        ("a\tb\n1.234\tx\n", {}, [1.234]),
        ("a;b\n1,234;x\n0,5;x\n", {}, [1.234, 0.5]),
        ("a;b\n1,234;x\n", {"decimal": ","}, [1.234]),
        ("a;b\n1,234;x\n", {"decimal": "."}, [1234]),
        ('a,b\n"12,34,567",x\n1\'000.5,x\n', {}, [1234567, 1000.5]),
        ("a,b\n12.5%,x\n", {}, [0.125]),
        ("a,b\n02134,x\n10001,x\n", {}, ["02134", "10001"]),
        ("a,b\n12345678901234567891,x\n", {}, ["12345678901234567891"]),
        ("a,b\n1,x\n1.0,x\nNA,x\n", {"categories": ["A"]}, ["1", "1.0", "NA"]),
        ("a,b\n-999.0,x\nUnknown,x\n3,x\n", {"missing": ["-999", "unknown"]}, [None, None, 3]),
        ("a,b\nNone,x\n-,x\nN/A,x\n", {}, ["None", "-", ""]),
        ('a\tb\n"so" he said\tx\n5" tall\ty\n', {}, ['"so" he said', '5" tall']),
        ('a\tb\n"one\ttwo\n""three"""\tx\n', {}, ['one\ttwo\n"three"']),
        ('{"b": 1}\n{"a": true}\n{"A": null}', {}, ["", "true", ""]),
        ("a,b,b\nx,1,2\n", {"ignore": ["b"]}, ["x"]),
    ],
)
def test_what_a_column_holds(parsed, content, options, values):
    assert parsed(content, **options)["a"] == values


def test_classes(parsed):
    numbered = parsed("a,Label\n0,10\n0,1.0\n0, 1\n0,2\n")
    assert (numbered.classes, numbered.class_rows) == (["1", "2", "10"], [2, 1, 1])
    assert numbered.class_indices(np.arange(4)).tolist() == [2, 0, 0, 1]
    assert parsed("a,label\n0,a\n0,A\n0,NA\n", categories=["label"]).classes == ["A", "NA", "a"]
    quantity = parsed("a,target\n0,1\n0,2.5\n")
    assert (quantity.classes, quantity["target"]) == ([], [1, 2.5])
    with fails("INVALID_ARGUMENT", "'target' has no classes"):
        quantity.class_indices(np.arange(2))


def test_a_row_of_totals_is_named(parsed):
    (warning,) = parsed("shop,target\nNorth,1\nSouth,2\nTotal,3\n").warnings
    assert warning.startswith("line 4 looks like a row of totals")


def test_a_text_column_is_the_one_input_and_is_kept_as_it_is(parsed):
    content = 'id,id,Body,team\n1,x,"two\r\nlines",a\n2,,NA,b\n3,,007,a\n4,,,a\n'
    data = parsed(content, text="body", label="team")
    assert data.read(np.arange(4))["text"].tolist() == [b"two\nlines", b"NA", b"007", b""]
    assert (data.kind, list(data.columns)) == ("text", ["Body", "team"])
    assert data.warnings == ["the text is empty in 1 of the rows"]


def test_options_that_cannot_hold_are_refused(parsed):
    with fails("INVALID_ARGUMENT", "'age' two roles"):
        parsed(CLEAN, label="age", ignore=["age"])
    with fails("INVALID_ARGUMENT", "decimal= is"):
        parsed(CLEAN, decimal=";")
    with fails("INVALID_DATA", "line 2: '1234.5' .* not a number with decimal=','"):
        parsed(CLEAN, decimal=",")


def test_the_last_rows_have_a_say_in_a_columns_type(parsed, monkeypatch):
    monkeypatch.setattr(cells, "BLOCK_CELLS", 100)
    start = "a,label\n" + "1.500,x\n" * 500
    with fails("INVALID_DATA", "line 502: the column 'a' holds numbers, and 'soon'"):
        parsed(start + "soon,x\n")
    mixed = parsed(start + "soon,x\n" * 500)
    assert mixed["a"][499:501] == ["1.500", "soon"]
    assert mixed.warnings == ["'a' is read as text, not numbers, because of 'soon' (line 502)"]
    assert parsed(start.replace(",", ";") + "2,5;x\n")["a"][-2:] == [1500, 2.5]


@pytest.mark.parametrize("seed", range(6))
def test_random_tables_come_back_as_they_were_written(parsed, monkeypatch, seed):
    rng = random.Random(seed)

    def text():
        return "x" + "".join(rng.choices('ab,;\t|"\n é漢', k=rng.randrange(8))) + "y"

    rows = [[text(), rng.uniform(-1, 1) * 10 ** rng.randint(-9, 9), text(), "k"] for _ in range(99)]
    writer = csv.writer(file := io.StringIO(), delimiter=",;\t"[seed % 3])
    writer.writerows([["a", "b", "c", "label"], *rows])
    whole = parsed(file.getvalue())
    assert [list(row) for row in zip(*(whole[name] for name in whole.columns), strict=True)] == rows
    monkeypatch.setattr(cells, "BLOCK_CELLS", 30)
    assert parsed(file.getvalue()).files == whole.files

    picked = np.array([*rng.choices(range(99), k=20), 4, 5, 6, 98, 0])
    for name, values in Reader(whole.folder, memory_limit=16).read(picked).items():
        assert values.tolist() == whole.read(picked)[name].tolist()
