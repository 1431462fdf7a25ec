"""Splitting a text table's lines into cells, and finding its title, header and examples."""

import csv
import re
import statistics

import clevercsv
import pandas as pd

from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data.cells import MISSING, NUMBER, count_numbers
from deepgames.lab.data.dataset import Job
from deepgames.lab.data.meaning import Known

SAMPLE = 200  # rows looked at to find the separator and the header
_QUOTED = re.compile(r'(?<![^\s;|,])"(?:[^"]|"")*"(?![^\s;|,])')  # a whole cell in quotes
_ALIGNED = re.compile(r" *[-\d.]+ {2,}[-\d.?]")  # numbers that are lined up with spaces
_DECIMAL = re.compile(r"(^|;) *-?[\d.]+,\d+ *(?=;|$)", re.MULTILINE)

Rows = dict[int, list[str]]  # by line number
TOP = 20  # rows among which a header is sought; fewer are too few to tell a header by
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)


def _split(lines: list[str], separator: str, quotes: bool, skip: int = 0) -> Rows:
    if separator == " ":  # aligned columns mix spaces and tabs
        lines = [re.sub(r'("[^"]*")|\t', lambda found: found[1] or " ", line) for line in lines]
    rows, quote = Rows(), '"' if quotes else None
    reader = csv.reader(
        lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True
    )
    try:
        for cells in reader:
            rows[skip + reader.line_num] = [cell.strip() for cell in cells]
    except csv.Error as error:
        line = skip + reader.line_num
        raise ValueError(f"line {line}: {error}. Mend it, or set data.quotes=false.") from error
    return rows


def usual_width(rows: Rows) -> int:
    """The commonest number of cells, and the larger on a tie."""
    widths = [len(cells) for cells in rows.values() if any(cells)]
    return max(statistics.multimode(widths[:SAMPLE]), default=0)


def _fit(sample: list[str], separator: str) -> tuple[float, float]:
    """The shares of rows that are split alike, and of their cells that are numbers."""
    width = usual_width(rows := _split(sample, separator, quotes=False))
    alike = [cells for cells in rows.values() if len(cells) == width > 1 and any(cells)]
    numbers = sum(map(count_numbers, alike)) / (width * len(alike) or 1)
    return len(alike) / (sum(map(any, rows.values())) or 1), numbers


def _find_separator(lines: list[str]) -> str:
    text = _QUOTED.sub("x", "".join(lines[: 2 * SAMPLE]).replace("\0", ""))
    sample = [f"{line}\n" for line in text.split("\n") if line.strip()][:SAMPLE]
    marks = ";|, " if sample and _ALIGNED.match(sample[-1]) else "\t;|, "  # the rarest first
    fits = {mark: fit for mark in marks if (fit := _fit(sample, mark))[0] >= 0.5}
    # Any text has spaces, so they count only if they split more rows alike than the others do.
    rivals = [1 if f"{m} " in text or m == "\t" else fits[m][0] for m in fits if m != " "]
    numeric = {mark for mark, fit in fits.items() if fit[1]}
    if " " in fits and (fits[" "][0] <= max(rivals, default=0) or numeric and " " not in numeric):
        del fits[" "]
    if ";" in fits and "," not in _DECIMAL.sub("", text):
        fits.pop(",", None)  # every comma is a decimal mark
    best = [mark for mark in fits if fits[mark] == max(fits.values())]
    rarest = next(iter(fits), ",")
    # CleverCSV favours many columns, and so the commas in text. It is asked only if there is doubt.
    if best in ([], [rarest]) or (rarest == "\t" and fits[rarest][0] == fits[best[0]][0]):
        return rarest
    dialect = clevercsv.Detector().detect("".join(sample), list(fits), method="consistency")
    if dialect is None or dialect.delimiter != best[0]:
        raise ValueError(f"its lines could be split at any of {list(fits)}. Set data.separator.")
    return best[0]


def split_text(text: str, job: Job) -> Rows:
    """Every row, blank or not."""
    config = job.config
    skip, quotes = config.skip or 0, config.quotes is not False
    lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")[skip:]]
    separator = (config.separator or "").replace("\\t", "\t") or _find_separator(lines)
    if len(separator) != 1:
        raise ValueError(f"data.separator must be one character, but got {separator!r}.")
    rows = _split(lines, separator, quotes, skip)
    job.reading.setdefault("separator", separator)
    job.note(f"Split at {separator!r}.")
    if len(rows) < len(lines):
        job.note(f"Quotes join {len(lines) - len(rows):,} line(s) to the row above.")
        plain, width = _split(lines, separator, False, skip), usual_width(rows)
        for above, last in zip([skip, *rows], rows, strict=False):
            is_row_like = len(plain[above + 1]) == len(plain[last]) == width
            if last > above + 1 and is_row_like and config.quotes is None:
                raise ValueError(
                    f"quotes join lines {above + 1} to {last}, which look like rows. Set "
                    f'data.quotes=false if " is ordinary text, or else data.quotes=true.'
                )
    return rows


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


def _find_start(
    rows: Rows, width: int, config: DataConfig, known: Known | None
) -> tuple[int, bool]:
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


def find_table(rows: Rows, job: Job, known: Known | None) -> pd.DataFrame:
    """Every cell as text, indexed by line. With no header, columns are named "0", "1" and so on.

    `known` is a run's preprocessing if the rows are to be predicted, and otherwise None.
    """
    width = usual_width(rows)
    start, header = _find_start(rows, width, job.config, known)
    if titles := [cells for line, cells in rows.items() if line < start and any(cells)]:
        if any(2 * count_numbers(cells) > width for cells in titles):
            raise ValueError(f"there seem to be examples above line {start}. Set data.skip.")
        job.note(f"Skipped {len(titles)} line(s) of title above the table.")
    job.note(f"Line {start} is the {'header' if header else 'first example'}.")
    names = rows[start] if header else [str(index) for index in range(width)]
    below = {line: cells for line, cells in rows.items() if line >= start + header}
    # A row of empty cells is no example, but it needs a prediction to keep the rest in step.
    body = {n: c for n, c in below.items() if any(c) or (known and (len(c) > 1 or width == 1))}
    if len(body) < len(below):
        job.note(f"Left out {len(below) - len(body):,} blank row(s).")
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
        job.reading["trailing_separator"] = True
    job.reading.setdefault("header", header)
    return table
