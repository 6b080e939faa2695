"""Delimited text as a table. Python reads only the first lines; pandas parses the rest."""

import csv
import io
import re
import warnings
from codecs import BOM_UTF8
from collections.abc import Iterable, Sequence
from itertools import dropwhile, zip_longest
from pathlib import Path

import numpy as np
import pandas as pd

from torchvf.data.layout import listed
from torchvf.data.readers import header
from torchvf.data.readers.cells import MISSING, could_be_grouped, is_number
from torchvf.data.readers.header import BLANKS
from torchvf.data.readers.headings import is_trajectory
from torchvf.data.readers.notes import say
from torchvf.data.readers.options import Options, as_list, means

MAX_TEXT_BYTES = 1_000_000_000  # parsing takes several times this much memory
HEAD_LINES = 300  # the header must come within this many lines, comments aside
HEAD_BYTES = 100_000  # of long lines, a few show as much

_COMMENT = rb'[ \t]*(?:#(?!N/A|[A-Z/0]+[!?])|%|//|```|"?sep=."?\r?$)[^\n]*'
_EMPTY = rb'(?:[ \t\r,;|]|"")*+'
_SUMMARY = re.compile(rb'\W*(totals?|sum|mean|average|median|sd|std)\b:?"?\s*[ \t,;|]', re.I)
_ZEROS = b"0" * 8  # with this many before them, an older pandas drops digits that matter
_DROPS_DIGITS = not pd.read_csv(io.StringIO(f"x\n{1e-20:.20f}")).x[0]
_MARKS = [*{f(mark) for mark in MISSING for f in (str, str.upper, str.title)}, "NaN", "NaT", "-NaN"]


def check_text_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise ValueError(
            f"{size:,} bytes of text are past the limit of {MAX_TEXT_BYTES:,}; use .npy or .parquet"
        )


def read_text(path: Path, options: Options, expected: Sequence[str] = ()) -> pd.DataFrame:
    """A table indexed by line number. Without a header, its columns are the integers from 1.

    ``expected`` are headings beyond those in the options. Labels of trajectories stay text.
    """
    check_text_size(path.stat().st_size)
    text = path.read_bytes().removeprefix(BOM_UTF8)
    if b"\r" in text:
        text = re.sub(rb"\r(?!\n)", b"\n", text)
    try:
        if options.table_axes[0] == "t":
            return _table(text, options, expected)
        lines = [line.decode() for line in text.splitlines() if not _is_idle(line)]
        separator = header.find_separator([line[:HEAD_BYTES] for line in lines])
        return from_rows(header.split(lines, separator)[0], options, expected, separator)
    except UnicodeDecodeError:
        raise ValueError(
            "this is not UTF-8 text; save it as CSV UTF-8, .xlsx, .parquet, .mat, .h5 or .npz"
        ) from None


def from_rows(
    rows: Iterable[Sequence[str]], options: Options, expected: Sequence[str], separator: str = "\t"
) -> pd.DataFrame:
    """Like `read_text`, for cells that are split already."""
    transposed = options.table_axes[0] != "t"
    if transposed:
        lines = [row for row in rows if any(row)]
        kept = list(dropwhile(lambda row: _is_title(row, lines[-1]), lines))
        if len(kept) < len(lines):
            say(f"skipped the title {lines[0][0]!r} and what follows it above the data")
        across = enumerate(zip_longest(*kept, fillvalue=""))
        rows = [[cell or "NaN" * bool(i) for cell in row] for i, row in across]
    separator = ";" if separator == ";" else "\t"  # which tells of decimal commas
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    frame = _table(text.getvalue().encode(), options, expected, separator)
    return frame.rename_axis("cell") if transposed else frame


def _is_title(row: Sequence[str], last: Sequence[str]) -> bool:
    """Whether a line above those along which time runs is a name, or a name and a value."""
    return sum(map(bool, row)) <= 2 < sum(map(bool, last)) and not is_number(row[0])


def _is_idle(line: bytes) -> bool:
    return bool(re.fullmatch(_COMMENT + b"|" + _EMPTY, line.rstrip(b"\n")))


