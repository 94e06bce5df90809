"""Folders of pictures, and .npz files."""

import io
import zipfile

import numpy as np
import pytest
from PIL import Image

from outboard_workers.datasets.runtime.formats import arrays
from outboard_workers.datasets.runtime.reader import Reader
from tests.support import fails


def picture(shade, kind="PNG"):
    Image.new("RGB", (8, 8), (shade, 0, 0)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def npz(*unnamed, **named):
    np.savez_compressed(file := io.BytesIO(), *unnamed, **named)
    return file.getvalue()


PETS = {"dog/1.png": picture(1), "cat/old/2.JPG": picture(2, "JPEG"), "cat/3": picture(3, "WEBP")}
CLUTTER = {"__MACOSX/dog/._1.png": "x", ".DS_Store": "x", "dog/Thumbs.db": "x", "cat/": ""}


def test_pictures_are_labelled_by_their_folders(parsed):
    data = parsed(zipped(PETS))
    assert (data.kind, data.classes, data.class_rows) == ("pictures", ["cat", "dog"], [2, 1])
    assert data.read(np.array([2, 0]))["image"].tolist() == [PETS["dog/1.png"], PETS["cat/3"]]
    assert data.class_indices(np.arange(3)).tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    "files",
    [
        PETS | CLUTTER,
        dict(reversed(PETS.items())),
        {f"pets/2024/{name}": content for name, content in (PETS | CLUTTER).items()},
        {name.replace("/", "\\"): content for name, content in PETS.items()},
    ],
)
def test_how_a_folder_was_zipped_makes_no_difference(parsed, files):
    data = parsed(zipped(files))
    assert (data.files, data.warnings) == (parsed(zipped(PETS)).files, [])


def test_other_files_are_named(parsed):
    data = parsed(zipped(PETS | {"README": "Pets", "cat/notes.txt": "Mine"}))
    assert data.warnings == ["these are not pictures, and not read: 'README', 'cat/notes.txt'"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"cat/a.png": picture(1)[:-30], "dog/b.jpg": b""}, "'cat/a.png' is damaged.*'dog/b.jpg'"),
        (PETS | {"dog/4.gif": picture(4, "GIF")}, "'dog/4.gif' is not a JPEG, PNG or WebP"),
        (PETS | {"5.png": picture(5)}, "in the folder of its class.*'5.png'"),
        ({"all/1.png": picture(1)}, "two classes or more"),
        ({f"{a}/{b}/1.png": picture(1) for a in ("train", "val") for b in "xy"}, "'train', 'val'"),
        ({"a.csv": "", "b.csv": ""}, "no pictures; it holds 'a.csv', 'b.csv'"),
        (PETS | {"../6.png": picture(6)}, "outside its folder"),
    ],
)
def test_a_bad_folder_is_refused_with_the_paths(parsed, files, message):
    with fails("INVALID_DATA", message):
        parsed(zipped(files))


@pytest.mark.parametrize("name", ["cat/1.png", "x.npy", "x.csv"])
def test_a_zip_bomb_is_refused(parsed, name):
    with fails("LIMIT_EXCEEDED", "times its size"):
        parsed(zipped({name: bytes(80 << 20)}))


@pytest.mark.parametrize("memory_limit", [0, 16])
def test_arrays_keep_their_types_and_shapes(parsed, monkeypatch, memory_limit):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 100)
    x = np.random.default_rng(0).normal(size=(7, 2, 3)).astype("float32")
    given = {
        "x": x,
        "fortran": np.asfortranarray(x),
        "big_endian": x.astype(">f8"),
        "words": np.array([["é", "", "abc"]] * 7),
        "Y": np.uint8([3, 0, 0, 3, 3, 3, 9]),
    }
    content = npz(**given, scale=2.5, names=np.array(["a"]), notes=np.array([{}]))
    data = parsed(content)
    assert (len(data), data.label.name, data.classes) == (7, "Y", ["0", "3", "9"])
    assert data.warnings == ["'notes' is not read: it holds objects, dates or records"]
    rows = np.array([6, 0, 1, 1])
    read = Reader(data.folder, memory_limit).read_columns(rows, [*given, "scale"])
    assert (read["scale"].shape, read.pop("scale")) == ((), 2.5)
    assert read.pop("words").tolist() == [["é".encode(), b"", b"abc"]] * 4
    for name, values in read.items():
        np.testing.assert_array_equal(values, given[name][rows])
        assert values.dtype.name == given[name].dtype.name


def test_the_label_of_arrays(parsed):
    x, y = np.zeros((3, 2)), np.float32([0.5, 1, 2])
    assert parsed(npz(x, y)).label.name == "arr_1"
    assert parsed(npz(x=x, price=y)).label is None
    data = parsed(npz(x=x, price=y, id=y), label="Price", ignore=["id"])
    assert (list(data.columns), data.classes, data["price"]) == (["x", "price"], [], [0.5, 1, 2])
    with fails("INVALID_DATA", r"one number of examples.*'x' is \[3, 2\], 'y' is \[2\]"):
        parsed(npz(x=x, y=y[:2]))
    with fails("INVALID_DATA", "'y' holds a NaN or an infinity in row 1"):
        parsed(npz(x=x, y=[0, np.nan, 1]))
    with fails("INVALID_DATA", "the archive cannot be read"):
        parsed(npz(x=x, y=y)[:-40])
    with fails("INVALID_ARGUMENT", "a .npz file has no use for text="):
        parsed(npz(x=x, y=y), text="x")


def test_truth_values_of_one_class(parsed):
    np.savez(file := io.BytesIO(), x=np.zeros(2), y=np.ones(2, bool))
    data = parsed(file.getvalue())
    assert (data.classes, data.class_indices(np.arange(2)).tolist()) == (["1"], [0, 0])
