"""What the columns of a data set mean. Fields store it, so it holds plain values only."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from math import isfinite, prod
from numbers import Integral, Real
from typing import Any


@dataclass(frozen=True)
class Embedding:
    """The state ``[y(t), y(t - lag), ..., y(t - (delays - 1) lag)]``; ``lag`` is a time."""

    delays: int
    lag: float

    @property
    def span(self) -> float:
        """The length of history that one state needs."""
        return (self.delays - 1) * self.lag


@dataclass(frozen=True)
class Layout:
    """Names and periods of the state's columns, and names of the inputs and the time."""

    names: tuple[str, ...] = ()
    input_names: tuple[str, ...] = ()
    periods: dict[int, float] = field(default_factory=dict)
    embedding: Embedding | None = None
    time_name: str = "t"
    time_unit: str | None = None  # "s" where the times came as dates or durations
    grid: tuple[int, ...] | None = None  # channels, then one to three site axes, in C order
    hidden: int = 0  # how many columns at the end of the state are not measured

    @property
    def observed(self) -> tuple[str, ...]:
        """Names of the measured columns, which come before the delayed and the hidden ones."""
        delays = self.embedding.delays if self.embedding else 1
        return self.names[: (len(self.names) - self.hidden) // delays]

    @property
    def measured(self) -> "Layout":
        """The layout of the measured columns alone."""
        width = len(self.observed)
        periods = {i: period for i, period in self.periods.items() if i < width}
        grid = self.grid and (width // prod(self.grid[1:]), *self.grid[1:])
        return Layout(
            self.observed, self.input_names, periods, None, self.time_name, self.time_unit, grid
        )

    def embedded(self, embedding: Embedding) -> "Layout":
        """The layout with delayed copies of each column: ``x``, ``x[-1]``, ``x[-2]``, ..."""
        width, delays = len(self.names), range(embedding.delays)
        names = tuple(f"{name}[-{k}]" if k else name for k in delays for name in self.names)
        periods = {k * width + i: period for k in delays for i, period in self.periods.items()}
        grid = self.grid and (embedding.delays * self.grid[0], *self.grid[1:])
        return replace(self, names=names, periods=periods, embedding=embedding, grid=grid)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Layout":
        """The inverse of `to_dict`, also after a trip through JSON."""
        return cls(
            tuple(values["names"]),
            tuple(values["input_names"]),
            {int(column): period for column, period in values["periods"].items()},
            Embedding(**values["embedding"]) if values["embedding"] else None,
            values["time_name"],
            values["time_unit"],
            tuple(values["grid"]) if values.get("grid") else None,
            values.get("hidden", 0),
        )


def default_names(count: int, stem: str = "y") -> tuple[str, ...]:
    return tuple(f"{stem}{i + 1}" for i in range(count))


def checked_names(names: Iterable[Any] | None, count: int, stem: str = "y") -> tuple[str, ...]:
    """One distinct name for each of ``count`` columns."""
    if names is None:
        return default_names(count, stem)
    names = (names,) if isinstance(names, str) else tuple(str(name) for name in names)
    if len(names) != count:
        raise ValueError(f"expected {count} names, one for each column of {stem}, got {len(names)}")
    if len(set(names)) < count:
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"column names must differ, but {twice!r} appears more than once")
    return names


def checked_periods(periods: Any, names: tuple[str, ...]) -> dict[int, float]:
    """Periods by column index, from periods by name or index."""
    if periods is None:
        return {}
    if not isinstance(periods, Mapping):
        raise TypeError(f"periods must map columns to periods, like {{0: 360}}; got {periods!r}")
    checked = {}
    for column, period in periods.items():
        index = names.index(column) if column in names else column
        if not isinstance(index, Integral) or not -len(names) <= int(index) < len(names):
            raise ValueError(f"periods names the column {column!r}, but there are {listed(names)}")
        if not (isinstance(period, Real) and isfinite(period) and float(period) > 0):
            raise ValueError(f"the period of {column!r} must be a positive number, got {period!r}")
        checked[int(index) % len(names)] = float(period)
    return checked


def checked_grid(grid: Any) -> tuple[int, ...] | None:
    """Channels and site axes. A single size is one channel on a line."""
    if grid is None:
        return None
    sizes = tuple(grid) if isinstance(grid, Iterable) else (grid,)
    if not (1 <= len(sizes) <= 4 and all(isinstance(n, Integral) and int(n) > 0 for n in sizes)):
        raise ValueError(
            "grid must give the channels and then the sites along one to three axes, like "
            f"(2, 16, 16), or (128,) for one channel on a line; got {grid!r}"
        )
    return (1,) * (len(sizes) == 1) + tuple(map(int, sizes))


def check_grid_width(grid: tuple[int, ...] | None, width: int) -> None:
    if grid and prod(grid) != width:
        raise ValueError(
            f"a grid of {grid} has {prod(grid)} values in a sample, but y was read with {width}; "
            "give the channels first and then the sites, as on the last axes of y"
        )


def match_columns(given: tuple[str, ...], wanted: tuple[str, ...], stem: str = "y") -> list[int]:
    """Where each wanted column is among those given: by name, or in order where one has none."""
    position = {name: i for i, name in enumerate(given)}
    if all(name in position for name in wanted) and given != default_names(len(given), stem):
        return [position[name] for name in wanted]
    kind = "inputs u" if stem == "u" else "columns"
    if all(names != default_names(len(names), stem) for names in (given, wanted)):
        raise ValueError(f"expected the {kind} {listed(wanted)}, got {listed(given)}")
    if len(given) != len(wanted):
        raise ValueError(
            f"expected {len(wanted)} {kind}, as in the fit, got {len(given)}"
            + (f"; they are {listed(wanted)}" if wanted else "")
        )
    return list(range(len(wanted)))


def listed(names: Iterable[Any], most: int = 8) -> str:
    """Names for a one-line message."""
    names = [repr(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
