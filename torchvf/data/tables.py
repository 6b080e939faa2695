"""Trajectories from a table: which columns are the time, the labels, the inputs and the state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchvf.data import cells
from torchvf.data.arrays import Form, check_size, flatten_times
from torchvf.data.headings import is_index, is_trajectory, time_rank
from torchvf.data.layout import (
    Layout,
    check_grid_width,
    checked_grid,
    checked_names,
    checked_periods,
    listed,
)
from torchvf.data.ordering import MixedRuns, Rows, put_in_order

MIN_RUN = 4  # shuffled rows rise in stretches of two on average, and runs in longer ones
Choice = str | int | Sequence[str | int] | None


@dataclass(frozen=True)
class Options:
    """The arguments of `Trajectories.from_file`."""

    time: str | int | None = None
    trajectory: Choice = None
    columns: Choice = None
    inputs: Choice = None
    step: float | None = None
    periods: Mapping[Any, float] | None = None
    axes: str = "ntd"
    grid: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.time is not None and self.step is not None:
            raise ValueError("give either the time column or the step, not both")


class Recording(NamedTuple):
    """Rows in time order, with their layout and each trajectory's label."""

    rows: Rows
    layout: Layout
    labels: list[str]


def as_list(choice: Choice) -> list[str]:
    if choice is None:
        return []
    return [str(choice)] if isinstance(choice, str | int) else [str(name) for name in choice]


def find(choice: Choice, names: Sequence[str]) -> list[str]:
    """The names that the user means, in any letter case and with or without the unit."""
    found = []
    for wanted in as_list(choice):
        key = wanted.strip().casefold()
        loose = [n for n in names if key in (n.casefold(), n.casefold().split("(")[0].strip())]
        if wanted not in names and len(loose) != 1:
            raise ValueError(f"there is no column {wanted!r}; the columns are {listed(names)}")
        found.append(wanted if wanted in names else loose[0])
    return found


def find_periods(periods: Any, headings: Sequence[str], names: tuple[str, ...]) -> dict[int, float]:
    """`checked_periods` for columns with these ``names``, or these ``headings`` in their file."""

    def place(column: Any) -> Any:
        is_heading = isinstance(column, str) and column not in names
        return headings.index(find(column, headings)[0]) if is_heading else column

    if isinstance(periods, Mapping):
        periods = {place(column): period for column, period in periods.items()}
    return checked_periods(periods, names)


def tidy(frame: pd.DataFrame) -> tuple[pd.DataFrame, bool]:
    """The table with text headings and no empty rows, and whether the headings are names."""
    named = not all(isinstance(name, int) for name in frame.columns)
    frame = frame.dropna(how="all").set_axis([str(name).strip() for name in frame.columns], axis=1)
    frame = frame.loc[:, (frame.columns != "") | frame.notna().any().to_numpy()]
    checked_names(frame.columns, frame.shape[1])
    check_size(frame.shape, "the table")
    if frame.empty:
        raise ValueError("the table has no values")
    return frame, named


