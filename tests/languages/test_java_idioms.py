"""What the table of scenarios cannot ask of every language: Java's arrays, futures and builders."""

import os
import subprocess

from tests.languages.puppet import program

REFUSED = "INVALID_ARGUMENT"
EXPECTED = {
    "nested": "INT32[2, 3, 4]",
    "scalar": "FLOAT32[]",
    "lists of rows": "INT64[2, 2]",
    "widened": "[1.0, 2.5, 1.099511627776E12]",
    "mixed rows": "[0, 2, 3, 4]",
    "pictures": "STRING[2]",
    "no texts": "STRING[0]",
    "rows": "[[0.5, -1.0], [2.0, 0.25], [1.5, 0.0], [-0.75, 1.0]]",
    "too deep": REFUSED,
    "too shallow": REFUSED,
    "text and number": REFUSED,
    "null": REFUSED,
    "other class": REFUSED,
    "wrong shape": REFUSED,
    "in order": "[1, 2, 3, 4, 5]",
    "callback": "{output=FLOAT32[2, 3]}",
    "after a cancelled fit": "{output=FLOAT32[2, 3]}",
    "listener": "3",
    "missing": "MODEL_NOT_FOUND",
    "rates": "[0.5, 0.25]",
    "negative": REFUSED,
    "exact type": REFUSED,
    "built": "{output=FLOAT32[2, 3]}",
    "archive": "2",
    "full folder": "mine",
}


def test_java_gives_the_expected_results(variables, files, tmp_path):
    command = [*program("java", "idioms"), files, tmp_path]
    printed = subprocess.check_output(command, env=os.environ | variables, text=True, timeout=200)
    assert dict(line.split(": ", 1) for line in printed.splitlines()) == EXPECTED
