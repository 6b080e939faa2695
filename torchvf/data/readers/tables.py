"""Trajectories from a table: which columns are the time, the labels, the inputs and the state."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from torchvf.data.arrays import Form, check_size, flatten_times
from torchvf.data.layout import Layout, checked_grid, checked_names, listed
from torchvf.data.ordering import Rows
from torchvf.data.readers import cells, dates, labels
from torchvf.data.readers.headings import is_date, is_index, is_trajectory, time_rank
from torchvf.data.readers.notes import say
from torchvf.data.readers.options import (
    Options,
    Recording,
    check_roles,
    find,
    find_periods,
    recording,
)

MOSTLY = 0.8  # a counter or a clock goes one way in this share of its steps, restarts aside


def as_table(frame: pd.DataFrame, options: Options) -> pd.DataFrame:
    """A user's DataFrame with a row for each sample, and its times and labels as columns."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"expected a pandas DataFrame, got {type(frame).__name__}")
    if options.table_axes[0] != "t":
        if frame.size and not cells.is_measured(cells.plain(frame.iloc[:, 0])):
            frame = frame.set_index(frame.columns[0])
        frame = frame.T.infer_objects()
    index = frame.index
    is_time = index.dtype.kind == "f" or cells.is_dated(index.to_series().reset_index(drop=True))
    keep = any(index.names) or index.nlevels > 1 or is_time
    frame = frame.reset_index(drop=not keep or index.name in frame)
    frame.attrs = {}
    return frame


def tidy(frame: pd.DataFrame) -> tuple[pd.DataFrame, bool]:
    """The table with text headings and plain columns, and whether the headings are names."""
    check_size(frame.shape, "the table")
    named = not all(isinstance(name, int) for name in frame.columns)
    names = [str(name).strip() for name in frame.columns]
    columns = [
        (name, cells.plain(column))
        for name, (_, column) in zip(names, frame.items(), strict=True)
        if name or column.notna().any()
    ]
    checked_names([name for name, _ in columns], len(columns))
    table = pd.DataFrame(dict(columns), copy=False)
    table.attrs = frame.attrs
    if table.empty:
        raise ValueError("the table has no values")
    return table, named


def from_table(frame: pd.DataFrame, options: Options) -> Recording:
    frame, named = tidy(frame)
    names = list(frame.columns)
    chosen, inputs = find(options.columns, names), find(options.inputs, names)
    given = find(options.trajectory, names)
    free = _without(names, chosen + inputs + given)
    clock = _time_columns(frame, free, named, options)
    free = _without(free, clock)
    if clock and options.step is not None:
        say(f"left out {listed(clock)} (another clock)")
        clock = []
    maybe = [name for name in free if is_trajectory(name) and options.trajectory is None]
    sure = chosen or [name for name in _without(free, maybe) if not why_no_state(frame[name])]
    frame, t, in_seconds = _timed(frame, clock, sure or maybe, given + maybe, options)
    tags = given or labels.label_columns(frame, maybe, sure, t)
    states = chosen or state_columns(frame, _without(free, tags), set(sure))
    check_roles(states, tags + clock + inputs, names)
    if tags:
        owner, ids = labels.owners(frame[tags], t, chosen=bool(given))
    else:
        owner, ids = np.zeros(len(t), np.int64), []
    if clock and options.trajectory is None:
        labels.refuse_hidden_labels(_view(frame, _without(free, tags)), t, owner)
    if not tags:
        owner = labels.pasted_runs(t)
        ids = [str(i) for i in range(owner[-1] + 1)]
    u = cells.matrix(frame, inputs) if inputs else None
    rows = Rows(cells.matrix(frame, states), t, owner, u).grouped()
    if "n" in options.table_axes:
        rows = _columns_as_runs(rows)
        ids = [f"{run}/" * (len(ids) > 1) + name for name in states for run in ids]
        states = ["y1"]
    if not clock:
        form = Form(np.bincount(rows.owner), "td")
        rows = rows._replace(t=flatten_times(options.step, rows.y, form))
    anonymous = not named and not any(is_index(name) for name in names)
    state_names = checked_names(None if anonymous else states, len(states))
    layout = Layout(
        state_names,
        checked_names(None if anonymous else inputs, len(inputs), "u"),
        find_periods(options.periods, states, state_names),
        time_name=clock[0] if clock and named and _names_time(clock[0], options) else "t",
        time_unit="s" if in_seconds else None,
        grid=checked_grid(options.grid),
    )
    return recording(rows, layout, ids)


def _without(names: Sequence[str], taken: Sequence[str]) -> list[str]:
    gone = set(taken)
    return [name for name in names if name not in gone]


