"""The few columns of a design that best explain a target, by local search on its Gram matrix."""

from collections.abc import Sequence

import numpy as np

from torchvf.numerics.regression import Moments

INDEPENDENCE = 1e-9  # a column with less of its energy outside the chosen ones adds nothing
MAX_MOVES = 120
EXACT = 1e-11  # of the target's energy: a smaller residual is quadrature error, not a lost term


def best_subset(
    moments: Moments,
    target: int,
    penalties: np.ndarray,
    starts: Sequence[Sequence[int]],
    most: int,
) -> tuple[list[int], float]:
    """At most ``most`` columns that minimise ``count * log(residual) + their penalties``.

    From each start it takes the best single removal, addition or exchange until none helps. Dense
    starts find the terms that help only in pairs. A column with a large negative penalty stays.
    Returns the columns and their cost.
    """
    gram, cross = moments.gram.numpy(force=True), moments.cross[:, target].numpy(force=True)
    energy, count = float(moments.energy[target]), float(moments.count)
    norms = np.sqrt(gram.diagonal().clip(min=1e-300))
    gram, cross = gram / norms / norms[:, None], cross / norms
    np.fill_diagonal(gram, 1 + INDEPENDENCE / 100)
    seen: set[frozenset[int]] = set()
    best: tuple[list[int], float] = [], count * np.log(energy + 1e-300)
    for start in starts if len(gram) else ():
        chosen = list(start)
        for _ in range(MAX_MOVES + len(chosen)):
            if frozenset(chosen) in seen:
                break
            seen.add(frozenset(chosen))
            cost, move = _best_move(gram, cross, energy, count, penalties, chosen, most)
            if cost < best[1] and len(chosen) <= most:
                best = chosen, cost
            chosen = move
    return sorted(best[0]), best[1]


@np.errstate(over="ignore")  # a move that loses an exact fit costs infinitely much
def _best_move(
    gram: np.ndarray,
    cross: np.ndarray,
    energy: float,
    count: float,
    penalties: np.ndarray,
    chosen: list[int],
    most: int,
) -> tuple[float, list[int]]:
    """The cost of ``chosen``, and its best neighbour, or itself where none is better."""
    rows, own, paid = gram[chosen], cross[chosen], penalties[chosen]
    inverse = np.linalg.inv(rows[:, chosen])
    fit, looseness = inverse @ own, np.abs(inverse.diagonal())
    floor = EXACT * energy + 1e-300
    residual = max(energy - fit @ own, 0) + floor
    cost, losses = count * np.log(residual) + paid.sum(), fit**2 / looseness
    removals = count * np.log1p(losses / residual) - paid
    if len(chosen) > most or removals.min(initial=0) < 0:
        drop = int(removals.argmin())
        return cost, chosen[:drop] + chosen[drop + 1 :]

    # Row i puts each column in place of the i-th chosen one, and the last row beside them all.
    overlap = inverse @ rows
    outside, left = np.zeros((2, len(chosen) + 1, len(gram)))
    outside[:-1], left[:-1] = overlap**2 / looseness[:, None], overlap * (fit / looseness)[:, None]
    outside += 1 - (rows * overlap).sum(0)
    outside[:, chosen] = 0
    after = residual - (left + cross - fit @ rows) ** 2 / np.where(
        outside > INDEPENDENCE, outside, np.inf
    )
    after[:-1] += losses[:, None]
    change = count * np.log(np.maximum(after, floor) / residual) + penalties
    change[:-1] -= paid[:, None]
    change[:, chosen] = np.inf
    if len(chosen) == most:
        change[-1] = np.inf
    drop, add = divmod(int(change.argmin()), len(gram))
    if change[drop, add] > -1e-6:
        return cost, chosen
    return cost, [*chosen[:drop], *chosen[drop + 1 :], add]
