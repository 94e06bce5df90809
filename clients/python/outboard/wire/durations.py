"""Measured times as people read them."""


def format_milliseconds(seconds: float) -> str:
    """To three digits, or to the millisecond from 100."""
    milliseconds = seconds * 1000
    return f"{milliseconds:.3g} ms" if milliseconds < 100 else f"{milliseconds:,.0f} ms"