def from_frame(frame: pd.DataFrame, options: Options) -> Recording:
    """Like `from_table`, for a user's DataFrame, whose index may hold times and labels."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"expected a pandas DataFrame, got {type(frame).__name__}")
    index = frame.index
    keep = any(index.names) or index.nlevels > 1 or index.dtype.kind in "fmM"
    return from_table(frame.reset_index(drop=not keep or index.name in frame), options)


def from_table(frame: pd.DataFrame, options: Options) -> Recording:
    frame, named = tidy(frame)
    names = list(frame.columns)
    chosen, inputs = find(options.columns, names), find(options.inputs, names)
    free = [name for name in names if name not in chosen + inputs]
    labels = _label_columns(frame, free, options)
    clock = _time_columns(frame, [name for name in free if name not in labels], named, options)
    taken = labels + clock + inputs
    states = chosen or [name for name in names if name not in taken and is_state(frame[name])]
    check_roles(states, taken, names)
    y, u = matrix(frame, states), matrix(frame, inputs) if inputs else None
    owner, ids = _owners(frame, labels)
    t, unit = _times(frame, clock, y) if clock else (np.zeros(len(y)), None)
    if clock and options.trajectory is None:
        unused = [name for name in free if name not in labels + clock]
        _refuse_hidden_labels(frame[unused], t, owner)
    if clock and not labels:
        owner = _runs(t)
        ids = [str(i) for i in range(owner[-1] + 1)]
    anonymous = not named and not any(is_index(name) for name in names)
    state_names = checked_names(None if anonymous else states, len(states))
    layout = Layout(
        state_names,
        checked_names(None if anonymous else inputs, len(inputs), "u"),
        find_periods(options.periods, states, state_names),
        time_name=clock[0] if clock and named and not is_index(clock[0]) else "t",
        time_unit=unit,
        grid=checked_grid(options.grid),
    )
    check_grid_width(layout.grid, len(states))
    rows = Rows(y, t, owner, u).take(np.argsort(owner, kind="stable"))
    if not clock:
        rows = rows._replace(t=flatten_times(options.step, rows.y, Form(np.bincount(owner), "t")))
    try:
        return Recording(put_in_order(rows, layout)[0], layout, ids)
    except MixedRuns as error:
        raise ValueError(f"{error}, by naming the column that labels them as trajectory") from None


def check_roles(states: Sequence[str], others: Sequence[str], names: Sequence[str]) -> None:
    """Refuse an empty state, and one that holds a time, a label or an input."""
    if not states:
        raise ValueError(f"found no column of numbers for the state among {listed(names)}")
    if twice := set(states) & set(others):
        raise ValueError(f"column {twice.pop()!r} cannot be in the state and have another role")


def matrix(frame: pd.DataFrame, names: Sequence[str]) -> Tensor:
    """These columns as numbers ``(N, len(names))``."""
    return torch.from_numpy(np.column_stack([cells.numbers(frame[name]) for name in names]))


def is_state(column: pd.Series) -> bool:
    """Whether a column holds measurements, and not counters, labels or remarks."""
    name = str(column.name)
    if is_index(name) or is_trajectory(name) or not cells.is_measured(column):
        return False
    if time_rank(name) in (None, 1) or column.dtype.kind not in "iuf":
        return True
    return not (column.is_monotonic_increasing or is_clock(column, rising=0.9))


def _label_columns(frame: pd.DataFrame, free: list[str], options: Options) -> list[str]:
    if options.trajectory is not None:
        return find(options.trajectory, list(frame.columns))
    return [name for name in free if is_trajectory(name) and not frame[name].is_unique]


def _time_columns(frame: pd.DataFrame, free: list[str], named: bool, options: Options) -> list[str]:
    """The column of times; or those of the date and the clock; or none, given a step."""
    if options.time is not None:
        return find(options.time, list(frame.columns))
    ranks = {name: rank for name in free if (rank := time_rank(name)) is not None}
    if "T" in ranks and (len(ranks) > 1 or not is_clock(frame["T"], rising=0.9)):
        del ranks["T"]  # a temperature
    if options.step is not None:
        return []
    best = [name for name in ranks if ranks[name] == min(ranks.values())]
    if len(best) > 1:
        raise ValueError(f"any of {listed(best)} could be the time; name the time column")
    if best:
        dates = [name for name in ranks if ranks[name] == 2 and name not in best]
        of_day = dates and cells.present(frame[best[0]]).str.fullmatch(r"\d+:\d\d.*").all()
        return [dates[0], best[0]] if of_day else best
    first = frame[free[0]] if free else None
    if first is not None and not named and is_clock(first):
        return free[:1]
    if first is not None and is_index(free[0]) and first.dtype.kind not in "iu":
        return free[:1]
    raise ValueError(
        f"found no time among the columns {listed(frame.columns)}; "
        "name the time column, or give the step between rows"
    )


def is_clock(column: pd.Series, rising: float = 1.0) -> bool:
    """Whether the values are evenly spaced, or else rise in more than this share of the rows."""
    if column.dtype.kind not in "iuf":
        return not cells.is_measured(column)
    steps = np.diff(np.unique(column.dropna()))
    even = len(steps) > 1 and np.mean(np.abs(steps / np.median(steps) - 1) < 0.1) > 0.9
    changes = np.diff(column, append=np.inf)
    in_order = max(np.mean(changes >= 0), np.mean(changes <= 0)) > 0.8 or column.is_unique
    return bool((even and in_order) or np.mean(changes > 0) > rising)


def _times(frame: pd.DataFrame, clock: list[str], y: Tensor) -> tuple[NDArray[Any], str | None]:
    column = frame[clock[0]]
    if len(clock) > 1:
        column = (column.astype(str) + " " + frame[clock[1]].astype(str)).rename(clock[0])
    if column.isna().all():
        raise ValueError(f"the time column {clock[0]!r} is empty")
    t, unit = cells.times(column)
    if (untimed := ~np.isfinite(t) & ~y.isnan().all(1).numpy()).any():
        where = cells.place(column, column.index[untimed][0])
        raise ValueError(f"{where}: this row has values but no time; give it one or remove it")
    return t, unit


def _owners(frame: pd.DataFrame, labels: list[str]) -> tuple[NDArray[np.int64], list[str]]:
    """Each row's trajectory, numbered in the order of the labels, so that row order is idle."""
    if not labels:
        return np.zeros(len(frame), dtype=np.int64), ["0"]
    for name in labels:
        if (blank := frame[name].isna()).any():
            where = cells.place(frame[name], blank.idxmax())
            raise ValueError(f"{where}: this row has no trajectory label; fill it in")
    text = [frame[name].astype(str).str.strip() for name in labels]
    codes, ids = pd.factorize(text[0].str.cat(text[1:], sep="/") if text[1:] else text[0])
    order = sorted(range(len(ids)), key=lambda i: (len(ids[i]), ids[i]))
    return np.argsort(order)[codes], list(ids[order])


