"""Which trajectory each row of a table belongs to."""

import re
import unicodedata
from collections import defaultdict

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from torchvf.data.layout import listed
from torchvf.data.readers import cells
from torchvf.data.readers.notes import say

MIN_RUN = 4  # shuffled rows rise in stretches of two on average, and runs in longer ones
CLEARLY = 1.2, 3.0  # a ratio of mean steps is no chance past this, plus this over √rows

Codes = NDArray[np.int64]
Times = NDArray[np.float64]


def label_columns(frame: pd.DataFrame, named: list[str], others: list[str], t: Times) -> list[str]:
    """Those of the columns ``named`` like labels whose values behave like labels."""
    coded = {name: _coded(frame[name]) for name in named}
    owner, labels = np.zeros(len(t), np.int64), list[str]()
    for name in sorted(named, key=lambda name: np.count_nonzero(np.diff(coded[name][0]))):
        codes, spellings = coded[name]
        filled = [text for text in spellings if text.casefold() not in cells.MISSING]
        if not filled or len(spellings) == len(t) > 1:
            continue
        joint, verdict = _joined(owner, codes) if labels else codes, True
        if 2 * sum(map(cells.is_number, filled)) > len(filled):
            whole = all(re.fullmatch(r"-?\d+([.,]0*)?", text) for text in filled)
            if np.count_nonzero(np.diff(joint)) == joint.max():
                verdict = _blocks_are_runs(name, owner, joint, t, whole)
            elif verdict := whole or _tells_apart(owner, joint, t):
                verdict = _paths_are_runs(name, frame[others], owner, joint, t)
        if verdict:
            owner, labels = joint, [*labels, name]
    return [name for name in named if name in labels]


def _blocks_are_runs(name: str, owner: Codes, joint: Codes, t: Times, whole: bool) -> bool:
    """Whether numbers label the runs ``joint``, each of which is one block of ``owner``'s rows."""
    edges = np.flatnonzero((np.diff(joint) != 0) & (np.diff(owner) == 0))
    if (t[edges + 1] <= t[edges]).any() and (t[1:] > t[:-1]).any():
        return True
    if whole and len(t) < 2 * len(edges):
        raise _unsure(name)
    if whole and len(edges):
        say(f"took the numbers in {name!r} for labels of trajectories, not for a state")
    return whole


def _paths_are_runs(name: str, others: pd.DataFrame, owner: Codes, joint: Codes, t: Times) -> bool:
    """Whether the other columns move more smoothly within the runs ``joint`` than without them."""
    y = cells.matrix(others, list(others)).numpy() if others.shape[1] else np.zeros((len(t), 0))
    before = np.fmin(_steps(y, owner, np.arange(len(t))), _steps(y, owner, np.lexsort((t, owner))))
    ratios = _steps(y, joint, np.lexsort((t, joint)))[before > 0] / before[before > 0]
    ratio = np.median(ratios) if len(ratios) else 1
    clearly = CLEARLY[0] + CLEARLY[1] / len(t) ** 0.5
    if ratio > clearly or 2 * joint.max() > len(t):
        return False
    if ratio < 1 / clearly or _tells_apart(owner, joint, t):
        return True
    raise _unsure(name)


def _unsure(name: str) -> ValueError:
    return ValueError(
        f"column {name!r} could label runs or be measured; name it as trajectory, or among columns"
    )


def _steps(y: NDArray[np.float64], runs: Codes, order: Codes) -> NDArray[np.float64]:
    """The mean size ``(D,)`` of the steps within runs, for rows in this order."""
    steps = np.abs(np.diff(y[order], axis=0))[np.diff(runs[order]) == 0]
    return np.nansum(steps, 0) / np.isfinite(steps).sum(0).clip(min=1)


def _repeats(owner: Codes, t: Times) -> NDArray[np.bool_]:
    """Which rows share their time with another one of their run."""
    return pd.DataFrame({"owner": owner, "t": t}).duplicated(keep=False).to_numpy()


def _tells_apart(owner: Codes, joint: Codes, t: Times) -> bool:
    return bool(_repeats(owner, t).mean() > 0.5 and not _repeats(joint, t).any())


def _coded(column: pd.Series) -> tuple[Codes, list[str]]:
    """A number for each row, and the text of each number. What looks the same is the same."""
    codes, values = pd.factorize(column, use_na_sentinel=False)
    text = ["" if pd.isna(value) else str(value).strip() for value in values]
    same, spellings = pd.factorize(
        np.array([unicodedata.normalize("NFC", s) for s in text], object)
    )
    return same[codes] if len(spellings) < len(text) else codes, list(spellings)


def _joined(*columns: Codes) -> Codes:
    """A number for each combination."""
    joint = columns[0]
    for codes in columns[1:]:
        joint = pd.factorize(joint * (codes.max() + 1) + codes)[0]
    return joint


