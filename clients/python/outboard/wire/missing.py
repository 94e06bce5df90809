"""How programs and people write that a cell has no value, in lower case."""

_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")

MISSING = frozenset(["", "na", "n/a", "nan", "null", "<na>", "\\n", "?", *_SPREADSHEET_ERRORS])
#: Among numbers only. In a column of text, each could be a category.
MISSING_NUMBER = frozenset(["none", "nil", "n.a.", ".", "-", "--", "\u2013", "\u2014"])
