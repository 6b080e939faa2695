"""What a reader is asked for, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchvf.data.arrays import check_axes
from torchvf.data.layout import Layout, check_grid_width, checked_periods, listed
from torchvf.data.ordering import MixedRuns, Rows, put_in_order
from torchvf.data.readers.notes import say

Choice = str | int | Sequence[str | int] | None


@dataclass(frozen=True)
class Options:
    """The arguments of `Trajectories.from_file`."""

    time: Choice = None
    trajectory: Choice = None
    columns: Choice = None
    inputs: Choice = None
    step: float | None = None
    periods: Mapping[Any, float] | None = None
    axes: str = "ntd"
    grid: Sequence[int] | None = None
    sheet: Choice = None
    variable: Choice = None
    dayfirst: bool | None = None

    def __post_init__(self) -> None:
        if self.time is not None and self.step is not None:
            raise ValueError("give either the time column or the step, not both")
        check_axes(self.axes)

    @property
    def table_axes(self) -> str:
        """What the rows and the columns of a table stand for."""
        return self.axes.replace("n", "") if len(self.axes) == 3 else self.axes.ljust(2, "d")


class Recording(NamedTuple):
    """Rows in time order, with their layout and each trajectory's label."""

    rows: Rows
    layout: Layout
    labels: list[str]


def recording(rows: Rows, layout: Layout, labels: list[str]) -> Recording:
    """Check and order rows that are grouped by trajectory."""
    check_grid_width(layout.grid, len(layout.names))
    try:
        ordered, target = put_in_order(rows, layout)
    except MixedRuns as error:
        raise ValueError(f"{error}, by naming the column that labels them as trajectory") from None
    if target is not None and (timed := int((target >= 0).sum())) > len(ordered.t):
        say(f"averaged samples that share a time, which makes {len(ordered.t)} of {timed}")
    return Recording(ordered, layout, labels)


def as_list(choice: Choice) -> list[str]:
    if choice is None:
        return []
    return [str(choice)] if isinstance(choice, str | int) else [str(name) for name in choice]


def means(wanted: str, name: str) -> bool:
    """Whether the user's word fits this name, in any letter case and with or without the unit."""
    return wanted.strip().casefold() in (name.casefold(), name.casefold().split("(")[0].strip())


def find(choice: Choice, names: Sequence[str], kind: str = "column") -> list[str]:
    """The names that the user means."""
    found, exact = [], set(names)
    for wanted in as_list(choice):
        fits = [wanted] if wanted in exact else [name for name in names if means(wanted, name)]
        if len(fits) != 1:
            raise ValueError(f"there is no {kind} {wanted!r}; the {kind}s are {listed(names, 20)}")
        found += fits
    return found


def find_periods(periods: Any, headings: Sequence[str], names: tuple[str, ...]) -> dict[int, float]:
    """`checked_periods` for columns with these ``names``, or these ``headings`` in their file."""

    def place(column: Any) -> Any:
        is_heading = isinstance(column, str) and column not in names
        return headings.index(find(column, headings)[0]) if is_heading else column

    if isinstance(periods, Mapping):
        periods = {place(column): period for column, period in periods.items()}
    return checked_periods(periods, names)


def check_roles(states: Sequence[str], others: Sequence[str], names: Sequence[str]) -> None:
    """Refuse an empty state, and one that holds a time, a label or an input."""
    if not states:
        raise ValueError(f"found no column of numbers for the state among {listed(names)}")
    if twice := set(states) & set(others):
        raise ValueError(f"column {twice.pop()!r} cannot be in the state and have another role")
