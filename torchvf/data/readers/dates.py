"""A column of times. pandas reads the spelling; the order of day and month is decided here."""

import re
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from torchvf.data.readers import cells
from torchvf.data.readers.headings import is_date
from torchvf.data.readers.notes import say
from torchvf.data.times import CoarseTimes, as_times

DAY = 86400.0
SERIALS = 20_000, 80_000  # a spreadsheet's numbers for the days from 1954 to 2119
RECENT_SERIALS = 36_526, 54_789  # and from 2000 to 2049

_CLOCK = r"(?i)-?\d+:\d\d(:\d\d)?([.,]\d+)?[ a-z.]*([-+]\d[\d:]*)?|\d\d? ?[ap]\.?m\.?"
_DURATION = r"[-+]?(P|[\d.]+ ?(?![eE][-+]?\d)[a-zA-Zµ]|\d+:\d\d:[\d.]+$)"
_DATE_AND_CLOCK = r"^(.*\d{4}|\d+[-/.]\w+[-/.]\d+)[,T\s]+(\d+:\d\d.*)$"
_DAY_AND_MONTH = r"(?<![\d:./-])(\d\d?)([-/. ])(\d\d?)\2(\d{4}|\d\d)(?![\d:])"
_COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}  # by their number of digits


def is_time_of_day(column: pd.Series) -> bool:
    return column.dtype.kind not in "biufcmM" and _mostly(column, _is_clock)


def times(columns: list[pd.Series], dayfirst: bool | None) -> tuple[NDArray[np.float64], bool]:
    """Times from one column, or from a date and a clock, and whether they became seconds."""
    column, *clocks = columns
    if is_time_of_day(column):
        return _past_midnight(as_times(_read(column, _stopwatch))), True
    stamps = _stamps(column, dayfirst)
    for clock in clocks:
        if stamps.dtype.kind != "M":
            raise ValueError(f"{column.name!r} holds no dates, so name one column for the time")
        stamps = stamps.dt.floor("D") + _read(clock, _clocks)
    in_seconds = stamps.dtype.kind in "mM"
    try:
        return as_times(stamps), in_seconds
    except CoarseTimes:
        say(f"counted the time from {stamps.min()}, since float64 would round its steps otherwise")
        return as_times(stamps - stamps.min()), in_seconds


def _is_clock(text: pd.Series) -> pd.Series:
    return text.str.fullmatch(_CLOCK)


def _mostly(column: pd.Series, test: Callable[[pd.Series], pd.Series]) -> bool:
    some = cells.sample(column)
    return bool(len(some) and test(some).mean() > 0.5)


def _stamps(column: pd.Series, dayfirst: bool | None) -> pd.Series:
    """Dates, durations or plain numbers."""
    if column.dtype.kind in "mM":
        return column
    if column.dtype.kind in "iuf":
        return _from_numbers(column)
    if _mostly(column, lambda text: text.map(cells.is_number)):
        return _from_numbers(pd.Series(cells.numbers(column), column.index, name=column.name))
    if _mostly(column, lambda text: _durations(text).notna()):
        return _read(column, _durations)
    iso = pd.to_datetime(column.astype(object), format="ISO8601", errors="coerce", utc=True)
    if not iso.hasnans:
        return iso.dt.tz_localize(None)
    others = _read(column[iso.isna()], lambda text: _dates(text, dayfirst))
    known = [part.dropna() for part in (iso.dt.tz_localize(None), others) if part.notna().any()]
    return pd.concat(known).reindex(column.index)