def _view(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame({name: frame[name] for name in names}, copy=False)


def _is_counter_name(name: str) -> bool:
    return is_index(name) or is_trajectory(name)


def _names_time(heading: str, options: Options) -> bool:
    heads_runs = "n" in options.table_axes and time_rank(heading) is None
    return not (is_index(heading) or heads_runs)


def state_columns(frame: pd.DataFrame, names: list[str], sure: set[str]) -> list[str]:
    """Those of these columns that hold measurements, as the ``sure`` ones do. Says the rest."""
    by_reason = defaultdict(list)
    for name in names:
        by_reason[None if name in sure else why_no_state(frame[name])].append(name)
    for reason in filter(None, by_reason):
        say(f"left out {listed(name or 'column 1' for name in by_reason[reason])} ({reason})")
    return by_reason[None]


def why_no_state(column: pd.Series) -> str | None:
    """What a column holds if not measurements. A name alone is never the reason."""
    name = str(column.name)
    if not cells.is_measured(column):
        return "no numbers" if len(cells.sample(column)) else "empty"
    if _is_counter_name(name) and _counts_rows(column):
        return "row numbers"
    if time_rank(name) in (None, 1) or column.dtype.kind not in "iuf":
        return None
    is_time = column.is_monotonic_increasing or is_clock(column, rising=0.9)
    return "another clock" if is_time else None


def _counts_rows(column: pd.Series) -> bool:
    values = cells.leniently(column).dropna().to_numpy()
    if not len(values) or (values.dtype.kind == "f" and (values % 1).any()):
        return False
    if not column.name or str(column.name).startswith("Unnamed") or len(values) < 2:
        return True
    steps = np.diff(values)
    shuffled = np.ptp(values) < 2 * len(values) and column.is_unique
    return bool((steps > 0).all() or (steps == 1).mean() > MOSTLY or shuffled)


def is_clock(column: pd.Series, rising: float = 1.0) -> bool:
    """Whether the values are evenly spaced, or else rise in more than this share of the rows."""
    if not cells.is_measured(column):
        return cells.is_dated(column)
    column = cells.leniently(column)
    changes = np.diff(column, append=np.inf)
    if np.mean(changes > 0) > rising:
        return True
    steps, moves = np.diff(np.unique(column.dropna())), changes[changes != 0]
    even = len(steps) > 1 and np.mean(np.abs(steps / np.median(steps) - 1) < 0.1) > 0.9
    in_order = max(np.mean(moves > 0), np.mean(moves < 0)) > MOSTLY or column.is_unique
    return bool(even and in_order)


def _time_columns(frame: pd.DataFrame, free: list[str], named: bool, options: Options) -> list[str]:
    """The column of times; or those of the date and the clock; or none, given a step."""
    ranks = {name: rank for name in free if (rank := time_rank(name)) is not None}
    if "T" in ranks and (len(ranks) > 1 or not is_clock(frame["T"], rising=0.9)):
        del ranks["T"]  # a temperature
    best = find(options.time, list(frame.columns))
    if not best and not ranks and _first_is_time(frame, free, named, options):
        return free[:1]
    if options.step is not None:
        return []
    if not best:
        best = [name for name in ranks if ranks[name] == min(ranks.values())]
        if len(best) > 1:
            raise ValueError(f"any of {listed(best)} could be the time; name the time column")
    if not best:
        raise ValueError(
            f"found no time among the columns {listed(frame.columns)}; name the time column, give "
            "the step between rows, or, if time runs along the lines, give axes 'nt' or 'dt'"
        )
    days = [name for name in ranks if is_date(name)]
    clocks = [name for name in ranks if days and dates.is_time_of_day(frame[name])]
    pair = [days[0], clocks[0]] if clocks and days[0] != clocks[0] else []
    return pair if len(best) == 1 and best[0] in pair else best


def _first_is_time(frame: pd.DataFrame, free: list[str], named: bool, options: Options) -> bool:
    """Whether a first column without a name of its own holds the times."""
    if not free:
        return False
    name, first = free[0], frame[free[0]]
    if named and "n" in options.table_axes:  # what heads the runs' labels stands before their times
        return is_clock(first, rising=0.9 if _is_counter_name(name) else 1)
    if options.step is not None:
        return False
    return (is_index(name) and first.dtype.kind not in "iu") or (not named and is_clock(first))


def _timed(
    frame: pd.DataFrame, clock: list[str], values: list[str], tags: list[str], options: Options
) -> tuple[pd.DataFrame, labels.Times, bool]:
    """The table without padding, its times, and whether dates became seconds.

    Given a step, the times count the rows, and a row without values is a missing sample.
    """
    if options.step is not None:
        t, in_seconds = np.arange(len(frame), dtype=float), False
        untimed = frame[tags].isna().all(axis=1).to_numpy() & bool(tags)
    elif not len(cells.sample(frame[clock[0]])):
        raise ValueError(f"the time column {clock[0]!r} is empty")
    else:
        t, in_seconds = dates.times([frame[name] for name in clock], options.dayfirst)
        untimed = ~np.isfinite(t)
    if not untimed.any() or not values:
        return frame, t, in_seconds
    filled = ~cells.matrix(frame[untimed], values).isnan().all(1).numpy()
    if clock and filled.any():
        where = cells.place(frame[clock[0]], frame.index[untimed][filled][0])
        raise ValueError(f"{where}: this row has values but no time; give it one or remove it")
    kept = ~untimed
    kept[untimed] = filled
    if not kept.all():
        say(f"left out rows without a time or values: {listed(frame.index[~kept].tolist(), 3)}")
    return frame[kept], t[kept], in_seconds


def _columns_as_runs(rows: Rows) -> Rows:
    """Each column as a trajectory of one variable, which ends at its last value."""
    count, runs = rows.y.shape[1], rows.owner[-1] + 1
    owner = (runs * np.arange(count)[:, None] + rows.owner).ravel()
    u = None if rows.u is None else torch.tile(rows.u, (count, 1))
    long = Rows(rows.y.T.reshape(-1, 1), np.tile(rows.t, count), owner, u)
    last = np.searchsorted(owner, np.arange(runs * count))
    seen = np.flatnonzero(~long.y[:, 0].isnan().numpy())
    last[owner[seen]] = seen
    return long.take(np.flatnonzero(np.arange(len(owner)) <= last[owner]))
