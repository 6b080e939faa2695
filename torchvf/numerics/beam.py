"""The best few columns of each number, among thousands, by a beam search."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations

import numpy as np

from torchvf.numerics.subsets import INDEPENDENCE

Subset = tuple[int, ...]

WIDTH = 12  # subsets of each size that are extended, and as many again of the plain columns
BRANCHES = 5  # extensions that each gives
EXCHANGED = 5  # subsets of each size in which each column may be exchanged for another
PATIENCE = 2  # sizes beyond the best one that are tried


class Beam:
    """Minimises ``count * log(residual) + penalties``, with at most one column of each family.

    Args:
        rows: those of the Gram matrix, which is never formed whole. Its diagonal is 1, or 0.
        beside: the entries next to that diagonal; NaN in a family that is no curve.
        cross, energy: the products of the target with the columns and with itself.
        sizes: the columns in each family. They are consecutive samples of a curve, and a
            subset's last column may also lie between two of them.
        penalties: of each family.
        plain: the first this many families keep a share of the beam, however they compare.
    """

    def __init__(
        self,
        rows: Callable[[np.ndarray], np.ndarray],
        beside: np.ndarray,
        cross: np.ndarray,
        energy: float,
        count: float,
        sizes: np.ndarray,
        penalties: np.ndarray,
        plain: int,
    ) -> None:
        self.rows, self.cross, self.energy, self.count = rows, cross, energy, count
        self.penalties, self.plain = penalties, plain
        self.firsts = np.cumsum(sizes) - sizes
        self.family = np.repeat(np.arange(len(sizes)), sizes)
        self.beside, self.is_inner = beside, np.diff(self.family) == 0
        self.members = self.firsts[:, None] + np.arange(sizes.max()).clip(max=sizes[:, None] - 1)
        self.found: dict[int, dict[Subset, tuple[float, Subset]]] = defaultdict(dict)
        self.extended: set[Subset] = set()

    def search(self, seeds: Sequence[Subset], most: int) -> None:
        """Grow subsets from nothing and from the ``seeds``, up to ``most`` columns."""
        best, least = 0, self.count * np.log(self.energy)
        self.found[0][()] = least, ()
        for size in range(1, most + 1):
            parents = [*self.best(size - 1, WIDTH), *self.best(size - 1, WIDTH, self.plain)]
            parents += [
                part for s in seeds if size - 1 <= len(s) <= size for part in _parts(s, size)
            ]
            self._extend(parents)
            for _ in range(2):
                self._extend(part for s in self.best(size, EXCHANGED) for part in _parts(s, size))
            if (cost := min(self.found[size].values(), default=(np.inf,))[0]) < least:
                best, least = size, cost
            if size >= max(best + PATIENCE, *map(len, seeds)):
                break

    def best(self, size: int, number: int, families: float = np.inf) -> list[Subset]:
        """The best subsets of this size, among the first ``families``."""
        found = (each for key, each in self.found[size].items() if not key or key[-1] < families)
        return [subset for _, subset in sorted(found)[:number]]

    def cost(self, subset: Subset) -> float:
        return self.found[len(subset)][tuple(self.family[list(subset)].tolist())][0]

    def _extend(self, subsets: Iterable[Subset]) -> None:
        """Add the best further columns to each of these subsets of one size."""
        if not (fresh := sorted(set(subsets) - self.extended)):
            return
        self.extended.update(fresh)
        chosen, batch = np.array(fresh, dtype=int), np.arange(len(fresh))[:, None]
        residuals = self._residuals(chosen)
        costs = self.count * np.log(np.minimum.reduceat(residuals, self.firsts, 1)) + self.penalties
        costs += self.penalties[self.family[chosen]].sum(1, keepdims=True)
        costs[batch, self.family[chosen]] = np.inf
        best = (part.argsort(1)[:, :BRANCHES] for part in (costs, costs[:, : self.plain]))
        families = np.concatenate(list(best), 1)
        members = self.members[families]
        added = self.firsts[families] + residuals[batch[..., None], members].argmin(2)
        grown = np.concatenate([chosen[:, None].repeat(added.shape[1], 1), added[..., None]], 2)
        grown = np.sort(grown.reshape(added.size, -1))
        found, keys = self.found[grown.shape[1]], map(tuple, self.family[grown].tolist())
        for key, cost, subset in zip(
            keys, costs[batch, families].flat, grown.tolist(), strict=True
        ):
            if cost < found.get(key, (np.inf,))[0]:
                found[key] = cost, tuple(subset)

    def _residuals(self, chosen: np.ndarray) -> np.ndarray:
        """``(B, T)``: the residual of each subset ``(B, s)`` with each further column."""
        rows = self.rows(chosen)
        gram = np.take_along_axis(rows, chosen[:, None], 2)
        values, axes = np.linalg.eigh(gram)
        whiten = axes.swapaxes(1, 2) / np.sqrt(values.clip(min=INDEPENDENCE / 100))[..., None]
        overlap, fitted = whiten @ rows, (whiten @ self.cross[chosen][..., None]).swapaxes(1, 2)
        outside = 1 - np.einsum("bst,bst->bt", overlap, overlap)
        left = self.cross - (fitted @ overlap)[:, 0]
        gains = left**2 / outside.clip(min=INDEPENDENCE)
        shared = self.beside - np.einsum("bst,bst->bt", overlap[..., 1:], overlap[..., :-1])
        first = outside[:, 1:] * left[:, :-1] - shared * left[:, 1:]
        second = outside[:, :-1] * left[:, 1:] - shared * left[:, :-1]
        area = outside[:, 1:] * outside[:, :-1] - shared**2
        is_between = self.is_inner & (first * second > 0) & (area > INDEPENDENCE * outside[:, 1:])
        both = (first * left[:, :-1] + second * left[:, 1:]) / area.clip(min=1e-300)
        np.copyto(gains[:, :-1], both, where=is_between)
        residuals = (self.energy - (fitted**2).sum(2) - gains).clip(min=1e-13 * self.energy)
        return np.where(outside > INDEPENDENCE, residuals, np.inf)


def _parts(subset: Subset, size: int) -> Iterable[Subset]:
    return combinations(subset, size - 1)
