"""Finding the title, the header and the examples among the rows of a text file or a sheet."""

import re
from typing import Any

import pandas as pd

from deepgames.lab.config.data_keys import DataConfig
from deepgames.lab.data.cells import MISSING, NUMBER, count_numbers
from deepgames.lab.data.delimited import SAMPLE, Rows, usual_width

TOP = 20  # rows among which a header is sought; fewer are too few to tell a header by
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)


def _is_title(cells: list[str], width: int) -> bool:
    is_sparse = len(cells) < width or (sum(map(bool, cells)) == 1 and width > 2)
    return is_sparse and not count_numbers(cells)


def _has_header(first: list[str], below: list[list[str]], config: DataConfig) -> bool | None:
    """None if the first row could be either."""
    missing = {*MISSING, *map(str, config.missing or ())}
    by_number, by_text, has_whole = [], [], []
    for index, cell in enumerate(first):
        column = [row[index] for row in below if index < len(row) and row[index] not in missing]
        has_whole.append(any(map(str.isdecimal, column)))
        if cell in missing or not column:
            continue
        if 2 * count_numbers(column[:SAMPLE]) > len(column[:SAMPLE]):
            by_number.append(not NUMBER.fullmatch(cell))
        elif 2 * len(set(column)) <= len(column):
            by_text.append(cell not in column)
    if first == [str(index) for index in range(len(first))]:  # as pandas names columns
        return None if len(first) <= 3 and all(has_whole) else True
    votes = by_number or by_text
    if votes and all(votes):
        return True
    # Columns may be named by numbers, such as years. Then only the text columns show a header.
    if not votes or (by_text and all(by_text)):
        return None
    # A first example may be the only one of its kind in a column, but hardly in most columns.
    return False if sum(votes) <= (0 if by_number else len(votes) // 4) else None


def _find_start(rows: Rows, width: int, config: DataConfig, known: Any) -> tuple[int, bool]:
    """The first line below any title, and whether it is a header."""
    header, filled = config.header, [line for line in rows if any(rows[line])]
    sought = [step["name"] for step in known["columns"] or ()] if known else [config.target or ""]
    names = {name for name in map(str, sought) if name and not NUMBER.fullmatch(name)}
    for line in filled[:TOP] if names and header is not False else ():
        is_whole = len(rows[line]) >= width - 1 > 0 and sum(map(bool, rows[line])) > 1
        if names <= set(rows[line]) and (is_whole or rows[line] == sought):
            return line, True
    first = next((line for line in filled if not _is_title(rows[line], width)), None)
    if first is None:
        raise ValueError("there is no table in it.")
    if header is None and known and known["reading"].get("header") is False and len(rows) < TOP:
        header = False
    if header is None:
        header = _has_header(rows[first], [rows[line] for line in filled if line > first], config)
    if header is None:
        raise ValueError(f"line {first} might be a header or an example. Set data.header.")
    if known and not header:  # a row to predict may be as sparse as a title
        first = min(first, *(line for line in rows if len(rows[line]) == width))
    return first, header


def find_table(rows: Rows, config: DataConfig, notes: list[str], known: Any) -> pd.DataFrame:
    """Every cell as text, indexed by line. With no header, columns are named "0", "1" and so on.

    `known` is a run's preprocessing if the rows are to be predicted, and otherwise None.
    """
    width = usual_width(rows)
    start, header = _find_start(rows, width, config, known)
    if titles := [cells for line, cells in rows.items() if line < start and any(cells)]:
        if any(2 * count_numbers(cells) > width for cells in titles):
            raise ValueError(f"there seem to be examples above line {start}. Set data.skip.")
        notes.append(f"Skipped {len(titles)} line(s) of title above the table.")
    notes.append(f"Line {start} is the {'header' if header else 'first example'}.")
    names = rows[start] if header else [str(index) for index in range(width)]
    below = {line: cells for line, cells in rows.items() if line >= start + header}
    # A row of empty cells is no example, but it needs a prediction to keep the rest in step.
    body = {n: c for n, c in below.items() if any(c) or (known and (len(c) > 1 or width == 1))}
    if len(body) < len(below):
        notes.append(f"Left out {len(below) - len(body):,} blank row(s).")
    if not body:
        raise ValueError("there is a header but no example.")
    for line, cells in body.items():
        if any(cells[len(names) :]) or (any(names[len(cells) :]) and any(cells)):
            raise ValueError(
                f"line {line} has {len(cells)} cells, but the table has {len(names)} columns. "
                f"Mend the line, or set data.separator, data.quotes or data.skip."
            )
    if _TOTAL.fullmatch(next(filter(None, body[max(body)]), "")):
        raise ValueError(f"line {max(body)} looks like a total, not an example. Remove it.")
    names = names + [""] * (width - len(names))
    padded = [(cells + [""] * len(names))[: len(names)] for cells in body.values()]
    table = pd.DataFrame(padded, pd.Index(body, name="line"), names, dtype=object)
    # A separator at the end of every line makes no column. New rows may just lack a value.
    if not header and not known and len(names) > 1 and not any(table.iloc[:, -1]):
        table = table.iloc[:, :-1]
        table.attrs["trailing_separator"] = True
    table.attrs["header"] = header
    return table