def owners(frame: pd.DataFrame, t: Times, chosen: bool) -> tuple[Codes, list[str]]:
    """Each row's trajectory and each trajectory's label, in the order of the labels.

    ``frame`` holds the columns of labels, which the user may have ``chosen``.
    """
    coded = {name: _coded(frame[name]) for name in frame}
    for name, (codes, spellings) in coded.items():
        _check_filled(frame[name], codes, spellings)
        alike = defaultdict(list)
        for code, text in enumerate(spellings):
            alike[_essence(text)].append(code)
        for group in (group for group in alike.values() if len(group) > 1):
            rest = _joined(0 * codes, *(own for key, (own, _) in coded.items() if key != name))
            codes = _merged(frame[name], codes, spellings, group, rest, t, chosen)
        coded[name] = codes, spellings
    joint = _joined(*(codes for codes, _ in coded.values()))
    row = np.full(joint.max() + 1, -1)
    row[joint] = np.arange(len(joint))
    ids = {
        code: "/".join(spellings[codes[row[code]]] for codes, spellings in coded.values())
        for code in np.flatnonzero(row >= 0)
    }
    order = sorted(ids, key=lambda code: (len(ids[code]), ids[code]))
    row[order] = np.arange(len(order))
    owner, labels = row[joint], [ids[code] for code in order]
    if lone := [labels[i] for i in np.flatnonzero(np.bincount(owner) == 1)]:
        say(f"read {listed(lone, 3)} as trajectories of one sample, which show no motion")
    return owner, labels


def _check_filled(column: pd.Series, codes: Codes, spellings: list[str]) -> None:
    """Refuse an empty label. ``NA`` is one among numbers, but among names it is initials."""
    marks = [i for i, text in enumerate(spellings) if text.casefold() in cells.MISSING]
    numbered = sum(map(cells.is_number, spellings)) == len(spellings) - len(marks) > 0
    if blank := [i for i in marks if numbered or not spellings[i]]:
        where = cells.place(column, column.index[np.isin(codes, blank).argmax()])
        raise ValueError(f"{where}: this row has no trajectory label; fill it in")


def _essence(label: str) -> str:
    """What is left of a label however it is typed."""
    text = "".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")
    return text.lstrip("0").removesuffix(".0") if text.replace(".", "", 1).isdecimal() else text


def _merged(
    column: pd.Series,
    codes: Codes,
    spellings: list[str],
    group: list[int],
    rest: Codes,
    t: Times,
    chosen: bool,
) -> Codes:
    """Make a rare spelling its usual one. Those that meet at one time are different runs."""
    rows = np.isin(codes, group)
    own, rest, t = codes[rows], rest[rows], t[rows]
    joint, counts = _joined(rest, own), np.bincount(own)
    never_meet = len(np.unique(joint)) == len(np.unique(rest))
    if never_meet or _repeats(rest, t).sum() > _repeats(joint, t).sum():
        return codes
    names = listed(spellings[code] for code in group)
    if MIN_RUN * (len(own) - counts.max()) <= len(own):
        say(f"merged the labels {names} in {column.name!r}")
        return np.where(rows, counts.argmax(), codes)
    if chosen:
        say(f"kept the labels {names} in {column.name!r} apart")
        return codes
    raise ValueError(
        f"the labels {names} in column {column.name!r} could be one run or several; spell them "
        "alike, or name the column as trajectory to keep them apart"
    )


def refuse_hidden_labels(frame: pd.DataFrame, t: Times, owner: Codes) -> None:
    """Refuse a column that explains why times start over or repeat: its role is unknown."""
    stalls = np.flatnonzero((t[1:] <= t[:-1]) & (owner[1:] == owner[:-1]))
    restarts = stalls[t[stalls + 1] < t[stalls]]
    mixed = MIN_RUN * (len(stalls) + np.count_nonzero(owner[1:] != owner[:-1])) > len(t)
    repeats = mixed and _repeats(owner, t).mean() > 0.5
    for name, column in frame.items() if len(restarts) or repeats else ():
        if not repeats and column.iloc[: cells.SAMPLE].nunique() > cells.SAMPLE / 2:
            continue
        codes, values = pd.factorize(column, use_na_sentinel=False)
        if not 1 < len(values) <= len(t) / 2:
            continue
        changes = np.diff(codes) != 0
        in_blocks = len(restarts) and changes[restarts].all() and changes.mean() < 1 / MIN_RUN
        in_blocks = in_blocks and changes.sum() <= max(2 * len(restarts), len(values) - 1)
        few = repeats and len(values) <= len(t) / MIN_RUN
        if in_blocks or (few and not _repeats(_joined(owner, codes), t).any()):
            raise ValueError(
                f"column {name!r} separates rows whose times overlap; name it as trajectory if "
                "it labels runs, or, if it names variables, give each a column of its own"
            )


def pasted_runs(t: Times) -> Codes:
    """Start a new trajectory wherever the time starts over, as in runs pasted below each other."""
    starts = np.r_[0, np.flatnonzero(t[1:] < t[:-1]) + 1]
    first, last = t[starts], t[np.r_[starts[1:], 0] - 1]
    overlap = (first[1:] < (first + last)[:-1] / 2) & (last[1:] > first[:-1])
    if not (1 < len(starts) <= len(t) / MIN_RUN and overlap.all()):
        return np.zeros(len(t), dtype=np.int64)
    return np.repeat(np.arange(len(starts)), np.diff(starts, append=len(t)))