def _from_numbers(column: pd.Series) -> pd.Series:
    """Numbers, unless they are dates like 20240131 or a spreadsheet's serial days."""
    low, high, dated = column.min(), column.max(), is_date(str(column.name))
    if dated and SERIALS[0] < low <= high < SERIALS[1]:
        say(f"read the numbers in {column.name!r} as a spreadsheet's dates, so time is in seconds")
        return pd.to_datetime(column, unit="D", origin="1899-12-30").dt.round("ms")
    if RECENT_SERIALS[0] < low <= high < RECENT_SERIALS[1]:
        say(f"kept {column.name!r} as numbers; if they are a spreadsheet's dates, time is in days")
    for digits, form in (_COMPACT | ({6: "%Y%m"} if dated else {})).items():
        years = low / 10 ** (digits - 4), high / 10 ** (digits - 4)
        if years[0] >= 1900 and years[1] < 2100 and not (column % 1).any():
            text = column.dropna().astype(np.int64).astype(str)
            if not (dates := pd.to_datetime(text, format=form, errors="coerce")).hasnans:
                return dates.reindex(column.index)
    return column


def _read(column: pd.Series, parse: Callable[[pd.Series], pd.Series]) -> pd.Series:
    """Parse the cells that hold something, and name the first one that is no time."""
    text = cells.present(column)
    if not len(text):
        return pd.Series(pd.NaT, column.index)
    if (parsed := parse(text)).hasnans:
        label = parsed.isna().idxmax()
        raise ValueError(
            f"{cells.place(text, label)}: {text[label]!r} is not a time; write plain numbers, or "
            "dates like 2024-01-31 13:45:00, with a year, in one order, and a zone only as +01:00"
        )
    return parsed.reindex(column.index)


def _distinct(text: pd.Series, parse: Callable[[pd.Series], pd.Series]) -> pd.Series:
    """Parse each spelling once, at the place where it first stands."""
    return parse(text.drop_duplicates()).iloc[pd.factorize(text)[0]].set_axis(text.index)


def _freely(text: pd.Series, dayfirst: bool = False) -> pd.Series:
    """Dates in any spelling, in UTC. One that lacks a year, or names an unknown zone, is NaT."""
    text = text.str.upper().str.replace(r"(GMT|UTC)(?=[-+]\d)", "", regex=True)
    text = text.str.replace(r"(?<=:\d\d),(?=\d)", ".", regex=True)
    zoned = text.str.contains(r":\d\d\S*(?: [AP]M)? (?!GMT|SAT|OCT|SEPT)[A-Z]{1,4}T\b")
    text = text.mask(zoned | ~text.str.contains(r"\d"))
    with warnings.catch_warnings(action="ignore"):
        dates = pd.to_datetime(text, format="mixed", dayfirst=dayfirst, errors="coerce", utc=True)
    return dates.where(dates.dt.year > 1).dt.tz_localize(None)


def _dates(text: pd.Series, dayfirst: bool | None) -> pd.Series:
    """Dates and clocks are read apart, since each has few spellings in a long recording."""
    days, clocks = (part for _, part in text.str.extract(_DATE_AND_CLOCK).items())
    days = days.astype(object).where(days.notna(), text).rename(text.name)
    clocks = clocks.astype(object).where(clocks.notna(), "0:00")
    return _distinct(days, lambda days: _days(days, dayfirst)) + _clocks(clocks)


def _days(text: pd.Series, dayfirst: bool | None) -> pd.Series:
    fields = text.str.extract(_DAY_AND_MONTH).dropna()
    if fields.empty:
        return _freely(text)
    if dayfirst is None:
        dayfirst = _is_day_first(text, fields)
    month = fields[2 if dayfirst else 0].astype(int).reindex(text.index)
    readings = _freely(text, dayfirst), _freely(text)
    dates = readings[0].where(month.notna(), readings[1]).mask(month > 12)
    if (short := fields[3].str.len() == 2).any():
        _check_short_years(text, fields[short], dates)
    return dates


def _is_day_first(text: pd.Series, fields: pd.DataFrame) -> bool:
    first, second = fields[0].astype(int), fields[2].astype(int)
    if (settled := (first > 12) | (second > 12)).any():
        return bool(first[settled.idxmax()] > 12)
    if (fields[1] == ".").all() or (first == second).all():  # dots never follow a month
        return True
    label = (first != second).idxmax()
    if len(fields.drop_duplicates()) == 1:
        say(f"read {text[label]!r} with the day first, which changes no step; see dayfirst")
        return True
    raise ValueError(
        f"{cells.place(text, label)}: {text[label]!r} could have the day or the month first; "
        "give dayfirst as true or false, or write dates like 2024-01-31"
    )


