"""Growing a drift one move at a time: other monomials, a ridge, or a further hidden variable.

The linearised fit proposes each move. The move is then fitted, and stays if the likelihood gains
more than its new parameters cost.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from torchvf.estimators.hidden.constants import with_constant
from torchvf.estimators.hidden.moves import (
    TOLL,
    gain,
    normalised,
    partialled,
    proposal,
    pruned,
    reselected,
    restated,
    settled,
    system_of,
    widened,
)
from torchvf.estimators.hidden.system import System
from torchvf.estimators.smooth.dictionary import Product
from torchvf.inference.parameters import Fit, improve
from torchvf.model.posterior import normal

OFFERS = 240  # candidates in one move: its cost grows with their square
SHARPNESS = 4.0  # of a new ridge, in one standard deviation of what it reads


@dataclass(frozen=True)
class Growth:
    generator: torch.Generator
    widest: int  # of the state
    has_runs: bool  # whether the windows come from enough trajectories to differ by run
    adds_states: bool = True  # which move; without inputs, a wider start finds those better

    def grown(self, fit: Fit, rounds: int) -> Fit:
        """The best move in each round. A kind of move that fails rests until the others fail."""
        moves: list[Callable[[Fit], Fit | None]] = [
            self.terms,
            self.ridge,
            self.constant,
            self.state,
        ]
        active, tried = moves[:3], set()
        for _ in range(rounds):
            trials = {move: trial for move in active if (trial := move(fit))}
            gains = {move: gain(fit, trial) for move, trial in trials.items()}
            tried |= set(active)
            if active := [move for move in gains if gains[move] > 1]:
                # In a free run the closer fit wins: that is often a ridge, which extrapolates well.
                merits = {move: -trials[move].deviance for move in active}
                best = max(active, key=(merits if fit.runs_free else gains).__getitem__)
                is_large = gains[best] > 10 * TOLL * fit.count
                fit = normalised(trials[best])
                fit = settled(fit) if is_large else fit
                tried = set() if is_large else tried | {best}
                active = active if is_large else [move for move in active if move != best]
            if not (active := active or [move for move in moves if move not in tried]):
                break
        return fit

    def terms(self, fit: Fit) -> Fit | None:
        """The best subset of the fitted entries and of further monomials."""
        return reselected(fit, self._monomials(system_of(fit)))

    def ridge(self, fit: Fit) -> Fit | None:
        """The most promising of many ridges along the arguments and along random directions."""
        system, nodes = system_of(fit), fit.linear.nodes
        count = OFFERS // max(system.width - len(system.rates), 2)
        weights = self._ridges(nodes.arguments(fit.model.chart)[nodes.valid], count)
        hinges = torch.arange(count, device=weights.device) % 2 == 1
        pool = system.with_ridges(weights, hinges, tuned=False)
        owner = torch.arange(len(pool.table)).to(weights)[:, None] - len(system.table)
        owner = pool.flat(owner, -1, -1)
        sums = partialled(proposal(fit, pool), owner < 0)
        own = [sums.of_columns(owner[owner >= 0] == i) for i in range(count)]
        ranks = torch.stack([each.residual(each.ridge())[0] for each in own]).argsort()
        # A ridge's worth shows only once it has turned, so the best of each shape is given a try.
        picks = (ranks[hinges[ranks] == shape][:1] for shape in (False, True))
        systems = (system.with_ridges(weights[:, i], hinges[i], tuned=True) for i in picks)
        trials = (improve(restated(fit, each), 4) for each in systems)
        trial = settled(min(trials, key=lambda each: each.deviance))
        return pruned(trial) if trial.deviance < fit.deviance else None

    def constant(self, fit: Fit) -> Fit | None:
        """A further hidden variable that stays put within each run."""
        return with_constant(fit) if system_of(fit).width < self.widest and self.has_runs else None

    def state(self, fit: Fit) -> Fit | None:
        """A further hidden variable."""
        if system_of(fit).width >= self.widest or system_of(fit).constants or not self.adds_states:
            return None
        trial = widened(fit)
        return pruned(trial) if trial.deviance < fit.deviance else None

    def _monomials(self, system: System) -> list[tuple[Product, int]]:
        """Candidates by rising degree; a random share of the first degree that is too many."""
        offers: list[tuple[Product, int]] = []
        for batch in _by_degree(system):
            order = torch.randperm(len(batch), generator=self.generator)
            offers += [batch[i] for i in order[: OFFERS - len(offers)]]
            if len(offers) == OFFERS:
                break
        return offers

    def _ridges(self, points: Tensor, count: int) -> Tensor:
        """Weights ``(1 + F + U, count)``, with each ridge's knee somewhere among the points."""
        width, sizes = points.shape[1], points.std(0).clamp(min=1e-3)
        directions = normal((width, count), self.generator, points) ** 3
        axes = torch.arange(count // 2, device=points.device)
        directions[:, : len(axes)] = torch.eye(width).to(points)[:, axes // 2 % width]
        directions *= normal((count,), self.generator, points).sign() / sizes[:, None]
        places = (points @ directions).sort(0).values
        share = torch.rand(count, generator=self.generator).to(points) * torch.pi
        rows = ((0.5 + 0.49 * share.cos()) * len(points)).long()
        knees = places.gather(0, rows[None])
        knees[:, : 2 * width : 2] = places.median(0).values[: 2 * width : 2]
        return torch.cat([-knees, directions]) * SHARPNESS / places.std(0).clamp(min=1e-3)


def _by_degree(system: System) -> Iterator[list[tuple[Product, int]]]:
    """Batches of terms and their equations. One that defines a variable first gets inputs alone."""
    atoms, first_input = range(1, system.arguments + 1), system.arguments - system.inputs + 1
    for degree in range(6):
        terms = list(combinations_with_replacement(atoms, degree))
        yield [(term, k) for term in terms for k in system.open_rows]
        driven = [
            t for t in terms if t and t[-1] >= first_input and sum(a < first_input for a in t) < 2
        ]
        yield [(term, k) for term in driven if degree <= 3 for k in system.defining]
        if degree == 3:
            terms += combinations_with_replacement(atoms, 2)
            hidden = [k for k in system.defining if k >= system.measured]
            yield [(term, k) for term in terms if term not in driven for k in hidden]
