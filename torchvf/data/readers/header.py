"""The first lines of a text table: its separator, its headings and where its data begin."""

import csv
import re
from collections import Counter
from collections.abc import Collection

from torchvf.data.readers.cells import MISSING, is_number
from torchvf.data.readers.headings import is_trajectory, time_rank, unescaped

BODY_LINES = 40  # the last of the first lines show what a row of data looks like
BLANKS = " "  # the separator that stands for any run of white space

_PLAIN = re.compile(r"-?\d+(\.\d+)?")
_WORD = re.compile(r'"([^"]*)"|(\S+(?: [(\[][^)\]]*[)\]])?)')


def split(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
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


def find_separator(lines: list[str]) -> str:
    lines = lines[-BODY_LINES:]
    bare = [re.sub(r'"[^"]*"', "", line).strip(" ") for line in lines]
    for separator in "\t;|":
        if 2 * sum(separator in line for line in bare) > len(bare):
            return separator

    def numbers(separator: str) -> float:
        cells = [cell for row in split(lines, separator)[0] if len(row) > 1 for cell in row if cell]
        return sum(map(is_number, cells)) / max(1, len(cells))

    if not any("," in line for line in bare):
        return BLANKS if numbers(BLANKS) else ","
    return BLANKS if numbers(BLANKS) == 1 > numbers(",") else ","


def find_header(rows: list[list[str]], named: Collection[str]) -> tuple[list[str], int]:
    """The headings, if there are any, and the first row of data."""
    body = [row for row in rows if any(map(is_number, row))][-BODY_LINES:]
    if not body:
        raise ValueError("found no rows of plain numbers, such as -1.5 or 2e3")
    width = Counter(map(len, body)).most_common(1)[0][0]
    counts = Counter(i for row in body for i, cell in enumerate(row) if is_number(cell))

    def is_known(row: list[str]) -> bool:
        words = [cell for cell in row if cell[:1].isalpha()]
        return any(cell in named or time_rank(cell) is not None for cell in words)

    def is_data(row: list[str], at: int) -> bool:
        cells = [row[i] for i in counts if i < len(row) and row[i].casefold() not in MISSING]
        numbers = sum(map(is_number, cells))
        if not numbers or len(row) < width or (at == 0 and _are_numbered_headings(rows)):
            return False
        if len(named) > 1 and set(named) <= set(row):
            return False
        return numbers == len(cells) or not (is_known(row) or (at == 0 and is_trajectory(row[0])))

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
    return all(is_number(cell) or cell.casefold() in MISSING for cell in cells)


def _is_placeholder(row: list[str], at: int) -> bool:
    """Whether this is a row of data in which the numbers are missing or misspelt."""
    return at > 0 and (row[0][:1].isdigit() or "nan" in map(str.casefold, row))


def commented_header(lines: list[str], separator: str, row: list[str]) -> list[str]:
    """Headings in the comment right above the data, as `numpy.savetxt` writes them."""
    comment = next((line for line in reversed(lines) if line.strip()), "").lstrip("#%/ \t")
    for candidate in (separator, ",", BLANKS):
        cells = split([comment], candidate)[0][0]
        if len(cells) == len(row) and not any(map(is_number, cells)):
            return cells
    return []


def headings(header: list[str], body: list[list[str]]) -> list[str]:
    if [cell for cell in header if cell] == [str(i) for i in range(len(header))]:
        return []  # pandas numbered these columns, for want of names
    counted = all(row[0] == str(i + 1) for i, row in enumerate(body))
    if header and counted and len(body[0]) == len(header) + 1 and body[0][-1]:
        header = ["", *header]  # R gives its row numbers no heading
    return [unescaped(" ".join(cell.splitlines())) for cell in header]
