"""Times of every kind, as float64 numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

ROUNDING = 0.01  # of a typical step: times that float64 moves further bias the velocities


class CoarseTimes(ValueError):
    """Times are so far from their origin that float64 rounds their steps."""


def as_times(t: Any) -> NDArray[np.float64]:
    """Times of any shape as numbers. Durations become seconds, and dates seconds since 1970."""
    times = _as_array(t)
    if times.dtype.kind == "M":
        times = times - np.datetime64("1970-01-01")
    if times.dtype.kind == "m":
        seconds = np.asarray(times / np.timedelta64(1, "s"))
        _check_rounding(times, seconds, np.timedelta64(1, "s"))
        return seconds
    if times.dtype.kind not in "iuf":
        raise TypeError(f"t must hold numbers, dates or durations, got {times.dtype}")
    if times.dtype.kind == "f" and times.itemsize < 8 and times.ndim:
        _check_resolution(times)
    floats = times.astype(np.float64, copy=False)
    if times.dtype.kind in "iu" and np.abs(floats).max(initial=0) > 2**53:
        _check_rounding(times, floats, 1)
    return floats


def _check_rounding(exact: NDArray[Any], floats: NDArray[np.float64], unit: Any) -> None:
    """Refuse ``floats`` that merge some of the ``exact`` times, or make their steps uneven."""
    known = np.isfinite(floats)
    spacing = np.spacing(np.abs(floats).max(initial=0, where=known))
    steps = np.diff(np.sort(exact[known], kind="stable")) / unit
    steps = steps[steps > 0]
    if not len(steps) or spacing < ROUNDING * steps.min():
        return
    merged = len(np.unique(floats[known])) <= len(steps)
    if merged or spacing > ROUNDING * np.median(steps):
        raise CoarseTimes(
            f"float64 rounds these large times by {spacing:.2g}, and their steps are as short as "
            f"{steps.min():.2g}; subtract the first from all"
        )


def as_duration(value: Any, name: str) -> float:
    """One positive length of time, given as a number or as a duration."""
    length = as_times(value)
    if length.ndim or _as_array(value).dtype.kind == "M" or not 0 < length < np.inf:
        raise ValueError(f"{name} must be one positive length of time, got {value}")
    return float(length)


def unit_of(t: Any) -> str | None:
    """``"s"`` where `as_times` turns ``t`` into seconds."""
    while isinstance(t, list | tuple) and t:
        t = t[0]
    return "s" if _as_array(t).dtype.kind in "mM" else None


def _as_array(t: Any) -> NDArray[Any]:
    if isinstance(t, Tensor):
        return (t.float() if t.is_floating_point() and t.itemsize < 4 else t).numpy(force=True)
    times = np.asarray(t)
    return _from_objects(times) if times.dtype.kind in "OU" and times.size else times


def _from_objects(times: NDArray[Any]) -> NDArray[Any]:
    import pandas as pd

    flat = times.ravel()
    kind = pd.api.types.infer_dtype(flat)
    if kind.startswith("timedelta"):
        return pd.to_timedelta(flat).to_numpy().reshape(times.shape)
    if kind == "period":
        flat, kind = pd.PeriodIndex(flat).to_timestamp(), "date"
    if kind.startswith("date"):
        return pd.to_datetime(flat, utc=True).tz_localize(None).to_numpy().reshape(times.shape)
    if kind in ("integer", "floating", "mixed-integer-float", "decimal"):
        return np.where(pd.isna(times), np.nan, times).astype(np.float64)
    raise TypeError(f"t must hold numbers, dates or durations, got {str(flat[0])!r} ({kind})")


def _check_resolution(times: NDArray[Any]) -> None:
    """Refuse times that their dtype has rounded to steps as coarse as the sampling."""
    steps = np.abs(np.diff(times))
    coarse = steps <= 4 * np.spacing(np.abs(times[..., 1:]))
    moving = steps > 0
    uneven = moving.any() and np.nanmax(steps) > np.nanmin(steps)
    if uneven and coarse[moving].mean() > 0.5:
        raise ValueError(
            f"{times.dtype} cannot tell times near {np.nanmax(np.abs(times)):.6g} apart, so their "
            "steps are rounding errors; keep t in float64, or subtract the first time before a cast"
        )