def _refuse_hidden_labels(
    frame: pd.DataFrame, t: NDArray[np.float64], owner: NDArray[np.int64]
) -> None:
    """Refuse a column that explains why times start over or repeat: its role is unknown."""
    restarts = np.flatnonzero((np.diff(t) < 0) & (np.diff(owner) == 0))
    keys = pd.DataFrame({"owner": owner, "t": t})
    repeats = keys.duplicated(keep=False).mean() > 0.5
    for name in frame.columns if len(restarts) or repeats else ():
        codes, values = pd.factorize(frame[name])
        if not 1 < len(values) <= len(t) / 2:
            continue
        changes = np.diff(codes) != 0
        in_blocks = len(restarts) and changes[restarts].all() and changes.mean() < 1 / MIN_RUN
        tells_apart = repeats and len(values) <= len(t) / MIN_RUN
        if in_blocks or (tells_apart and not keys.assign(codes=codes).duplicated().any()):
            raise ValueError(
                f"column {name!r} separates rows whose times overlap; name it as trajectory if "
                "it labels runs, or, if it names variables, give each a column of its own"
            )


def _runs(t: NDArray[np.float64]) -> NDArray[np.int64]:
    """Start a new trajectory wherever the time starts over, as in runs pasted below each other."""
    starts = np.flatnonzero(np.r_[True, np.diff(t) < 0])
    first, last = t[starts], t[np.r_[starts[1:], 0] - 1]
    overlap = (first[1:] < (first + last)[:-1] / 2) & (last[1:] > first[:-1])
    if not (1 < len(starts) <= len(t) / MIN_RUN and overlap.all()):
        return np.zeros(len(t), dtype=np.int64)
    return np.cumsum(np.isin(np.arange(len(t)), starts)) - 1
