"""Dates and times as numbers."""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice

ISO = ""
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_DAYS = (
    *(f"%{a}{gap}%{b}{gap}%{year}" for a, b in ("dm", "md") for gap in "/-" for year in "Yy"),
    *("%d.%m.%Y", "%d.%m.%y", "%Y/%m/%d", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y"),
)
_FORMS = [day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S", " %I:%M:%S %p")]
#: A column of dates may hold a few notes, such as "unknown".
_NEARLY_ALL = 0.95
_TRIED = 1000


@lru_cache(1 << 14)
def days(text: str, form: str = ISO) -> float:
    """Since 1970, for a date in this form or in ISO's. NaN for any other text."""
    with suppress(ValueError):
        if _ISO_DATE.match(text):
            time = datetime.fromisoformat(text.upper())
        else:
            time = datetime.strptime(text, form or "%Y-%m-%d")
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp() / 86400
    return math.nan


def examples(form: str) -> str:
    """Of what ``days`` reads."""
    day = datetime(2024, 1, 31, 13, 30, tzinfo=UTC)
    return " or ".join(day.strftime(each) for each in (form, "%Y-%m-%d") if each)


def forms_of(texts: Collection[str]) -> list[str]:
    """Those that read the most of them, if that is nearly all."""
    tried = list(islice(texts, _TRIED))

    def count(form: str, some: list[str]) -> int:
        return sum(not math.isnan(days(text, form)) for text in some)

    if count(ISO, tried) >= _NEARLY_ALL * len(tried):
        return [ISO]
    first = [text for text in tried[:5] if re.search(r"\d\W.*\d\d", text)]
    counts = {form: count(form, tried) for form in _FORMS if count(form, first)}
    least = max([_NEARLY_ALL * len(tried), *counts.values()])
    return [form for form, read in counts.items() if read >= least]
