"""Keeping users' text inert in a spreadsheet and in a terminal."""

import re

import pandas as pd

_FORMULA = re.compile(r"\s*[-+=@].", re.DOTALL)
_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# Control characters but tab and newline, marks that reorder text, and bytes that were not UTF-8.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _as_text(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def without_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """With an apostrophe before each cell or name that a spreadsheet would run, such as =1+1."""
    safe = table.copy()
    for name, column in table.select_dtypes(exclude=["number", "bool"]).items():
        safe[name] = pd.Series(map(_as_text, column), table.index, dtype=object)
    return safe.rename(columns=_as_text)


def printable(text: str) -> str:
    """With the characters that a terminal would obey spelt out, as Python spells them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
