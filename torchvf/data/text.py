"""Delimited text as a table: find the separator, the header and the decimal mark."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from torchvf.data.headings import is_trajectory, time_rank, unescaped

MAX_TEXT_BYTES = 1_000_000_000  # parsing takes several times this much memory
HEAD_LINES = 300  # the header must come within this many lines, comments aside
BODY_LINES = 40  # the last of those lines show what a row of data looks like
BLANKS = " "  # the separator that stands for any run of white space
MISSING = {"", "-", "--", "?", ".", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "<na>"}

_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+−]?\d+)?|[-+]?inf(inity)?", re.I)
_PLAIN = re.compile(r"-?\d+(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"^([-+]?\d+),(\d+(?:[eE][-+]?\d+)?)\s*$")
_GROUPED = re.compile(r"(?<![\w.:,])[1-9]\d{0,2}\.\d{3}(?![\d.])")
_AMBIGUOUS = "could mark decimals or thousands; save the numbers like 1234.5"
_COMMENT = re.compile(r'\s*(#(?!N/A|[A-Z/0]+[!?])|%|//|```|"?sep=."?$)')
_EMPTY = re.compile(r'[\s,;|"]*')
_SUMMARY = re.compile(r'\W*(totals?|sum|mean|average)"?[\s,;|]', re.I)
_WORD = re.compile(r'"([^"]*)"|(\S+(?: [(\[][^)\]]*[)\]])?)')


def read_table(path: Path, named: Collection[str] = ()) -> pd.DataFrame:
    """A table indexed by line number. Without a header, its columns are the integers from 1.

    ``named`` are headings that the user expects. Labels of trajectories stay text.
    """
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise ValueError(
            f"{size:,} bytes of text are past the limit of {MAX_TEXT_BYTES:,}; use .npy"
        )
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError("this is not UTF-8 text; save it as CSV UTF-8, .npz or .npy") from None
    kept = [
        i for i, line in enumerate(lines) if not (_COMMENT.match(line) or _EMPTY.fullmatch(line))
    ]
    if kept and _SUMMARY.match(lines[kept[-1]]):
        kept.pop()
    head = [lines[i] for i in kept[:HEAD_LINES]]
    separator = _separator(head[-BODY_LINES:])
    rows, starts = _split(head, separator)
    header, first = _find_header(rows, named)
    titles = set(head[: starts[first]])  # these come again where files were joined
    kept = [i for i in kept[starts[first] :] if lines[i] not in titles]
    header = header or _commented_header(lines[: kept[0]], separator, rows[first])
    names = _headings(header, rows[first:])
    body = "\n".join(lines[i] for i in kept).replace("−", "-")
    labels = [i for i, name in enumerate(names) if name in named or is_trajectory(str(name))]
    frame = _parse(body, separator, max(map(len, [names, *rows[first:]])), labels, kept)
    if len(frame) == len(kept):  # otherwise a quoted cell spans lines
        frame.index = pd.Index(kept, name="line") + 1
    return _named(frame, names)


def _split(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """The cells of each row, and the line on which it starts."""
    if separator == BLANKS:
        return [[a or b for a, b in _WORD.findall(line)] for line in lines], [*range(len(lines))]
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows, starts = [], [0]
    try:
        for row in reader:
            rows.append([cell.strip() for cell in row])
            starts.append(reader.line_num)
    except csv.Error as error:
        raise ValueError(f"this is not a table: {error}") from None
    return rows, starts


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _separator(lines: list[str]) -> str:
    bare = [re.sub(r'"[^"]*"', "", line).strip(" ") for line in lines]
    for separator in "\t;|":
        if 2 * sum(separator in line for line in bare) > len(bare):
            return separator

    def numbers(separator: str) -> float:
        cells = [
            cell for row in _split(lines, separator)[0] if len(row) > 1 for cell in row if cell
        ]
        return sum(map(_is_number, cells)) / max(1, len(cells))

    if not any("," in line for line in bare):
        return BLANKS if numbers(BLANKS) else ","
    return BLANKS if numbers(BLANKS) == 1 > numbers(",") else ","


def _find_header(rows: list[list[str]], named: Collection[str]) -> tuple[list[str], int]:
    """The headings, if there are any, and the first row of data."""
    body = [row for row in rows if any(map(_is_number, row))][-BODY_LINES:]
    if not body:
        raise ValueError("found no rows of plain numbers, such as -1.5 or 2e3")
    width = Counter(map(len, body)).most_common(1)[0][0]
    counts = Counter(i for row in body for i, cell in enumerate(row) if _is_number(cell))

    def is_known(row: list[str]) -> bool:
        return any(
            cell in named or time_rank(cell) is not None for cell in row if cell[:1].isalpha()
        )

    def is_data(row: list[str], at: int) -> bool:
        cells = [row[i] for i in counts if i < len(row) and row[i].casefold() not in MISSING]
        numbers = sum(map(_is_number, cells))
        if not numbers or len(row) < width or (at == 0 and _are_numbered_headings(rows)):
            return False
        if len(named) > 1 and set(named) <= set(row):
            return False
        return numbers == len(cells) or not is_known(row)

    # Lines like "Rate,100" above a header look like data, so start below the last header.
    wordy = [i for i, row in enumerate(rows) if not is_data(row, i) and len(row) >= width - 1]
    data = [i for i, row in enumerate(rows) if is_data(row, i)]
    if not data:
        raise ValueError("found no rows of plain numbers below the header")
    clean = next((i for i in data if _is_clean(rows[i], counts, len(body))), data[0])
    above = [i for i in wordy if i < clean and not _is_placeholder(rows[i], i)]
    if not above:
        return [], data[0]
    at = above[-1]
    upper = rows[at - 1] if at else []
    full = len(upper) >= len(rows[at]) and all(upper[1 : len(rows[at])])
    units = all(re.fullmatch(r"[(\[].*[)\]]|-?", cell) for cell in rows[at])
    if full and (units or (is_known(upper) and not any(cell[:1].isdigit() for cell in upper))):
        return upper, at + 1
    return rows[at], at + 1


def _are_numbered_headings(rows: list[list[str]]) -> bool:
    """Whether a first row of ``0, 1, ...`` is what pandas writes above columns without names."""
    first, *body = rows
    if not body or [cell for cell in first if cell] != [
        *map(str, range(len(first) - (not first[0])))
    ]:
        return False
    if not first[0]:
        return True
    whole = [
        {"." not in cell for cell in column if _PLAIN.fullmatch(cell)}
        for column in zip(*body, strict=False)
    ]
    if {True, False} in whole:  # pandas writes 1.0 among floats, and never 1
        return False
    if {True} in whole:
        raise ValueError(
            f"the first row, {' '.join(first):.20}, could hold headings or values; "
            "give the columns names"
        )
    return True


def _is_clean(row: list[str], counts: Counter[int], total: int) -> bool:
    """Whether the row has no words where most rows have numbers."""
    cells = [row[i] for i, count in counts.items() if 2 * count >= total and i < len(row)]
    return all(_is_number(cell) or cell.casefold() in MISSING for cell in cells)


def _is_placeholder(row: list[str], at: int) -> bool:
    """Whether this is a row of data in which the numbers are missing or misspelt."""
    return at > 0 and (row[0][:1].isdigit() or "nan" in map(str.casefold, row))


def _commented_header(lines: list[str], separator: str, row: list[str]) -> list[str]:
    """Headings in the comment right above the data, as `numpy.savetxt` writes them."""
    comment = next((line for line in reversed(lines) if line.strip()), "").lstrip("#%/ \t")
    for candidate in (separator, ",", BLANKS):
        cells = _split([comment], candidate)[0][0]
        if len(cells) == len(row) and not any(map(_is_number, cells)):
            return cells
    return []


def _headings(header: list[str], body: list[list[str]]) -> list[str]:
    if [cell for cell in header if cell] == [str(i) for i in range(len(header))]:
        return []  # pandas numbered these columns, for want of names
    counted = all(row[0] == str(i + 1) for i, row in enumerate(body))
    if header and counted and len(body[0]) == len(header) + 1 and body[0][-1]:
        header = ["", *header]  # R gives its row numbers no heading
    return [unescaped(cell) for cell in header]


def _parse(body: str, separator: str, width: int, labels: list[int], at: list[int]) -> pd.DataFrame:
    def parse(decimal: str) -> pd.DataFrame:
        return pd.read_csv(
            io.StringIO(body),
            sep=r"\s+" if separator == BLANKS else separator,
            names=range(width),
            dtype=dict.fromkeys(labels, str),
            decimal=decimal,
            skipinitialspace=True,
            low_memory=False,
        )

    try:
        frame = parse(".")
    except pd.errors.ParserError as error:
        found = re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error))
        if found is None:
            raise ValueError(f"this is not a table: {error}") from None
        line = at[int(found[2]) - 1] + 1
        raise ValueError(f"line {line} has {found[3]} cells, but most have {found[1]}") from None
    if separator == BLANKS:
        _check_rows_are_full(body, width, frame, at)
    if not _has_decimal_commas(frame, separator):
        return frame
    if grouped := _GROUPED.search(body):
        line = at[body.count("\n", 0, grouped.start())] + 1
        raise ValueError(f"line {line}: the point in {grouped[0]!r} {_AMBIGUOUS}")
    frame = parse(",")
    text = _text_columns(frame).columns
    frame[text] = frame[text].replace(_DECIMAL_COMMA, r"\1.\2", regex=True)
    return frame


def _check_rows_are_full(body: str, width: int, frame: pd.DataFrame, at: list[int]) -> None:
    """White space cannot show which cell of a short row is the missing one."""
    lines = body.split("\n")
    for row in frame.index[frame[width - 1].isna()]:
        if (count := len(_WORD.findall(lines[row]))) < width:
            raise ValueError(
                f"line {at[row] + 1} has {count} cells, but expected {width}; "
                "write NaN for a missing value, and quote a heading that holds spaces"
            )


def _text_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Labels, and numbers among marks like "-": objects in pandas 2, and strings in pandas 3."""
    return frame.select_dtypes([object, "string"])


def _has_decimal_commas(frame: pd.DataFrame, separator: str) -> bool:
    found = None
    for _, column in _text_columns(frame).items():
        for found in filter(None, map(_DECIMAL_COMMA.match, map(str, column.unique()))):
            if separator == ";" or not _GROUPED.search(found[0].replace(",", ".")):
                return True
    if found:
        raise ValueError(f"the comma in {found[0]!r} {_AMBIGUOUS}")
    return False


def _named(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    used = [i for i in frame if frame[i].notna().any()]
    frame = frame.iloc[:, : max(len(names), max(used) + 1)]
    if not names:
        return frame.rename(columns=lambda i: i + 1)
    if nameless := [i for i in used if i and (i >= len(names) or not names[i])]:
        line = frame[nameless[0]].first_valid_index()
        raise ValueError(
            f"column {nameless[0] + 1} has a value in line {line}, but no heading; name it, "
            "or, if commas mark both decimals and columns, save the file with semicolons"
        )
    return frame.set_axis(names, axis=1)
