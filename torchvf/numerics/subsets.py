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
    starts find the terms that help only in pairs. Returns the columns and their cost.
    """
    gram, cross = moments.gram.numpy(force=True), moments.cross[:, target].numpy(force=True)
    energy, count = float(moments.energy[target]), float(moments.count)
    norms = np.sqrt(gram.diagonal().clip(min=1e-300))
    gram, cross = gram / norms / norms[:, None], cross / norms
    np.fill_diagonal(gram, 1 + INDEPENDENCE / 100)
    seen: set[frozenset[int]] = set()
    best: tuple[list[int], float] = [], count * np.log(energy + 1e-300)
    for start in starts:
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
    rows = gram[chosen]
    inverse = np.linalg.inv(rows[:, chosen])
    overlap, fit = inverse @ rows, inverse @ cross[chosen]
    floor = EXACT * energy + 1e-300
    residual = max(energy - fit @ cross[chosen], 0) + floor

    # Row i drops the i-th chosen column, and the last row none; likewise columns add.
    looseness = np.append(np.abs(inverse.diagonal()), 1)[:, None]
    dropped = np.append(fit, 0)[:, None]
    overlap = np.vstack([overlap, np.zeros(len(gram))])
    outside = 1 - (rows * overlap[:-1]).sum(0) + overlap**2 / looseness
    outside[:, chosen] = 0
    gains = (cross - fit @ rows + overlap * (dropped / looseness)) ** 2
    gains /= np.where(outside > INDEPENDENCE, outside, np.inf)
    after = residual + dropped**2 / looseness - np.hstack([gains, np.zeros_like(dropped)])
    change = count * np.log(after.clip(min=floor) / residual)
    change += np.append(penalties, 0) - np.append(penalties[chosen], 0)[:, None]
    if len(chosen) >= most:
        change[-1, :-1] = np.inf

    cost = count * np.log(residual) + penalties[chosen].sum()
    drop, add = divmod(int(change.argmin()), change.shape[1])
    if len(chosen) > most or change[:-1, -1].min(initial=0) < 0:
        drop, add = int(change[:-1, -1].argmin()), len(gram)
    elif change[drop, add] > -1e-6:
        return cost, chosen
    return cost, chosen[:drop] + chosen[drop + 1 :] + [add] * (add < len(gram))
