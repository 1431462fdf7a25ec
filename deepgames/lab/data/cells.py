"""Deciding what a table's cells are: numbers, categories or missing."""

import re
import unicodedata
from collections.abc import Collection

import numpy as np
import pandas as pd

from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data.dataset import Job
from deepgames.lab.data.tasks import FLOAT32_MAX

MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL")
MAX_CATEGORIES = 200

NUMBER = re.compile(r"[-+−]?(?=[.,]?\d)[\d.,]+([eE][-+]?\d+)?")
_WITH_UNIT = r"[-+−(']?\s?[$€£¥]?\s?[-+−]?\d[\d.,\s']*\s?([%$€£¥)-]|[A-Za-z°]{1,3})?"
_QUANTITY = re.compile(rf"{NUMBER.pattern}|{_WITH_UNIT}|\d{{1,4}}[-/.]\d\d?[-/.]\d.*")  # or date
_PLACEHOLDER = re.compile(r"[-–—.*_]+|none|nil|missing|n\.?[ad]\.?|#.*[!?]", re.IGNORECASE)
_FRACTION = re.compile(r"[-+−]?\d*([.,])\d+([eE][-+]?\d+)?", re.ASCII)
_THOUSANDS = {
    ",": re.compile(r"[-+−]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", re.ASCII),
    ".": re.compile(r"[-+−]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?", re.ASCII),
}


def count_numbers(cells: list[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells)


def where(column: pd.Series, wrong: np.ndarray) -> str:
    at = int(np.argmax(wrong))
    place = f"{column.index.name or 'row'} {column.index[at]}"
    return f"{place}, column {column.name!r} has {str(column.iloc[at])!r}"


def as_text(column: pd.Series, config: DataConfig, literal: Collection[str] = ()) -> np.ndarray:
    """Stripped text, with "" where a cell is missing. The number 1.0 reads as "1"."""
    cells = column.to_numpy()
    if pd.api.types.infer_dtype(cells, skipna=False) != "string":
        if any(map(pd.api.types.is_list_like, cells)):
            raise ValueError(f"column {column.name!r} holds lists. List it in data.ignore.")
        suffix = ".0" if cells.dtype.kind == "f" else ""
        cells = column.astype(str).fillna("").str.removesuffix(suffix).to_numpy()
    missing = set(MISSING).difference(literal).union(map(str, config.missing or ()))
    texts = (unicodedata.normalize("NFC", cell.strip()) for cell in cells)
    return np.array(["" if text in missing else text for text in texts], object)


def find_decimal(table: pd.DataFrame, texts: Collection[str], job: Job) -> str:
    """The table's decimal mark, judged from cells in which it could not group thousands."""
    if job.config.decimal:
        return job.config.decimal
    separator, table = job.reading.get("separator"), table.drop(columns=list(texts))
    cells = dict.fromkeys(map(str, table.select_dtypes(exclude="number").to_numpy().ravel()))
    marks = {cell: found[1] for cell in cells if (found := _FRACTION.fullmatch(cell))}
    if sure := [mark for cell, mark in marks.items() if not _THOUSANDS[mark].fullmatch(cell)]:
        return max(".,", key=sure.count)
    if doubt := next((cell for cell in marks if "," in cell or separator == ";"), None):
        raise ValueError(f"{doubt!r} might be thousands or a decimal. Set data.decimal to . or ,")
    return "."


def _plain(text: str, decimal: str, may_group: bool) -> str:
    """A number as Python writes it, or "" if its marks are in the wrong places."""
    group = "," if decimal == "." else "."
    if group in text and not (may_group and _THOUSANDS[group].fullmatch(text)):
        return ""
    return text.replace(group, "").replace(decimal, ".").replace("−", "-")


def as_numbers(
    column: pd.Series, config: DataConfig, decimal: str, *, must: bool
) -> np.ndarray | None:
    """The column as floats, or None if it holds categories. With `must`, it may not."""
    if column.to_numpy().dtype.kind in "iuf":
        numbers = column.to_numpy(float)
    else:
        text = as_text(column, config)
        plain = [_plain(cell, decimal, bool(config.decimal)) for cell in text]
        numbers = pd.to_numeric(plain, errors="coerce").astype(float)
        if (stray := np.isnan(numbers) & (text != "")).any():
            kinds = len(np.unique(numbers[~np.isnan(numbers)]))
            is_sparse = kinds > 1 and all(map(_PLACEHOLDER.fullmatch, text[stray]))
            alike = np.mean([bool(_QUANTITY.fullmatch(cell)) for cell in text if cell])
            if not must and not is_sparse and alike < 0.5 and kinds <= 10:
                return None
            raise ValueError(
                f"{where(column, stray)}, which is not a plain number with the decimal mark "
                f"{decimal!r}. Correct it, set data.decimal or data.separator, or list the text "
                f"in data.missing or the column in data.categorical or data.ignore."
            )
    if config.missing:  # -999 also stands for -999.0
        codes = pd.to_numeric(list(map(str, config.missing)), errors="coerce").astype(float)
        numbers = np.where(np.isin(numbers, codes), np.nan, numbers)
    if (huge := np.abs(numbers) > FLOAT32_MAX).any():
        raise ValueError(f"{where(column, huge)}, which float32 cannot hold. Correct it.")
    return numbers


def require_categories(column: pd.Series, text: np.ndarray, notes: list[str] | None) -> None:
    """Refuse text that looks like an ID, or like one category spelt in two ways.

    With `notes`, the column is an input, and numbers among its categories are suspect too.
    """
    spellings = dict.fromkeys(filter(None, text))
    if len(spellings) > min(MAX_CATEGORIES, max(20, len(text) / 2)):
        raise ValueError(
            f"column {column.name!r} has {len(spellings):,} different texts, like an ID or free "
            f"text. List it in data.ignore, data.categorical or data.numeric."
        )
    numbers = [cell for cell in spellings if NUMBER.fullmatch(cell)]
    if notes is not None and len(numbers) > 20:
        raise ValueError(
            f"column {column.name!r} holds numbers as text. List it in data.numeric or "
            f"data.categorical."
        )
    if notes is not None and numbers:
        notes.append(f"Took {column.name} for categories, though it holds {numbers[0]}.")
    firsts: dict[str, str] = {}
    for cell in spellings:
        first = firsts.setdefault(unicodedata.normalize("NFKC", cell).casefold().rstrip("."), cell)
        if first != cell and len(cell) > 1:
            raise ValueError(
                f"{where(column, text == cell)}, which differs from {first!r} only in case, width "
                f"or a full stop. Spell them alike, or list the column in data.categorical."
            )