def _head(text: bytes) -> tuple[list[str], list[int]]:
    """The first lines that hold something, and the position of each."""
    lines, starts, at, size = list[str](), [], 0, 0
    for line in io.BytesIO(text):
        if len(lines) == HEAD_LINES or (size > HEAD_BYTES and len(lines) > header.BODY_LINES / 4):
            break
        if not _is_idle(line):
            lines.append(line.decode().rstrip("\r\n"))
            starts.append(at)
            size += len(line)
        at += len(line)
    return lines, starts


def _table(
    text: bytes, options: Options, expected: Sequence[str], separator: str | None = None
) -> pd.DataFrame:
    text = _without_summary(text)
    lines, positions = _head(text)
    separator = separator or header.find_separator(lines)
    rows, starts = header.split(lines, separator)
    named = [*as_list(options.time), *as_list(options.trajectory), *expected]
    names, first = header.find_header(rows, named)
    titles, begin = lines[: starts[first]], positions[starts[first]]
    if skipped := [row for row in rows[:first] if row is not names]:
        say(
            f"skipped titles or units: {listed((' '.join(row).strip()[:30] for row in skipped), 3)}"
        )
    above = text[:begin].decode().splitlines()
    names = header.headings(
        names or header.commented_header(above, separator, rows[first]), rows[first:]
    )
    if titles:  # so that rows which begin like a comment are not lost without a word
        begin = text.find(b"\n", positions[starts[first] - 1]) + 1
    body, numbers = _body(text, begin, titles, options.step is not None)
    chosen = as_list(options.trajectory)
    labels = [
        i
        for i, name in enumerate(names)
        if (any(means(wanted, name) for wanted in chosen) if chosen else is_trajectory(name))
    ]
    width = max(map(len, [names, *rows[first:]]))
    values = (cell for row in rows[first:] for cell in row if "," in cell and is_number(cell))
    commas = any(separator == ";" or not could_be_grouped(cell) for cell in values)
    frame = _parse(body, numbers, separator, width, labels, "," if commas else ".")
    return _named(frame, names)


def _without_summary(text: bytes) -> bytes:
    """The text without rows of totals at its end. A word that also comes earlier is a label."""
    end, words, cut = len(text), list[str](), None
    while (start := text.rfind(b"\n", 0, end)) > 0:
        if found := _SUMMARY.match(line := text[start + 1 : end]):
            if text.find(b"\n" + found[0], 0, start) >= 0:
                break
            words, cut = [found[1].decode(), *words], start + 1
        elif not _is_idle(line):
            break
        end = start
    if words:
        say(f"left out the last row{'s' * (len(words) > 1)}, {listed(words)}")
    return text[:cut] if words else text


class _Lines:
    """The line number of each row, given the first one and those that are skipped."""

    def __init__(self, first: int, skipped: list[int]) -> None:
        self.first, self.rows_before = first, np.array(skipped) - first - np.arange(len(skipped))

    def of(self, rows: int) -> pd.Index:
        index = pd.RangeIndex(self.first, self.first + rows, name="line")
        if not len(self.rows_before):
            return index
        return index + np.searchsorted(self.rows_before, np.arange(rows), "right")


def _body(text: bytes, begin: int, titles: list[str], stepped: bool) -> tuple[io.BytesIO, _Lines]:
    """The rows from ``begin`` on, without comments, empty rows and headers that come again."""
    again = [re.escape(title.encode()) + rb"\r?" for title in titles]
    initials = re.escape(b'\n\r\t #%/`,;|"' + b"".join(title.encode()[:1] for title in titles))
    idle = re.compile(
        rb"\n(?=[%b])(?:%b)(?=\n|\Z)" % (initials, b"|".join([_COMMENT, _EMPTY, *again]))
    )
    first = text.count(b"\n", 0, begin) + 1
    pieces, skipped, kinds, at, line = [], [], [], max(begin - 1, 0), first - bool(begin)
    for found in idle.finditer(text, at):
        line += text.count(b"\n", at, found.end())
        pieces.append(memoryview(text)[at : found.start()])
        skipped.append(line)
        kinds.append(found[0])
        at = found.end()
    rest = memoryview(text)[at:]
    if skipped:
        _tell_skipped(skipped, kinds, pieces, len(rest) > 1, stepped)
    body = io.BytesIO(b"".join([*pieces, rest]) if skipped else text)
    body.seek(0 if skipped else begin)
    return body, _Lines(first, skipped)


