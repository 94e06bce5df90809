"""A damaged data file is read whole or refused, and never blamed on the worker."""

import random
import zipfile

import numpy as np
import pytest

from outboard.errors import InvalidArgumentError, InvalidDataError, LimitExceededError
from tests.datasets.conftest import parsed  # noqa: F401
from tests.datasets.test_archives import PETS, npz
from tests.datasets.test_tables import SAVED
from tests.hostile.packing import zipped
from tests.support import SEED, SOAK

TABLES = ("a padded title", "money", "tabs", "UTF-16", "an index", "JSON Lines", "Parquet")
FILES = {
    **{name: SAVED[name] for name in TABLES},
    "pictures": zipped(PETS, zipfile.ZIP_STORED),
    "arrays": npz(x=np.ones((3, 2), order="F"), words=["a", "b", "c"], churned=[0, 1, 1]),
}
PIECES = [b"", *(bytes([each]) for each in b'\n",;\t.-e0%({}\xff'), b"1e999", b"NA", b"churned"]


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file(parsed, name):  # noqa: F811
    rng, whole = random.Random(SEED), FILES[name]
    for _ in range(3000 if SOAK else 150):
        content = bytearray(whole.encode() if isinstance(whole, str) else whole)
        for _ in range(rng.randint(1, 3)):
            at, piece = rng.randrange(len(content)), rng.choice(PIECES)
            content[at : at + rng.choice([len(piece), len(piece), 0, 4])] = piece
        options = {"label": "churned"} if name != "pictures" and rng.random() < 0.8 else {}
        try:
            data = parsed(bytes(content), **options)
        except (InvalidArgumentError, InvalidDataError, LimitExceededError):
            continue
        rows = np.arange(len(data))
        assert {len(each) for each in data.read(rows).values()} == {len(data)}, content
        if data.classes:
            assert np.bincount(data.class_indices(rows)).tolist() == data.class_rows, content
