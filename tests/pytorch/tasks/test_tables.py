"""The models that a job builds for a table."""

import csv
import io
import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import numpy as np
import pytest

from outboard.cli.rows import read
from outboard.pytorch.v1.jobs_pb2 import JobSpec
from outboard_workers.pytorch.tasks import table
from tests.datasets.conftest import parsed  # noqa: F401
from tests.support import fails


def as_csv(columns):
    writer = csv.writer(file := io.StringIO())
    writer.writerows([list(columns), *zip(*columns.values(), strict=True)])
    return file.getvalue().encode()


def trained(ob, columns, task="", **given):
    name = f"table-{secrets.token_hex(4)}"
    data = ob.pytorch.dataset(as_csv(columns))
    status = ob.pytorch.submit(name, data=data, task=task, publish=name, **given).wait()
    assert status.state == "succeeded", status
    return ob.pytorch.published(name), status


def test_each_kind_of_column_is_learnt_from_and_ships_in_the_model(ob):
    """Each row's label shows in just one of its columns."""
    rng, count = np.random.default_rng(0), 500
    label, shown = rng.integers(2, size=count), np.arange(count) % 5

    def column(which, no, yes, neither):
        return [(no, yes)[label[n]](n) if shown[n] == which else neither(n) for n in range(count)]

    def day(weekday):
        return lambda n: date(2024, 1, 1) + timedelta(7 * (n % 37) + weekday)

    def note(word):
        return lambda n: f"Call {n}: {word} again"

    columns = {
        "customer_id": rng.permutation(count),
        "spend (€) *": column(0, lambda n: 1e6 + n, lambda n: 3e6 + n, lambda n: 2e6 + n),
        "plan.name": column(1, lambda n: "Basic", lambda n: "gold", lambda n: "plus"),
        "score": column(2, lambda n: 9, lambda n: "", lambda n: 5),
        "since": column(3, day(0), day(5), day(2)),
        "note": column(4, note("happy"), note("angry"), note("asked")),
        "label": np.array(["stays", "leaves"])[label],
    }
    with pytest.warns(UserWarning, match="the columns"):
        model, status = trained(ob, columns, epochs=25)
    assert "'customer_id': they hold identifiers" in status.warnings[0]
    assert "'note' have too many values" in status.warnings[1]
    assert [spec.name for spec in model.info().inputs] == list(columns)[:-1]
    assert [spec.name for spec in model.info().inputs if spec.optional] == ["customer_id"]

    def answers(name, values):
        usual = {"spend (€) *": 2_000_200, "plan.name": "plus", "score": 5.0}
        usual |= {"since": "2024-03-06", "note": "Call 7777: asked again"}
        return model.run({key: [value] * 2 for key, value in usual.items()} | {name: values})

    for name, values in {
        "spend (€) *": np.int64([1_000_000, 3_000_000]),
        "plan.name": [" BASIC", "Gold"],
        "score": np.float32([9, np.nan]),
        "since": ["2024-06-03", "2024-06-08T00:00:00Z"],
        "note": ["Call 9999: happy again", "call: ANGRY again"],
    }.items():
        assert answers(name, values)["label"].tolist() == [b"stays", b"leaves"], name
    assert np.allclose(*answers("plan.name", ["unseen", "N/A"])["scores"])
    assert np.allclose(*answers("customer_id", [1, 2])["scores"])
    assert np.isfinite(answers("spend (€) *", [np.nan, 1e38])["scores"]).all()
    with fails("INVALID_ARGUMENT", "'score' is infinite in row 1"):
        answers("score", [1, np.inf])
    assert answers("score", [9, None])["label"].tolist() == [b"stays", b"leaves"]
    with fails("INVALID_ARGUMENT", "'since' has '8/6/2024' in row 1; write a date as 2024-01-31"):
        answers("since", ["", "8/6/2024"])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_call_means_what_the_same_row_of_the_file_did(ob, tmp_path):
    rows = range(40)
    columns = {
        "id": rows,
        "depth": [[n, -999, "Unknown"][n % 3] for n in rows],
        "plan": [["gold", "basic", "unknown", ""][n % 4] for n in rows],
        "month": [f"{n % 5 + 1:02}" for n in rows],
        "member": [["No", "Yes"][n % 2] for n in rows],
        "since": [date(2024, 1, 1) + timedelta(n) if n else "soon" for n in rows],
        "label": [n % 2 for n in rows],
    }
    name = f"table-{secrets.token_hex(4)}"
    data = ob.pytorch.dataset(as_csv(columns), missing=[-999, "unknown"])
    (job := ob.pytorch.submit(name, data=data, publish=name, epochs=2)).wait()
    assert any("counts as missing, such as 'soon'" in each for each in job.status().warnings)
    job.save(tmp_path / "table.bundle")
    served = ob.pytorch.published(name)
    plain = {
        "depth": [3, np.nan, np.nan],
        "plan": ["gold", "", ""],
        "month": ["03", "05", ""],
        "member": ["Yes", "No", "Yes"],
        "since": ["2024-01-05", "", ""],
    }
    for model in (served, ob.pytorch.load(tmp_path / "table.bundle")):
        wanted = model.run(plain)["scores"]
        for column, values in (
            ("depth", [3, -999, None]),
            ("plan", ["gold", "UNKNOWN", None]),
            ("plan", np.array(["gold", np.nan, None], object)),
            ("month", [3, 5, None]),
            ("month", ["3", "5.0", "NA"]),
            ("member", [True, False, True]),
            ("member", np.int32([1, 0, 1])),
            ("since", [date(2024, 1, 5), "Soon", None]),
            ("since", np.array(["2024-01-05", "NaT", "NaT"], "datetime64[ns]")),
            ("id", [None] * 3),
        ):
            assert model.run(plain | {column: values})["scores"] == pytest.approx(wanted), values
        with fails("INVALID_ARGUMENT", "'since' has 'May' in row 2"):
            model.run(plain | {"since": ["", "", "May"]})

    (tmp_path / "new.csv").write_text("depth,plan,month,member,since\nunknown,,5,no,soon\n")
    info = served.info()
    missing = json.loads(info.properties["missing"])
    called = read([f"{tmp_path}/new.csv"], info.properties["task"], info.inputs, False, missing)
    assert called.run(served.run)["scores"][0] == pytest.approx(wanted[1], abs=1e-6)

    joined = ob.pytorch.publish(
        f"{name}-joined", tmp_path / "table.bundle", max_batch_size=6, max_wait_ms=5000
    )
    with ThreadPoolExecutor() as pool:
        for reply in pool.map(joined.run, [plain | {"id": [7, 8, 9]}] * 2):
            assert reply["scores"] == pytest.approx(wanted, abs=1e-6)
    assert joined.statistics()[0].execution_count == 1


