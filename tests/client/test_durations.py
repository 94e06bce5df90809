import pytest

from outboard.wire.durations import format_milliseconds


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0 ms"), (1.234e-5, "0.0123 ms"), (0.09999, "100 ms"), (1.2344, "1,234 ms")],
)
def test_a_time_has_no_exponent(seconds, text):
    assert format_milliseconds(seconds) == text