def _tell_skipped(
    lines: list[int], texts: list[bytes], rows_before: list[memoryview], more: bool, stepped: bool
) -> None:
    empty = [bool(re.fullmatch(rb"\n" + _EMPTY, text)) for text in texts]
    if remarks := [line for line, is_empty in zip(lines, empty, strict=True) if not is_empty]:
        say(f"skipped comments or repeated headers, in line {listed(remarks, 3)}")
    filled = [i for i, rows in enumerate([*rows_before, b"x" * more]) if len(rows)] or [0]
    inner = [i for i in range(filled[0], filled[-1]) if stepped and empty[i]]
    if blank := [i for i in inner if texts[i].strip(b" \r\n")]:
        raise ValueError(
            f"line {lines[blank[0]]} has empty cells only, which with a step could be a missing "
            "sample or a mere gap; write NaN in them, or delete the line"
        )
    if inner:
        say(f"counted no step for the empty line {listed((lines[i] for i in inner), 3)}")


def _parse(
    body: io.BytesIO, lines: _Lines, separator: str, width: int, labels: list[int], decimal: str
) -> pd.DataFrame:
    text, begin = body.getvalue(), body.tell()
    zeros = text.find(_ZEROS, begin) if _DROPS_DIGITS else -1
    tiny = zeros >= 0 and re.compile(_ZEROS + rb"(?=\d{9})0*[1-9]").search(text, zeros)
    try:
        with warnings.catch_warnings(action="ignore"):  # of mixed types, which are sorted out later
            frame = pd.read_csv(
                body,
                sep=r"\s+" if separator == BLANKS else separator,
                names=range(width),
                dtype=dict.fromkeys(labels, object),
                na_values={i: [] if i in labels else _MARKS for i in range(width)},
                keep_default_na=False,
                decimal=decimal,
                skipinitialspace=True,
                **({"float_precision": "legacy"} if tiny else {}),  # which reads every digit
            )
    except pd.errors.ParserError as error:
        found = re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error))
        if found is None:
            raise ValueError(f"this is not a table: {error}") from None
        line = lines.of(int(found[2]) - text.startswith(b"\n", begin))[-1]
        raise ValueError(f"line {line} has {found[3]} cells, but most have {found[1]}") from None
    spanning = text.find(b'"', begin) >= 0 and text.count(b"\n", begin + 1, -1) >= len(frame)
    if not spanning:  # a quoted cell of several lines leaves only the rows to count
        frame.index = lines.of(len(frame))
    if separator == BLANKS and (last := frame[width - 1]).hasnans:
        _check_rows_are_full(text[begin:].strip(b"\n").split(b"\n"), last, width)
    for i in labels:
        frame[i] = pd.Categorical.from_codes(*pd.factorize(frame[i]), validate=False)
    frame.attrs["decimal"] = decimal
    return frame


def _check_rows_are_full(lines: list[bytes], last: pd.Series, width: int) -> None:
    """White space cannot show which cell of a short row is the missing one."""
    for row in np.flatnonzero(last.isna()):
        if (count := len(header.split([lines[row].decode()], BLANKS)[0][0])) < width:
            raise ValueError(
                f"line {last.index[row]} has {count} cells, but expected {width}; "
                "write NaN for a missing value, and quote a heading that holds spaces"
            )


def _named(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    names = names + [""] * (frame.shape[1] - len(names))
    nameless = {i: frame[i].first_valid_index() for i, name in enumerate(names) if not name}
    used = [i for i, line in nameless.items() if line is not None]
    if not any(names):
        return frame.iloc[:, : max(used, default=0) + 1].rename(columns=lambda i: i + 1)
    if late := [i for i in used if i]:
        raise ValueError(
            f"column {late[0] + 1} has a value in line {nameless[late[0]]}, but no heading; name "
            "it, or, if commas mark both decimals and columns, save the file with semicolons"
        )
    frame.columns = names
    return frame