@pytest.mark.large
@pytest.mark.parametrize(("scale", "offset"), [(1e5, 3e6), (1e-6, 0)])
def test_a_regression_answers_in_the_labels_own_units(ob, scale, offset):
    x = np.random.default_rng(0).uniform(0, 100, 100)
    kind = np.arange(100) % 2
    target = offset + scale * (x / 10 + 5 * kind)
    model, _ = trained(ob, {"x": x, "kind": np.array(["a", "b"])[kind], "target": target})
    values = model.run({"x": [20, 80], "kind": ["a", "b"]})["value"]
    assert (values - offset) / scale == pytest.approx([2, 13], abs=0.5)


@pytest.mark.large
def test_a_validation_file_that_shows_less_of_its_columns_types(ob):
    columns = {"age": [1, 2, 3, 4], "grade": ["a", "a", "b", "b"], "label": [*"xxyy"]}
    held_out = as_csv({"LABEL": ["y"], "Grade": [7], "Age": [""]})
    with fails("INVALID_ARGUMENT", "takes 'grade' as text.* categories="):
        trained(ob, columns, validation=ob.pytorch.dataset(held_out))
    validation = ob.pytorch.dataset(held_out, categories="grade")
    assert trained(ob, columns, validation=validation, epochs=1)[1].validation.examples == 1


@pytest.mark.large
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["digits", "breast_cancer"])
def test_within_two_points_of_scikit_learn(ob, name):
    from sklearn import datasets, model_selection, neural_network, pipeline, preprocessing

    data = getattr(datasets, f"load_{name}")()
    x, unseen, y, truth = model_selection.train_test_split(
        data.data, data.target, test_size=0.3, random_state=0, stratify=data.target
    )
    theirs = pipeline.make_pipeline(
        preprocessing.StandardScaler(), neural_network.MLPClassifier(random_state=0)
    )
    names = list(map(str, data.feature_names))
    model, _ = trained(ob, dict(zip(names, x.T, strict=True)) | {"label": y})
    labels = model.run(dict(zip(names, unseen.T, strict=True)))["label"]
    assert np.mean(labels.astype(int) == truth) >= theirs.fit(x, y).score(unseen, truth) - 0.02


def test_only_the_training_rows_shape_the_model(parsed, tmp_path):  # noqa: F811
    def settings(*held_out):
        rows = [f"{n},{'ab'[n % 2]},{n / 2}" for n in range(20)]
        data = parsed("\n".join(["x,kind,target", *rows, *held_out]))
        table.new_task("table-regression", data, np.arange(20)).save(tmp_path)
        return (tmp_path / "table.json").read_text()

    assert settings("1e9,c,1e9", ",c,5") == settings()


@pytest.mark.parametrize("form", ["%m/%d/%Y", "%d/%m/%y", "%d.%m.%Y %H:%M", "%d %b %Y"])
def test_dates_as_spreadsheets_write_them(parsed, form):  # noqa: F811
    def encoded(form, days):
        dates = [f"{date(2024, 1, 1) + timedelta(day):{form}}" for day in range(days)]
        data = parsed(as_csv({"on": dates, "target": range(days), "x": range(days)}))
        task = table.new_task("table-regression", data, None)
        return task.encode(data.read(np.arange(days)))["numbers"].tolist(), task.warnings

    assert encoded(form, 20) == encoded("%Y-%m-%d", 20)
    if "/" in form:
        assert "either the day or the month could come first" in encoded(form, 12)[1][0]


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("classification", "a,label\n1,x\n2,x", "every row has the label 'x'"),
        ("classification", "a,label\n1,0.5\n2,1", "train a regression"),
        ("classification", "a,b\n1,0\n2,1", "has no label"),
        ("regression", "a,label\n1,x\n2,y", "the task is table-classification"),
        ("regression", "a,key,label\n1,k1,3\n1,k2,4", "nothing can be learnt .*'a'.*'key'"),
    ],
)
def test_a_table_that_cannot_teach_is_refused(parsed, task, content, message):  # noqa: F811
    with fails("INVALID_ARGUMENT", message):
        table.new_task(f"table-{task}", parsed(content), None)


@pytest.mark.parametrize("given", [{}, {"epochs": 3, "batch_size": 10, "validation_fraction": 0}])
@pytest.mark.parametrize("rows", [2, 100, 10_000, 10_000_000])
def test_the_rate_reaches_zero_with_the_last_step(rows, given):
    usual = table.defaults(rows, JobSpec(**given))
    held_out = round(rows * given.get("validation_fraction", usual.validation))
    steps = usual.epochs * -(-(rows - held_out) // usual.batch_size)
    assert usual.recipe.scheduler.polynomial.total_iters == steps