def _check_short_years(text: pd.Series, fields: pd.DataFrame, dates: pd.Series) -> None:
    """Refuse two digits that may be the day, or that fall on both sides of a guessed century."""
    leading, trailing, years = fields[0].nunique(), fields[3].nunique(), dates.dt.year
    could_lead = trailing > leading and fields[3].astype(int).between(1, 31).all()
    if (could_lead and (fields[2].astype(int) <= 12).all()) or years.max() - years.min() > 50:
        label = fields.index[0]
        raise ValueError(
            f"{cells.place(text, label)}: the year of {text[label]!r} is in doubt; "
            "write years with four digits"
        )


def _durations(text: pd.Series) -> pd.Series:
    """Lengths of time with their units. pandas would take 1,5 for 15, and a date for hours."""
    text = text.str.replace(r"(?<=\d),(?=\d)", ".", regex=True)
    with warnings.catch_warnings(action="ignore"):
        return pd.to_timedelta(text.where(text.str.match(_DURATION)), errors="coerce")


def _clocks(text: pd.Series) -> pd.Series:
    """The time since midnight. Only bare digits and colons may count past 24 hours."""

    def parse(text: pd.Series) -> pd.Series:
        text = text.str.replace(r"^(-?\d+:\d\d)$", r"\1:00", regex=True)
        bare = text.str.fullmatch(r"-?\d+:[0-5]\d:[0-6]\d([.,]\d+)?")
        if bare.all():
            return _durations(text)
        of_day = _freely("2000-01-01 " + text[~bare]) - pd.Timestamp("2000-01-01")
        of_day = of_day.where(_is_clock(text[~bare]), _durations(text[~bare]))
        return pd.concat([_durations(text[bare]), of_day]).reindex(text.index)

    return _distinct(text, parse)


def _stopwatch(text: pd.Series) -> pd.Series:
    """Clocks without a date, on which two fields may be minutes and seconds."""
    heading = str(text.name).casefold()
    short = text.str.fullmatch(r"\d+:\d\d([.,]\d+)?")
    if not short.any() or re.search(r"h:mm", heading):
        return _clocks(text)
    fields = text[short].str.extract(r"(\d+):(.*)")
    leading = fields[0].astype(int)
    if re.search(r"m(in)?:s", heading) or fields[1].str.len().max() > 2:
        seconds = _durations(fields[0] + "min " + fields[1] + "s")
        return pd.concat([seconds, _clocks(text[~short])][: 2 - short.all()]).reindex(text.index)
    if leading.max() > 24:
        label = leading.idxmax()
        raise ValueError(
            f"{cells.place(text, label)}: {text[label]!r} could be hours or minutes; "
            "write h:mm:ss, or end the heading in (h:mm) or (mm:ss)"
        )
    say(f"read times like {text[short].iloc[-1]!r} as hours and minutes")
    return _clocks(text)


def _past_midnight(t: NDArray[np.float64]) -> NDArray[np.float64]:
    """Times of day run on at midnight, unless the rows are shuffled or a run starts over there."""
    known = t[seen := np.isfinite(t)]
    steps = np.diff(known)
    small = steps[np.abs(steps) < DAY / 2]
    rising, falling = (small > 0).sum(), (small < 0).sum()
    if np.ptp(known) > DAY or 4 * min(rising, falling) > len(small):
        return t
    sign = -1 if falling > rising else 1
    usual = 2 * (sign * small).max(initial=0) or DAY
    restarts = (known[1:] == known[0]) & (sign * steps + DAY > usual)
    t = t.copy()
    t[seen] += sign * DAY * np.r_[0, np.cumsum((sign * steps < -DAY / 2) & ~restarts)]
    return t
