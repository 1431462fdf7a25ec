"""Deciding what a table's cells are: numbers, categories or missing. Doubt is refused."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL")
MAX_CATEGORIES = 200

_NUMERIC = re.compile(r"[-+−]?(?=[.,]?\d)[\d.,]+([eE][-+]?\d+)?")
_WITH_UNIT = r"[-+−(']?\s?[$€£¥]?\s?[-+−]?\d[\d.,\s']*\s?([%$€£¥)-]|[A-Za-z°]{1,3})?"
_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}.*"


def looks_numeric(cell: str) -> bool:
    return _NUMERIC.fullmatch(cell) is not None


def _grouped(mark: str) -> str:
    return rf"[-+−]?[1-9]\d{{0,2}}(?:{re.escape(mark)}\d{{3}})+"


def as_text(column: pd.Series, missing: Collection[str]) -> pd.Series:
    """Stripped text, with NaN where a cell is missing. The number 1.0 reads as "1"."""
    text = column.astype(str).str.strip().str.normalize("NFC")
    if column.dtype.kind == "f":
        text = text.str.removesuffix(".0")
    return text.mask(column.isna() | text.isin([*MISSING, *missing]))


def find_decimal(table: pd.DataFrame) -> str:
    """The table's decimal mark, judged from cells in which it could not group thousands."""
    cells = pd.Series(pd.unique(table.select_dtypes(exclude="number").to_numpy().ravel())).astype(
        str
    )
    marked = {m: cells[cells.str.fullmatch(rf"[-+−]?\d*\{m}\d+(?:[eE][-+]?\d+)?")] for m in ".,"}
    sure = {m: found[~found.str.fullmatch(_grouped(m))] for m, found in marked.items()}
    if len(sure["."]) or len(sure[","]):
        return max(sure, key=lambda mark: len(sure[mark]))
    doubtful = [*marked[","], *(marked["."] if table.attrs.get("separator") == ";" else ())]
    if doubtful:
        raise ValueError(
            f"{doubtful[0]!r} might be thousands or a decimal. Set data.decimal to . or ,"
        )
    return "."


def _parse(text: pd.Series, decimal: str, grouping: bool) -> pd.Series:
    group = "," if decimal == "." else "."
    text = text.str.replace("−", "-")
    is_grouped = text.str.fullmatch(rf"{_grouped(group)}(?:\{decimal}\d*)?") & grouping
    text = text.mask(is_grouped, text.str.replace(group, ""))
    text = text.mask(text.str.contains(group, regex=False)).str.replace(decimal, ".")
    return pd.to_numeric(text, errors="coerce").astype(float)


def _where(column: pd.Series, wrong: pd.Series) -> str:
    at = int(np.argmax(wrong.to_numpy()))
    place = f"{column.index.name or 'row'} {column.index[at]}"
    return f"{place}, column {column.name!r} has {str(column.iloc[at])!r}"


def as_numbers(
    column: pd.Series, missing: Collection[str], decimal: str, grouping: bool, *, must: bool = False
) -> pd.Series | None:
    """The column as floats, or None if it holds categories. With `must`, it may not."""
    if column.dtype.kind in "iuf":
        numbers = column.astype(float)
    else:
        text = as_text(column, missing)
        numbers, present = _parse(text, decimal, grouping), text.dropna()
        if (stray := numbers.isna() & text.notna()).any():
            alike = present.str.fullmatch(f"{_NUMERIC.pattern}|{_WITH_UNIT}|{_DATE}").mean()
            if not must and alike < 0.5 and numbers.nunique() <= 10:
                return None
            raise ValueError(
                f"{_where(column, stray)}, which is not a plain number with the decimal mark "
                f"{decimal!r}. Correct it, set data.decimal, or list the text in data.missing or "
                f"the column in data.categorical or data.ignore."
            )
    codes = pd.to_numeric(pd.Series(list(missing), dtype=object), errors="coerce")
    numbers = numbers.mask(numbers.isin(codes))  # -999 also stands for -999.0
    if (huge := numbers.abs() > np.finfo(np.float32).max).any():
        raise ValueError(f"{_where(column, huge)}, which float32 cannot hold. Correct it.")
    return numbers


def as_categories(column: pd.Series, missing: Collection[str], *, asked: bool) -> pd.Series:
    text = as_text(column, missing)
    kinds = text.nunique()
    if not asked and (kinds > MAX_CATEGORIES or kinds > max(20, len(text) / 2)):
        raise ValueError(
            f"column {column.name!r} has {kinds:,} different texts, like an ID or free text. "
            f"List it in data.ignore, or in data.categorical."
        )
    spellings = text.dropna().drop_duplicates()
    bare = spellings.str.normalize("NFKC").str.casefold().str.rstrip(".")
    twins = bare.duplicated() & (spellings.str.len() > 1)
    if not asked and twins.any():
        other = spellings[(bare == bare[twins].iloc[0]).to_numpy()].iloc[0]
        raise ValueError(
            f"{_where(spellings, twins)}, which differs from {other!r} only in case, width "
            f"or a full stop. Spell them alike, or list the column in data.categorical."
        )
    return text
